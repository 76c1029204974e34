"""The report of a project's checks, and the exceptions by which a check gives its outcome."""

import html
from collections.abc import Callable
from dataclasses import dataclass, field

from raybatch.errors import RaybatchError
from raybatch.remote.kube.api import Forbidden
from raybatch.remote.kube.causes import remedy_for
from raybatch.runtime.credentials import scrub


@dataclass
class Finding:
    """The outcome of one check."""

    name: str
    outcome: str  # passed, warning, failed or skipped
    detail: str
    remedy: str | None = None


@dataclass(repr=False)
class ProjectReport:
    """The outcomes of a project's checks. It holds no secret, so that it can be sent to an administrator."""

    namespace: str
    steps: list[Finding] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return int(any(step.outcome == "failed" for step in self.steps))

    def __repr__(self) -> str:
        lines = [f"A cluster for one job, in {self.namespace}", ""]
        for step in self.steps:
            lines.append(f"{step.outcome:<8}{step.name:<10}{step.detail}")
            lines += [" " * 18 + step.remedy] if step.remedy else []
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'


class Failed(Exception):
    """A check has found what would stop the job."""

    outcome = "failed"

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


class Warned(Failed):
    """A check has found what may stop or delay the job."""

    outcome = "warning"


class Skipped(Failed):
    """A check could not be made."""

    outcome = "skipped"


def taken(name: str, step: Callable[[], str]) -> Finding:
    """Run one check, which returns what it saw or raises, and return its finding."""
    try:
        return Finding(name, "passed", step())
    except Forbidden as error:  # the step on rights has named those that a job needs
        return Finding(name, "skipped", str(error))
    except Failed as error:
        return Finding(name, error.outcome, scrub(str(error)), error.remedy or remedy_for(str(error)) or None)
    except RaybatchError as error:
        return Finding(name, "failed", scrub(str(error)), remedy_for(str(error)) or None)
