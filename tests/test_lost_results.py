"""What could not be seen is not taken for absent, and what was read is not trusted to stay so."""

import json
import os
import random
import shutil

import fsspec
import pytest

import raybatch
from raybatch import storage
from raybatch.inputs import source as inputs
from raybatch.runner.finalizing import finalize
from tests.support.helpers import by_id, numbered, picture, read_rows, write_jsonl
from tests.support.s3_proxy import error
from tests.support.stand_in import JOB
from tests.test_commit_protocol import ROWS, Session, killed_at

EVERY_ROW = range(ROWS)


@pytest.fixture
def source(tmp_path):
    return numbered(tmp_path / "in.jsonl", ROWS)


def finished(source, output, tag="first", failing=(), **fields):
    (session := Session(source, output, **fields)).complete(random.Random(0), tag, failing)
    return session


def finish(session):
    finalize(session.checkpoint)


def answers_on(s3_server, url):
    parts = s3_server.fs.glob(f"{url}/part-*")
    return [json.loads(line)["response"] for part in parts for line in s3_server.fs.cat_file(part).splitlines()]


def as_if_empty(call):
    body = b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
    return 200, [("Content-Length", len(body))], body


@pytest.mark.slow
@pytest.mark.parametrize("reply", [lambda call: error(503, "Busy"), as_if_empty], ids=["503", "empty"])
def test_a_listing_that_fails_deletes_nothing(source, s3, s3_server, faulty, monkeypatch, reply):
    monkeypatch.setenv("RAYBATCH_STORE_PATIENCE", "0")
    finished(source, s3, format="jsonl")
    faulty.fault = lambda call: reply(call) if call.kind == "LIST" and call.query.get("delimiter") else None
    with pytest.raises(raybatch.Refused, match=r"cannot be listed|different job"):
        raybatch.run(source, s3, format="jsonl", prompt="Other: {{ text }}", **JOB)
    assert answers_on(s3_server, s3) == ["first"] * ROWS


def test_a_part_that_a_listing_misses_is_not_done_again(source, s3, faulty):
    finished(source, s3)
    faulty.fault = lambda call: as_if_empty(call) if call.kind == "LIST" and call.query.get("delimiter") else None
    assert Session(source, s3).checkpoint.rows_done == ROWS


@pytest.mark.parametrize("pattern", ["", "/*", "/*/*.jsonl", "/**/*.jsonl"])
def test_a_subfolder_that_cannot_be_listed_is_refused_by_name(tmp_path, monkeypatch, pattern):
    for name in ("a", "locked", ".snapshot", "lost+found"):
        numbered(tmp_path / name / "rows.jsonl", 1)
    closed, scandir = {".snapshot", "lost+found"}, os.scandir

    def guarded(path):  # since permissions do not stop root
        if os.path.basename(path) in closed:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert [file.name for file in inputs.files_of(f"{tmp_path}{pattern}")] == ["a/rows.jsonl", "locked/rows.jsonl"]
    closed.add("locked")
    with pytest.raises(raybatch.Refused, match=f"{tmp_path}/locked cannot be listed"):
        inputs.files_of(f"{tmp_path}{pattern}")


def test_a_linked_folder_is_read_once_and_a_broken_link_is_refused(tmp_path):
    for name in ("in/day1", "elsewhere"):
        numbered(tmp_path / name / "rows.jsonl", 1)
    for name, target in {"day2": "../elsewhere", "latest": "day1", "day1/up": ".."}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert [file.name for file in inputs.files_of(str(tmp_path / "in"))] == ["day1/rows.jsonl", "day2/rows.jsonl"]
    shutil.rmtree(tmp_path / "elsewhere")
    with pytest.raises(raybatch.Refused, match="day2: it is a link to something that is not there"):
        inputs.files_of(str(tmp_path / "in"))


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_slower_retry_does_not_turn_answers_back_into_errors(request, source, tmp_path, store):
    output = request.getfixturevalue("s3") if store == "s3" else tmp_path / "out"
    finished(source, output, failing={1, 4})
    quick, slow = (Session(source, output, retry_failed=True) for _ in range(2))
    quick.answer([1, 4], "mended")
    with pytest.raises(raybatch.JobFailed, match="Another driver"):
        slow.answer([1, 4], "again", failing={1})
    assert raybatch.status(output).rows_failed == 0


def test_a_replacement_that_is_overtaken_on_its_way_is_refused(source, s3, faulty):
    finished(source, s3, failing={1, 4})
    quick, slow = (Session(source, s3, retry_failed=True) for _ in range(2))

    def overtake(call):
        if call.kind == "PUT" and "/part-" in call.key:
            faulty.fault = lambda call: None
            quick.answer([1, 4], "mended")

    faulty.fault = overtake
    with pytest.raises(raybatch.JobFailed, match="Another driver"):
        slow.answer([1, 4], "again", failing={1})
    assert raybatch.status(s3).rows_failed == 0


