"""Extracts the text of a PDF with PDFium, and that of a web page with markdownify.

This runs in a child process that gets only a file's bytes, and so must not import Ray or Arrow.
"""

import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from raybatch.errors import RowError, describe
from raybatch.runtime.packages import require_for_files

MAX_HTML_BYTES = 32 << 20
MAX_PAGES = 10_000
MAX_CHARACTERS = 64 << 20
MAX_MEMORY_BYTES = 2 << 30
_MAX_FRAMES = 20_000  # markdownify takes three for each level of nesting
_LINE_END_HYPHEN = "\ufffe"  # PDFium's mark, in the place of the hyphen and the line's end


class Document(NamedTuple):
    """A file's name and its bytes."""

    name: str
    data: bytes


class Parsed(NamedTuple):
    """A document's text, or else why it has none. Each message follows the file's name."""

    text: str | None = None
    error: str | None = None
    warning: str | None = None


def require_parsers() -> None:
    """Refuse unless the parsers are installed."""
    require_for_files("input", "documents", "pypdfium2", "markdownify", "lxml", "w3lib")


def start() -> Callable[[Document], Parsed]:
    """Set the limits of this process, and return the function that parses one document."""
    import resource  # here, because a job may be submitted from Windows

    require_parsers()
    sys.setrecursionlimit(_MAX_FRAMES)
    with suppress(ValueError, OSError):  # a lower limit is set already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    return parse


def parse(document: Document) -> Parsed:
    """Return the text of a PDF or a web page."""
    name, data = document
    is_a_pdf = name.lower().endswith(".pdf") or data.startswith(b"%PDF-")
    try:
        return _parse_pdf(data) if is_a_pdf else _parse_html(data)
    except RowError as error:
        return Parsed(error=str(error))
    except MemoryError:
        return Parsed(error=f"needs more than the parser's limit of {MAX_MEMORY_BYTES >> 30} GiB of memory.")
    except RecursionError:
        return Parsed(error="is nested too deeply to be read.")
    except Exception as error:
        return Parsed(error=f"is damaged, or is no {'PDF' if is_a_pdf else 'web page'}: {describe(error, 200)}")


def _parse_pdf(data: bytes) -> Parsed:
    """Return the pages' texts, with a blank line between them. No form and no script is loaded."""
    import pypdfium2 as pdfium

    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise RowError("is encrypted. Save a copy without the password.") from None
        raise
    texts = []
    characters = 0
    scanned_pages = []
    with closing(document):
        if (pages := len(document)) > MAX_PAGES:
            raise RowError(f"has {pages:,} pages, and the limit is {MAX_PAGES:,}.")
        for index in range(pages):
            with closing(document[index]) as page:
                if text := page.get_textpage().get_text_range().strip():
                    texts.append(text.replace("\r\n", "\n").replace(_LINE_END_HYPHEN, "-"))
                elif any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])):
                    scanned_pages.append(index + 1)
            if (characters := characters + len(text)) > MAX_CHARACTERS:
                raise RowError(f"has more than the limit of {MAX_CHARACTERS:,} characters.")
    share = f"{len(scanned_pages):,} of its {pages:,} pages"
    if len(scanned_pages) > len(texts):
        raise RowError(f"is scanned: {share} are images without text. Run OCR on it first.")
    if not texts:
        raise RowError("has no text.")
    warning = f"has only an image on {share}, such as page {scanned_pages[0]}." if scanned_pages else None
    return Parsed("\n\n".join(texts), warning=warning)


def _parse_html(data: bytes) -> Parsed:
    """Return the page as Markdown, without its scripts, styles and images, and the targets of its links."""
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter
    from w3lib.encoding import html_to_unicode

    if len(data) > MAX_HTML_BYTES:
        raise RowError(f"is larger than the limit of {MAX_HTML_BYTES >> 20} MiB for a web page.")
    _, html = html_to_unicode(None, data)  # as a browser decodes it
    page = BeautifulSoup(html, "lxml", huge_tree=True)
    if page.title:
        page.title.name = "p"  # or it would run into the first words
    converter = MarkdownConverter(
        strip=["a", "img", "video"],
        heading_style="atx",
        table_infer_header=True,
        escape_asterisks=False,
        escape_underscores=False,
    )
    if not (text := converter.convert_soup(page).strip()):
        raise RowError("has no text. A page's scripts are not run.")
    return Parsed(text)
