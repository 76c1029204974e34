"""What the model reads is what a person sees in the row, and the output holds what the input did."""

import base64
import datetime
import io
import json
import math
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import raybatch
from raybatch.column_types import is_json
from raybatch.datatypes import Answer, Result
from raybatch.errors import RowError
from raybatch.inputs import source as inputs
from raybatch.job.fields import load_job
from raybatch.pipeline.row_processing import finish_row, prepare_row
from raybatch.request import images
from raybatch.request.template import Template
from raybatch.runner.finalizing import finalize
from raybatch.runner.plan import recognise_input
from tests.support.helpers import read_rows, write_jsonl
from tests.support.stand_in import JOB
from tests.test_commit_protocol import Session
from tests.test_readers import rows_of


def requests(path, **fields):
    """For each row, what an engine would get, or None where the row fails."""
    resolved, files = recognise_input(load_job({"input": path, "output": "unused"} | JOB | fields))
    return [
        prepare_row(resolved.task, resolved.preprocess, item).request for item in inputs.rows_of(inputs.scan(files, ()))
    ]


def prompts(path, prompt=None):
    return [request and request.messages[0]["content"] for request in requests(path, prompt=prompt)]


def run_through(source, output):
    """A whole run, without Ray, in which every row gets the answer "a"."""
    session = Session(source, output, prompt="Hi")
    items = list(inputs.rows_of(session.plan.source))
    for item in items:
        item.result = None if item.error else Result([Answer("a", "stop")], 1, 1)
    finished = [finish_row(session.resolved.task, None, session.output_schema.columns.names, item) for item in items]
    session.checkpoint.add([session.output_schema.finished(finished)], 1)
    session.checkpoint.commit()
    finalize(session.checkpoint)
    return output


def parquet(path, columns, **options):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(columns) if isinstance(columns, list) else pa.table(columns), path, **options)
    return path


def strict_rows(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().split("\n") if line]


@pytest.mark.parametrize("name", ["namespace", "range", "dict", "cycler", "joiner", "lipsum", "self", "loop", "true"])
def test_a_column_wins_over_jinjas_names(name):
    template = Template(f"{{{{ {name} }}}} {{{{ {name} | upper }}}}{{% for n in range(2) %}}{{{{ n }}}}{{% endfor %}}")
    assert template.render({name: "billing"}) == "billing BILLING01" and template.required == {name}
    with pytest.raises(RowError):
        template.render({})


USES = ["x | trim", "x | upper", "x ~ '!'", "'%s' % x", "'{}'.format(x)", "[x, 'a'] | join", "x | string", "x | int"]
USES += [
    "x | tojson",
    "[x]",
    "o.x | title",
    "x | map('upper') | join",
    "row.x | trim",
    "l | join(', ')",
    "o.get('y') | trim",
    "o.items | trim",
]


@pytest.mark.parametrize("null", [None, math.nan], ids=["null", "NaN"])
def test_a_null_is_the_rows_error_however_it_is_used_unless_it_is_handled(null):
    row = {"x": null, "o": {"x": null}, "l": ["a", null]}
    for use in USES:
        with pytest.raises(RowError, match="template failed"):
            pytest.fail(f"{use} gives {Template(f'{{{{ {use} }}}}').render(row)!r}")
    handled = ["x | default('-')", "x or '-'", "x if x else '-'", "'-' if x is none", "x.y | d('-')", "'-' if x != 'a'"]
    assert [Template(f"{{{{ {use} }}}}").render(row) for use in handled] == ["-"] * len(handled)
    assert Template("{{ o }} {{ l }} {{ x | int(7) }}").render(row) == "{'x': null} ['a', null] 7"
    assert Template("{{ l | select | join }} {{ o | tojson }}").render(row) == 'a {"x": null}'


