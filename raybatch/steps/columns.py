"""The output columns of a job of steps: the input's, each step's elements and results, and one error."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.column_types import field_of, shape_of_all, storable, table
from raybatch.datatypes import Item, Row
from raybatch.inputs import passthrough
from raybatch.job.fields import ELEMENT_COLUMNS, ITEM
from raybatch.pipeline.explode import chunked_columns
from raybatch.pipeline.output_columns import Observations, Observed, merged
from raybatch.pipeline.result_names import ERROR, ResultNames
from raybatch.steps.added_columns import RESULTS
from raybatch.steps.step import Step, in_lists
from raybatch.tasks import VECTOR
from raybatch.tasks.step_context import CONVERSATION

_MAX_COPIED_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 20
# The names of observations that are not of a step's fields. Stored schemas hold them.
_ELEMENTS = "#elements"
_VECTORS = "#vectors"

Indices = NDArray[np.int64]


class StepColumns:
    """Takes the place of OutputColumns. The `output` of each item holds the cells of its branch (walk.py).

    A value that several output rows share is converted once.
    """

    is_open = has_postprocess = False
    declared = struct = None
    late = ()

    def __init__(self, steps: Sequence[Step], inputs: pa.Schema) -> None:
        self._steps = steps
        self._added = steps[-1].output_columns
        self.kept = pa.schema(map(inputs.field, steps[0].output_inputs or ()))
        self.names = ResultNames([*self.kept.names, *chunked_columns((step.job for step in steps), inputs.names)])
        self._error = self.names[ERROR]
        if steps[0].name:
            self.names.announce([ERROR])
        open_steps = {step.name for step in steps if step.has_open_columns}
        self._infers_elements = {step.index for step in steps if step.for_each and step.for_each.column in open_steps}
        self._has_vectors = {step.index for step in steps if VECTOR in step.columns.schema([]).types}
        self.may_widen = bool(self._has_vectors) or any(step.columns.may_widen for step in steps)

    def schema(self, items: Sequence[Item], is_final: bool = False) -> pa.Schema:
        return self.widened(pa.schema([]), self.observe(items))

    def observe(self, items: Sequence[Item]) -> Observations:
        """Return what these rows show of each step's fields, under the step's index and the field's name."""
        found: Observations = {}
        for step in self._steps:
            own: Observations = {}
            if step.columns.may_widen:
                own |= step.columns.observe(self._results_in(items, step))
            if step.index in self._has_vectors and (length := _vector_length(step, self._results_in(items, step))):
                own[_VECTORS] = Observed((0, 0), "null", False, True, length)
            if step.index in self._infers_elements and (elements := _cells(items, ~step.index)[0]):
                own[_ELEMENTS] = Observed((0, 0), shape_of_all([each for each, *_ in elements]), False, False, -1)
            found |= {f"{step.index} {name}": each for name, each in own.items()}
        return merged(found)

    def _results_in(self, items: Sequence[Item], step: Step) -> list[Item]:
        """Return the distinct results that these rows have of a step."""
        cells, _ = _cells(items, step.index)
        for _ in range(self._added[step.name].depth):
            cells, _, _ = _flattened(cells)
        return cells

    def implied_by(self, schema: pa.Schema) -> Observations:
        """Return nothing: the schema of a job of steps is always stored with its observations."""
        return {}

    def widened(self, schema: pa.Schema, observations: Observations) -> pa.Schema:
        """Return the columns that these observations call for."""
        fields = []
        for name, (index, kind, depth) in self._added.items():
            step = self._steps[index]
            prefix = f"{index} "
            own = {key.removeprefix(prefix): each for key, each in observations.items() if key.startswith(prefix)}
            elements = own.pop(_ELEMENTS, None)
            vectors = own.pop(_VECTORS, None)
            if kind != RESULTS:
                field = (
                    field_of(name, elements.shape)
                    if elements and kind == ITEM
                    else step.element_field(kind).with_name(name)
                )
                fields.append(field.with_type(storable(field.type)))
                continue
            results = [
                each.with_type(pa.list_(pa.float32(), vectors.length)) if vectors and each.type == VECTOR else each
                for each in step.columns.widened(step.columns.schema([]), own)
                if each.name != CONVERSATION
            ]
            fields += [pa.field(name, in_lists(step.struct_of(pa.schema(results)), depth))] if name else results
        return pa.schema(fields if "" in self._added else [*fields, (self._error, pa.string())])

    def _fields_of(self, step: Step, schema: pa.Schema) -> pa.Schema:
        """Return the fields that a step's results have in `schema`, under the names that its own items use."""
        if not step.name:
            return pa.schema(each for each in schema if each.name not in self._added)
        struct = schema.field(step.name).type
        while pa.types.is_list(struct):
            struct = struct.value_type
        return pa.schema(each.with_name(step.columns.error) if each.name == ERROR else each for each in struct)

    def table(self, items: Sequence[Item], schema: pa.Schema) -> pa.Table:
        """Return output rows as a table. A value that its column cannot hold fails its rows."""
        roots, of_roots = _distinct(items, np.array([item.position for item in items], np.int64))
        kept = passthrough.kept_table(roots, self.kept, misfits := dict[int, str]())
        _fail(items, of_roots, misfits)
        columns = [_repeated(each.combine_chunks(), of_roots) for each in kept.columns]
        made: dict[str, Any] = {}
        for name, (index, kind, _) in self._added.items():
            step = self._steps[index]
            cells, indices = _cells(items, index if kind == RESULTS else ~index)
            misfits = {}
            if kind != RESULTS:
                slot = ELEMENT_COLUMNS.index(kind)
                values = table([{name: each[slot]} for each in cells], pa.schema([schema.field(name)]), misfits)
            elif name:
                array = self._results_array(
                    step, cells, schema.field(name).type, self._fields_of(step, schema), misfits
                )
                values = pa.table({name: array})
            else:
                values = self._results_table(step, cells, self._fields_of(step, schema))
                misfits = {number: cell.error for number, cell in enumerate(cells) if cell.error}
            _fail(items, indices, {number: step.with_name(error) for number, error in misfits.items()})
            for column, each in zip(values.column_names, values.columns, strict=True):
                made[column] = _repeated(each.chunk(0) if each.num_chunks == 1 else each.combine_chunks(), indices)
        made[self._error] = pa.array([item.error for item in items], pa.string())
        return pa.table([*columns, *map(made.__getitem__, schema.names)], schema=pa.schema([*self.kept, *schema]))

    def _results_array(
        self, step: Step, cells: list[Any], kind: pa.DataType, fields: pa.Schema, errors: dict[int, str]
    ) -> pa.Array:
        """Return a named step's results, or gathered lists of them. `errors` gets those of the cells, by index."""
        if not pa.types.is_list(kind):
            columns = self._results_table(step, cells, fields).columns
            errors.update((number, cell.error) for number, cell in enumerate(cells) if cell.error)
            return pa.StructArray.from_arrays([each.combine_chunks() for each in columns], fields=list(kind))
        inner, indices, offsets = _flattened(cells)
        values = self._results_array(step, inner, kind.value_type, fields, inner_errors := dict[int, str]())
        for place in np.flatnonzero(np.isin(indices, list(inner_errors))).tolist():
            errors.setdefault(int(offsets.searchsorted(place, side="right")) - 1, inner_errors[int(indices[place])])
        return pa.ListArray.from_arrays(offsets, values.take(pa.array(indices, mask=indices < 0)), kind)

    def _results_table(self, step: Step, cells: list[Item], fields: pa.Schema) -> pa.Table:
        results = step.columns.results(cells, fields)
        values = table(results, fields, misfits := dict[int, str]())
        for number, cause in misfits.items():
            cells[number].error = cells[number].error or cause
            results[number] = results[number] | {step.columns.error: cells[number].error}
        return table(results, fields, {}) if misfits else values

    def results(self, items: Sequence[Item], schema: pa.Schema, typed: bool = True) -> list[Row]:
        """Return each output row's added columns, for a line of JSON."""
        rows: list[Row] = [{} for _ in items]
        for name, (index, kind, depth) in self._added.items():
            step = self._steps[index]
            cells, indices = _cells(items, index if kind == RESULTS else ~index)
            values: list[Row]
            nothing = {name: None}
            if kind != RESULTS:
                values = [{name: each[ELEMENT_COLUMNS.index(kind)]} for each in cells]
            elif name:
                values = [{name: each} for each in _plain_results(step, cells, self._fields_of(step, schema), depth)]
            else:
                fields = self._fields_of(step, schema)
                values = step.columns.results(cells, fields, typed=False)
                nothing = dict.fromkeys(fields.names)
            values.append(nothing)
            for row, number in zip(rows, indices.tolist(), strict=True):
                row.update(values[number])
        for row, item in zip(rows, items, strict=True):
            row[self._error] = item.error
        return rows


