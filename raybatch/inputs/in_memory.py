"""Converts tables in memory (pandas, Polars, Arrow, Hugging Face, lists) to Arrow, and results back to their kind."""

import base64
import io
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import column_types
from raybatch.datatypes import Fields, Row
from raybatch.errors import NoRows, Refused, RowError, refusing
from raybatch.inputs.arrow_rows import items_of
from raybatch.inputs.files import hashes_of
from raybatch.inputs.formats import Offsets
from raybatch.inputs.huggingface import FeatureDecoder

Table = Any  # one of KINDS
_FOLDER_PREFIX = "raybatch-table-"
_GROUP_ROWS = 10_000
_GROUP_BYTES = 64 << 20


@dataclass(frozen=True)
class TableAdapter:
    """The conversions for one library's tables."""

    as_arrow: Callable[[Table], pa.Table]
    # Returns these rows and columns of the table as they are, followed by the results' columns.
    with_results: Callable[[Table, Offsets, list[str], pa.Table], Table]
    # Converts as earlier releases did, for the runs that they began.
    as_arrow_before: Callable[[Table], pa.Table] | None = None


def _column_of(name: str, given: Sequence[object]) -> tuple[pa.Field, pa.ChunkedArray]:
    """Return Python values as a column, typed as in a file of JSON lines, except that 1 beside 1.5 stays 1."""
    values = list(map(_plain, given))
    try:
        shapes = dict.fromkeys(map(column_types.shape_of, values))  # in order, so that the bytes are the same each time
    except RowError as error:
        raise Refused(f"Cannot read the table's column '{name}': {error}.") from None
    except pa.ArrowException:
        shapes = {"json": None}
    field = column_types.field_of(name, "json" if {"int", "float"} <= shapes.keys() else column_types.merge_all(shapes))
    if all(isinstance(value, Decimal | None) for value in values):  # each of which has a type of its own
        field = pa.field(name, pa.infer_type(values))
    if column_types.is_json(field):
        values = [_plain(value, is_for_json=True) for value in values]
    return field, column_types.table([{name: value} for value in values], pa.schema([field]))[0]


def _plain(value: Any, is_for_json: bool = False) -> object:
    """Return a value without the types of NumPy, pandas and PIL. A missing value becomes None."""
    if isinstance(value, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = _of_numpy(value)
    elif type(value).__module__.startswith("PIL."):
        value.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        value = buffer.getvalue()
    if isinstance(value, dict):
        return {key: _plain(inner, is_for_json) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, is_for_json) for inner in value]
    if is_for_json and isinstance(value, bytes):  # so that an image stays one
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    is_missing = (isinstance(value, float) and value != value) or type(value).__name__ in ("NaTType", "NAType")
    return None if is_missing else value


def _of_numpy(value: Any) -> object:
    """Return a NumPy value as a Python one. NumPy's own `tolist` gives a time in nanoseconds as an integer."""
    if value.dtype.kind not in "Mm" or np.datetime_data(value.dtype)[0] != "ns":
        return value.tolist()
    return list(map(_of_numpy, value)) if value.ndim else pa.array(value.reshape(1))[0].as_py()


def _of_columns(columns: list[tuple[pa.Field, pa.ChunkedArray]]) -> pa.Table:
    return pa.table([values for _, values in columns], schema=pa.schema(field for field, _ in columns))


def _rows_as_arrow(rows: list[Row]) -> pa.Table:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise Refused(f"A list must hold dicts, and its element {index} is of type {type(row).__name__}.")
    names = dict.fromkeys(name for row in rows for name in row)
    return _of_columns([_column_of(str(name), [row.get(name) for row in rows]) for name in names])


def _rows_with(rows: list[Row], selected: Offsets, kept: list[str], results: pa.Table) -> list[Row]:
    names = set(kept)
    own = ({name: value for name, value in rows[index].items() if str(name) in names} for index in selected.tolist())
    return [row | item.row for row, item in zip(own, items_of(results), strict=True)]