class Stampless(fsspec.get_filesystem_class("memory")):
    protocol = "stampless"

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("stampless://").strip("/")

    def info(self, path, **options):
        return {name: value for name, value in super().info(path, **options).items() if name != "created"}


@pytest.mark.parametrize("store", ["disk", "s3", "stampless"])
@pytest.mark.parametrize("rows_before", [0, 10])
def test_no_row_of_a_rewritten_input_is_read(request, tmp_path, store, rows_before):
    fsspec.register_implementation("stampless", Stampless, clobber=True)
    folder = (
        request.getfixturevalue("s3") if store == "s3" else f"stampless://{tmp_path}" if store != "disk" else tmp_path
    )
    fs, path = storage.locate(f"{folder}/in.jsonl")
    old = b"".join(b'{"text": "old %s"}\n' % (b"x" * 1000) for _ in range(9000))
    fs.pipe_file(path, old)
    scanned = inputs.scan(inputs.files_of(f"{folder}/in.jsonl"), ())
    fs.pipe_file(path, old)  # which is no change
    rows = inputs.rows_of(scanned)
    seen = [next(rows) for _ in range(rows_before)]
    fs.pipe_file(path, old.replace(b"old", b"new"))
    with pytest.raises(raybatch.JobFailed, match=r"input changed during the run: .*in\.jsonl"):
        seen.extend(rows)
    assert all(item.row["text"].startswith("old") for item in seen)


@pytest.mark.slow
def test_a_run_whose_input_is_rewritten_stops_and_names_it(run, server, tmp_path):
    source = numbered(tmp_path / "in.jsonl", 50)
    server.fault = lambda body: source.write_text('{"id": 0, "text": "new"}\n' * 50) and None
    with pytest.raises(raybatch.JobFailed, match=r"input changed during the run: .*in\.jsonl"):
        run(source, "out")
    assert len(by_id(read_rows(tmp_path / "out"))) == 50 and not (tmp_path / "out/_SUCCESS").exists()


def altered(path):
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"first", b"wrong"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


HARMS = {"deleted": os.unlink, "cut short": lambda path: os.truncate(path, 20), "altered": altered}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_a_part_that_is_harmed_during_a_run_is_named(source, tmp_path, name, harm):
    session = Session(source, tmp_path / name, format="jsonl")
    session.answer(EVERY_ROW, "first")
    HARMS[harm](part := tmp_path / session.folder.part_path(1, "jsonl"))
    with pytest.raises(raybatch.RaybatchError, match=r"part-000001\.jsonl (was deleted|is not as)"):
        finish(session)
    assert not list(tmp_path.rglob("_SUCCESS")) and not (tmp_path / "out.jsonl").exists()
    part.unlink(missing_ok=True)
    finished(source, tmp_path / name, "later", format="jsonl")
    assert (
        sorted(row["response"] for row in by_id(read_rows(tmp_path / name)).values()) == ["first"] * 6 + ["later"] * 3
    )


@pytest.mark.parametrize("name", ["out/part-000001.jsonl", "out.jsonl"])
def test_a_finished_output_that_was_altered_is_named_and_no_longer_finished(source, tmp_path, name):
    output = tmp_path / name.partition("/")[0]
    finished(source, output, format="jsonl")
    altered(tmp_path / name)
    with pytest.raises(raybatch.Refused, match=f"{name} is not as raybatch wrote it. Delete"):
        raybatch.run(source, output, format="jsonl", **JOB)
    assert not list(tmp_path.rglob("_SUCCESS"))
    with pytest.raises(raybatch.Refused, match="not as raybatch wrote it"):
        raybatch.run(source, output, format="jsonl", **JOB)
    assert b"wrong" in (tmp_path / name).read_bytes()


def test_an_image_that_is_replaced_during_a_run_is_not_asked_about(tmp_path):
    (tmp_path / "a.png").write_bytes(picture("red"))
    scanned = inputs.scan(inputs.files_of(str(tmp_path)), ())
    (tmp_path / "a.png").write_bytes(picture("blue"))
    with pytest.raises(raybatch.JobFailed, match=r"input changed during the run: .*a\.png"):
        list(inputs.rows_of(scanned))


def test_rights_to_what_is_in_a_folder_suffice(source, s3, s3_server, faulty):
    s3_server.fs.put_file(str(source), f"{s3}/in/rows.jsonl")
    faulty.fault = lambda call: error(403, "AccessDenied") if call.key.endswith(("/in", "/out")) else None
    finished(f"{s3}/in", f"{s3}/out", format="jsonl")
    assert answers_on(s3_server, f"{s3}/out") == ["first"] * ROWS


