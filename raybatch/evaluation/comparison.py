"""Compares two runs row by row, for `raybatch compare`. DuckDB joins them, on disk where they are large."""

import itertools
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.datatypes import Location, Row, chunked, without_nulls
from raybatch.errors import Refused
from raybatch.evaluation import metrics
from raybatch.evaluation.html_pages import check_page_name, render_html, write_page
from raybatch.evaluation.options import CompareOptions
from raybatch.evaluation.scored_rows import ScoredOutput, ScoredRow, open_scored_output
from raybatch.excerpts import shorten, shorten_around_difference
from raybatch.inputs.in_memory import Table
from raybatch.job.fields import validate_fields
from raybatch.job.fingerprint import VERSION_KEY
from raybatch.output.find_result_columns import value_at
from raybatch.request.template import find_column

log = logging.getLogger(__name__)

MAX_EXAMPLES = 200
_SHOWN_CHARACTERS = 4000
_WRITE_BATCH_BYTES = 8 << 20
_DUCKDB_CONFIG = {"memory_limit": "700MB", "threads": 2, "autoinstall_known_extensions": False}
_TEXT_COLUMNS = ("id", "answer", "error", "reference")
_RUN_SCHEMA = pa.schema(
    [("row_index", pa.int64()), *((name, pa.large_string()) for name in _TEXT_COLUMNS), ("score", pa.float64())]
)
_FIRST_DUPLICATE = """
SELECT id, min(row_index), max(row_index) FROM {} WHERE id IS NOT NULL
GROUP BY id HAVING count(*) > 1 ORDER BY 2 LIMIT 1
"""
_HASHED = """
SELECT id, row_index, score, md5_number(answer) AS answer_hash, md5_number(reference) AS reference_hash,
       error IS NOT NULL AS failed
"""
_PAIRS = f"""
CREATE TABLE pairs AS
SELECT a.row_index AS index_a, b.row_index AS index_b, a.score AS score_a, b.score AS score_b,
       a.answer_hash IS DISTINCT FROM b.answer_hash OR a.failed != b.failed AS differs,
       a.reference_hash IS DISTINCT FROM b.reference_hash AS reference_differs
FROM ({_HASHED} FROM a) a JOIN ({_HASHED} FROM b) b USING (id)
"""
_COUNTS = """
SELECT count(*), count(*) FILTER (differs),
       count(*) FILTER (score_b > score_a), count(*) FILTER (score_b < score_a),
       count(*) FILTER (reference_differs), bool_or(score_a NOT IN (0, 1) OR score_b NOT IN (0, 1))
FROM pairs
"""
_MEANS = """
SELECT avg(score_a), avg(score_b), count(*), sum(score_b - score_a), var_pop(score_b - score_a) * count(*)
FROM pairs WHERE score_b - score_a IS NOT NULL
"""
_EXAMPLES = f"""
WITH shown AS (SELECT * FROM pairs WHERE differs ORDER BY score_a = score_b, index_a LIMIT {MAX_EXAMPLES})
SELECT {", ".join(f"{side}.{name} AS {name}_{side}" for side in "ab" for name in _TEXT_COLUMNS)},
       CASE WHEN score_b > score_a THEN 'fixed' WHEN score_b < score_a THEN 'broken' ELSE 'changed' END AS verdict
FROM shown JOIN a ON a.row_index = index_a JOIN b ON b.row_index = index_b ORDER BY score_a = score_b, index_a
"""


