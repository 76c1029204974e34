"""Tests the report of a run: `raybatch status --html`, and a Status in a notebook."""

import math
import shutil

import pytest

import raybatch
from raybatch.cli import main
from raybatch.evaluation import report
from raybatch.evaluation.charts import Histogram, LabelCounts
from raybatch.evaluation.report import summarise_rows
from raybatch.output.error_causes import ErrorCauses
from raybatch.output.folder import OutputFolder
from raybatch.output.reader import OutputReader
from tests.support.helpers import ROOT, TOOLS, WEATHER, batch_line, write_jsonl
from tests.support.openai_server import text_of
from tests.support.pages import MARKUP, assert_it_fits_a_phone, words_of


@pytest.fixture
def echo(echo_session):
    server, _ = echo_session
    before = server.answer, server.fault
    yield server
    server.answer, server.fault = before


@pytest.fixture
def report_of(echo_session, tmp_path):
    """Return a function that runs a job on rows, and returns the words of its report."""

    def report_of(rows, output="out", **fields):
        source = write_jsonl(tmp_path / "in.jsonl", rows)
        return words_of(echo_session[1].run(source, output=tmp_path / output, **fields)._repr_html_())

    return report_of


def troubled(echo):
    """Return 30 rows, of which 5 will fail for two causes and 5 will be cut off."""
    cut = {"message": {"content": "and so"}, "finish_reason": "length"}
    echo.answer = lambda body: cut if "long" in text_of(body) else f"echo: {text_of(body)}"
    echo.fault = lambda body: (413, {}, f"{text_of(body)!r} is not allowed") if "bad" in text_of(body) else None
    texts = [*(f"fine {n}" for n in range(20)), *["long"] * 5, "bad one", "bad two", "bad three", None, None]
    return [{"id": f"id-{n}", "text": text, "error": "mine", "response": "mine"} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("output", "fields"),
    [("out", {}), ("out.jsonl", {}), ("out.csv", {"columns": "id"}), ("out.parquet", {"name": "one"})],
)
def test_errors_cut_off_answers_lengths_cost_and_prompts(report_of, echo, output, fields):
    job = {"prompt": "Say: {{ text }}", "system": "Be brief.", "token_prices": "1000,2000", "order": "input"}
    words = report_of(troubled(echo), output, **job, **fields)
    assert "Finished: 30 of 30 rows" in words and "Failed 5 (16.7%)" in words and "Cut off 5 (20.0%) of 25" in words
    rejected, null = words.index("3 rows The server rejected the request with HTTP 413"), words.index("2 rows The")
    assert rejected < null and "Example Row 26" in words[rejected:null] and "id id-25" in words[rejected:null]
    assert "Answer lengths, in tokens 2 25" in words and "Cost 0.175, or 5.833 for 1,000 rows" in words
    assert ("Row 1 Prompt system: Be brief. user: Say: fine 0" in words) == ("columns" not in fields)
    assert "response echo: Say: fine 0" in words


def test_the_prompt_of_a_hook_outlasts_the_hook_and_the_input_and_holds_no_secret(
    report_of, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("HF_TOKEN", "hf_a_secret")

    def preprocess(row):
        return {"prompt": f"{row['text'].upper()} hf_a_secret {'.' * 9000} the end"}

    def postprocess(row):
        return {"id": row["id"], "text": row["text"], "is_even": row["id"] % 2 == 0}

    report_of([{"id": n, "text": f"row {n}"} for n in range(9)], preprocess=preprocess, postprocess=postprocess)
    (tmp_path / "in.jsonl").unlink()
    assert main(["status", str(tmp_path / "out"), "--html", str(tmp_path / "new/page.html")]) == 0
    words = words_of((tmp_path / "new/page.html").read_text())
    assert "Prompt ROW 0 [hidden] ..." in words and "characters cut …] ..." in words and "... the end" in words
    assert "Label counts: is_even True 5 False 4" in words and "Cost Not known" in words
    assert "Finished: 9 of 9" in capsys.readouterr().out
    assert not [path for path in tmp_path.rglob("*.json") if "hf_a_secret" in path.read_text()]


def test_choices_are_counted_and_answers_from_a_cache_have_their_prompts(report_of, echo, tmp_path):
    echo.answer = lambda body: "yes" if "1" in text_of(body) else "no"
    rows, job = [{"text": f"row {n}"} for n in range(3)], {"choices": "yes,no", "cache": str(tmp_path / "cache")}
    assert "Label counts: response no 2 yes 1" in report_of(rows, **job)
    words = report_of(rows, overwrite=True, **job)
    assert "3 from the cache" in words and "Prompt user: row 2" in words
    assert len(list(tmp_path.glob("out/_raybatch/prompts-*"))) == 1


def test_tool_calls_are_no_empty_answers_and_labels_that_look_alike_are_told_apart(report_of, echo):
    call = {"message": {"content": "", "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": "{}"}}]}}
    echo.answer = lambda body: [call, "yes", "yes "][int(text_of(body)) % 3]
    words = report_of([{"text": str(n)} for n in range(9)], tools=TOOLS, order="input")
    assert all(f"{label} 3" in words for label in ("A call of weather", "yes", "yes·")) and "Empty" not in words


