"""Renders results as HTML, for a notebook or a file. Every value is escaped, and there is no script."""

import os
import re

import jinja2
from markupsafe import Markup, escape

from raybatch import storage
from raybatch.errors import Refused, refusing
from raybatch.evaluation import metrics
from raybatch.evaluation.differences import code_point, mark_differences, visible_label
from raybatch.excerpts import CUT, clipped
from raybatch.records import Location

_NOT_IN_HTML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def _excerpt(value: object, max_characters: int = 2000) -> str:
    return clipped(metrics.as_text(value), max_characters)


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
