"""Renders results as HTML for a notebook or a file, with the differences between texts marked.

Every value is escaped, and there is no script.
"""

import os
import re
import unicodedata
from difflib import SequenceMatcher

import jinja2
from markupsafe import Markup, escape

from raybatch import storage
from raybatch.datatypes import Location
from raybatch.errors import Refused, refusing
from raybatch.evaluation import metrics
from raybatch.excerpts import CUT, shorten

Spans = list[tuple[str, bool]]  # the pieces of a text, each with whether it differs from the other text

# White space, punctuation, and scripts that are written without spaces.
_SINGLE_CHARACTER_WORDS = r"\s!-/:-@\[-`{-~\u3000-\u9fff"
_WORD = re.compile(rf"{CUT.pattern}|[^{_SINGLE_CHARACTER_WORDS}]+|.", re.DOTALL)
_UNUSUAL_WHITESPACE = re.compile(r"^\s+|\s+\Z|\s{2,}|[^\S ]|[\u200b\u2060\ufeff]")
_WHITESPACE_SYMBOLS = {" ": "·", "\t": "→", "\n": "↵\n"}


def mark_differences(a: str, b: str) -> tuple[Spans, Spans]:
    """Split two texts into the spans that they share and those that differ. Invisible differences get symbols."""
    first, second = _WORD.findall(a), _WORD.findall(b)
    sides: tuple[Spans, Spans] = [], []
    look_alike = _visible_text(a) == _visible_text(b)
    for kind, *ends in SequenceMatcher(None, first, second).get_opcodes():
        texts = "".join(first[ends[0] : ends[1]]), "".join(second[ends[2] : ends[3]])
        is_invisible = kind != "equal" and (look_alike or _visible_text(texts[0]) == _visible_text(texts[1]))
        for side, text in zip(sides, texts, strict=True):
            if text:
                side.append(("".join(map(_make_visible, text)) if is_invisible else text, kind != "equal"))
    return sides


def visible_label(text: str) -> str:
    """Return a label with its unusual white space as symbols, so that "yes" and "yes " look different."""
    return _UNUSUAL_WHITESPACE.sub(lambda found: "".join(map(_make_visible, found[0])), text) or "(empty)"


def code_point(character: str) -> str:
    return f"⟨U+{ord(character):04X}⟩"


def _is_blank(character: str) -> bool:
    return unicodedata.category(character)[0] in "CZ" or "\ufe00" <= character <= "\ufe0f"  # variation selectors


def _visible_text(text: str) -> str:
    """Return a text without what a reader cannot see or tell apart."""
    return "".join(each for each in unicodedata.normalize("NFKC", text) if not _is_blank(each))


def _make_visible(character: str) -> str:
    is_invisible = _is_blank(character) or unicodedata.combining(character)
    return _WHITESPACE_SYMBOLS.get(character) or (code_point(character) if is_invisible else character)


_NOT_IN_HTML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def _excerpt(value: object, max_characters: int = 2000) -> str:
    return shorten(metrics.as_text(value), max_characters)


def _printable(value: object) -> object:
    """Replace the characters that a browser would drop, or draw as nothing, by their code points."""
    return _NOT_IN_HTML.sub(lambda found: code_point(found[0]), value) if type(value) is str else value


def _with_cuts(text: str) -> Markup:
    """Escape a text, and highlight the marks that show where it was shortened."""
    return Markup(CUT.sub(r'<span class="cut" dir="ltr">\g<0></span>', str(escape(_printable(text)))))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("raybatch.evaluation"), autoescape=True, trim_blocks=True, finalize=_printable
)
_TEMPLATES.filters |= {
    "excerpt": _excerpt,
    "with_cuts": _with_cuts,
    "label": visible_label,
    "count": "{:,}".format,
}
_TEMPLATES.globals["mark_differences"] = mark_differences


def render_html(name: str, **values: object) -> str:
    """Return the HTML fragment that the template of this name gives."""
    return _TEMPLATES.get_template(name).render(values)


def check_page_name(file: Location | None) -> None:
    """Refuse a name that does not end in .html, so that a slip cannot replace an input or an output."""
    if file and not os.fspath(file).lower().endswith((".html", ".htm")):
        raise Refused(f"The page's name must end in .html, and {file} does not.")


def write_page(file: Location, title: str, fragment: str) -> None:
    """Write a fragment as a whole HTML page."""
    page = render_html("page.html", title=title, fragment=Markup(fragment)).encode()
    with refusing(f"Cannot write {file}", OSError):
        storage.replace(*storage.locate(os.path.expanduser(file)), page)
