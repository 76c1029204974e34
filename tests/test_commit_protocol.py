"""Stop the commit protocol before and after each of its writes, and it still gives every row once."""

import contextlib
import errno
import os
import random
from unittest import mock

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raybatch
from raybatch import storage
from raybatch.datatypes import Item
from raybatch.job.fields import load_job
from raybatch.output import formats
from raybatch.output.folder import OutputFolder
from raybatch.output.part_log import PartLog
from raybatch.runner.checkpoint import Checkpoint
from raybatch.runner.finalizing import finalize
from raybatch.runner.output_schema import OutputSchema
from raybatch.runner.plan import make_plan, recognise_input, store_plan
from tests.support.helpers import by_id, numbered, read_rows
from tests.support.stand_in import JOB

ROWS = 9


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(step):
    """Each write is two steps: just before it, and just after it."""
    count = 0

    def stop_if_due():
        nonlocal count
        count += 1
        if count > step:
            raise Killed

    def stoppable(write):
        def wrapper(*arguments):
            stop_if_due()
            write(*arguments)
            stop_if_due()

        return wrapper

    with contextlib.ExitStack() as stack:
        for owner, name in ((os, "link"), (os, "replace"), (storage, "remove")):
            stack.enter_context(mock.patch.object(owner, name, stoppable(getattr(owner, name))))
        stack.enter_context(contextlib.suppress(Killed))
        yield


class Session:
    """The runner's own plan, checkpoint and log, with answers that are made up here."""

    def __init__(self, source, output, **fields):
        self.job = load_job({"input": source, "output": output, "part_rows": 3} | JOB | fields)
        self.folder, (self.resolved, files) = OutputFolder(self.job.output), recognise_input(self.job)
        self.plan = plan = make_plan(self.resolved, files, self.folder)
        if not plan.is_stored:
            store_plan(plan, self.folder)
        self.parts = PartLog(self.folder, plan.record.id, plan.record.format).load()
        self.output_schema = output_schema = OutputSchema(plan)
        self.checkpoint = Checkpoint(self.parts, output_schema, plan.source.rows, self.job)
        if self.checkpoint.rows_done < self.checkpoint.rows:
            self.folder.mark_unfinished()

    def answer(self, positions, tag, failing=(), anonymous=False):
        for position in positions:
            item = Item(position, {"id": 0 if anonymous else position, "text": "t"})
            item.error, item.output = ("no", None) if position in failing else (None, {"response": tag, "error": None})
            self.checkpoint.add([self.output_schema.finished([item, item])], 1)
        self.checkpoint.commit()

    def complete(self, rng, tag, failing=()):
        order = rng.sample(range(ROWS), ROWS)
        for chunk in (order[:2], order[2:]):
            self.answer(chunk, tag, failing)
        finalize(self.checkpoint)


def committed(output):
    folder = OutputFolder(str(output))
    return by_id(read_rows(folder.root)) if folder.part_sizes() else {}


def check_whole(output):
    rows = read_rows(output)
    assert sorted(by_id(rows)) == list(range(ROWS))
    if output.suffix:
        assert rows == [committed(output)[index] for index in range(ROWS)]
    done = raybatch.status(output)
    assert (done.state, done.rows_failed) == ("finished", sum(row["error"] is not None for row in rows))
    return by_id(rows)


@pytest.mark.parametrize(
    "name", ["out", *(pytest.param(name, marks=pytest.mark.slow) for name in ("out.jsonl", "out.parquet"))]
)
@pytest.mark.parametrize("flag", [None, "retry_failed", pytest.param("overwrite", marks=pytest.mark.slow)])
def test_a_stop_at_every_step(tmp_path, name, flag):
    source = numbered(tmp_path / "in.jsonl", ROWS)
    for step in range(200):
        output, rng, was_stopped = tmp_path / str(step) / name, random.Random(step), True
        if flag:
            (first := Session(source, output)).complete(rng, "first", failing={1, 4, 8})
        with killed_at(step):
            Session(source, output, **{flag: True} if flag else {}).complete(rng, "stopped")
            was_stopped = False
        kept = {key: row for key, row in committed(output).items() if row["error"] is None}
        is_discarded = flag and first.folder.plan().id != first.parts.run_id
        if is_discarded:
            kept = {key: row for key, row in kept.items() if row["response"] != "first"}
        elif flag:
            assert len(committed(output)) == ROWS and [row["response"] for row in kept.values()].count("first") == 6
        if output.is_file() or (output / "_SUCCESS").exists():
            assert len(read_rows(output)) == ROWS
        Session(source, output, retry_failed=True).complete(rng, "last")
        final = check_whole(output)
        assert final | kept == final and not any(row["error"] for row in final.values())
        assert [row["response"] for row in final.values()].count("first") == (6 if flag and not is_discarded else 0)
        if not was_stopped:
            assert step > 10
            return
    pytest.fail("the protocol never ended")


@pytest.mark.slow
@settings(max_examples=60)
@given(stops=st.lists(st.tuples(st.integers(0, 30), st.booleans()), max_size=6), seed=st.integers(0, 99))
def test_any_series_of_stops(tmp_path_factory, stops, seed):
    folder = tmp_path_factory.mktemp("stops")
    source, output, rng, kept = numbered(folder / "in.jsonl", ROWS), folder / "out", random.Random(seed), {}
    for index, (step, retry) in enumerate([*stops, (1000, False)]):
        with killed_at(step):
            Session(source, output, retry_failed=retry).complete(rng, f"try {index}", rng.sample(range(1, ROWS), 3))
        now = committed(output)
        assert now | kept == now
        kept = {key: row for key, row in now.items() if row["error"] is None}
    check_whole(output)


@pytest.mark.parametrize("anonymous", [False, True], ids=["different bytes", "equal bytes"])
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("store", ["disk", "s3"])
def test_the_driver_that_loses_a_race_stops(request, tmp_path, store, kind, anonymous):
    source = numbered(tmp_path / "in.jsonl", ROWS)
    output = request.getfixturevalue("s3") if store == "s3" else tmp_path / "out"
    first, second = (Session(source, output, format=kind) for _ in range(2))
    first.answer([0, 1], "a", anonymous=anonymous)
    with pytest.raises(raybatch.JobFailed, match="Another driver"):
        second.answer([1, 2], "a", anonymous=anonymous)
    seen = Session(source, output, format=kind)  # which is also a listing after another client's write
    assert seen.parts.parts == first.parts.parts and seen.checkpoint.rows_done == 2


def test_a_write_whose_reply_was_lost_counts():
    class Flaky(fsspec.get_filesystem_class("memory")):
        def pipe_file(self, *arguments, **options):
            super().pipe_file(*arguments, **options)
            raise TimeoutError

    storage.create(Flaky(), "/lost/part", b"mine")
    with pytest.raises(FileExistsError):
        storage.create(Flaky(), "/lost/part", b"theirs")
    assert Flaky().cat_file("/lost/part") == b"mine"


def test_a_disk_without_hard_links_works_and_is_known_not_to_be_exclusive(tmp_path):
    assert OutputFolder(str(tmp_path)).probe()
    with mock.patch.object(os, "link", side_effect=OSError(errno.EPERM, "no links")):
        assert not OutputFolder(str(tmp_path)).probe()


def test_a_single_file_that_fails_halfway_is_not_published(s3, s3_server):
    fs, path = storage.locate(f"{s3}/out.jsonl")
    with pytest.raises(KeyError), storage.replacing(fs, path) as file:
        formats.write("jsonl", [formats.lines_table([b"{}"])], file)
        raise KeyError
    assert not s3_server.fs.exists(path)