def _plain_results(step: Step, cells: list[Any], fields: pa.Schema, depth: int) -> list[Any]:
    """Return a named step's results as Python values, or the lists of them that are nested so deeply."""
    if not depth:
        return [_with_plain_error(step, each) for each in step.columns.results(cells, fields, typed=False)]
    inner, indices, offsets = _flattened(cells)
    values = [*_plain_results(step, inner, fields, depth - 1), None]
    return [[values[index] for index in indices[start:stop].tolist()] for start, stop in pairwise(offsets)]


def _with_plain_error(step: Step, results: Row) -> Row:
    """Return a step's results with their error under its usual name, which an input column may have taken."""
    if (error := step.columns.error) == ERROR:
        return results
    return {name: value for name, value in results.items() if name != error} | {ERROR: results[error]}


def _vector_length(step: Step, cells: list[Item]) -> int:
    """Return the length of these results' embeddings: 0 if they have none, and -1 if they differ."""
    names = [each.name for each in step.columns.schema([]) if each.type == VECTOR]
    lengths = {len(cell.output[name]) for cell in cells if cell.output for name in names if name in cell.output}
    return -1 if len(lengths) > 1 else next(iter(lengths), 0)


def _cells(items: Sequence[Item], key: int) -> tuple[list[Any], Indices]:
    """Return the distinct cells that these output rows have under a key, and each row's index among them, or -1."""
    return _distinct_cells([item.output.get(key) for item in items])  # type: ignore[union-attr,call-overload]


