"""What can be known early is refused early, in a line or two, with exit status 2."""

import json
import re
import subprocess
import sys

import pytest

import raybatch
from raybatch.cli import main
from raybatch.errors import RowError
from raybatch.job.fields import load_job
from raybatch.request.template import Template
from raybatch.runner.changes import fingerprint_changes
from tests.support.helpers import BASE_MODEL, cli, numbered
from tests.support.stand_in import JOB

ECHO = ["--model", "echo", "--endpoint", "http://127.0.0.1:9/v1"]


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    numbered(tmp_path / "in.jsonl", 2)

    def refusal(*arguments):
        try:
            status = main(list(arguments))
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert (status, printed.out) == (2, "")
        assert len(printed.err.splitlines()) <= 2
        assert not (tmp_path / "out/_raybatch/plan.json").exists()
        return printed.err

    return refusal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope.jsonl", "-o", "out"], "nope.jsonl does not exist"),
        (["nope://x/a.jsonl", "-o", "out"], "Cannot open nope://"),
        (["in.jsonl"], "no output"),
        (["in.jsonl", "-o", "out", "--prompt", "{{ txet }}"], "Did you mean 'text'?"),
        (["in.jsonl", "-o", "out", "--prompt", "{{ text"], "not a valid Jinja template"),
        (["in.jsonl", "-o", "out", "--temprature", "0"], "Did you mean '--temperature'?"),
        (["in.jsonl", "-o", "out", "--max-tokens", "0"], "max_tokens"),
        (["in.jsonl", "-o", "out", "--engine-kwargs", "{a: 1}"], "must be JSON"),
        (["in.jsonl", "-o", "out", "--sampling-params", '{"top_p": 7}'], "top_p must be a number"),
        (["in.jsonl", "-o", "out", "--hooks", "nope.py"], "Cannot load the hooks"),
        (["in.jsonl", "-o", "out", "--revision", "v1"], "--revision cannot be honoured"),
        (["in.jsonl", "-o", "out.tsv"], "a .jsonl, .parquet, .csv or .xlsx file, or a folder"),
        (["in.jsonl", "-o", "out.jsonl", "--format", "parquet"], "ends in .jsonl"),
        (["in.jsonl", "-o", "in.jsonl/x/out"], "lies inside"),
        (["in.jsonl", "-o", "/proc/out"], "Cannot use the output /proc/out"),
    ],
)
def test_mistakes_in_the_command(refusal, arguments, message):
    assert message in refusal("run", *arguments, *ECHO)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "./nope"], "There is no model at ./nope"),
        (["--model", "not a hub id"], "the hub did not give it"),
        (["--engine", "vllm"], "'raybatch[vllm] @ file://"),
        (["--engine-kwargs", '{"quantization": "awq"}'], "cannot honour the setting 'quantization'"),
        (["--sampling-params", '{"bad_words": ["x"]}'], "cannot honour the sampling setting 'bad_words'"),
        (["--engine", "transformers", "--tensor-parallel-size", "2"], "cannot honour tensor_parallel_size"),
        (["--engine-kwargs", '{"max_model_len": 9999}'], "the model's own 1024"),
        (["--engine-kwargs", '{"device": "cuda"}'], "needs 1 GPU(s), 1 replica(s) x 1 each, and the cluster has 0"),
    ],
)
@pytest.mark.usefixtures("local_ray")
def test_models_and_settings_that_cannot_work(refusal, arguments, message):
    assert message in refusal("run", "in.jsonl", "-o", "out", "--model", BASE_MODEL, *arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input: in.jsonl\nmax_token: 5", "Unknown field 'max_token'. Did you mean 'max_tokens'?"),
        ("prompt: {{ text }}", "Put quotes around"),
        ("- a list", "must hold 'name: value' lines"),
        ("a: &a [1]\nb: [*a, *a]", "aliases"),
        ("a: " + "[" * 5000, "Cannot read the job file"),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=["unknown", "braces", "list", "alias", "deep", "large"],
)
def test_mistakes_in_a_job_file(refusal, tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    assert message in refusal("run", "job.yaml")


def test_a_job_file_from_windows_has_paths_relative_to_itself_and_yields_to_flags(tmp_path):
    text = "\ufeffinput: data/in.jsonl\r\noutput: s3://b/out\r\nmodel: m\r\nmax-tokens: 5\r\ntemperature: 1\r\n"
    (tmp_path / "job.YML").write_bytes(text.encode())
    job = load_job({"input": tmp_path / "job.YML", "temperature": 0})
    assert (job.input, job.output) == (str(tmp_path / "data/in.jsonl"), "s3://b/out")
    assert (job.max_tokens, job.temperature) == (5, 0)


@pytest.mark.parametrize(
    ("source", "output"),
    [("in.jsonl", "in.jsonl"), (".", "out"), ("*.jsonl", "out.jsonl"), ("in.jsonl", "."), ("in.jsonl", "link.jsonl")],
)
def test_the_output_is_never_the_input(refusal, tmp_path, source, output):
    (tmp_path / "link.jsonl").symlink_to("in.jsonl")
    assert "inside" in refusal("run", source, "-o", output, "--overwrite", *ECHO)
    assert (tmp_path / "in.jsonl").read_text().count("row") == 2


@pytest.mark.parametrize("output", ["theirs", "theirs/part-000000.jsonl"])
def test_overwrite_spares_the_files_of_others(refusal, tmp_path, output):
    theirs = numbered(tmp_path / "theirs/part-000000.jsonl", 1)
    assert "Choose another output" in refusal("run", "in.jsonl", "-o", output, "--overwrite", *ECHO)
    assert list(theirs.parent.iterdir()) == [theirs]


def test_status_refuses_what_is_not_a_run_or_is_too_new(refusal, tmp_path):
    assert "no raybatch run" in refusal("status", "new")
    (tmp_path / "new/_raybatch").mkdir(parents=True)
    (tmp_path / "new/_raybatch/plan.json").write_text('{"format_version": 99}')
    assert "Upgrade raybatch" in refusal("status", "new")
    assert "Upgrade raybatch" in refusal("run", "in.jsonl", "-o", "new", *ECHO)


@pytest.mark.slow
def test_the_command_keeps_standard_output_for_json_and_shows_no_log_of_rays(server, tmp_path):
    source = numbered(tmp_path / "in.jsonl", 3)
    options = ["--model", "echo", "--endpoint", server.url, "--engine-kwargs", '{"enforce_eager": true}', "--json"]
    done = cli("run", source, "-o", tmp_path / "out", *options)
    assert (done.returncode, json.loads(done.stdout)["rows_done"]) == (0, 3)
    lines = [line for line in done.stderr.splitlines() if "/3 rows" not in line]
    assert [line.split()[0] for line in lines] == ["Ignored", "Engine:", "Finished:", "9"]
    assert "enforce_eager" in lines[0]


def test_importing_and_reading_a_status_load_nothing_heavy():
    code = "import sys, raybatch.cli; raybatch.status; print({'torch', 'vllm', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "prompt", ["{{ row['Customer Mesage'] | trim }}", "{{ Customer_Message }}", "{{ Customer Message }}"]
)
def test_a_name_with_a_space_is_checked_like_any_other_and_its_spelling_is_shown(prompt):
    with pytest.raises(raybatch.Refused, match=re.escape("{{ row['Customer Message'] }}")):
        raybatch.plan([{"Customer Message": "a"}], prompt=prompt, **JOB)