def test_an_answer_that_failed_for_being_cut_off_counts_as_cut_off(report_of, echo):
    cut = {"message": {"content": '{"ci'}, "finish_reason": "length"}
    echo.answer = lambda body: cut if text_of(body) == "a" else '{"city": "Oslo"}'
    words = report_of([{"text": "a"}, {"text": "b"}], json_schema=WEATHER)
    assert "Cut off 1 (50.0%) of 2 answers" in words and "1 failed for it" in words


def test_a_part_that_a_retry_replaces_meanwhile_is_not_called_damaged(report_of, echo, tmp_path):
    echo.fault = lambda body: (400, {}, "No.") if text_of(body) == "b" else None
    report_of(rows := [{"text": "a"}, {"text": "b"}])
    reader = OutputReader(folder := OutputFolder(str(tmp_path / "out")), folder.plan(), verify_at_once=False)
    assert reader.totals["rows_failed"] == 1
    echo.fault = lambda body: None
    report_of(rows, retry_failed=True)
    assert not summarise_rows(reader, math.inf).causes


def test_batch_lines_and_vectors(report_of, echo, server, tmp_path):
    words = report_of([batch_line("a", "Hello"), batch_line("b", stream=True)], "out.jsonl")
    assert "1 row stream" in words and "custom_id b" in words and "Prompt user: Hello response echo: Hello" in words
    job = {"model": "echo", "endpoint": server.url, "task": "embed"}
    words = words_of(raybatch.run([{"text": "abc"}], tmp_path / "vectors", **job)._repr_html_())
    assert "Lengths of the texts, in tokens 3 1" in words and "Prompt abc embedding [3, 1]" in words


def test_each_step_has_its_own_and_a_retry_leaves_no_old_error(report_of, echo, tmp_path):
    steps = [{"name": "first", "prompt": "{{ text }}"}, {"name": "second2", "prompt": "On {{ first.response }}"}]
    rows = [{"text": text} for text in ("a", "b", "c")]
    echo.fault = lambda body: (400, {}, "No.") if text_of(body) in ("b", "On echo: c") else None
    words = report_of(rows, steps=steps)
    assert "1 row Step first: The server" in words and "1 row Step second2: The server" in words
    assert "Step second2: finished, 2 of 2 rows" in words and "user: On echo: a second2.response echo: On" in words
    echo.fault = lambda body: None
    words = report_of(rows, steps=steps, retry_failed=True)
    step = words_of(raybatch.status(tmp_path / "out").steps[0]._repr_html_())
    assert "Row 1 Prompt user: a" in step and "On echo" not in step
    assert "Errors by cause" not in words and words.count("Answer lengths, in tokens 2 3") == 2


def test_a_job_of_steps_that_is_under_way_has_its_errors_and_no_share_or_rate_yet(report_of, echo, tmp_path):
    steps = [{"name": "first", "prompt": "{{ text }}"}, {"name": "second", "prompt": "On {{ first.response }}"}]
    echo.fault = lambda body: (401, {}, "No.") if text_of(body).startswith("On") else None
    with pytest.raises(raybatch.JobFailed):
        raybatch.run(
            [{"text": "a"}, {"text": None}],
            tmp_path / "out",
            model="echo",
            endpoint=echo.url,
            steps=steps,
            token_prices="1000,0",
        )
    found = raybatch.status(tmp_path / "out")
    assert found.cost_per_1000_rows is None and "The cost is 0.003\n" in str(found)
    assert "Failed 1 Cut off" in (words := words_of(found._repr_html_())) and "Example Row 2" in words


@pytest.mark.parametrize("stored", ["runs-1/finished.parquet", "runs-1/interrupted"])
def test_a_run_of_the_first_release_has_no_prompts(stored, tmp_path):
    shutil.copytree(ROOT / "tests/stored/runs-1", tmp_path / "runs-1")
    assert "no record of their prompts" in words_of(raybatch.status(tmp_path / stored)._repr_html_())


