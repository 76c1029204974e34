"""A table means the same in every form, and an output's values and types do not depend on the run's speed."""

import datetime
import itertools
import json
import pickle
import random
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raybatch
from raybatch.datatypes import Item
from raybatch.inputs import arrow_rows, in_memory, selection
from raybatch.inputs import source as inputs
from raybatch.inputs.arrow_rows import items_of
from raybatch.runner.finalizing import finalize
from tests.support import formats
from tests.support.helpers import numbered, read_rows, rows_done, wait_for, write_jsonl
from tests.support.openai_server import text_of
from tests.test_commit_protocol import Session, killed_at

pytestmark = pytest.mark.slow


@pytest.fixture
def echo(echo_session):
    server, _ = echo_session
    usual = server.fault, server.answer
    server.bodies.clear()
    yield server
    server.fault, server.answer = usual


@pytest.fixture
def llm(echo, echo_session):
    return echo_session[1]


def number_in(body):
    return int(text_of(body).split()[-1])


def hold_back(server, output, first_late):
    """Rows from this one on are answered only once a part has been committed."""

    def wait(body):
        if number_in(body) >= first_late:
            wait_for(lambda: rows_done(output))

    server.fault = wait


def as_each_tool_reads(folder):
    """Returns the rows in order, on which pyarrow, pandas and DuckDB agree."""
    table = pq.read_table(folder).sort_by("id")
    assert duckdb.sql(f"from '{folder}/*.parquet' order by id").fetchall() == [
        tuple(row.values()) for row in table.to_pylist()
    ]
    assert list(pd.read_parquet(folder)) == table.column_names
    assert raybatch.results(folder).equals(table)
    return table


def test_a_job_in_which_most_rows_fail_has_failed_unless_it_allows_that(llm, tmp_path):
    def source(good, bad):
        return write_jsonl(tmp_path / f"{good}.jsonl", [{"text": "a"}] * good + [{"text": None}] * bad)

    with pytest.raises(raybatch.JobFailed, match=r"21 of 41 rows failed.*null"):
        llm.run(source(20, 21), tmp_path / "out")
    assert not (tmp_path / "out/_SUCCESS").exists()
    assert llm.run(source(20, 21), tmp_path / "out", max_error_rate=0.6).rows_failed == 21
    assert llm.run(source(21, 21), tmp_path / "half").rows_failed == 21
    assert llm.run(source(1, 20), tmp_path / "few").rows_failed == 20


def test_the_error_rate_holds_for_each_step_and_for_all_together(llm, tmp_path):
    rows = [{"id": n, "a": None if n < 24 else "a", "b": None if 24 <= n < 48 else "b"} for n in range(80)]
    source, first = write_jsonl(tmp_path / "in.jsonl", rows), {"name": "first", "prompt": "{{ a }}"}
    second = {"name": "second", "prompt": "{{ b }}"}
    with pytest.raises(raybatch.JobFailed, match="48 of 80 rows failed"):
        llm.run(source, tmp_path / "both", steps=[first, second])
    assert not (tmp_path / "both/_SUCCESS").exists()
    assert llm.run(source, tmp_path / "both", steps=[first, second], max_error_rate=0.6).rows_failed == 48
    with pytest.raises(raybatch.JobFailed, match=r"Step first: .* of 30 rows failed"):
        llm.run(source, tmp_path / "one", steps=[first | {"when": "id < 30"}])
    assert llm.run(source, tmp_path / "fewer", steps=[first, second | {"where": "id = 79"}]).rows_failed == 24


def test_a_class_label_in_memory_is_its_name(llm, echo):
    import datasets

    label = datasets.ClassLabel(names=["sad", "glad"])
    features = datasets.Features(label=label, others=datasets.Sequence(label))
    given = datasets.Dataset.from_dict({"label": [0, 1, 0], "others": [[1], [0, 1], []]}, features).select([1, 0, 2])
    echo.answer = lambda body: text_of(body).split()[0]
    out = llm.apply(given, prompt="{{ label }} {{ others }}")
    assert sorted(echo.texts) == ["glad ['sad', 'glad']", "sad ['glad']", "sad []"]
    assert (list(out["label"]), out.features["label"]) == ([1, 0, 0], label)
    assert "100" in str(raybatch.evaluate(out, reference="label"))