def test_values_are_shown_as_they_are():
    row = {"o": {"city": "Köln <b> & 'x'"}, "t": "<", "days": [datetime.date(2024, 1, 2)], "price": [Decimal("1.10")]}
    assert Template("{{ (o | tojson) + t }}").render(row) == """{"city": "Köln <b> & 'x'"}<"""
    assert (
        Template("{{ days }} {{ days | tojson }} {{ price | tojson }}").render(row)
        == """['2024-01-02'] ["2024-01-02"] [1.1]"""
    )
    assert Template("{{ days.pop().year }} {% for k, v in o.items() %}{{ k }}{% endfor %}").render(row) == "2024 city"
    assert row["days"]
    pairs = Template("{% for k, v in m %}{{ k }}={{ v }}{% endfor %} {{ l | map('int') | select('odd') | join }}")
    assert pairs.render({"m": {"en": Decimal("0E-9")}, "l": ["1", "2"]}) == "en=0.000000000 1"


def test_json_lines_out_are_valid_json(tmp_path):
    rows = [{"x": math.nan, "l": [-math.inf, 1.5], "s": 'NaN \\" Infinity'}]
    for source in (parquet(tmp_path / "in.parquet", rows), write_jsonl(tmp_path / "in.jsonl", rows)):
        [row] = strict_rows(run_through(source, tmp_path / f"{source.name}.jsonl"))
        assert [row[name] for name in "xls"] == [None, [None, 1.5], rows[0]["s"]]


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ('1\t"Great\n2\tso-so"\n', ['"Great', 'so-so"']),
        ('1\t"Great\n2\tfine\n', ['"Great', "fine"]),
        ('1\t"Great" she said\n2\t"So"\n', ['"Great" she said', '"So"']),
        ('1\t"So"\n2\t5" disk\n', ['"So"', '5" disk']),
        ('1\t"two\nlines"\n2\t"So"\n', ["two\nlines", "So"]),
        ('1\t"a\ttab"\n', ["a\ttab"]),
        ('1\t"He said ""no"""\n2\tfine\n', ['He said "no"', "fine"]),
    ],
)
def test_a_tsv_has_no_quoting_unless_it_shows_it(tmp_path, body, texts):
    (tmp_path / "a.tsv").write_text(f"id\ttext\n{body}")
    assert [row["text"] for row in rows_of(tmp_path / "a.tsv")] == texts


def test_a_tsv_that_is_ambiguous_gets_a_message_and_a_flag(tmp_path):
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"Well, yes"\n2\tno\n')
    with pytest.raises(
        raybatch.Refused, match=r"a\.tsv has cells that begin with a quote.*--quoting csv.*--quoting none"
    ):
        prompts(path)
    read = [requests(path, quoting=kind)[0].messages[0]["content"] for kind in ("csv", "none")]
    assert read == ["Well, yes", '"Well, yes"']


def test_parquet_as_spark_and_impala_write_it(tmp_path):
    columns = {
        "until": pa.array([datetime.datetime(9999, 12, 31)], pa.timestamp("us")),
        "text": pa.array(["Köln".encode()], pa.binary()),
        "tags": pa.array([[(b"size", b"big")]], pa.map_(pa.binary(), pa.binary())),
        "share": pa.array([0.1], pa.float32()),
        "blob": [b"\xff"],
    }
    path = parquet(tmp_path / "in.parquet", columns, use_deprecated_int96_timestamps=True, store_schema=False)
    shown = "{{ until }} {{ text }} {{ tags.size }} {{ tags }} {{ share }}"
    assert prompts(path, shown) == ["9999-12-31 00:00:00 Köln big {'size': 'big'} 0.1"]
    assert (prompts(path), prompts(path, "{{ blob }}")) == (["Köln"], [None])
    assert prompts(run_through(path, tmp_path / "out.parquet"), shown) == prompts(path, shown)
    [row] = read_rows(run_through(path, tmp_path / "out.jsonl"))
    assert (row["until"], row["text"], list(row["tags"]), row["blob"]) == (
        "9999-12-31T00:00:00",
        "Köln",
        ["size"],
        "/w==",
    )