def _pandas_as_arrow(frame: Any) -> pa.Table:
    """Convert a DataFrame. The levels of a named index come first, and one without a name of its own is `level_N`."""
    import pandas

    index = frame.index
    result = _pandas_columns(frame, keeps_arrays=True)
    for level in reversed(range(index.nlevels)) if any(name is not None for name in index.names) else ():
        name = f"level_{level}" if index.names[level] is None else str(index.names[level])
        values = _pandas_columns(pandas.DataFrame({name: index.get_level_values(level)}))
        if name not in result.column_names:
            result = _with_first(values.field(0), values[0], result)
        elif not result.select([result.column_names.index(name)]).equals(values):  # or set_index has kept its column
            result = _with_first(values.field(0).with_name(f"level_{level}"), values[0], result)
    return result


def _with_first(field: pa.Field, values: pa.ChunkedArray, rows: pa.Table) -> pa.Table:
    return _of_columns([(field, values), *zip(rows.schema, rows.columns, strict=True)])


def _are_typed_arrays(series: Any) -> bool:
    """Return whether a column holds lists of one type, as pandas holds Arrow's."""
    kinds = {value.dtype if getattr(value, "ndim", 0) == 1 else object for value in series if value is not None}
    return len(kinds) == 1 and getattr(kinds.pop(), "kind", "O") in "biufMm"


def _pandas_columns(frame: Any, keeps_arrays: bool = False) -> pa.Table:
    """Convert a DataFrame's columns.

    Arrow's own conversion would give the dicts of a column each other's keys, and refuse one of mixed types.
    """

    def column(name: str, series: Any) -> tuple[pa.Field, pa.ChunkedArray]:
        with suppress(pa.ArrowException):
            if series.dtype != object or (keeps_arrays and _are_typed_arrays(series)):
                values = pa.array(series, from_pandas=True)
                if "extension<pandas" not in str(values.type):  # a period or an interval, which reads best as text
                    return pa.field(name, values.type), values
                series = series.astype(object).map(str, na_action="ignore")
        return _column_of(name, series.tolist())

    return _of_columns([column(str(name), series) for name, series in frame.items()])


def _pandas_with(frame: Any, selected: Offsets, kept: list[str], results: pa.Table) -> Any:
    import pandas

    indexes = {str(name): index for index, name in enumerate(frame.columns)}
    result = frame.iloc[
        selected, [indexes[name] for name in kept if name in indexes]
    ].copy()  # the others are its index
    for field in results.schema:
        column = results.select([field.name])
        if column_types.is_json(field) or (
            pa.types.is_nested(field.type) and not pa.types.is_fixed_size_list(field.type)
        ):
            series = pandas.Series([item.row[field.name] for item in items_of(column)], dtype=object)
        else:
            has_gaps = pa.types.is_integer(field.type) and column[0].null_count  # which would make floats of them
            series = column[0].to_pandas(types_mapper=pandas.ArrowDtype if has_gaps else None)
        result[field.name] = series.set_axis(result.index)
    return result


def _arrow_with(rows: pa.Table, selected: Offsets, kept: list[str], results: pa.Table) -> pa.Table:
    own = rows.select(kept)
    if kept and not np.array_equal(selected, np.arange(len(rows))):
        own = own.cast(pa.schema(each.with_type(column_types.storable(each.type)) for each in own.schema))
        batches = []
        start = 0
        for batch in own.to_batches():  # the table's own take would join its chunks, and fail past 2 GB
            low, high = selected.searchsorted([start, start + len(batch)])
            batches.append(batch.take(selected[low:high] - start))
            start += len(batch)
        own = pa.Table.from_batches(batches, own.schema)
    return pa.table([*own.columns, *results.columns], schema=pa.schema([*own.schema, *results.schema]))


def _polars_as_arrow(frame: Any) -> pa.Table:
    def column(series: Any) -> tuple[pa.Field, pa.ChunkedArray]:
        if series.dtype.is_object():
            return _column_of(series.name, series.to_list())
        return pa.field(series.name, (values := series.to_arrow()).type), values

    return _of_columns(list(map(column, frame.get_columns())))