def _flattened(lists: list[list[Any]]) -> tuple[list[Any], Indices, Indices]:
    """Return the distinct cells within gathered lists, each entry's index among them or -1, and the lists' offsets."""
    return *_distinct_cells([cell for each in lists for cell in each]), np.cumsum([0, *map(len, lists)])


def _distinct_cells(cells: list[Any]) -> tuple[list[Any], Indices]:
    identities = np.fromiter(map(id, cells), np.int64, len(cells))
    return _distinct(cells, np.where(identities == id(None), -1, identities))


def _distinct(values: Sequence[Any], identities: Indices) -> tuple[list[Any], Indices]:
    """Return one value for each identity, and each value's index among those. Equal identities are neighbours.

    The identity -1 stands for no value, and gets the index -1.
    """
    is_there = identities >= 0
    is_first = is_there & (np.diff(identities, prepend=-1) != 0)
    firsts = list(values) if is_first.all() else [values[index] for index in np.flatnonzero(is_first).tolist()]
    return firsts, np.where(is_there, is_first.cumsum() - 1, -1)


def _fail(items: Sequence[Item], indices: Indices, errors: dict[int, str]) -> None:
    """Give the rows whose index has an error that error, unless they have one."""
    for row in np.flatnonzero(np.isin(indices, list(errors))).tolist() if errors else ():
        items[row].error = items[row].error or errors[int(indices[row])]


def _repeated(values: pa.Array, indices: Indices) -> pa.Array | pa.ChunkedArray:
    """Return the values at these indices, and null for -1.

    Where copies would be large, the result is made of chunks that share their memory.
    """
    if len(values) == len(indices):
        return values

    def take(some: Indices) -> pa.Array:
        return values.take(pa.array(some, mask=some < 0))

    if values.nbytes * np.bincount(indices[indices >= 0]).max(initial=0) <= _MAX_COPIED_BYTES:
        return take(indices)
    runs = [(index, len(list(run))) for index, run in groupby(indices.tolist())]
    chunks = []
    for is_large, some in groupby(
        runs, lambda run: run[0] >= 0 and run[1] * values[run[0] :][:1].nbytes > _BLOCK_BYTES
    ):
        if not is_large:
            chunks.append(take(np.repeat(*np.array(list(some)).T)))
        for index, count in some if is_large else ():
            block = take(np.full(max(1, _BLOCK_BYTES // values.slice(index, 1).nbytes), index))
            chunks += [block.slice(0, count - start) for start in range(0, count, len(block))]
    return pa.chunked_array(chunks, values.type)
