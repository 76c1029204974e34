"""Memory follows decoded bytes, and work the number of rows. benchmarks/growth.py measures both at full size."""

import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raybatch
from raybatch.inputs import source as inputs
from raybatch.job.fields import load_job
from raybatch.output import formats, positions
from raybatch.output.positions import Bitmap
from raybatch.pipeline.batch import pack
from raybatch.pipeline.ordering import BatchBuilder
from raybatch.runner.plan import recognise_input
from raybatch.runner.reading import FilePipeline, read_tasks
from tests.support.helpers import numbered, read_rows
from tests.support.stand_in import JOB
from tests.test_commit_protocol import Session
from tests.test_lost_results import finish


@pytest.mark.parametrize("kind", ["dictionary pages", "dictionary type", "gzip"])
def test_batches_are_small_however_small_the_file_is(tmp_path, kind):
    long = ["x" * 400_000, "y" * 400_000]
    if kind == "gzip":
        rows = [{"text": "a", "notes": ""}] * 5000 + [{"text": "a", "notes": long[0]}] * 100
        (path := tmp_path / "in.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode(), 1))
    else:
        notes = pa.DictionaryArray.from_arrays([0, 1] * 100, long)
        table = pa.table({"text": ["a"] * 200, "notes": notes})
        pq.write_table(table, path := tmp_path / "in.parquet", store_schema=kind == "dictionary type")
    resolved, files = recognise_input(load_job({"input": path, "output": "unused"} | JOB))
    source = inputs.scan(files, ())
    pipeline = FilePipeline(resolved, BatchBuilder(smallest=4096), {}, "", keeps_lines=False)
    [task] = read_tasks(source, Bitmap(source.rows), 10_000, 1)
    with pytest.MonkeyPatch.context() as patch:  # what a worker does to its own process
        for name in ("worker_messages.forward_notices", "cluster.set_up_worker"):
            patch.setattr(f"raybatch.runtime.{name}", lambda *_: None)
        batches = pipeline.order(pipeline.prepare(pipeline.read(pack(task))))
        assert max(batch.nbytes for batch in batches) < 8 << 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_single_file_is_made_in_bounded_memory_and_reads_each_part_once(tmp_path, monkeypatch, name, is_shuffled):
    count, largest, reads = 2000, [], []
    monkeypatch.setattr("raybatch.output.reader.SORT_MEMORY_BYTES", 20_000)
    session = Session(numbered(tmp_path / "in.jsonl", count), tmp_path / name, part_rows=50)
    session.answer(random.Random(0).sample(range(count), count) if is_shuffled else range(count), "a" * 100)
    write, read = formats.write, formats.read_in_slices
    monkeypatch.setattr(formats, "read_in_slices", lambda *given: reads.append(1) or read(*given))
    monkeypatch.setattr(
        formats, "write", lambda kind, tables, file: write(kind, (largest.append(len(t)) or t for t in tables), file)
    )
    finish(session)
    assert [row["id"] for row in read_rows(tmp_path / name)] == list(range(count))
    assert len(reads) == count // 50 and max(largest) < count // 8


def test_retrying_looks_at_each_part_a_fixed_number_of_times(tmp_path, monkeypatch):
    count, decode, looks = 60, positions.decode, []
    source = numbered(tmp_path / "in.jsonl", count)
    Session(source, tmp_path / "out", part_rows=1, format="jsonl").answer(range(count), "a", failing=range(count))
    session = Session(source, tmp_path / "out", part_rows=1, format="jsonl", retry_failed=True)
    monkeypatch.setattr(positions, "decode", lambda text: looks.append(1) or decode(text))
    session.answer(range(count), "b")
    assert len(looks) <= 4 * count and {row["response"] for row in read_rows(tmp_path / "out")} == {"b"}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.jsonl.gz"])
def test_a_binary_file_is_refused_from_its_first_bytes(tmp_path, name):
    data = b"[" + np.random.default_rng(0).bytes(1 << 18)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    with pytest.raises(raybatch.Refused, match=f"{name} is not UTF-8 text"):
        inputs.files_of(str(tmp_path / name))


def test_parquet_past_the_limit_of_columns_is_refused(tmp_path):
    pq.write_table(pa.table({f"c{index}": [1] for index in range(10_001)}), tmp_path / "a.parquet")
    with pytest.raises(raybatch.Refused, match="10,000 columns"):
        inputs.scan(inputs.files_of(str(tmp_path / "a.parquet")), ())
