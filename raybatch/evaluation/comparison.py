"""`raybatch compare`. DuckDB joins the two runs, on disk where they are large."""

import itertools
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import storage
from raybatch.errors import Refused, describe
from raybatch.evaluation import metrics, pages
from raybatch.evaluation.answers import Answers, Verdict, at
from raybatch.evaluation.options import CompareOptions
from raybatch.job import validated
from raybatch.processor.template import spelled_as
from raybatch.records import Row, without_nulls

MAX_EXAMPLES = 200
_SHOWN_CHARACTERS = 4000
_TEXTS = ("id", "answer", "error", "reference")
_SIDE = pa.schema([("place", pa.int64()), *((name, pa.large_string()) for name in _TEXTS), ("correct", pa.bool_())])
_FIRST_DUPLICATE = """
SELECT id, min(place), max(place) FROM {} WHERE id IS NOT NULL GROUP BY id HAVING count(*) > 1 ORDER BY 2 LIMIT 1
"""
_PAIRS = """
CREATE TABLE pairs AS
SELECT a.place AS in_a, b.place AS in_b, a.correct AS was_right, b.correct AS is_right,
       a.digest IS DISTINCT FROM b.digest OR a.failed != b.failed AS differs
FROM (SELECT id, place, correct, md5_number(answer) AS digest, error IS NOT NULL AS failed FROM a) a
JOIN (SELECT id, place, correct, md5_number(answer) AS digest, error IS NOT NULL AS failed FROM b) b USING (id)
"""
_COUNTS = """
SELECT count(*), count(*) FILTER (differs), count(*) FILTER (is_right AND NOT was_right),
       count(*) FILTER (was_right AND NOT is_right), count(*) FILTER (was_right), count(*) FILTER (is_right)
FROM pairs
"""
_EXAMPLES = f"""
WITH shown AS (SELECT * FROM pairs WHERE differs ORDER BY was_right = is_right, in_a LIMIT {MAX_EXAMPLES})
SELECT {", ".join(f"left({side}.{name}, {_SHOWN_CHARACTERS}) AS {name}_{side}" for side in "ab" for name in _TEXTS)},
       CASE WHEN was_right = is_right THEN 'changed' WHEN is_right THEN 'fixed' ELSE 'broken' END AS verdict
FROM shown JOIN a ON a.place = in_a JOIN b ON b.place = in_b ORDER BY was_right = is_right, in_a
"""

Output = str | os.PathLike[str]


@dataclass(frozen=True)
class Comparison:
    """The fields from `fixed` to `p_value` need a reference, and cover the rows that both runs have."""

    a: str
    b: str
    same: int
    changed: int
    only_a: int
    only_b: int
    differences: dict[str, list[Any]] | None  # between the run records, as [a, b]; None if one has no record
    fixed: int | None = None  # wrong in a, and right in b
    broken: int | None = None
    accuracy_a: float | None = None
    accuracy_b: float | None = None
    p_value: float | None = None  # of McNemar's exact test
    examples: list[Row] = field(default_factory=list, repr=False)  # up to 200 changed rows, fixed and broken first

    @property
    def _summary(self) -> list[str]:
        lines = [f"{self.same:,} same, {self.changed:,} changed, {self.only_a:,} only in A, {self.only_b:,} only in B."]
        if self.p_value is not None:
            verdict = "more than" if self.p_value < 0.05 else "no more than"
            lines += [
                f"Accuracy goes from {self.accuracy_a:.1%} to {self.accuracy_b:.1%}: "
                f"{self.fixed:,} fixed, {self.broken:,} broken.",
                f"That is {verdict} chance would give (p = {self.p_value:.2g}, McNemar's exact test).",
            ]
        return lines

    def __str__(self) -> str:
        differences = [f"{name}: {a!r:.70} -> {b!r:.70}" for name, (a, b) in (self.differences or {}).items()]
        return "\n".join([f"A: {self.a}", f"B: {self.b}", *self._summary, *differences])

    def _repr_html_(self) -> str:
        counts = {name: getattr(self, name) for name in ("same", "changed", "fixed", "broken", "only_a", "only_b")}
        bars = {name.replace("_a", " in A").replace("_b", " in B"): n for name, n in counts.items() if n is not None}
        return pages.render("comparison.html", found=self, summary=self._summary, bars=bars)


