"""`chunk` and `gather`. An endpoint counts three bytes as a token."""

import pyarrow as pa
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st

import raybatch
from raybatch.datatypes import Item
from raybatch.job.fields import Job, validate_fields
from raybatch.pipeline.chunking import Chunker
from raybatch.pipeline.resolved_job import resolve_job
from raybatch.pipeline.row_processing import prepare_row
from raybatch.request import splitting
from tests.support.documents import sentences
from tests.support.helpers import CHAT_MODEL, EMBEDDING_MODEL, read_rows, write_jsonl
from tests.support.openai_server import text_of

DOCUMENTS = [
    {"id": "a", "text": "Apples are red.\n\nBeans are green.\n\nCorn is yellow."},
    {"id": "b", "text": "Dates are brown."},
]
NOTES = {"name": "notes", "chunk": "text", "chunk_tokens": 7, "prompt": "note {{ item | trim }}"}
JOIN = "join{% for each in notes %} [{{ each.response }}]{% endfor %}"
SUMMARY = {"name": "summary", "gather": "notes", "prompt": JOIN}
WHOLE = [
    "join [note Apples are red.] [note Beans are green.] [note Corn is yellow.]",
    "join [note Dates are brown.]",
]
HOSTED = {"model": "hosted", "endpoint": "http://127.0.0.1:9/v1"}
BOTH_FORMATS = pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])


@pytest.fixture
def server(echo_session):
    echo, _ = echo_session
    echo.bodies, echo.answer, echo.fault = [], text_of, lambda body: None
    return echo


@pytest.fixture
def run(echo_session, server, tmp_path):
    def run(rows=DOCUMENTS, output="out.jsonl", **fields):
        server.bodies = []
        echo_session[1].run(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / output, **fields)
        return read_rows(tmp_path / output)

    return run


def responses(results):
    return [responses(each) if isinstance(each, list) else each and each["response"] for each in results]


@BOTH_FORMATS
def test_each_chunk_is_a_row_that_says_where_it_is_and_does_not_repeat_its_text(run, output):
    rows = run([*DOCUMENTS, {"id": "c", "text": " "}], output, chunk="text", chunk_tokens=7)
    assert list(rows[0])[:5] == ["id", "item", "item_index", "item_start", "response"]
    assert [(row["id"], row["item_index"], row["item_start"], row["response"]) for row in rows] == [
        ("a", 0, 0, "Apples are red.\n\n"),
        ("a", 1, 17, "Beans are green.\n\n"),
        ("a", 2, 35, "Corn is yellow."),
        ("b", 0, 0, "Dates are brown."),
        ("c", None, None, None),
    ]
    assert rows[-1]["error"] == "There is nothing to chunk: this row's text is blank."


def test_apply_embeds_chunks_and_keeps_their_text_if_it_is_asked_to(echo_session, server):
    rows = echo_session[1].apply(DOCUMENTS, chunk="text", chunk_tokens=7, columns="text")
    assert len(rows) == 4 and all(row["text"][row["item_start"] :].startswith(row["item"]) for row in rows)
    rows = raybatch.apply(DOCUMENTS, model="echo", endpoint=server.url, task="embed", chunk="text", chunk_tokens=7)
    assert [row["embedding"][0] for row in rows] == [17, 18, 15, 16] and "text" not in rows[0]


@pytest.mark.slow
def test_a_processor_makes_the_chunks_that_a_run_makes(run, server):
    given = [*DOCUMENTS, {"id": "c", "text": None}]
    fields = {"chunk": "text", "chunk_tokens": 7, "prompt": "{{ item_index }} {{ item }}"}
    processor = raybatch.build_processor(model="echo", endpoint=server.url, **fields)
    rows = processor(ray.data.from_items(given)).take_all()
    assert sorted(rows, key=lambda row: (row["id"], row["item_index"])) == run(given, "out.parquet", **fields)