def test_a_notebook_reads_only_some_of_a_large_run_and_says_so(report_of, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "NOTEBOOK_BYTES", 3000)
    words = report_of([{"text": None if n == 17 else f"row {n}"} for n in range(40)], part_rows=2)
    assert "of the 40 rows. raybatch status" in words and "Example Row 18" in words
    raybatch.status(tmp_path / "out", html=tmp_path / "page.html")
    assert "Answer lengths, in tokens 2 39" in words_of((tmp_path / "page.html").read_text())


def test_a_status_whose_rows_are_gone_or_damaged_says_so(report_of, tmp_path):
    report_of([{"text": "a"}])
    then = raybatch.status(tmp_path / "out")
    report_of([{"text": "b"}, {"text": "c"}], overwrite=True)
    assert "1 of 1 rows" in (words := words_of(then._repr_html_())) and "Another run has taken" in words
    with open(OutputFolder(then.output).part_path(1, "parquet"), "r+b") as part:
        part.write(b"oops")
    with pytest.raises(raybatch.Refused, match="not as raybatch wrote it"):
        raybatch.status(then.output, html=tmp_path / "page.html")
    with pytest.raises(raybatch.Refused, match=r"must end in \.html"):
        raybatch.status(then.output, html=tmp_path / "in.jsonl")
    shutil.rmtree(then.output)
    assert "The rows cannot be shown. There is no raybatch run" in words_of(then._repr_html_())


@pytest.mark.slow
def test_in_a_browser_users_text_stays_text(report_of, echo, tmp_path, browser):
    rows = [
        {"text": MARKUP, MARKUP: "שלום עולם. " * 3},
        {"text": f"bad {MARKUP}"},
        {"text": "a\0\ud800"},
        *troubled(echo),
    ]
    report_of(rows, "out.jsonl", order="input", token_prices="1,2")
    raybatch.status(tmp_path / "out.jsonl", html=tmp_path / "page.html")
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())
    assert {f"user: {MARKUP}", f"echo: {MARKUP}", MARKUP} <= set(page.locator("td, th").all_inner_texts())
    assert page.title() == "raybatch status" and len(requests) == 1 and not page.locator("img, script").count()
    assert page.get_by_text("שלום").evaluate("text => getComputedStyle(text).direction") == "rtl"
    assert_it_fits_a_phone(page, "report")


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        (["It has 9 tokens.", "It has 1,200 tokens."], {"It has … tokens.": 2}),
        (["With HTTP 400: no", "With HTTP 413: no"], {"With HTTP 400: no": 1, "With HTTP 413: no": 1}),
        (["hook raised KeyError: 'a'", "hook raised KeyError: 'b'"], 2),
        (["Cannot read /a/b.png: gone", "Cannot read s3://c/d.png: gone"], {"Cannot read …: gone": 2}),
        (["Bad: 'x' isn't one. Its text: a", "Bad: \"it's\" isn't one. Its text: b"], {"Bad: … isn't one.": 2}),
        ([f"HTTP 400: {{'error': {{'message': '{each}', 'code': 1}}}}" for each in ("Filtered", "Too long")], 2),
        (["Refused: no"] * 3 + [f"Refused: {'a' * n}" for n in range(1, 99)], {"Refused: …": 98, "Refused: no": 3}),
    ],
)
def test_errors_that_differ_only_in_a_rows_own_values_have_one_cause(errors, expected):
    causes = ErrorCauses()
    for error in errors:
        causes.add(error, None)
    found = {cause.title: cause.rows for cause in causes.commonest_first()}
    assert expected in (found, len(found))


def test_endless_causes_and_labels_are_counted_in_bounded_memory():
    causes, labels = ErrorCauses(), LabelCounts()
    for number in range(12_000):
        causes.add(word := "".join(chr(97 + int(digit)) for digit in str(number)), None)
        labels.add(word)
    assert len(found := causes.commonest_first()) == 201 and sum(each.rows for each in found) == 12_000
    assert labels.bars()[-1] == ("All others", 11_980) and not labels.are_few


@pytest.mark.parametrize(
    ("values", "first", "last"),
    [
        ([0], "0", "0"),
        ([3, 512], "0 to 49", "500 to 549"),
        ([-0.25, 0.7], "-0.3 to -0.2", "0.7 to 0.8"),
        ([0.5, 0.99999], "0.5 to 0.55", "0.95 to 1"),
    ],
)
def test_a_histogram_has_round_bins(values, first, last):
    histogram = Histogram()
    for value in (*values, None, float("nan")):
        histogram.add(value)
    bars = histogram.bars()
    assert (bars[0], bars[-1]) == ((first, 1), (last, 1)) and sum(count for _, count in bars) == len(values)