def test_a_named_index_becomes_columns(llm, tmp_path):
    frame = pd.DataFrame({"ticket": ["T1", "T2"], "text": ["a", "b"]}).set_index("ticket")
    llm.run(frame, tmp_path / "out.jsonl")
    assert [(row["ticket"], row["text"]) for row in read_rows(tmp_path / "out.jsonl")] == [("T1", "a"), ("T2", "b")]
    out = llm.apply(frame, prompt="{{ ticket }}", where="ticket = 'T2'")
    assert out["response"].to_dict() == {"T2": "echo: T2"} and "ticket" not in out.columns


def test_which_levels_of_an_index_become_columns():
    frame = pd.DataFrame({"id": [3, 4], "text": ["a", "b"]})
    for given, names in [
        (frame[::-1], ["id", "text"]),
        (frame.rename_axis("n"), ["n", "id", "text"]),
        (frame.set_index("id", drop=False), ["id", "text"]),
        (frame.rename_axis("id"), ["level_0", "id", "text"]),
        (frame.set_index("id", append=True), ["level_0", "id", "text"]),
    ]:
        assert in_memory.adapter_for(given).as_arrow(given).column_names == names


def test_a_run_that_began_without_the_index_goes_on_so(llm, tmp_path):
    frame = pd.DataFrame({"text": ["a", "b"]}, pd.Index(["T1", "T2"], name="ticket"))
    llm.run(frame.reset_index(drop=True), tmp_path / "out", part_rows=1)
    (tmp_path / "out/part-000001.parquet").unlink()
    assert llm.run(frame, tmp_path / "out").rows_done == 2
    assert "ticket" not in raybatch.results(tmp_path / "out").column_names


def matching(path, values, where):
    """Returns those of the values, stored as a JSON column, for which the condition holds."""
    column = pa.field("v", pa.string(), metadata={"raybatch": "json"})
    pq.write_table(pa.table([list(map(json.dumps, values))], schema=pa.schema([column])), path)
    try:
        chosen = selection.select(inputs.scan(inputs.files_of(str(path)), ()), where, None)
    except raybatch.Refused as error:
        assert "matches none" in str(error)
        return []
    return [item.row["v"] for item in inputs.rows_of(chosen)]


NUMBERS, OBJECTS = [7, 8, 1, 1.4, 2**60 + 1, None], [{"n": 1.4, "s": "de"}, {"n": 1}, {"t": ["x", 2]}]
ANY = [*NUMBERS, *OBJECTS, "A1", "7", "de", True, ["x", 1], [1, 2], []]


@pytest.mark.parametrize(
    ("where", "values", "expected"),
    [
        ("(v ->> '$') = '7'", ANY, [7, "7"]),
        ("v = 'A1'", ANY, ["A1"]),
        ("v like 'A%'", ANY, ["A1"]),
        ("v is null", ANY, [None]),
        ("(v ->> 's') = 'de'", ANY, OBJECTS[:1]),
        ("v.s = 'de'", ANY, OBJECTS[:1]),
        ("v is not null and v['n'] > 1", ANY, OBJECTS[:1]),
        ("list_contains(v.t, 'x')", ANY, OBJECTS[2:]),
        ("json_type(v) = 'VARCHAR'", ANY, ["A1", "7", "de"]),
        ("v > 1 and v <> 1152921504606846976", NUMBERS, [7, 8, 1.4, 2**60 + 1]),
        ("len(v) = 2", ["A1", "7", ["x", 1], [1, 2], []], ["A1", ["x", 1], [1, 2]]),
    ],
)
def test_a_condition_sees_a_json_value_as_it_is_whatever_its_neighbours(tmp_path, where, values, expected):
    chance, path = random.Random(0), tmp_path / "in.parquet"
    for some in (values, values[:2], *(chance.sample(values, 2) for _ in range(3))):
        assert matching(path, some, where) == [each for each in some if repr(each) in map(repr, expected)]


NANOS, FAR = pa.array([1, 86_399_999_999_999, 1000], pa.time64("ns")), pa.array([3_000_000, -800_000, 0], pa.date32())
AWKWARD = pa.table(
    {
        "id": [0, 1, 2],
        "time": NANOS,
        "day": FAR,
        "until": pa.array([2**62, None, 0], pa.timestamp("us", "UTC")),
        "both": pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 1, 3, 3], NANOS), FAR], ["times", "day"]),
        "by_name": pa.MapArray.from_arrays([0, 2, 2, 3], pa.array(["a", "b", "a"]), FAR),
    }
)


