"""One set of columns for the rows of a postprocess hook, whether they are good or failed."""

from collections.abc import Sequence

import pyarrow as pa

from raybatch.column_types import field_of, fits, is_json, merge_all, shape_of
from raybatch.processor.finish import DETAIL_COLUMNS, RAY_COLUMNS, RESULT_COLUMNS
from raybatch.records import Item, Row

_KNOWN_TYPES = RESULT_COLUMNS | DETAIL_COLUMNS | RAY_COLUMNS


def infer(items: Sequence[Item], inputs: pa.Schema) -> pa.Schema | None:
    """The columns of the good rows, or None when there are none."""
    good = [(item.row, item.output) for item in items if item.output is not None]
    if not good:
        return None
    fields = []
    for name in dict.fromkeys(name for _, output in good for name in output):
        values = [output.get(name) for _, output in good]
        # For a column that is only passed on, more is known than these few rows show.
        if name in inputs.names and all(_same(row.get(name), output.get(name)) for row, output in good):
            fields.append(inputs.field(name))
        elif name in _KNOWN_TYPES and all(fits(value, _KNOWN_TYPES[name]) for value in values):
            fields.append(pa.field(name, _KNOWN_TYPES[name]))
        else:
            fields.append(field_of(name, merge_all({shape_of(value) for value in values})))
    return pa.schema(fields)


def _same(first: object, second: object) -> bool:
    return type(first) is type(second) and (first == second) is True


def with_error(schema: pa.Schema, error_column: str) -> pa.Schema:
    return pa.schema([*(field for field in schema if field.name != error_column), (error_column, pa.string())])


def rows(items: Sequence[Item], schema: pa.Schema, error_column: str, typed: bool = True) -> list[Row]:
    """Each item's output row. When `typed`, one that does not fit the schema becomes a failed row."""
    kinds = {field.name: None if is_json(field) or not typed else field.type for field in schema}

    def holds(name: str, value: object) -> bool:
        return kinds[name] is None or fits(value, kinds[name])

    made = []
    for item in items:
        for name, value in item.output.items() if typed and item.output else ():
            if name not in kinds or not holds(name, value):
                problem = f"is not a {kinds[name]}" if name in kinds else "is not one of the output's columns"
                item.output = None
                item.error = (
                    f"postprocess returned a row that does not fit: '{name}' {problem} ({value!r:.80}). "
                    "Declare output_schema to set the columns and their types."
                )
                break
        values = item.output
        if values is None:
            values = {name: value for name, value in item.row.items() if name in kinds and holds(name, value)}
        made.append(dict.fromkeys(kinds) | values | {error_column: item.error})
    return made