def _polars_with(frame: Any, selected: Offsets, kept: list[str], results: pa.Table) -> Any:
    import polars

    return polars.DataFrame(
        [*(frame[name].gather(selected) for name in kept), *polars.DataFrame(results).get_columns()]
    )


def _dataset_as_arrow(dataset: Any) -> pa.Table:
    """Return what the dataset's saved copy is read as, in which a class label is its name."""
    rows = _dataset_as_stored(dataset).replace_schema_metadata(dataset.features.arrow_schema.metadata)
    return FeatureDecoder.for_dataset(rows.schema)(rows)


def _dataset_as_stored(dataset: Any) -> pa.Table:
    return dataset.with_format("arrow")[:]


def _dataset_with(dataset: Any, selected: Offsets, kept: list[str], results: pa.Table) -> Any:
    import datasets

    features = {name: dataset.features[name] for name in kept} | datasets.Features.from_arrow_schema(results.schema)
    info = datasets.DatasetInfo(features=datasets.Features(features))
    return datasets.Dataset(_arrow_with(_dataset_as_stored(dataset), selected, kept, results), info, dataset.split)


ADAPTERS = {
    ("builtins", "list"): TableAdapter(_rows_as_arrow, _rows_with),
    ("pyarrow", "Table"): TableAdapter(lambda rows: rows, _arrow_with),
    ("pandas", "DataFrame"): TableAdapter(_pandas_as_arrow, _pandas_with, _pandas_columns),
    ("polars", "DataFrame"): TableAdapter(_polars_as_arrow, _polars_with),
    ("datasets", "Dataset"): TableAdapter(_dataset_as_arrow, _dataset_with, _dataset_as_stored),
}


def adapter_for(rows: Table) -> TableAdapter:
    """Return the conversions for a table. It imports no library, since whoever has such a table has done so."""
    for (module, name), kind in ADAPTERS.items():
        if module in sys.modules and isinstance(rows, getattr(sys.modules[module], name, ())):
            return kind
    raise Refused(
        "A table is a pandas or Polars DataFrame, an Arrow table, a Hugging Face Dataset or a list of dicts, "
        f"and this is of type {type(rows).__name__}."
    )


@contextmanager
def with_a_file_for_input(
    fields: Fields, stored_digest: Callable[[Fields], str | None] | None = None
) -> Iterator[Fields]:
    """Give a job's fields, with a temporary Parquet file in the place of a table in memory.

    The same table gives the same bytes, and so can resume. `stored_digest` returns the hash of the file with which the
    job's stored run began, if it has one.
    """
    given = fields.get("input")
    if given is None or isinstance(given, str | os.PathLike):
        yield fields
        return
    kind = adapter_for(given)
    with tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX) as folder:
        with refusing("Cannot read the table"):
            rows = kind.as_arrow(given)
            if not (rows.num_rows and rows.num_columns) and not fields.get("allow_empty"):
                raise NoRows("The input has no rows: the table is empty.")
            _write(rows, path := f"{folder}/table.parquet")
            if (
                kind.as_arrow_before
                and stored_digest
                and (digest := stored_digest(fields)) not in (None, hashes_of(path)[0])
            ):
                _write(kind.as_arrow_before(given), earlier := f"{folder}/earlier.parquet")
                if hashes_of(earlier)[0] == digest:
                    os.replace(earlier, path)
        yield fields | {"input": path}


def is_from_memory(url: str) -> bool:
    """Return whether `with_a_file_for_input` has made this file."""
    return os.path.dirname(url).startswith(os.path.join(tempfile.gettempdir(), _FOLDER_PREFIX))


def _write(rows: pa.Table, path: str) -> None:
    for name, count in Counter(rows.column_names).most_common(1):
        if count > 1:
            raise Refused(f"The table has two columns named '{name}'.")
    step = max(1, min(_GROUP_ROWS, _GROUP_BYTES >> (rows.nbytes // max(1, len(rows))).bit_length()))
    with pq.ParquetWriter(path, rows.schema.remove_metadata()) as file:
        for start in range(0, len(rows), step):
            file.write_table(rows[start : start + step].combine_chunks())