def test_a_part_that_comes_back_after_its_rows_were_redone_is_named(source, tmp_path):
    finished(source, tmp_path / "out")
    shutil.move(tmp_path / "out/part-000000.parquet", tmp_path / "backup")
    finished(source, tmp_path / "out")
    shutil.move(tmp_path / "backup", tmp_path / "out/part-000000.parquet")
    with pytest.raises(raybatch.Refused, match=r"part-000004\.parquet holds rows that an earlier part holds too"):
        raybatch.run(source, tmp_path / "out", **JOB)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_after_a_killed_overwrite_the_old_run_is_whole_or_none_of_it_counts(source, tmp_path, name):
    outcomes = set()
    for step in range(30):
        finished(source, output := tmp_path / str(step) / name)
        with killed_at(step):
            Session(source, output, overwrite=True)
        finished(source, output, "new")
        outcomes.add(frozenset(row["response"] for row in by_id(read_rows(output)).values()))
    assert outcomes == {frozenset({"first"}), frozenset({"new"})}


def test_a_driver_of_an_overwritten_run_leaves_nothing_in_the_new_one(source, tmp_path):
    (old := Session(source, tmp_path / "out")).answer([0, 1, 2], "old")
    new = Session(source, tmp_path / "out", overwrite=True)
    with pytest.raises(raybatch.JobFailed, match="started again"):
        old.answer([3, 4, 5], "old")
    new.complete(random.Random(0), "new")
    assert [row["response"] for row in read_rows(tmp_path / "out")] == ["new"] * ROWS


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_a_success_that_is_on_its_way_does_not_land_on_an_overwritten_run(source, s3, s3_server, faulty, name):
    landed = []

    def overtake(call):
        if call.kind == "PUT" and call.key.endswith("/_SUCCESS"):
            faulty.fault = lambda call: None
            Session(source, f"{s3}/{name}", overwrite=True)
            reply = call.forward()
            landed.append([path for path in s3_server.fs.find(s3) if path.endswith("/_SUCCESS")])
            return reply

    faulty.fault = overtake
    with pytest.raises(raybatch.JobFailed, match="started again"):
        finished(source, f"{s3}/{name}")
    assert landed == [[]]


def test_stray_files_are_passed_over(source, tmp_path):
    (output := tmp_path / "out").mkdir()
    (output / "Thumbs.db").write_bytes(b"\xd0\xcf")
    finished(source, output, format="jsonl")
    for folder in [output, *(path for path in output.rglob("*") if path.is_dir())]:
        for name in ("Thumbs.db", "notes (conflicted copy).json", "part-000000.parquet"):
            (folder / name).write_bytes(b"\xd0\xcf")
    assert raybatch.run(source, output, format="jsonl", **JOB).state == "finished"
    assert raybatch.evaluate(output, "text").rows == ROWS


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 1}'])
def test_a_damaged_record_is_named_with_a_way_out_that_works(source, tmp_path, capsys, content):
    def damage(case, pattern):
        finished(source, tmp_path / case)
        (record := min((tmp_path / case / "_raybatch").glob(pattern))).write_text(content)
        return record

    def refusal(record, way_out):
        return pytest.raises(raybatch.Refused, match=f"{record} is damaged.*{way_out}")

    with refusal(damage("plan", "plan.json"), "--overwrite"):
        raybatch.run(source, tmp_path / "plan", **JOB)
    finished(source, tmp_path / "plan", "new", overwrite=True)
    assert [row["response"] for row in read_rows(tmp_path / "plan")] == ["new"] * ROWS

    with refusal(damage("part", "parts/*/*"), r"Delete .*part-000000\.parquet"):
        raybatch.run(source, tmp_path / "part", **JOB)
    (tmp_path / "part/part-000000.parquet").unlink()
    finished(source, tmp_path / "part")
    assert len(by_id(read_rows(tmp_path / "part"))) == ROWS

    (attempt := write_jsonl(tmp_path / "part/_raybatch/attempts/20260101T000000.000000-abcdef.json", [])).write_text(
        content
    )
    assert raybatch.run(source, tmp_path / "part", **JOB).state == "finished"
    assert f"{attempt} is damaged" in capsys.readouterr().err


def test_a_lost_plan_is_named_and_overwrite_goes_on(source, tmp_path):
    finished(source, tmp_path / "out.jsonl")
    (tmp_path / ".out.jsonl.raybatch/_raybatch/plan.json").unlink()
    with pytest.raises(raybatch.Refused, match=r"plan\.json is missing.*--overwrite"):
        Session(source, tmp_path / "out.jsonl")
    finished(source, tmp_path / "out.jsonl", "new", overwrite=True)
    assert [row["response"] for row in read_rows(tmp_path / "out.jsonl")] == ["new"] * ROWS