@BOTH_FORMATS
def test_a_failed_chunk_fails_its_document_and_a_retry_asks_only_for_that_chunk(run, server, tmp_path, output):
    server.fault = lambda body: "Beans" in text_of(body) and (413, {}, "no")
    first, second = run(output=output, steps=[NOTES, SUMMARY])
    assert first["error"].startswith("Step notes: At the chunk with item_index 1: ") and first["summary"] is None
    assert responses(first["notes"]) == ["note Apples are red.", None, "note Corn is yellow."]
    assert list(second) == ["id", "text", "notes", "summary", "error"] and second["summary"]["response"] == WHOLE[1]
    raybatch.status(tmp_path / output, html=tmp_path / "report.html")
    assert "note Apples are red." in (tmp_path / "report.html").read_text()

    server.fault = lambda body: None
    rows = run(output=output, steps=[NOTES, SUMMARY], retry_failed=True)
    assert server.texts == ["note Beans are green.", WHOLE[0]]
    assert [(row["summary"]["response"], row["error"]) for row in rows] == [(WHOLE[0], None), (WHOLE[1], None)]


def test_a_job_fails_by_its_documents_however_few_of_their_chunks_have_failed(run, server):
    server.fault = lambda body: "Beans" in text_of(body) and (413, {}, "no")
    with pytest.raises(raybatch.JobFailed, match="Every row failed"):
        run(DOCUMENTS[:1] * 2, steps=[NOTES, SUMMARY])


@BOTH_FORMATS
def test_gathers_nest_and_take_every_step_since_the_split(run, output):
    steps = [
        {"name": "part", "for_each": "parts", "prompt": "part {{ item_index }}"},
        NOTES | {"chunk": "item", "prompt": "{{ part_item_index }}.{{ item_index }}", "where": "item not like 'B%'"},
        {"name": "check", "when": "item_start = 0", "prompt": "first"},
        {"name": "section", "gather": "notes", "prompt": "{{ item_index }} has {{ notes | length }}"},
        {"name": "book", "gather": "part", "prompt": "{{ section | map(attribute='response') | join(', ') }}"},
    ]
    steps[1]["prompt"] += "{{ item[:0] }}"
    full, empty = run([{"parts": [each["text"] for each in DOCUMENTS]}, {"parts": []}], output, steps=steps)
    assert list(full) == ["parts", "part", "notes", "check", "section", "book", "error"]
    assert responses(full["notes"]) == [["0.0", "0.2"], ["1.0"]]
    assert responses(full["check"]) == [["first", None], ["first"]]
    assert full["book"]["response"] == "0 has 2, 1 has 1"
    assert (empty["part"], empty["book"], empty["error"]) == ([], None, None)


@pytest.mark.slow
def test_a_program_joins_the_rows_of_a_program_whose_types_widen(run, tmp_path):
    def measure(row):
        return {"size": 1} if row["id"] == "a" else {"size": {"in": "words"}, "late": True}

    steps = [
        {"name": "sizes", "chunk": "text", "chunk_tokens": 7, "program": measure},
        {"name": "total", "gather": "sizes", "program": lambda row: {"count": len(row["sizes"])}},
    ]
    rows = run(output="out.parquet", steps=steps, part_rows=1, order_window=1)
    assert [row["total"]["count"] for row in rows] == [3, 1]
    assert [(each["size"], each["late"]) for row in rows for each in row["sizes"]][2:] == [
        ("1", None),
        ('{"in": "words"}', True),
    ]


def test_the_answers_for_a_chunked_response_do_not_take_its_name(echo_session, server):
    [row] = echo_session[1].apply([{"response": "Long."}], chunk="response", prompt="Shorten {{ item }}")
    assert row["raybatch_response"] == "Shorten Long." and "response" not in row


def test_a_condition_may_pass_over_a_blank_text(run):
    rows = run([{"text": None}, {"text": ""}, {"text": "a"}], chunk="text", when="text != ''")
    assert [(row["response"], row["error"]) for row in rows] == [(None, None), (None, None), ("a", None)]


