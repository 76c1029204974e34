"""What `eval` and `compare` take."""

from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from raybatch.job.fields import Group


class Scoring(Group):
    reference: str | None = Field(None, description="The column with the right answers.")
    column: str | None = Field(None, description="The answers, as in parsed.label; by default response or label.")
    metric: str | Callable[..., object] = Field(
        "exact",
        description="exact, normalised, number (the last in the text), or a file with score(answer, reference).",
    )


class EvalOptions(Scoring):
    reference: str = Field(description="The column with the right answers.")
    by: str | None = Field(None, description="The column of the breakdown; by default the reference.")


class CompareOptions(Scoring):
    id_column: str | None = Field(
        None, description="The column that joins the runs; by default id, or a batch's custom_id."
    )
    html: Path | None = Field(None, description="Write a page with a chart and the changed answers to this file.")