def test_tools_and_messages_from_parquet_have_no_other_rows_keys(tmp_path):
    def row(name):
        parameters = {"type": "object", "properties": {name: {"type": "string"}}}
        call = {"type": "function", "function": {"name": name, "arguments": {name: "1"}}}
        return {
            "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}],
            "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}],
            "sampling_params": {"structured_outputs": {"json": parameters}},
            "chat_template_kwargs": {"facts": {name: 1}},
        }

    rows = [row("city"), row("day")]
    assert requests(parquet(tmp_path / "a.parquet", rows)) == requests(write_jsonl(tmp_path / "a.jsonl", rows))
    rows[0]["tools"][0]["function"]["parameters"]["default"] = None  # which JSON lines can mean
    assert requests(write_jsonl(tmp_path / "a.jsonl", rows))[0].template_kwargs["tools"] == rows[0]["tools"]


@pytest.mark.parametrize("other", [pa.string_view(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())], ids=str)
def test_shards_that_hold_text_in_other_ways_give_text(tmp_path, other):
    for name, kind in {"a": pa.string(), "b": other}.items():
        parquet(
            tmp_path / f"in/{name}.parquet", {"text": pa.array([name], kind), "l": pa.array([[name]], pa.list_(kind))}
        )
    rows = read_rows(run_through(tmp_path / "in", tmp_path / "out.parquet"))
    assert [(row["text"], row["l"]) for row in rows] == [("a", ["a"]), ("b", ["b"])]


def test_shards_may_have_more_categories_together_than_the_index_of_each_holds(tmp_path):
    for name in "ab":
        kinds = pa.array([f"{name}{n}" for n in range(100)], pa.dictionary(pa.int8(), pa.string()))
        parquet(tmp_path / f"in/{name}.parquet", {"kind": kinds})
    assert len({row["kind"] for row in read_rows(run_through(tmp_path / "in", tmp_path / "out.parquet"))}) == 200


def test_a_value_that_the_shards_common_type_cannot_hold_fails_its_row_alone(tmp_path):
    for name, (year, unit) in {"a": (2024, "ns"), "b": (9999, "us")}.items():
        parquet(tmp_path / f"in/{name}.parquet", {"at": pa.array([datetime.datetime(year, 1, 1)], pa.timestamp(unit))})
    good, bad = read_rows(run_through(tmp_path / "in", tmp_path / "out.parquet"))
    assert good["error"] is None and "'at' is a timestamp[ns]" in bad["error"] and bad["response"] == "a"


def test_types_and_names_survive_any_number_of_runs(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"bag": {"a": 1}, "gold": "a"}, {"bag": "text", "gold": "b"}])
    for number in range(4):
        path = run_through(path, tmp_path / f"{number}.parquet")
    schema = pq.read_schema(path)
    assert is_json(schema.field("bag")) and prompts(path, "{{ bag.a | default(bag) }}") == ["1", "text"]
    names = ["response", "raybatch_response", "raybatch_response_2", "raybatch_response_3"]
    assert [name for name in schema.names if "response" in name] == names
    assert [row["bag"] for row in read_rows(run_through(path, tmp_path / "last.jsonl"))] == [{"a": 1}, "text"]
    write_jsonl(tmp_path / "scored.jsonl", [dict.fromkeys(names, "old") | {names[-1]: "a", "gold": "a"}])
    assert raybatch.evaluate(tmp_path / "scored.jsonl", "gold").correct == 1


