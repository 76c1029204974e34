"""Converts rows to a wider schema, for an output whose columns or types changed after some rows were written."""

from typing import Any

import numpy as np
import pyarrow as pa

from raybatch.column_types import fits, is_json, table, with_whole_numbers
from raybatch.inputs.arrow_rows import RowConverter


def same_type(first: pa.Field, second: pa.Field) -> bool:
    """True if two fields have one type. Unlike Arrow's own comparison, this tells JSON text from other text."""
    if first.type != second.type or is_json(first) != is_json(second):
        return False
    if pa.types.is_list(first.type):
        return same_type(first.type.value_field, second.type.value_field)
    return not pa.types.is_struct(first.type) or all(map(same_type, first.type, second.type))


def same_schema(first: pa.Schema, second: pa.Schema) -> bool:
    """True if two schemas have the same names and, by `same_type`, the same types."""
    is_identical: bool = first.equals(second, check_metadata=True)  # which is much quicker
    return is_identical or (first.names == second.names and all(map(same_type, first, second)))


def with_schema(rows: pa.Table, schema: pa.Schema, misfits: dict[int, str] | None = None) -> pa.Table:
    """Return the rows with these columns and types. A column that they lack is null.

    A value for which the schema has no place is left out, and described in `misfits` under its row's index.
    """
    if same_schema(rows.schema, schema):
        return rows
    given = {field.name: (field, column) for field, column in zip(rows.schema, rows.columns, strict=True)}
    return pa.table(
        _converted_columns(given, list(schema), len(rows), {} if misfits is None else misfits), schema=schema
    )


def _converted_columns(
    given: dict[str, tuple[pa.Field, Any]], fields: list[pa.Field], count: int, misfits: dict[int, str]
) -> list[Any]:
    for name in given.keys() - {field.name for field in fields}:
        for index in np.flatnonzero(np.asarray(given[name][1].is_valid())).tolist():
            misfits[index] = f"'{name}' is not one of the columns"
    return [
        convert_column(*given[field.name], field, misfits) if field.name in given else pa.nulls(count, field.type)
        for field in fields
    ]


def convert_column(old: pa.Field, column: Any, new: pa.Field, misfits: dict[int, str]) -> Any:
    """Return a column of the field `old` as one of the field `new`. `misfits` is as for `with_schema`."""
    if same_type(old, new):
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), new.type)
    if pa.types.is_struct(old.type) and pa.types.is_struct(new.type):
        struct = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        given = {field.name: (field, values) for field, values in zip(old.type, struct.flatten(), strict=True)}
        children = _converted_columns(given, list(new.type), len(struct), misfits)
        return pa.StructArray.from_arrays(children, fields=list(new.type), mask=struct.is_null())
    if _is_gathered(old.type) and _is_gathered(new.type):
        lists = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        values = convert_column(old.type.value_field, lists.flatten(), new.type.value_field, inner := dict[int, str]())
        parents = lists.value_parent_indices()
        misfits.update((parents[index].as_py(), cause) for index, cause in inner.items())
        offsets = np.cumsum([0, *lists.value_lengths().fill_null(0).to_numpy()])
        return pa.ListArray.from_arrays(offsets, values, new.type, mask=lists.is_null())
    # Arrow's casts would change values, as from 10 to "10" or from 10.5 to 10.
    source = pa.table([column], schema=pa.schema([old.with_name(new.name)]))
    rows = with_whole_numbers(RowConverter(source.schema).rows(source))
    for index, row in enumerate(rows):
        if not (is_json(new) or fits(row[new.name], new.type)):
            misfits[index] = f"'{new.name}' is not a {new.type} ({row.pop(new.name)!r:.80})"
    return table(rows, pa.schema([new]))[0].combine_chunks()


def _is_gathered(kind: pa.DataType) -> bool:
    """True for a list of structs, or for lists of such lists, as a step's gathered results are."""
    return pa.types.is_list(kind) and (pa.types.is_struct(kind.value_type) or _is_gathered(kind.value_type))
