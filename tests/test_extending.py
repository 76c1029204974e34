"""A copy of the package gets a task, an engine, an input format and a job field, as docs/architecture.md says."""

import json
import os
import shutil

import pytest

import raybatch
from tests.support.helpers import ROOT, cli, read_rows, write_jsonl

MODULES = {
    "tasks/rhyme.py": """
import pyarrow as pa

from raybatch.tasks.generate import Generate


class Rhyme(Generate):
    columns = pa.schema({"rhyme": pa.string(), "per_letter": pa.float64(), "error": pa.string()})
    fields = (*Generate.fields, "mood")

    def __init__(self, job):
        super().__init__(job)
        self.mood = job.mood

    def request(self, item, row):
        return super().request(item, row | {"text": f"{self.mood} {row['text']}"})

    def results(self, item, result):
        rhyme = result.answers[0].text.split()[-1]
        return {"rhyme": rhyme, "per_letter": 1 / (len(rhyme) - 1), "error": "Too long." if rhyme[4:] else None}
""",
    "engines/parrot.py": """
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import gpu_demand
from raybatch.datatypes import Answer, Result


class Parrot:
    capacity = 8

    async def answer(self, request, on_text=None):
        return Result([Answer(request.messages[-1]["content"].replace(" ", "").upper()[2:], "stop")], 1, 1)

    async def close(self):
        pass


def suits(settings):
    return False


MODELS = {"generator": lambda settings: EngineSpec("parrot", Parrot, gpu_demand(settings.job, {}, has_gpus=False))}
""",
    "inputs/words.py": """
from raybatch.inputs.formats import FileStats, InputFormat, Split
from raybatch.datatypes import Item


def read(file, split):
    with file.open() as stream:
        return (Item(split.position + n, {"text": word}) for n, word in enumerate(stream.read().decode().split()))


def scan(file, wanted, start):
    return FileStats([Split(0, len(list(read(file, Split(0)))), file.size)], shapes={"text": "string"})


FORMAT = InputFormat((".words",), scan, read)
""",
}
LINES = [
    ("registry.py", "\nTASKS = {\n", '    "rhyme": "raybatch.tasks.rhyme:Rhyme",\n'),
    ("registry.py", "\nENGINES = {\n", '    "parrot": "raybatch.engines.parrot",\n'),
    ("registry.py", "\nFORMATS = {\n", '    "words": "raybatch.inputs.words:FORMAT",\n'),
    ("job/fields.py", 'for each row."""\n\n', '    mood: str = Field("glad", description="Of a rhyme.")\n'),
]


@pytest.mark.slow
def test_each_is_one_module_or_declaration_and_at_most_one_line_elsewhere(tmp_path):
    package = shutil.copytree(ROOT / "raybatch", tmp_path / "raybatch")
    for name, text in MODULES.items():
        (package / name).write_text(text)
    for name, after, line in LINES:
        text = (package / name).read_text()
        assert text.count(after) == 1
        (package / name).write_text(text.replace(after, after + line))
    (tmp_path / "in.words").write_text("a to moons")
    (write_jsonl(tmp_path / "model/config.json", [{}]).parent / "model.safetensors").touch()

    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}}

    def run(*flags):
        return cli("run", "in.words", "-o", "out.parquet", "--model=model", *flags, **there)

    done = run("--task=rhyme", "--engine=parrot", "--mood=ok")
    assert done.returncode == 0, done.stderr
    assert read_rows(tmp_path / "out.parquet") == [
        {"text": "a", "rhyme": None, "per_letter": None, "error": "ZeroDivisionError: division by zero"},
        {"text": "to", "rhyme": "TO", "per_letter": 1, "error": None},
        {"text": "moons", "rhyme": "MOONS", "per_letter": 0.25, "error": "Too long."},
    ]
    score = json.loads(cli("eval", "out.parquet", "--reference=text", "--metric=normalised", "--json", **there).stdout)
    assert (score["correct"], score["rows_failed"]) == (1, 2) and raybatch.status(
        tmp_path / "out.parquet"
    ).rows_failed == 2
    assert "the mood was 'ok' and is now 'odd'" in run("--task=rhyme", "--mood=odd").stderr
    assert "mood cannot be honoured with the task generate" in run("--mood=odd").stderr