texts = st.text(st.characters(codec="utf-8") | st.sampled_from('<&"\\\n'), max_size=5)
scalars = [texts, st.integers(-(2**63), 2**63 - 1), st.floats(allow_infinity=False), st.booleans()]
# Strategies for columns, so that a column has one type, as Parquet asks.
columns = st.recursive(
    st.sampled_from(scalars).map(lambda each: st.none() | each),
    lambda inner: (
        inner.map(lambda each: st.none() | st.lists(each, max_size=2))
        | st.dictionaries(st.sampled_from(["a", "items", "é"]), inner, min_size=1).map(st.fixed_dictionaries)
    ),
    max_leaves=4,
)
tables = st.tuples(columns, columns).flatmap(
    lambda pair: st.lists(st.fixed_dictionaries({"x": pair[0], "range": pair[1]}), min_size=1, max_size=3)
)
TEMPLATES = ["{{ x }}.", "{{ range | tojson }}", "{{ x | default('-') | trim }}.", "{{ x.a }}.", "{{ x | join('+') }}."]
TEMPLATES += ["{% if range %}{{ range.items | default(range) }}{% endif %}."]


@pytest.mark.slow
@settings(max_examples=40)
@given(tables, st.booleans())
def test_a_table_gives_the_same_requests_in_any_format_and_after_any_run(tmp_path_factory, rows, omits_nulls):
    folder = tmp_path_factory.mktemp("table")
    rows = json.loads(json.dumps(rows, sort_keys=True))  # a struct has its keys in one order
    lines = [
        {"n": 0} | {name: each for name, each in row.items() if each is not None or not omits_nulls} for row in rows
    ]
    given = [write_jsonl(folder / "in.jsonl", lines), parquet(folder / "in.parquet", rows)]
    outputs = [run_through(path, folder / f"{path.name}.{kind}") for path in given for kind in ("jsonl", "parquet")]
    read = [
        [item.row for item in inputs.rows_of(inputs.scan(inputs.files_of(str(path)), ()))] for path in given + outputs
    ]

    def shown(template, row):
        try:
            return template.render(row)
        except RowError:
            return None

    for template in map(Template, TEMPLATES):
        first, *others = ([shown(template, row) for row in each] for each in read)
        assert others == [first] * 5
    assert requests(given[0], prompt=TEMPLATES[1]) == requests(given[1], prompt=TEMPLATES[1])
    assert all(strict_rows(path) for path in outputs[::2])


def png(image, **options):
    image.save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (png(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (png(Image.new("LA", (2, 2), (0, 128))), (127, 127, 127)),
        (png(Image.new("P", (2, 2), 0), transparency=0), (255, 255, 255)),
        (png(Image.fromarray(np.full((2, 2), 0x4040, np.uint16))), (64, 64, 64)),
    ],
    ids=["transparent", "half", "palette", "16 bits"],
)
def test_an_image_reaches_any_engine_as_a_viewer_shows_it(data, colour):
    assert images.load(data).getpixel((0, 0)) == colour
    sent = base64.b64decode(images.as_url(data).partition(",")[2])
    assert Image.open(io.BytesIO(sent)).convert("RGB").getpixel((0, 0)) == colour


def test_a_row_cannot_name_another_model_among_its_settings(tmp_path):
    rows = [{"text": "a", "sampling_params": given} for given in ({"model": "other"}, {"messages": []}, {"top_k": 1})]
    assert [bool(each) for each in requests(write_jsonl(tmp_path / "in.jsonl", rows))] == [False, False, True]


def test_a_plain_template_gives_the_same_text_as_through_jinja():
    rng = random.Random(0)
    values = ["a", " b\r\n", "", " ", None, 1, 2.5, b"c", ["d"], {"items": "e"}, {"items": None}, {"Items": "f"}]
    names = ["a", "A", "row", "self", "range", "true", "choices"]

    def outcome(source, row):
        try:
            return Template(source, constants={"choices": ["x"]}).render_not_blank(row)
        except RowError as error:
            return str(error)

    for _ in range(300):
        printed = [f"{{{{ {rng.choice(names)}{rng.choice(['', '', '.items', '.a'])} }}}}" for _ in range(2)]
        source = "".join(rng.choices([*printed, "Say ", "\r\n", "{# note #}"], k=3))
        row = {name: rng.choice(values[: rng.choice([2, 12])]) for name in rng.sample(names, 6)}
        assert outcome(source, row) == outcome("{% if false %}{% endif %}" + source, row), (source, row)