@dataclass(frozen=True)
class Comparison:
    """How two runs differ in their answers, scores and settings.

    The fields from `fixed` on need a reference or the metric mean, and cover the rows that both runs have.
    """

    a: str
    b: str
    same: int
    changed: int
    only_a: int
    only_b: int
    differences: dict[str, list[object]] | None  # between the run records, as [a, b]; None if one has no record
    fixed: int | None = None  # wrong in a and right in b or, where the metric gives numbers, higher in b
    broken: int | None = None
    accuracy_a: float | None = None
    accuracy_b: float | None = None
    p_value: float | None = None  # of McNemar's exact test
    examples: list[Row] = field(default_factory=list, repr=False)  # up to 200 changed rows, fixed and broken first
    references_differ: int | None = None  # rows whose reference in b is not that in a
    is_mean: bool = False  # whether the metric gave numbers other than 0 and 1, or is the mean
    mean_a: float | None = None  # the same as accuracy_a. The metric mean takes the rows that have a value in both
    mean_b: float | None = None
    mean_difference: float | None = None  # b less a
    difference_interval: tuple[float, float] | None = None  # Student's for the pairs, at 95%
    pairs: int | None = None

    @property
    def _summary(self) -> list[str]:
        lines = [f"{self.same:,} same, {self.changed:,} changed, {self.only_a:,} only in A, {self.only_b:,} only in B."]
        if self.p_value is not None:
            verdict = "more than" if self.p_value < 0.05 else "no more than"
            what, form = ("The mean", ".4g") if self.is_mean else ("Accuracy", ".1%")
            lines += [
                f"{what} goes from {self.accuracy_a:{form}} to {self.accuracy_b:{form}}: "
                f"{self.fixed:,} fixed, {self.broken:,} broken.",
                f"That is {verdict} chance would give (p = {self.p_value:.2g}, McNemar's exact test).",
            ]
        if self.is_mean and self.difference_interval:  # which says more than a count of ups and downs
            low, high = self.difference_interval
            verdict = "no more than" if low <= 0 <= high else "more than"
            lines[-1] = (
                f"The paired difference is {self.mean_difference:+.4g} over {self.pairs:,} rows "
                f"(95% interval {low:+.4g} to {high:+.4g}): {verdict} chance would give."
            )
        if self.references_differ:
            lines.append(f"Warning: {self._warning}")
        return lines

    @property
    def _warning(self) -> str:
        return f"the references differ in {self.references_differ:,} row(s), and each run is scored against its own."

    def __str__(self) -> str:
        pairs = {
            name: shorten_around_difference(repr(a), repr(b), 120) for name, (a, b) in (self.differences or {}).items()
        }
        differences = [f"{name}: {a} -> {b}" for name, (a, b) in pairs.items()]
        return "\n".join([f"A: {self.a}", f"B: {self.b}", *self._summary, *differences])

    def _repr_html_(self) -> str:
        counts = {name: getattr(self, name) for name in ("same", "changed", "fixed", "broken", "only_a", "only_b")}
        bars = {name.replace("_a", " in A").replace("_b", " in B"): n for name, n in counts.items() if n is not None}
        settings = {name: _excerpts(*pair) for name, pair in (self.differences or {}).items()}
        return render_html("comparison.html", found=self, summary=self._summary, bars=bars, settings=settings)


def compare(a: Location | Table, b: Location | Table, **fields: object) -> Comparison:
    """Join two outputs or tables by id. `fields` are the flags of `raybatch compare`."""
    options = validate_fields(CompareOptions, without_nulls(fields))
    check_page_name(options.html)
    with (
        open_scored_output(a, options) as first,
        open_scored_output(b, options) as second,
        tempfile.TemporaryDirectory() as folder,
    ):
        sides = {"a": first, "b": second}
        limits = _DUCKDB_CONFIG | {"temp_directory": folder}
        with duckdb.connect(config=limits) as database:  # type: ignore[arg-type]
            database.execute("SET enable_progress_bar = false")
            rows = [_load_run(database, name, side, options.id_column, Path(folder)) for name, side in sides.items()]
            [(both, changed, *scored)] = database.execute(_PAIRS).execute(_COUNTS).fetchall()
            [(mean_a, mean_b, *difference_moments)] = database.execute(_MEANS).fetchall()
            examples = list(_examples(database))
    scores: Row = {}
    if (options.reference or options.is_mean_metric) and (difference := metrics.RunningMean(*difference_moments)).count:
        scores = dict(zip(("fixed", "broken", "references_differ", "is_mean"), scored, strict=True))
        scores |= {"accuracy_a": mean_a, "accuracy_b": mean_b, "mean_a": mean_a, "mean_b": mean_b}
        scores |= {"mean_difference": difference.value, "difference_interval": difference.interval}
        scores |= {"pairs": difference.count, "is_mean": scores["is_mean"] or options.is_mean_metric}
        scores["p_value"] = metrics.mcnemar(scores["fixed"], scores["broken"])
    counts = (both - changed, changed, rows[0] - both, rows[1] - both)
    found = Comparison(first.url, second.url, *counts, _setting_differences(first, second), examples=examples, **scores)
    if found.references_differ:
        log.warning("In %s and %s, %s", found.a, found.b, found._warning)
    if options.html:
        write_page(options.html, "raybatch compare", found._repr_html_())
    return found