@pytest.mark.parametrize(
    "fields",
    [{}, {"steps": [{"name": "one"}]}, {"postprocess": dict}],
    ids=["plain", "steps", "postprocess"],
)
def test_times_that_python_cannot_hold_are_unchanged_beside_a_condition(llm, tmp_path, fields):
    pq.write_table(AWKWARD, tmp_path / "in.parquet")
    where = "id = 1 or day > date '9999-12-31'"
    done = llm.run(tmp_path / "in.parquet", tmp_path / "out.parquet", prompt="{{ id }}", where=where, **fields)
    assert done.rows_failed == 0
    assert pq.read_table(tmp_path / "out.parquet", columns=AWKWARD.column_names).equals(AWKWARD[:2])


def test_times_that_python_cannot_hold_are_whole_as_text(llm, tmp_path):
    llm.run(AWKWARD[:1], tmp_path / "out.jsonl", prompt="{{ time }} {{ day }}")
    [row] = read_rows(tmp_path / "out.jsonl")
    assert (row["time"], row["day"]) == ("00:00:00.000000001", "10183-09-21")
    assert row["response"] == "echo: 00:00:00.000000001 10183-09-21"


def test_a_date_that_python_cannot_hold_is_read_from_a_dictionary_too():
    items = arrow_rows.items_of(pa.table({"plain": FAR, "encoded": FAR.dictionary_encode()}))
    assert [item.error for item in items] == [None] * 3
    assert [str(item.row["encoded"]) for item in items] == [str(item.row["plain"]) for item in items]


def test_for_each_does_not_take_a_list_for_its_field(llm):
    rows = [{"meta": {"tags": ["a", "b"]}}, {"meta": ["x", "y"]}, {"meta": {"other": 1}}]
    first, second, a_list, no_tags = llm.apply(rows, for_each="meta.tags", prompt="{{ item }}")
    assert [first["response"], second["response"]] == ["echo: a", "echo: b"]
    assert "for_each needs a list" in a_list["error"] and (no_tags["response"], no_tags["error"]) == (None, None)


def test_reasoning_that_comes_late_is_kept(llm, echo, tmp_path):
    def answer(body):
        return {"message": {"role": "assistant", "content": "Yes", "reasoning": "Hm." if number_in(body) > 9 else None}}

    echo.answer = answer
    hold_back(echo, tmp_path / "out", 10)
    llm.run(numbered(tmp_path / "in.jsonl", 12), tmp_path / "out", part_rows=4)
    assert as_each_tool_reads(tmp_path / "out")["reasoning"].to_pylist() == [None] * 10 + ["Hm."] * 2


def priced(row):
    is_late = row["id"] > 9
    return {"id": row["id"], "price": 25.0 if is_late else None, "size": 10.5 if is_late else 10}


def test_the_types_of_postprocess_are_the_same_at_any_speed(llm, echo, tmp_path):
    source = numbered(tmp_path / "in.jsonl", 12)
    llm.run(source, tmp_path / "fast", postprocess=priced)
    hold_back(echo, tmp_path / "slow", 10)
    assert llm.run(source, tmp_path / "slow", postprocess=priced, part_rows=4).rows_failed == 0
    slow = as_each_tool_reads(tmp_path / "slow")
    assert slow.equals(as_each_tool_reads(tmp_path / "fast"))
    assert slow.drop_columns("error").to_pylist() == [priced({"id": number}) for number in range(12)]


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_declaring_output_schema_afterwards_asks_for_nothing(llm, echo, tmp_path, name):
    source, output = numbered(tmp_path / "in.jsonl", 12), tmp_path / name
    llm.run(source, output, postprocess=priced, part_rows=5)
    declared = {"id": "int32", "price": "int64", "size": "float32"}
    with pytest.raises(raybatch.Refused, match=r"'size' is not a int64 \(10.5\)"):
        llm.run(source, output, postprocess=priced, output_schema=declared | {"size": "int64"})
    assert raybatch.status(output).state == "finished"
    assert llm.run(source, output, postprocess=priced, output_schema=declared).state == "finished"
    table = pq.read_table(output).sort_by("id")
    assert table.schema.types[:3] == [pa.int32(), pa.int64(), pa.float32()] and len(echo.bodies) == 12
    assert table.drop_columns("error").to_pylist() == [priced({"id": number}) for number in range(12)]