def test_a_processor_copies_a_text_to_its_chunks_only_if_they_read_it():
    block = pa.table({"text": ["A sentence. " * 5000]})
    for prompt, copies in {"{{ item }}": 0, "{{ Text }} {{ item }}": 10}.items():
        job = validate_fields(Job, {"input": "in", "output": "out", "chunk": "text", "prompt": prompt} | HOSTED)
        rows = pa.concat_tables(chunker_of(**HOSTED).chunk_block(block, job))
        assert (len(rows), len(rows["text"].drop_null())) == (10, copies)


def test_a_job_that_stops_within_a_document_asks_no_chunk_again(run, server):
    server.fault = lambda body: text_of(body).startswith("join") and (401, {}, "expired")
    with pytest.raises(raybatch.JobFailed):
        run(DOCUMENTS[:1], steps=[NOTES, SUMMARY])
    server.fault = lambda body: None
    assert run(DOCUMENTS[:1], steps=[NOTES, SUMMARY])[0]["summary"]["response"] == WHOLE[0]
    assert server.texts == WHOLE[:1]


def test_an_inputs_own_item_index_stays(run):
    rows = run([{"list": ["x", "y"], "item_index": "mine"}], for_each="list", prompt="{{ item }} {{ item_index }}")
    assert [row["response"] for row in rows] == ["x mine", "y mine"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chunk": "txt"}, "chunk uses 'txt'.*Did you mean 'text'"),
        ({"chunk": "n"}, "chunk needs a text, and n is a int64"),
        ({"chunk": "text", "prompt": "Summarise {{ text }}"}, "The prompt does not use the chunk"),
        ({"chunk": "text", "for_each": "text"}, "give each a step of its own"),
        ({"chunk": "text", "chunk_tokens": 5, "chunk_overlap": 5}, "chunk_overlap must be below"),
        ({"chunk_tokens": 5}, "chunk_tokens has no effect without chunk"),
        ({"gather": "notes"}, "this job has no steps"),
        ({"steps": [NOTES, SUMMARY | {"gather": "note"}]}, "no earlier step with chunk.*Did you mean 'notes'"),
        ({"steps": [NOTES, SUMMARY, SUMMARY | {"name": "again"}]}, "Step again: .*joined already"),
        ({"steps": [NOTES, SUMMARY | {"prompt": None}]}, "gather needs a prompt or a program"),
        ({"steps": [NOTES, SUMMARY | {"prompt": "{{ notes.response }}"}]}, "notes is a list"),
        ({"steps": [NOTES, SUMMARY | {"prompt": "{{ item }}"}]}, "The prompt uses 'item'"),
        ({"steps": [NOTES, SUMMARY | {"follows": "notes"}]}, "those of notes have been gathered"),
    ],
)
def test_a_mistake_is_refused_before_any_request(run, server, fields, message):
    with pytest.raises(raybatch.Refused, match=message):
        run([{"text": "a", "n": 1}], **fields)
    assert not server.bodies


def test_a_plan_counts_the_chunks(server, tmp_path):
    forecast = raybatch.plan(DOCUMENTS, model="echo", endpoint=server.url, steps=[NOTES, SUMMARY])
    assert [step.rows for step in forecast.steps] == [4, 2]


def chunker_of(**fields):
    resolved = resolve_job(validate_fields(Job, {"input": "in", "output": "out", "chunk": "text"} | fields))
    return Chunker.of(resolved.job, resolved, resolved.resolve_model())