def _examples(database: duckdb.DuckDBPyConnection) -> Iterator[Row]:
    """Yield the changed rows that are shown, with their texts shortened."""
    names = [column[0] for column in database.execute(_EXAMPLES).description]
    while values := database.fetchone():
        row = dict(zip(names, values, strict=True))
        for name in _TEXT_COLUMNS:
            row[f"{name}_a"], row[f"{name}_b"] = _excerpts(row[f"{name}_a"], row[f"{name}_b"])
        yield row


def _excerpts(*pair: object) -> tuple[str | None, ...]:
    """Return two values as shortened texts that still show how they differ."""
    a, b = (None if each is None else metrics.as_text(each) for each in pair)
    if a is None or b is None or a == b:
        return tuple(each and shorten(each, _SHOWN_CHARACTERS) for each in (a, b))
    return shorten_around_difference(a, b, _SHOWN_CHARACTERS)


def _load_run(
    database: duckdb.DuckDBPyConnection, name: str, answers: ScoredOutput, id_column: str | None, folder: Path
) -> int:
    """Load one run into DuckDB as the view `name`, and return its number of rows. Refuses a duplicate id."""
    usual = ("custom_id", "id") if answers.is_batch_output else ("id",)
    id_column = id_column or next((each for each in usual if find_column(each, answers.columns)), None)
    if id_column is None:
        raise Refused(f"{answers.url} has no id column. Give --id-column, one of {', '.join(answers.columns[:20])}.")
    id_columns = [id_column] if find_column(id_column, answers.columns) else id_column.split(",")
    id_paths = [answers.path(each.strip()) for each in id_columns]
    path = folder / f"{name}.parquet"

    def values(row_index: int, each: ScoredRow) -> tuple[Any, ...]:
        first, *others = (value_at(each.row, id_path) for id_path in id_paths)
        texts = ([first, *others] if others else first, each.full_answer, each.error, each.reference)
        return row_index, *[None if value is None else metrics.as_text(value) for value in texts], each.score

    rows = itertools.starmap(values, enumerate(answers))
    count = 0
    with pq.ParquetWriter(path, _RUN_SCHEMA) as writer:
        for group in chunked(rows, lambda row: 500 + sum(len(text or "") for text in row[1:-1]), _WRITE_BATCH_BYTES):
            writer.write_table(pa.table(list(zip(*group, strict=True)), schema=_RUN_SCHEMA))
            count += len(group)
    database.read_parquet(str(path)).create_view(name)
    for repeated, first, last in database.execute(_FIRST_DUPLICATE.format(name)).fetchall():
        locations = f"rows {first + 1} and {last + 1}"
        raise Refused(f"{answers.url} has a duplicate id: {repeated!r:.80} is the {id_column} of {locations}.")
    return count


def _setting_differences(a: ScoredOutput, b: ScoredOutput) -> dict[str, list[object]] | None:
    """Return the settings in which two runs differ, as [a, b], or None if one has no run record."""

    def settings_of(side: ScoredOutput) -> Row:
        assert side.plan and side.status
        last = side.status.attempts[-1] if side.status.attempts else {}
        model = side.plan.model
        steps = side.plan.steps.steps if side.plan.steps else []
        return {
            **{f"{each.name}: model": each.model for each in steps},
            **{f"{each.name}: {name}": value for each in steps for name, value in each.fingerprint.items()},
            "model": model.source,
            "model version": model.commit or model.digest,
            "input": [file.digest[:12] for file in side.plan.input.files],
            "state": side.status.state,
            "engine": last.get("engine"),
            **{name: value for name, value in side.plan.fingerprint.items() if name != VERSION_KEY},
            **{f"{name} version": version for name, version in last.get("versions", {}).items()},
        }

    if not (a.plan and b.plan):
        return None
    first, second = settings_of(a), settings_of(b)
    return {name: pair for name in first | second if (pair := [first.get(name), second.get(name)])[0] != pair[1]}
