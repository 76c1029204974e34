"""Tests `raybatch eval` and `raybatch compare`."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sklearn.metrics
from scipy import stats

import raybatch
from raybatch import openai_format
from raybatch.cli import main
from raybatch.evaluation import metrics
from tests.support.helpers import write_jsonl
from tests.support.pages import MARKUP


def output(path, *answers, **columns):
    rows = [
        {"id": n, "gold": "yes", "response": each, "finish_reason": "stop", "error": None}
        for n, each in enumerate(answers)
    ]
    return write_jsonl(
        path, [row | {name: values[n] for name, values in columns.items()} for n, row in enumerate(rows)]
    )


@pytest.mark.parametrize(
    ("metric", "answer", "reference", "is_right"),
    [
        ("exact", "Paris", "paris", False),
        ("exact", "3", 3.0, True),
        ("exact", "2020-01-02", datetime.date(2020, 1, 2), True),
        ("exact", {"a": 1.0, "b": [2]}, {"b": [2], "a": 1}, True),
        ("normalised", "  PARIS. ", "Paris", True),
        ("normalised", "-1.5", "15", False),
        ("normalised", "?", "!", False),
        ("number", "So 3 cost $1,200.50.", "First 2 + 2\n#### 1200.5", True),
        ("number", "It is 10-7", 7, True),
        ("number", "It falls to -7", 7, False),
        ("number", "1,2,3", "3", True),
        ("number", "none", "none", False),
        ("number", r"So \boxed{1{,}000}.", "1000", True),
        ("number", r"-\$12\,500", -12500, True),
        ("number", r"\boxed{\frac{3}{4}}", 0.75, True),
        ("number", "3/4", "1/4", False),
        ("number", "1.5e3", 1500, True),
        ("number", "On 1/2/2020", 2020, True),
    ],
)
def test_metrics(metric, answer, reference, is_right):
    assert metrics.choose(metric)(answer, reference) is is_right


@pytest.mark.parametrize(("part", "whole"), [(0, 7), (3, 10), (5, 10), (480, 1000), (100_000, 201_000)])
def test_the_statistics_equal_scipys(part, whole):
    test = stats.binomtest(part, whole)
    assert metrics.wilson_interval(part, whole) == pytest.approx(tuple(test.proportion_ci(method="wilson")), abs=1e-6)
    assert metrics.mcnemar(part, whole - part) == pytest.approx(test.pvalue, rel=1e-6)


def test_failed_and_cut_off_rows_stay_in_the_denominator(tmp_path, capsys):
    columns = {"gold": ["yes", "no", "no", "yes", "yes"], "error": [None, None, None, "broke", None]}
    path = output(
        tmp_path / "a.jsonl", "yes", "no", "yes", "yes", "ye", finish_reason=["stop"] * 4 + ["length"], **columns
    )
    assert main(["eval", str(path), "--reference", "Gold", "--json"]) == 0
    score = json.loads(capsys.readouterr().out)
    assert [score[name] for name in ("rows", "correct", "accuracy", "rows_failed", "rows_cut_off")] == [5, 2, 0.4, 1, 1]
    of_a_label = {"precision": 1, "recall": 0.5, "f1": 2 / 3}
    assert score["by_label"]["no"] == {"rows": 2, "correct": 1, "accuracy": 0.5} | of_a_label
    (tmp_path / "own.py").write_text("def score(answer, reference):\n    return reference.startswith(answer)\n")
    assert main(["eval", str(path), "--reference", "gold", "--metric", str(tmp_path / "own.py")]) == 0
    assert "Accuracy 60.0%: 3 of 5" in capsys.readouterr().out


def test_the_result_is_told_from_an_input_column_of_the_same_name(tmp_path):
    columns = {"label": [1, 0], "error": ["mine", None], "raybatch_label": ["1", "1"], "raybatch_error": [None, None]}
    pq.write_table(pa.table(columns | {"parsed": [{"n": 1}, {"n": 0}]}), path := tmp_path / "a.parquet")
    assert (raybatch.evaluate(path, "label").correct, raybatch.evaluate(path, "label", column="parsed.n").correct) == (
        1,
        2,
    )


def test_a_runs_own_result_is_scored_and_not_an_input_column_with_the_prefix(echo_session, tmp_path):
    rows = [{"text": "a", "gold": "echo: a", "raybatch_response": "of an earlier run"}]
    echo_session[1].run(write_jsonl(tmp_path / "in.jsonl", rows), output=tmp_path / "out")
    assert raybatch.evaluate(tmp_path / "out", "gold").correct == 1


@pytest.mark.slow
def test_two_runs_are_joined_by_id_with_their_records(run, server, tmp_path):
    source = write_jsonl(
        tmp_path / "in.jsonl", [{"id": 1, "text": "1", "gold": 1}, {"id": "b", "text": "x", "gold": "x"}]
    )
    server.answer = lambda body: body["messages"][0]["content"]
    run(source, "a", prompt="{{ text }}!")
    run(source, "b.jsonl", prompt="{{ text }}")
    found = raybatch.compare(tmp_path / "a", tmp_path / "b.jsonl", reference="gold")
    assert (found.same, found.changed, found.fixed, found.broken, found.p_value) == (0, 2, 2, 0, pytest.approx(0.5))
    assert found.differences == {"prompt": ["{{ text }}!", "{{ text }}"]}


def test_the_outputs_of_a_batch_file_are_joined_by_custom_id(tmp_path):
    for name, texts in {"a": "xy", "b": "xz"}.items():
        bodies = [{"choices": [{"message": {"content": text}}]} for text in texts]
        write_jsonl(tmp_path / f"{name}.jsonl", [openai_format.answered_line(n, body) for n, body in enumerate(bodies)])
    found = raybatch.compare(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    assert (found.same, found.changed) == (1, 1)


def test_a_metric_that_gives_numbers_gives_their_mean(tmp_path):
    path = output(tmp_path / "a.jsonl", "a", "b")
    score = raybatch.evaluate(path, "gold", metric=lambda answer, reference: 0.3)
    assert score.accuracy == pytest.approx(0.3) and str(score).startswith("Mean 0.3: over 2 rows")
    found = raybatch.compare(
        path, output(tmp_path / "b.jsonl", "aaa", "b"), reference="gold", metric=lambda a, _: len(a)
    )
    assert (found.accuracy_a, found.accuracy_b, found.fixed) == (1, 2, 1) and "The mean goes from 1 to 2" in str(found)
    with pytest.raises(raybatch.Refused, match=r"returned nan, at row 1"):
        raybatch.evaluate(path, "gold", metric=lambda answer, reference: float("nan"))


@pytest.mark.parametrize("count", [2, 3, 5, 6, 40, 3000])
def test_means_and_paired_differences_equal_scipys(tmp_path, count):
    rng = np.random.default_rng(count)
    first = 1e9 + rng.normal(size=count)  # far from 0, where a sum of squares loses its digits
    second = first + rng.normal(0.1, 0.2, count)
    a, b = (
        output(tmp_path / f"{name}.jsonl", *"x" * count, judge=[{"stars": each} for each in values])
        for name, values in (("a", first), ("b", second))
    )
    score = raybatch.evaluate(a, metric="mean", column="judge.stars")
    expected = stats.ttest_1samp(first, 0).confidence_interval()
    assert (score.mean, *score.confidence_interval) == pytest.approx((first.mean(), *expected), abs=1e-3, rel=0)
    found = raybatch.compare(a, b, metric="mean", column="judge.stars")
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert (found.mean_difference, *found.difference_interval) == pytest.approx(
        ((second - first).mean(), *expected), abs=1e-4
    )


def test_a_mean_by_group_leaves_out_and_counts_rows_without_a_value(tmp_path, capsys):
    columns = {"kind": list("aaabbb"), "error": [None] * 5 + ["no"], "turn": [1, 2] * 3, "id": [0, 0, 1, 1, 2, 2]}
    path = output(tmp_path / "a.jsonl", "1", " 2 ", 6, "4", None, "9", **columns)
    assert main(["eval", str(path), "--metric=mean", "--by=kind", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["mean"], found["rows_without_value"], found["rows_failed"]) == (3.25, 2, 1)
    assert [(each["mean"], each["rows"]) for each in found["by_label"].values()] == [(3, 3), (4, 1)]
    assert found["by_label"]["b"]["confidence_interval"] is None
    assert "unknown" in str(score := raybatch.evaluate(path, metric="mean", by="kind")) and score._repr_html_()

    other = output(tmp_path / "b.jsonl", "2", "4", None, "7", "1", "1", **columns)
    changed = raybatch.compare(path, other, metric="mean", id_column="id,turn")
    assert (changed.pairs, changed.mean_difference) == (3, 2) and "paired difference is +2 over 3" in str(changed)
    with pytest.raises(raybatch.Refused, match=r"'many' is no number.*row 2"):
        raybatch.evaluate(output(tmp_path / "c.jsonl", "1", "many"), metric="mean")


@pytest.mark.parametrize("kind", ["completions", "responses", "calls", "responses' calls", "second answer", "vectors"])
def test_batch_outputs_of_every_route_differ_by_their_answers_and_not_by_their_ids(tmp_path, kind):
    def body(text):
        call = {"id": openai_format.new_id("call_"), "name": "f", "arguments": text}
        return {
            "completions": {"choices": [{"text": text}]},
            "responses": {"output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}]},
            "calls": {
                "choices": [{"message": {"content": None, "tool_calls": [{"id": call["id"], "function": call}]}}]
            },
            "responses' calls": {"output": [call | {"type": "function_call"}]},
            "second answer": {"choices": [{"message": {"content": each}} for each in ("same", text)]},
            "vectors": {"data": [{"embedding": [ord(text)]}]},
        }[kind]

    for name, texts in {"a": "xy", "b": "xz"}.items():
        answered = [openai_format.answered_line(n, body(text)) for n, text in enumerate(texts)]
        write_jsonl(tmp_path / f"{name}.jsonl", [*answered, openai_format.failed_line(2, "no")])
    found = raybatch.compare(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    assert (found.same, found.changed) == (2, 1)


def test_tables_differ_by_their_tool_calls_and_differing_references_are_counted(tmp_path):
    for name, texts in {"a": "xy", "b": "xz"}.items():
        calls = [[{"id": name, "name": "f", "arguments": text}] for text in texts]
        output(tmp_path / f"{name}.jsonl", "", "", tool_calls=calls, gold=texts)
    found = raybatch.compare(tmp_path / "a.jsonl", tmp_path / "b.jsonl", reference="gold")
    assert "Warning: the references differ in 1 row(s)" in str(found) and (found.same, found.changed) == (1, 1)


@pytest.fixture
def pair(tmp_path):
    a = output(tmp_path / "a.jsonl", "yes", "no", "yes", "no", None, "yes", error=[None] * 4 + ["broke", None])
    b = output(tmp_path / "b.jsonl", "yes", "x", "yes", MARKUP, "yes", "\ud800", "x", id=[4, 9, 1, 2, 0, 3, 8])
    return [str(a), str(b)]


def test_same_changed_only_in_one_fixed_and_broken(pair, capsys):
    assert main(["compare", *pair, "--reference", "gold", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [found[name] for name in ("same", "changed", "only_a", "only_b", "fixed", "broken")] == [1, 4, 1, 2, 2, 1]
    assert raybatch.compare(pair[0], pair[0]).same == 6


@pytest.mark.slow
def test_in_a_browser_the_page_needs_nothing_else_and_markup_is_text(pair, tmp_path, browser):
    raybatch.compare(*pair, reference="gold", html=tmp_path / "page.html")
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())
    assert MARKUP in page.locator("td").all_inner_texts() and page.title() == "raybatch compare"
    assert page.locator("svg rect").count() == 6 and len(requests) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", "a.jsonl"], "give --reference"),
        (["eval", "a.jsonl", "--reference", "golf"], "Did you mean 'gold'"),
        (["eval", "a.jsonl", "--reference", "gold", "--metric", "numbr"], "Did you mean 'number'"),
        (["eval", "a.jsonl", "--reference", "gold.x"], "No row"),
        (["eval", "nowhere", "--reference", "gold"], "does not exist"),
        (["compare", "a.jsonl", "b.jsonl", "--id-column", "gold"], "duplicate id: 'yes' is the gold of rows 1 and 6"),
        (["compare", "a.jsonl", "b.jsonl", "--html", "a.jsonl"], "must end in .html"),
    ],
)
def test_mistakes_are_refused(pair, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2 and message in capsys.readouterr().err


def test_a_table_in_memory_is_scored_and_compared():
    rows = [{"id": n, "response": answer, "gold": "yes"} for n, answer in enumerate(["yes", "no"])]
    assert raybatch.evaluate(rows, "gold").accuracy == 0.5
    assert raybatch.compare(pa.Table.from_pylist(rows), [rows[0], rows[1] | {"response": "yes"}]).changed == 1
    with pytest.raises(raybatch.Refused, match="the table has no column 'golf'"):
        raybatch.evaluate(rows, "golf")


def test_the_confusion_matrix_and_each_labels_figures_equal_scikit_learns(tmp_path, capsys):
    labels = ["bug", "billing", "other", "never given"]
    random = np.random.default_rng(0)
    gold, answers = random.choice(labels, 200).tolist(), random.choice([*labels[:3], "junk"], 200).tolist()
    errors = ["It failed." if n % 40 == 0 else None for n in range(200)]
    shouted = [each.upper() + "!" * (n % 2) for n, each in enumerate(answers)]
    path = output(tmp_path / "out.jsonl", *shouted, gold=gold, error=errors)
    assert main(["eval", str(path), "--reference=gold", "--metric=normalised", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    answers = ["(no answer)" if error else each for each, error in zip(answers, errors, strict=True)]
    columns = [*labels, "(no answer)"]
    matrix = [[found["confusion"][label].get(each, 0) for each in columns] for label in labels]
    assert matrix == sklearn.metrics.confusion_matrix(gold, answers, labels=columns)[:4].tolist()
    *figures, _ = sklearn.metrics.precision_recall_fscore_support(gold, answers, labels=labels, zero_division=0)
    for name, expected in zip(("precision", "recall", "f1"), figures, strict=True):
        assert [found["by_label"][label][name] for label in labels] == pytest.approx(expected)
    assert found["macro_f1"] == pytest.approx(figures[2].mean())
    by_id = raybatch.evaluate(path, "gold", metric="normalised", by="error")
    assert by_id.macro_f1 == found["macro_f1"] and "precision" not in by_id.by_label["null"]
    assert raybatch.evaluate(path, "id").confusion is None  # where each row has a reference of its own


def test_in_a_browser_the_confusion_matrix_shows_its_counts_and_markup_is_text(tmp_path, browser):
    path = output(tmp_path / "out.jsonl", MARKUP, "yes", "yes", "maybe", gold=[MARKUP, MARKUP, "yes", "yes"])
    score = raybatch.evaluate(path, "gold")
    page = browser.new_page()
    page.set_content(score._repr_html_())
    assert page.get_by_label("Confusion matrix").locator("td").all_inner_texts() == ["1", "1", "·", "·", "1", "1"]
    assert MARKUP in page.inner_text("body") and not page.title() and not page.locator("img").count()
    assert "Macro F1 0.583, over 2 labels." in str(score) and "'yes' got 'maybe'" in str(score)