def test_a_retry_may_widen_the_results_of_a_step(llm, echo, tmp_path):
    def postprocess(row):
        return {"size": [10, 10.5, "big"][row["id"]], **({"note": "late"} if row["id"] == 1 else {})}

    job = {"steps": [{"name": "one", "postprocess": postprocess}, {"name": "two", "prompt": "{{ one.size }} 0"}]}
    for first_failing in (1, 2, 3):
        echo.fault = lambda body, first=first_failing: (400, {}, "too long") if number_in(body) >= first else None
        llm.run(numbered(tmp_path / "in.jsonl", 3), tmp_path / "out.parquet", retry_failed=True, **job)
    results = [row["one"] for row in read_rows(tmp_path / "out.parquet")]
    assert [(json.loads(each["size"]), each["note"]) for each in results] == [(10, None), (10.5, "late"), ("big", None)]


RETURNED = [
    *(None, 10, 10.5, 25.0, 2**60 + 1, True, "text", "10", b"\xff", Decimal("1.5"), datetime.date(2024, 1, 2)),
    *([], [None], [1], [1.5], ["a"], {}, {"a": None}, {"a": 1}, {"a": 2.5}, {"b": [1]}),
]


def commit_in_batches(session, outputs, batches):
    """Each batch is converted by a replica of its own, which knows only the schema that it started with."""
    replica = pickle.dumps(session.output_schema)
    for positions in batches:
        items = [Item(n, {"id": n, "text": f"row {n}"}, output=dict(outputs[n])) for n in positions]
        session.checkpoint.add([pickle.loads(replica).finished(items)], 1)
        session.checkpoint.commit()
        replica = pickle.dumps(session.output_schema) if not pickle.loads(replica).is_settled else replica


@pytest.mark.parametrize("name", [None, "result"])
def test_an_output_is_the_same_however_its_rows_were_batched(tmp_path, name):
    chance, source = random.Random(0), numbered(tmp_path / "in.jsonl", 6)
    outputs = [{"id": number} for number in range(6)]
    for column in ("text", "score", "embedding", *(f"c{number}" for number in range(150))):
        choices = chance.sample(RETURNED, chance.choice([2, 2, 3]))
        for output in chance.sample(outputs, 5):
            output[column] = chance.choice(choices)
    made = []
    for number, size in enumerate([6, 1, 1, 2, 2]):
        order, output = chance.sample(range(6), 6), tmp_path / f"out{number}"
        batches = [order[start : start + size] for start in range(0, 6, size)]
        for some in (batches[:2], batches[2:]):  # with a resume between them
            session = Session(source, output, postprocess=dict, name=name)
            commit_in_batches(session, outputs, some)
        unfinished = raybatch.results(output)
        finalize(session.checkpoint)
        made.append(pq.read_table(output).sort_by("id"))
        assert len({pq.read_schema(part).to_string() for part in output.glob("part-*")}) == 1
        assert made[-1].equals(unfinished) and made[-1].equals(made[0], check_metadata=True)
    for item, output in zip(items_of(made[0]), outputs, strict=True):
        found = item.row[name] if name else item.row
        for column, value in output.items():
            as_text = isinstance(value, bytes | Decimal | datetime.date) and isinstance(found[column], str)
            assert as_text or found[column] == value, column


def test_a_kill_at_any_write_while_the_schema_widens_loses_nothing(tmp_path):
    source, sizes = numbered(tmp_path / "in.jsonl", 3), [None, 10, 10.5]
    outputs = [{"id": number, "size": size} for number, size in enumerate(sizes)]

    def go_on(output):
        session = Session(source, output, postprocess=dict)
        commit_in_batches(session, outputs, [[0], [1], [2]])
        finalize(session.checkpoint)

    for step in itertools.count():
        output = tmp_path / f"out{step}"
        with killed_at(step):
            go_on(output)
        if not (was_finished := (output / "_SUCCESS").exists()):
            go_on(output)
        assert pq.read_table(output).sort_by("id")["size"].to_pylist() == sizes
        if was_finished:
            break
    assert step > 20