def test_a_key_of_the_row_matches_in_any_case_may_be_optional_and_is_named_where_it_is_null():
    template = Template("{{ row['my text'] }}{% if row['other'] %}{{ row['other'] }}{% endif %}{{ row.x or '!' }}")
    assert template.needs(["My Text"]) == ["my text"] and template.render({"My Text": "a"}) == "a!"
    assert template.needs(["row"]) == [] and template.render({"row": {"my text": "b"}}) == "b!"
    with pytest.raises(RowError, match="null here: my text"):
        template.render({"My Text": None})


@pytest.mark.parametrize("prompt", ["Sum: {other}", "{{ 'text' }}"])
def test_a_prompt_that_uses_no_column_gets_a_warning(prompt, capsys):
    raybatch.plan([{"text": "a"}], prompt=prompt, **JOB)
    assert "every row gets the same one. Write a column as in {{ text }}" in capsys.readouterr().err


def test_a_changed_setting_is_shown_where_it_differs():
    old, new = (
        {"prompt": f"{'Much the same. ' * 50}{word}", "sampling scores": [word], "sampling max_tokens": len(word)}
        for word in ("yes", "no")
    )
    prompt, choices = map(str, fingerprint_changes(old, new))
    assert "yes' and is now" in prompt and prompt.endswith("no'") and "characters cut" in prompt
    assert choices == "the list of choices to score was ['yes'] and is now ['no']"
