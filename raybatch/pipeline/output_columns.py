"""Decides an output's columns and their types, and makes finished rows into a table with them."""

import json
from collections import defaultdict
from collections.abc import Sequence, Sized
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa

from raybatch import tasks
from raybatch.column_types import (
    Shape,
    field_of,
    fits,
    is_json,
    merge,
    representatives,
    schema_from_text,
    schema_to_text,
    shape_of_all,
    shape_of_field,
    storable,
    table,
    to_json,
    with_whole_numbers,
)
from raybatch.datatypes import Item, Row
from raybatch.errors import ANSWER_FOLLOWS
from raybatch.inputs import passthrough
from raybatch.job.fields import ELEMENT_COLUMNS
from raybatch.output.schema_widening import same_type
from raybatch.pipeline.explode import chunked_columns
from raybatch.pipeline.resolved_job import ResolvedJob, kept_columns
from raybatch.pipeline.result_names import ResultNames, ResultStruct
from raybatch.runtime.console import notice
from raybatch.tasks import VECTOR
from raybatch.tasks.step_context import CONVERSATION

_METADATA_KEY = b"raybatch.observed"


class Observed(NamedTuple):
    """What the rows so far have shown of one output column."""

    first_seen: tuple[int, int]  # the row's position, and the column's index in that row
    shape: Shape
    is_passed_on: bool  # whether each value is that of the input's column of this name
    fits_a_result: bool  # whether each value fits the type that a task's result of this name has
    length: int  # that all the values have, or -1

    def merged(self, other: "Observed") -> "Observed":
        first, second = (self, other) if self.first_seen <= other.first_seen else (other, self)
        return Observed(
            first.first_seen,
            merge(first.shape, second.shape),
            first.is_passed_on and second.is_passed_on,
            first.fits_a_result and second.fits_a_result,
            first.length if first.length == second.length else -1,
        )


Observations = dict[str, Observed]  # by column


def merged(*several: Observations) -> Observations:
    """Merge observations into one, with the columns in the order of the rows that first had them."""
    found: Observations = {}
    for each in several:
        for name, observed in each.items():
            known = found.get(name, observed)
            found[name] = known if known is observed else known.merged(observed)
    return dict(sorted(found.items(), key=lambda pair: (pair[1].first_seen, pair[0])))


def with_observations(schema: pa.Schema, observations: Observations) -> pa.Schema:
    """Return the schema with the observations as its metadata, so that they are sent and stored with it."""
    text = json.dumps(list(observations.items()), default=lambda kind: {"arrow": schema_to_text(pa.schema({"": kind}))})
    return schema.with_metadata({_METADATA_KEY: text})


def observations_of(schema: pa.Schema) -> Observations | None:
    """Return what `with_observations` put there, or None for a schema that has no such note."""
    text = (schema.metadata or {}).get(_METADATA_KEY)
    return None if text is None else _parsed(text)


@lru_cache(16)
def _parsed(text: bytes) -> Observations:
    return {name: Observed(*values) for name, values in _decoded(json.loads(text))}


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return schema_from_text(value["arrow"]).field(0).type
    return tuple(map(_decoded, value)) if isinstance(value, list) else value


_PRESENT = Observed((0, 0), "null", is_passed_on=True, fits_a_result=True, length=-1)  # which rules no type out


