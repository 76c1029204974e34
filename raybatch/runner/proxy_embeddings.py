"""The embeddings behind a cascade's proxy: those of a run of `proxy_model`, or those in `proxy_column`."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from raybatch import storage
from raybatch.datatypes import chunked, size_of_item, without_nulls
from raybatch.errors import Refused
from raybatch.inputs import source as inputs
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import Split
from raybatch.inputs.passthrough import Projection
from raybatch.job.fields import Job, validate_fields
from raybatch.job.resources import gpu_demand
from raybatch.output import positions
from raybatch.output.find_result_columns import value_at
from raybatch.output.part_log import PartLog
from raybatch.output.positions import Positions
from raybatch.pipeline.resolved_job import ResolvedJob, proxy_path, resolve_job
from raybatch.runner.plan import Plan
from raybatch.tasks import VECTOR
from raybatch.tasks.proxy_texts import ProxyTexts

_CHUNK_ROWS = 10_000
_CHUNK_BYTES = 32 << 20
_FEW_READERS = 8  # for which Ray's workers would take longer to import scikit-learn than to read

_Value = TypeVar("_Value")
_Matrix = NDArray[np.float32]
_Reader = Callable[[], Iterable[tuple[Positions, pa.Array]]]  # yields chunks of rows, each row with a list of numbers
InTasks = Callable[[list[Callable[[], Any]]], Iterable[Any]]


@dataclass(frozen=True, kw_only=True)
class _EmbeddingJob(ResolvedJob):
    """Embeds the very rows that another run has selected."""

    source: inputs.Source

    def scan(self, files: list[InputFile], run: inputs.ScanRunner = inputs.in_threads) -> inputs.Source:
        return self.source


def embedding_job(plan: Plan, output: str) -> ResolvedJob:
    """Return the job that embeds a run's rows. It has that run's GPUs, unless a loaded model holds them."""
    job = plan.resolved.job
    gpus = job.gpus_per_replica and min(1, job.gpus_per_replica)
    replicas = job.concurrency * max(1, math.ceil(gpu_demand(job, job.engine_settings, has_gpus=True).gpus_each))
    given = {
        "input": plan.source.files[0].url,  # in the place of a glob, which might match this job's own output
        "output": output,
        "model": job.proxy_model,
        "engine": "transformers",  # which starts in a fraction of vLLM's time
        "concurrency": 1 if job.endpoint else replicas,
        "gpus_per_replica": 0 if plan.resolved.loaded and not job.endpoint else gpus,
        "cache": job.cache or "",
        "verbose": job.verbose,
        "gpu_hour_price": job.gpu_hour_price and job.gpu_hour_price * (replicas if job.endpoint else 1),
        "max_cost": None if job.gpu_hour_price is None else job.max_cost,
        "max_error_rate": 1,  # a row without an embedding is left to the model
        "columns": [],
    }
    resolved = resolve_job(validate_fields(Job, without_nulls(given) | ProxyTexts.JOB_FIELDS), ProxyTexts)
    assert isinstance(resolved.task, ProxyTexts)
    resolved.task.labelling = plan.resolved.task
    hook = plan.resolved.preprocess
    return _EmbeddingJob(resolved.job, resolved.task, None, hook, None, None, is_subset=True, source=plan.source)


class StoredEmbeddings:
    """Reads embeddings chunk by chunk. A vector of another length, or with a number that is not finite, is none."""

    def __init__(self, readers: list[_Reader], in_tasks: InTasks, equal_means_same_request: bool) -> None:
        self._readers = readers
        self._in_tasks = in_tasks
        self.equal_means_same_request = equal_means_same_request
        lengths = (pc.list_value_length(vectors) for reader in readers for _, vectors in reader())
        usual = (pc.mode(each.filter(pc.greater(each, 0))) for each in lengths)
        self.dimensions: int = next((each[0]["mode"].as_py() for each in usual if len(each)), 0)

    def map(
        self, function: Callable[[_Matrix], _Value], wanted: Positions | None = None
    ) -> Iterator[tuple[Positions, _Value]]:
        """Yield chunks of the wanted rows, or of all: their positions, and `function` of their embeddings."""
        calls: list[Callable[[], Any]] = [
            partial(_mapped, reader, self.dimensions, function, wanted) for reader in self._readers
        ]
        for chunks in self._in_tasks(calls) if len(calls) > _FEW_READERS else (call() for call in calls):
            yield from chunks


def _mapped(
    reader: _Reader, dimensions: int, function: Callable[[_Matrix], _Value], wanted: Positions | None
) -> list[tuple[Positions, _Value]]:
    results = []
    for rows, vectors in reader():
        is_used = pc.list_value_length(vectors).fill_null(0).to_numpy() == dimensions
        if wanted is not None:
            is_used &= np.isin(rows, wanted)
        numbers = pc.list_flatten(vectors.filter(is_used)).to_numpy(zero_copy_only=False)
        matrix = numbers.astype(np.float32, copy=False).reshape(-1, dimensions)
        if (is_finite := np.isfinite(matrix).all(axis=1)).any():
            results.append((rows[is_used][is_finite], function(matrix[is_finite])))
    return results


def readers_of_a_run(parts: PartLog) -> list[_Reader]:
    """Return a reader for each part of a finished run of the task embed."""
    fs = parts.folder.fs
    return [partial(_read_part, fs, parts.path(number), part.positions) for number, part in parts.parts.items()]


def _read_part(fs: Any, path: str, encoded: str) -> Iterator[tuple[Positions, pa.Array]]:
    table = pq.read_table(pa.BufferReader(storage.read(fs, path)), columns=["embedding"])
    yield positions.decode(encoded), table.column(0)


def in_a_column(source: inputs.Source, name: str, in_tasks: InTasks, merges_repeats: bool = False) -> StoredEmbeddings:
    """Return the embeddings that the input holds, or refuse a column that holds none."""
    path = proxy_path(name, source.schema.names)
    readers: list[_Reader] = [partial(_read_column, source.files[each.file], each, path) for each in source.splits]
    if not (embeddings := StoredEmbeddings(readers, in_tasks, merges_repeats)).dimensions:
        raise Refused(f"proxy_column must hold a list of numbers for each row, and no row has one in '{name}'.")
    return embeddings


def _read_column(file: InputFile, split: Split, path: list[str]) -> Iterator[tuple[Positions, pa.Array]]:
    """Yield a split's vectors. They stay in Arrow where the file has them as lists of floats."""
    start = split.position
    tables = inputs.read_columns(file, [split], path[:1], _CHUNK_ROWS, _CHUNK_BYTES) if file.kind.read_columns else ()
    for table in tables:
        if (vectors := _floats_at(table, path)) is None:
            break
        yield start + np.arange(len(table)), vectors
        start += len(table)
    if start == split.position:
        items = inputs.read(file, split, Projection(frozenset({path[0].casefold()}), pa.schema([])))
        for chunk in chunked(items, size_of_item, _CHUNK_BYTES, _CHUNK_ROWS):
            vectors = pa.array([_vector_in(value_at(item.row, path)) for item in chunk], VECTOR)
            yield chunk[0].position + np.arange(len(chunk)), vectors


def _floats_at(table: pa.Table, path: list[str]) -> pa.ChunkedArray | None:
    """Return the lists of floats at a path, or None if the table has something else there."""
    with suppress(KeyError, AttributeError, pa.ArrowException):
        values = pc.struct_field(table[path[0]], path[1:]) if path[1:] else table[path[0]]
        if pa.types.is_floating(values.type.value_type):
            return values
    return None


def _vector_in(value: object) -> NDArray[np.float32] | None:
    """Return a list of numbers as an array. A CSV has it as JSON text."""
    with suppress(TypeError, ValueError, OverflowError, RecursionError):
        vector = np.array(json.loads(value) if isinstance(value, str) else value, np.float32)
        if vector.ndim == 1:
            return vector
    return None
