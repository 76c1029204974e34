"""Scores and comparisons as HTML, for a notebook or a file. Every value is escaped, and there is no script."""

import jinja2
from markupsafe import Markup

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("raybatch.evaluation"), autoescape=True, trim_blocks=True)


def render(name: str, **values: object) -> str:
    return _TEMPLATES.get_template(name).render(values)


def whole(fragment: str) -> str:
    return render("page.html", fragment=Markup(fragment))