class OutputColumns:
    """The columns that a job adds to its input or, with postprocess, puts in the input's place.

    A `vector_size` of None is taken from the first good row, and -1 leaves it open.
    """

    def __init__(
        self, resolved: ResolvedJob, inputs: pa.Schema, vector_size: int | None = None, repeats_prefix: bool = False
    ) -> None:
        task = resolved.task
        self._inputs = inputs
        self._vector_size = vector_size
        self.has_postprocess = bool(resolved.postprocess or resolved.program)  # whose rows are the user's own
        self._maker = "program" if resolved.program else "postprocess" if resolved.postprocess else "The model"
        self.declared = resolved.declared
        chosen = kept_columns(resolved.job.columns, inputs.names)
        chunked = chunked_columns([resolved.job], inputs.names)
        if resolved.job.fan_out_path and not task.step_context:  # a processor's rows have their elements already
            elements = [name for name in ELEMENT_COLUMNS if name in inputs.names]
            others = [name for name in inputs.names if name not in chunked] if chosen is None else chosen
            chosen = list(dict.fromkeys([*others, *elements]))
        shown = inputs if chosen is None else pa.schema(map(inputs.field, chosen))
        # The input's columns that stand before the job's own. Beside postprocess, chosen ones count among its.
        replaces_rows = self.has_postprocess and not resolved.job.name
        self.kept, self._shown = (pa.schema([]), shown) if replaces_rows else (shown, pa.schema([]))
        self._kept_with_postprocess = chosen if chosen and replaces_rows else []
        taken = inputs.names if self.has_postprocess else [] if resolved.job.name else [*shown.names, *chunked]
        self.names = ResultNames(() if task.writes_lines else taken, repeats_prefix)
        self.error = self.names["error"]
        self.struct = ResultStruct(resolved.job.name, self.error, shown.names) if resolved.job.name else None
        self._conversation_field = (
            {CONVERSATION: pa.field(CONVERSATION, pa.string())}
            if task.step_context and task.step_context.is_followed
            else {}
        )
        # Whether it takes rows to know the columns.
        self.is_open = self.has_postprocess or task.sends_whole_rows or task.has_inferred_types
        self._no_results = {self.names[name]: None for name in task.columns.names}
        self._added = [*task.columns.names, *task.details_for(inputs.names, bool(resolved.preprocess))]
        self.late = [] if self.has_postprocess else task.late_columns.names
        self._added += task.ray_columns.names if task.adds_ray_columns else []
        # A column of postprocess that is named like any task's result gets that result's type.
        schemas = [each for kind in tasks.by_name().values() for each in (kind.columns, kind.details, kind.ray_columns)]
        own = (task.columns, task.details, task.late_columns)
        self._known = {field.name: field for schema in (*schemas, *own) for field in schema}
        self._results = {self.names[name]: name for name in self._known}  # by the column's name
        self._infers_types = (self.has_postprocess or task.sends_whole_rows) and self.declared is None
        # The task's own columns, whose types no row changes.
        self._fixed = {
            *self._conversation_field,
            self.error,
            *(() if self.has_postprocess else map(self.names.__getitem__, self._added)),
        }
        if not self.has_postprocess:
            self.names.announce(self._added)
        if self.struct and not self.struct.has_own_error:
            notice.warning("The input already has a column 'error', so this job's is in '%s.error'.", self.struct.name)

    @property
    def may_widen(self) -> bool:
        """True if a later row can add a column, or need a wider type."""
        return self._infers_types or bool(self.late)

    def schema(self, items: Sequence[Item], is_final: bool = False) -> pa.Schema:
        """Return the columns as far as these items show them. A final one has the late columns if none is good."""
        outputs = [item.output for item in items if item.output is not None]
        late = self.late if is_final and not outputs else []
        own = {self.names[name]: self._field(name, outputs) for name in self._added} if not self.has_postprocess else {}
        own |= {self.names[name]: self._field(name, []) for name in late}
        return self.widened(pa.schema(own.values()), self.observe(items))

    def widened(self, schema: pa.Schema, observations: Observations) -> pa.Schema:
        """Return the columns that these observations call for. The task's own keep the types that `schema` has."""
        late = [self.names[name] for name in self.late]
        shown = self.declared or [self._inferred(name, each) for name, each in observations.items() if name not in late]
        fields = {field.name: field.with_type(storable(field.type)) for field in shown}
        if self.has_postprocess:
            beside = {name: self._inputs.field(name) for name in self._kept_with_postprocess}
            fields = beside | fields if fields else {field.name: field for field in self._shown}
            fields.pop(self.error, None)
            return pa.schema([*(fields | self._conversation_field).values(), (self.error, pa.string())])
        if self.declared:
            fields = {self.names[name]: field.with_name(self.names[name]) for name, field in fields.items()}
        added = {field.name: field for field in schema if field.name in self._fixed - self._conversation_field.keys()}
        added |= {name: self._field(self._results[name], []) for name in late if name in (*observations, *schema.names)}
        added |= self._conversation_field
        return pa.schema([*added.values(), *(field for name, field in fields.items() if name not in added)])

    def observe(self, items: Sequence[Item]) -> Observations:
        """Return what these items show of the columns that are not known beforehand."""
        if not self._infers_types:
            late = (self.names[name] for name in self.late)
            return {name: _PRESENT for name in late if any(item.output and name in item.output for item in items)}
        holders: dict[str, list[Item]] = defaultdict(list)
        for item in sorted(items, key=attrgetter("position")):
            for name in item.output or ():
                holders[name].append(item)
        return merged({name: self._observed(name, some) for name, some in holders.items() if name not in self._fixed})

    def _observed(self, name: str, holders: list[Item]) -> Observed:
        outputs = [item.output or {} for item in holders]
        values = [output[name] for output in outputs]
        first_seen = holders[0].position, list(outputs[0]).index(name)
        is_passed_on = all(_same(item.row.get(name), value) for item, value in zip(holders, values, strict=True))
        fits_a_result = False
        length = -1
        if result := self._results.get(name):
            field = self._known[result]
            if field.type == VECTOR:
                lengths = {len(value) if isinstance(value, Sized) else 0 for value in values}
                length = (lengths.pop() if len(lengths) == 1 else 0) or -1
            kind = self._field(result, [], length).type
            fits_a_result = is_json(field) or all(fits(value, kind) for value in representatives(values))
        return Observed(first_seen, shape_of_all(values), is_passed_on, fits_a_result, length)

    def implied_by(self, schema: pa.Schema) -> Observations:
        """Return observations that call for these very columns, for a schema that was stored without any."""
        found = {}
        for index, field in enumerate(schema):
            if field.name not in self._fixed:
                is_passed_on = field.name in self._inputs.names and same_type(
                    field, self._inferred(field.name, _PRESENT)
                )
                length = getattr(field.type, "list_size", -1)
                as_a_result = self._inferred(field.name, _PRESENT._replace(is_passed_on=False, length=length))
                fits_a_result = same_type(field, as_a_result)
                found[field.name] = Observed((-1, index), shape_of_field(field), is_passed_on, fits_a_result, length)
        return found

    def _field(self, result: str, outputs: list[Row], length: int | None = None) -> pa.Field:
        field = self._known[result].with_name(self.names[result])
        if field.type != VECTOR:
            return field
        sizes = (len(output[field.name]) for output in outputs if output.get(field.name) is not None)
        return field.with_type(pa.list_(pa.float32(), self._vector_size or length or next(sizes, -1)))

    def _inferred(self, name: str, observed: Observed) -> pa.Field:
        if observed.is_passed_on and self._inputs.get_field_index(name) >= 0:
            field = self._inputs.field(name)  # of which more is known than these few rows show
        elif observed.fits_a_result and name in self._results:
            field = self._field(self._results[name], [], observed.length)
        else:
            field = field_of(name, observed.shape)
        return field.with_type(storable(field.type))

    def table(self, items: Sequence[Item], schema: pa.Schema, is_skipped: list[bool] | None = None) -> pa.Table:
        """Return finished rows as the output's rows: the kept input columns, and then the job's own in `schema`.

        A value that its column cannot hold fails its row, which would otherwise stop every rerun.
        """
        results = self.results(items, schema)
        misfits: dict[int, str] = {}
        kept = passthrough.kept_table(items, self.kept, misfits)
        own = table(results, schema, misfits)
        if misfits:
            for index, cause in misfits.items():
                items[index].error = items[index].error or cause
                results[index] = results[index] | {self.error: items[index].error}
            own = table(results, schema, {})
        if self.struct:
            own = self.struct.table(own, is_skipped)
        return pa.table(kept.columns + own.columns, schema=pa.schema([*self.kept, *own.schema]))

    def results(self, items: Sequence[Item], schema: pa.Schema, typed: bool = True) -> list[Row]:
        """Return each item's values for `schema`, which must cover what `observe` finds in them.

        When `typed`, an item that does not fit a declared type, or one of the task's own, becomes a failed row.
        """
        if not self.is_open:
            return [item.output or self._no_results | {self.error: item.error} for item in items]
        kinds = {field.name: None if is_json(field) or not typed else field.type for field in schema}
        nulls = dict.fromkeys(kinds)
        # Without types, the columns that other rows happen to have are nothing to a good row.
        padding = nulls if typed or self.declared or not self._infers_types else {}
        mixed = [field.name for field in schema if typed and self._is_of_mixed_types(field)]

        def holds(name: str, value: object) -> bool:
            return name in kinds and (kinds[name] is None or fits(value, kinds[name]))

        rows = []
        for item in items:
            output = item.output or {}
            is_all_inferred = self._infers_types and self._fixed.isdisjoint(output)
            for name, value in output.items() if typed and not is_all_inferred else ():
                if not ((self._infers_types and name not in self._fixed) or holds(name, value)):
                    problem = f"is not a {kinds[name]}" if name in kinds else "is not one of the output's columns"
                    returned = to_json(item.output).decode()
                    item.error = (
                        f"{self._maker} returned a row that does not "
                        f"fit: '{name}' {problem} ({value!r:.80}).{ANSWER_FOLLOWS}{returned:.20000}"
                    )
                    item.output = None
                    break
            if item.output is None:
                values = nulls | {name: value for name, value in item.row.items() if holds(name, value)}
            elif not self._kept_with_postprocess:
                values = padding | item.output
            else:
                beside = ((name, item.row.get(name)) for name in self._kept_with_postprocess)
                values = padding | {name: value for name, value in beside if holds(name, value)} | item.output
            for name in mixed:
                values[name] = with_whole_numbers(values[name])
            values[self.error] = item.error
            rows.append(values)
        return rows

    def _is_of_mixed_types(self, field: pa.Field) -> bool:
        """True for a column that is JSON only for its values, some of which may have been stored as floats before."""
        return self._infers_types and is_json(field) and not same_type(field, self._inferred(field.name, _PRESENT))


def _same(first: object, second: object) -> bool:
    """True if two values have one type and are equal, or are both NaN."""
    return type(first) is type(second) and ((first == second) is True or (first != first and second != second))
