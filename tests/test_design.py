"""The shape of the package and its manual."""

import ast
import re
import shlex
import subprocess
import sys

import pytest

from raybatch import cli, registry, submit
from tests.support import reference
from tests.support.helpers import ROOT

# Each may import only from the rows below its own, and the last row from itself.
LAYERS = [
    "__main__ submit",
    "cli",
    "remote",
    "server sizing evaluation notebook",
    "entry_point",
    "steps",
    "runner",
    "cascade pipeline",
    "cache",
    "migrations",
    "engines",
    "tasks",
    "job",
    "openai_format user_code",
    "request",
    "output",
    "inputs",
    "column_types datatypes errors exact_times excerpts models private_apis registry runtime storage",
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import would pass unseen"
            names = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("raybatch."))


def test_imports_point_one_way():
    for path in set(ROOT.glob("raybatch/**/*.py")) - {ROOT / "raybatch/__init__.py"}:
        own = path.relative_to(ROOT / "raybatch").parts[0].removesuffix(".py")
        for other in set(imported_parts(path)) - {own}:
            assert DEPTHS[other] > DEPTHS[own] or DEPTHS[other] == len(LAYERS) - 1, f"{path} imports {other}"


def test_only_the_tasks_know_a_task_by_name():
    its_own_words = ("engines/vllm", "registry.py", "tasks")  # vLLM has a runner "generate" and a pooling task "embed"
    for path in ROOT.glob("raybatch/**/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        compared = [each for node in nodes if isinstance(node, ast.Compare | ast.Match) for each in ast.walk(node)]
        is_exempt = path.relative_to(ROOT / "raybatch").as_posix().startswith(its_own_words)
        texts = {each.value for each in (compared if is_exempt else nodes) if isinstance(each, ast.Constant)}
        assert path.parent.name == "tasks" or not texts & registry.TASKS.keys(), path


def test_the_source_has_no_mock():
    assert not [path for path in ROOT.glob("raybatch/**/*.py") if re.search(r"\b(unittest|mock)\b", path.read_text())]


def test_a_hooks_own_process_imports_neither_ray_nor_pydantic():
    code = "import sys, raybatch.pipeline.row_processing, raybatch.tasks.generate; print(*sys.modules)"
    assert not {"ray", "pydantic"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_help_imports_nothing_that_is_slow():
    code = "import sys, raybatch.cli; raybatch.cli.build_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "argparse" in loaded and not {"ray", "torch", "vllm", "pyarrow", "numpy", "fastapi", "duckdb"} & set(loaded)


def test_the_driver_of_a_usual_job_imports_neither_vllm_nor_torch():
    code = (
        "import sys, raybatch.runner.run; from raybatch.models import ResolvedModel\n"
        "from raybatch.engines import vllm; from tests.support.helpers import settings_of\n"
        "vllm.require = lambda *names: None\n"
        "usual = settings_of(ResolvedModel('m'), concurrency=3, tensor_parallel_size=2, temperature=0)\n"
        "assert vllm.MODELS['generator'](usual).actor_options['num_gpus'] == 2; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert "ray" in loaded and not {"torch", "vllm", "transformers"} & set(loaded)


def test_the_help_of_run_begins_with_a_first_job_and_has_every_flag_under_a_heading(capsys):
    with pytest.raises(SystemExit):
        cli.main(["run", "--help"])
    usage, _, _, _, first, *others = capsys.readouterr().out.split("\n\n")
    assert len(usage.splitlines()) == 2 and first.startswith("A first job:") and len(others) > 5
    assert re.findall(r"^  (?:-o\b.*)?(--[\w-]+)", first, re.MULTILINE)[:3] == ["--output", "--model", "--prompt"]


def test_the_command_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.text(), "run: python -m tests.support.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_manuals_links_lead_somewhere_and_its_examples_parse(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
            anchor
        )
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        assert ast.parse(code).body
    shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "").splitlines()
    for line in shell + re.findall(r"^\$ (.*)", text.replace("\\\n", ""), re.MULTILINE):
        match shlex.split(line.partition(" -- ")[0], comments=True):
            case ["raybatch", *words]:
                assert cli.build_parser().parse_args(words).handler
            case ["python", "-m", "raybatch.submit", *words]:
                assert submit.build_parser().parse_args(words).source