_SCRIPTS = ("abcdefg", "文字句子很长", "ابتثجحخ", "कखगि्ा", "กขคงจ้", "👩‍👩‍👧🇳🇴é", "0123456789", '"\\<&{}')
_PIECES = st.one_of(
    *(st.text(letters, min_size=1, max_size=40) for letters in _SCRIPTS),
    st.sampled_from([" ", ". ", "。", "؟ ", "\n", "\r\n", "\n\n", " " * 90, "a" * 300, "<|im_end|>", "[SEP]"]),
    st.text(min_size=1, max_size=20),
)
TEXTS = st.builds(lambda pieces, times: "".join(pieces) * times, st.lists(_PIECES, max_size=30), st.integers(1, 8))
SIZES = st.integers(16, 80).flatmap(lambda tokens: st.tuples(st.just(tokens), st.sampled_from([0, 0, 3, tokens // 2])))


def assert_covered(text, spans):
    """Only white space may lie outside the chunks, and each chunk has something else."""
    ends = [0, *(end for _, end in spans)]
    starts = [*(start for start, _ in spans), len(text)]
    assert starts == sorted(starts) and ends == sorted(set(ends))
    assert not "".join(text[end:start] for end, start in zip(ends, starts, strict=True)).strip()
    assert all(text[start:end].strip() for start, end in spans)


@given(TEXTS, SIZES)
def test_the_splitter_covers_any_text_exactly(text, sizes):
    tokens, overlap = sizes
    spans = list(splitting.split(text, len, tokens, overlap))
    covered = 0
    for start, end in spans:
        assert covered - overlap <= start <= covered < end <= start + tokens
        covered = end
    assert covered == len(text)


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize(
    "fields",
    [
        HOSTED,
        {"model": CHAT_MODEL, "prompt": "{{ item }}\nAgain: {{ item | tojson }}", "max_tokens": 20},
        {"model": EMBEDDING_MODEL, "task": "embed", "prompt": "About pumps: {{ item }}"},
    ],
    ids=["endpoint", "generate", "embed"],
)
def test_the_chunks_of_any_text_fit_their_limit_and_their_request_and_cover_it(fields):
    from dataclasses import replace

    from transformers import AutoTokenizer

    context = 400 if "max_tokens" in fields else 90
    is_local = "endpoint" not in fields
    usual = chunker_of(**fields, engine_kwargs={"max_model_len": context} if is_local else {})
    tokenizer = AutoTokenizer.from_pretrained(fields["model"]) if is_local else None

    def read_by_the_model(chunk):
        request = prepare_row(usual.task, None, Item(0, {"item": chunk})).request
        if request.inputs:
            return len(tokenizer.encode(*request.inputs))
        return 20 + len(tokenizer.apply_chat_template(request.messages, add_generation_prompt=True, return_dict=False))

    @settings(max_examples=150)
    @given(TEXTS, SIZES, st.booleans())
    def check(text, sizes, is_by_default):
        tokens, overlap = sizes
        chunker = replace(usual, tokens=None if is_by_default else tokens, overlap=overlap)
        spans = chunker.spans_in(text, {}) if text.strip() else []
        assert_covered(text, spans)
        for chunk in (text[start:end] for start, end in spans):
            count = len(tokenizer.tokenize(chunk)) if is_local else len(chunk.encode()) / 3
            assert count <= (chunker.tokens or 2000) and (not is_local or read_by_the_model(chunk) <= context)

    check()


@pytest.mark.slow
@pytest.mark.model
def test_chunks_end_at_paragraphs_fill_the_model_and_need_room():
    text = "\n\n".join(" ".join(sentences(5, seed)) for seed in range(30))
    chunker = chunker_of(model=EMBEDDING_MODEL, task="embed")
    chunks = [text[start:end] for start, end in chunker.spans_in(text, {})]
    assert "".join(chunks) == text and all(chunk.endswith(".\n\n") for chunk in chunks[:-1])
    assert 190 < max(map(chunker.counter.in_text, chunks)) <= 254

    fields = {"model": CHAT_MODEL, "prompt": "{{ text }} {{ item }}", "engine_kwargs": {"max_model_len": 2048}}
    with pytest.raises(raybatch.errors.RowError, match=r"no room for a chunk: the model reads 2,048 .* max_tokens 512"):
        chunker_of(**fields).spans_in(text, {"text": text})
    assert len(chunker_of(**fields, truncate=True, chunk_tokens=100).spans_in(text, {"text": text})) == 30


def test_the_work_of_splitting_a_text_without_spaces_grows_with_its_length():
    def work(length):
        counted = []
        list(splitting.split("a" * length, lambda text: counted.append(len(text)) or len(text), 50))
        return sum(counted)

    assert work(40_000) < 5 * work(10_000)