def compare(a: Output, b: Output, **fields: Any) -> Comparison:
    """Join two outputs by id. `fields` are the flags of `raybatch compare`."""
    options = validated(CompareOptions, without_nulls(fields))
    if options.html and options.html.suffix.lower() not in (".html", ".htm"):
        raise Refused(f"The page's name must end in .html, and {options.html} does not.")
    sides = {"a": Answers(a, options), "b": Answers(b, options)}
    with tempfile.TemporaryDirectory() as folder:
        limits = {
            "memory_limit": "700MB",
            "threads": 2,
            "temp_directory": folder,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=limits) as database:  # type: ignore[arg-type]
            database.execute("SET enable_progress_bar = false")
            rows = [_load(database, name, side, options.id_column, Path(folder)) for name, side in sides.items()]
            [(both, changed, fixed, broken, right_a, right_b)] = database.execute(_PAIRS).execute(_COUNTS).fetchall()
            examples = pa.table(database.sql(_EXAMPLES)).to_pylist()
    scores: Row = {}
    if options.reference and both:
        scores = {"fixed": fixed, "broken": broken, "accuracy_a": right_a / both, "accuracy_b": right_b / both}
        scores["p_value"] = metrics.mcnemar(fixed, broken)
    counts = (both - changed, changed, rows[0] - both, rows[1] - both)
    found = Comparison(
        sides["a"].url, sides["b"].url, *counts, _differences(*sides.values()), examples=examples, **scores
    )
    if options.html:
        try:
            storage.replace(
                *storage.locate(str(options.html)), pages.whole(found._repr_html_()).encode(errors="replace")
            )
        except OSError as error:
            raise Refused(f"Cannot write {options.html}: {describe(error)}") from None
    return found


def _load(database: Any, name: str, answers: Answers, id_column: str | None, folder: Path) -> int:
    id_column = id_column or next(
        (each for each in ("custom_id", "id")[not answers.is_batch_output :] if spelled_as(each, answers.columns)), None
    )
    if id_column is None:
        raise Refused(f"{answers.url} has no id column. Give --id-column, one of {', '.join(answers.columns[:20])}.")
    id_path, path = answers.path(id_column), folder / f"{name}.parquet"

    def values(place: int, each: Verdict) -> tuple[Any, ...]:
        texts = (at(each.row, id_path), each.answer, each.error, each.reference)
        return place, *[None if value is None else metrics.as_text(value) for value in texts], each.is_correct

    rows, count = itertools.starmap(values, enumerate(answers)), 0
    with pq.ParquetWriter(path, _SIDE) as writer:
        while some := list(itertools.islice(rows, 5000)):
            writer.write_table(pa.table(list(zip(*some, strict=True)), schema=_SIDE))
            count += len(some)
    database.read_parquet(str(path)).create_view(name)
    for repeated, first, last in database.execute(_FIRST_DUPLICATE.format(name)).fetchall():
        raise Refused(
            f"{answers.url} has a duplicate id: {repeated!r:.80} is the {id_column} of rows {first + 1} and {last + 1}."
        )
    return count


def _differences(a: Answers, b: Answers) -> dict[str, list[Any]] | None:
    def facts(side: Answers) -> Row:
        assert side.plan and side.status
        last = side.status.attempts[-1] if side.status.attempts else {}
        model = side.plan["model"]
        return {
            "model": model["source"],
            "model version": model["commit"] or model["digest"],
            "input": [file["digest"][:12] for file in side.plan["input"]["files"]],
            "state": side.status.state,
            "engine": last.get("engine"),
            **side.plan["fingerprint"],
            **{f"{name} version": version for name, version in last.get("versions", {}).items()},
        }

    if not (a.plan and b.plan):
        return None
    first, second = facts(a), facts(b)
    return {name: pair for name in first | second if (pair := [first.get(name), second.get(name)])[0] != pair[1]}
