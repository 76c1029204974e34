"""A copy of the package gets a task, an engine, an input format and a job field, as docs/architecture.md says."""

import os
import shutil

import pytest

from tests.support.helpers import ROOT, cli, read_rows, write_jsonl

MODULES = {
    "tasks/rhyme.py": """
import pyarrow as pa

from raybatch.records import Request
from raybatch.tasks.base import Task


class Rhyme(Task):
    model_kind = "generator"
    columns = pa.schema({"rhyme": pa.string(), "letters": pa.int64(), "error": pa.string()})
    fields = ("mood",)

    def __init__(self, job):
        super().__init__(job)
        self.mood = job.mood

    def request(self, item, row):
        return Request(prompt=f"A {self.mood} rhyme for {self.prompt_of(item, row)[1]}")

    def results(self, item, result):
        return {"rhyme": result.answers[0].text, "letters": len(result.answers[0].text), "error": None}
""",
    "engines/parrot.py": """
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import demand_of
from raybatch.records import Answer, Result


class Parrot:
    capacity = 8

    async def answer(self, request, on_text=None):
        return Result([Answer(request.prompt.upper(), "stop")], 1, 1)

    async def close(self):
        pass


def suits(settings):
    return False


MODELS = {"generator": lambda settings: EngineSpec("parrot", Parrot, demand_of(settings.job, {}, has_gpus=False))}
""",
    "inputs/words.py": """
from raybatch.inputs.formats import FileStats, Format, Piece
from raybatch.records import Item


def read(file, piece):
    with file.open() as stream:
        return (Item(piece.position + n, {"text": word}) for n, word in enumerate(stream.read().decode().split()))


def scan(file, wanted, start):
    return FileStats([Piece(0, len(list(read(file, Piece(0)))), file.size)], shapes={"text": "string"})


FORMAT = Format((".words",), scan, read)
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
    (tmp_path / "in.words").write_text("cat moon")
    (write_jsonl(tmp_path / "model/config.json", [{}]).parent / "model.safetensors").touch()

    def run(*flags):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
        return cli("run", "in.words", "-o", "out.parquet", "--model=model", *flags, cwd=tmp_path, env=environment)

    done = run("--task=rhyme", "--engine=parrot", "--mood=sad")
    assert done.returncode == 0, done.stderr
    assert read_rows(tmp_path / "out.parquet") == [
        {"text": "cat", "rhyme": "A SAD RHYME FOR CAT", "letters": 19, "error": None},
        {"text": "moon", "rhyme": "A SAD RHYME FOR MOON", "letters": 20, "error": None},
    ]
    assert "the mood was 'sad' and is now 'odd'" in run("--task=rhyme", "--mood=odd").stderr
    assert "mood cannot be honoured with the task generate" in run("--mood=odd").stderr