def seeded_table(chance, count=6):
    def column(make, kind=None):
        return pa.array([None if row == 3 else make() for row in range(count)], kind)

    def moment():
        return datetime.datetime(2024, 1, 1) + datetime.timedelta(microseconds=chance.randrange(10**13))

    return pa.table(
        {
            "id": range(count),
            "text": column(lambda: chance.choice(["007", "Köln", "a,b", 'say "hi"', "NA", "1e3"])),
            "big": column(lambda: chance.randrange(2**60)),
            "ratio": column(chance.random),
            "flag": column(lambda: chance.random() < 0.5),
            "tags": column(lambda: chance.sample("abc", chance.randrange(3))),
            "who": column(lambda: {"name": chance.choice("ab"), "ages": [chance.randrange(99)]}),
            "short": column(lambda: chance.randrange(99) / 10 + 0.01, pa.float32()),
            "vector": column(lambda: [0.1, chance.randrange(99) / 10], pa.list_(pa.float32())),
            "day": column(lambda: moment().date()),
            "at": column(moment, pa.timestamp("us", "Europe/Oslo")),
            "seen": column(lambda: [moment()], pa.list_(pa.timestamp("ns"))),
            "took": column(lambda: moment() - moment()),
            "price": column(lambda: Decimal(chance.randrange(9999)).scaleb(-2), pa.decimal128(9, 2)),
        }
    )


def forms_of(table, folder):
    """Returns each form of the table, with the columns that it can hold."""
    import datasets
    import polars

    every, in_json = table.column_names, table.column_names[:7]
    in_python = [name for name in every if name not in ("short", "vector")]
    pq.write_table(table, folder / "in.parquet", row_group_size=4)
    with pa.ipc.new_file(folder / "in.feather", table.schema) as file:
        file.write_table(table, max_chunksize=4)
    datasets.Dataset(table).save_to_disk(folder / "saved")
    (folder / "in.json").write_text(json.dumps(rows := table.select(in_json).to_pylist()))
    with_gaps = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    return {
        "parquet": (folder / "in.parquet", every),
        "feather": (folder / "in.feather", every),
        "saved dataset": (folder / "saved", every),
        "jsonl": (write_jsonl(folder / "in.jsonl", rows), in_json),
        "json": (folder / "in.json", in_json),
        "delta": (formats.delta(folder, rows)["input"], in_json),
        "arrow": (table, every),
        "pandas": (table.to_pandas(types_mapper=with_gaps.get).set_index("id"), every),
        "pandas on arrow": (table.to_pandas(types_mapper=pd.ArrowDtype), every),
        "polars": (polars.from_arrow(table), every),
        "dataset": (datasets.Dataset(table), every),
        "dicts": (table.select(in_python).to_pylist(), in_python),
    }


def test_the_same_table_in_every_form_gives_the_same_prompts_and_keeps_its_values(llm, echo, tmp_path):
    import ray.data

    table = seeded_table(random.Random(0))
    rows = table.to_pylist()
    for row, short, vector in zip(rows, table["short"].to_numpy(), table["vector"].to_numpy(), strict=True):
        if row["short"] is not None:  # a float32 reads as NumPy prints it
            row["short"], row["vector"] = float(str(short)), [float(str(each)) for each in vector]
    rows = [row | {"seen": row["seen"] and list(map(str, row["seen"]))} for row in rows]
    where = "id > 0 and (ratio is null or ratio > 0)"

    def prompt(names):
        return "|".join(f"{{{{ {name} | default('-') }}}}" for name in names)

    def check(found, names, read, first, label):
        results = found["one"].combine_chunks().field("response") if "one" in found.column_names else found["response"]
        shown = ("|".join("-" if row[name] is None else str(row[name]) for name in read) for row in rows[first:])
        assert results.to_pylist() == [f"echo: {text}" for text in shown], label
        assert found.select(names).to_pylist() == table.select(names)[first:].to_pylist(), label

    for number, (label, (given, names)) in enumerate(forms_of(table, tmp_path).items()):
        # Each form is read whole by the template once, and once passes unread in one of these ways.
        way = [{"steps": [{"name": "one"}]}, {"cache": tmp_path / "cache"}][number % 2]
        for read, fields in ((names, {} if number % 3 else way), (["id"], way | {"where": where})):
            output = tmp_path / f"out-{number}-{len(read)}.parquet"
            llm.run(given, output, prompt=prompt(read), temperature=0, **fields)
            check(pq.read_table(output), names, read, "where" in fields, label)

    names = table.column_names
    processor = raybatch.build_processor(model="echo", endpoint=echo.url, prompt=prompt(names), where=where)
    blocks = processor(ray.data.from_arrow(table)).iter_batches(batch_format="pyarrow", batch_size=None)
    check(pa.concat_tables(blocks).sort_by("id"), names, names, 1, "ray")
