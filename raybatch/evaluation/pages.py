"""Results as HTML, for a notebook or a file. Every value is escaped, and there is no script."""

import os
import re

import jinja2
from markupsafe import Markup, escape

from raybatch import storage
from raybatch.errors import Refused, refusing
from raybatch.evaluation import differences, metrics
from raybatch.excerpts import CUT, clipped
from raybatch.records import Location

_NOT_IN_HTML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def _shown(value: object, most: int = 2000) -> str:
    return clipped(metrics.as_text(value), most)


def _printable(value: object) -> object:
    """A browser would drop these, or draw nothing."""
    return _NOT_IN_HTML.sub(lambda found: differences.code_of(found[0]), value) if type(value) is str else value


def _with_cuts(text: str) -> Markup:
    return Markup(CUT.sub(r'<span class="cut" dir="ltr">\g<0></span>', str(escape(_printable(text)))))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("raybatch.evaluation"), autoescape=True, trim_blocks=True, finalize=_printable
)
_TEMPLATES.filters |= {
    "shown": _shown,
    "with_cuts": _with_cuts,
    "label": differences.as_a_label,
    "count": "{:,}".format,
}
_TEMPLATES.globals["marked"] = differences.marked


def render(name: str, **values: object) -> str:
    return _TEMPLATES.get_template(name).render(values)


def check_name(file: Location | None) -> None:
    """So that a slip cannot replace an input or an output."""
    if file and not os.fspath(file).lower().endswith((".html", ".htm")):
        raise Refused(f"The page's name must end in .html, and {file} does not.")


def write(file: Location, title: str, fragment: str) -> None:
    page = render("page.html", title=title, fragment=Markup(fragment)).encode()
    with refusing(f"Cannot write {file}", OSError):
        storage.replace(*storage.locate(os.path.expanduser(file)), page)
