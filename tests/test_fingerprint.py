"""An edit that could change an answer is refused by name, and the same program never is."""

import subprocess
import sys

import pytest

import raybatch
from raybatch.job.fields import load_job
from raybatch.pipeline.resolved_job import resolve_job
from tests.support.helpers import numbered
from tests.support.stand_in import JOB
from tests.test_resume import planned

PROGRAM = """
import argparse, collections, dataclasses, datetime, enum, functools, logging, os, string, jinja2, numpy, neighbour

@functools.cache
def cached(text):
    return "<cached>" + text

class Base:
    def inherited(self):
        return "<inherited>"

class Tools(Base):
    _PRIVATE = "<private>"
    __slots__ = ("slot",)

    @staticmethod
    def static():
        return "<static>"

    @classmethod
    def of_the_class(cls):
        return "<classmethod>"

    @property
    def shown(self):
        return "<property>"

@dataclasses.dataclass
class Config:
    tone: str

class Kind(enum.Enum):
    ONE = "<enum>"

tools, log = Tools(), logging.getLogger("hooks")
tools.slot = "<slot>"
OTHERS = [Config("<dataclass>"), Kind.ONE, string.Template("<template>"), numpy.array(["<array>"]), "<bound>".format]
OTHERS += [datetime.date(2000 + len("<date>"), 1, 1), {"b", "a", "c"}, {Base(), Base(), Tools()}]
OTHERS += [jinja2.Template("<jinja>"), collections.defaultdict(lambda: "<factory>")]
A, B = [1], [2]
OTHERS += [A, B, A if "<repeat>".startswith("<") else B]
arguments = argparse.Namespace(style="<argument>", replicas=os.urandom(8))

def preprocess(row):
    import late
    log.debug(arguments.style)
    return {"text": [cached("a"), tools, OTHERS, neighbour.WORD, neighbour.helper()]}
"""
NEIGHBOUR = 'WORD = "<module>"\ndef helper():\n    return "<helper>"\n'
EDITS = (
    "cached inherited private static classmethod property slot dataclass enum template array bound date module helper"
)


def fingerprint(folder, monkeypatch, edit="none", as_file=False):
    folder.mkdir(exist_ok=True)
    for name, text in {"program": PROGRAM, "neighbour": NEIGHBOUR, "late": "# <late>"}.items():
        (folder / f"{name}.py").write_text(text.replace(f"<{edit}>", "something else"))
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(folder)
    hooks = {"hooks": folder / "program.py"} if as_file else {"preprocess": __import__("program").preprocess}
    return resolve_job(load_job({"input": "a", "output": "b"} | JOB | hooks)).fingerprint()


@pytest.mark.parametrize("edit", [*EDITS.split(), "jinja", "factory", "repeat", "argument", "late"])
def test_an_edit_to_anything_that_a_function_hook_uses_counts(tmp_path, monkeypatch, edit):
    original = fingerprint(tmp_path / "first", monkeypatch)
    assert (
        original == fingerprint(tmp_path / "moved", monkeypatch) != fingerprint(tmp_path / "edited", monkeypatch, edit)
    )


def test_an_edit_to_a_module_beside_a_hooks_file_counts(tmp_path, monkeypatch):
    same, moved, edited = (fingerprint(tmp_path / each, monkeypatch, each, True) for each in ("a", "b", "helper"))
    assert same == moved != edited


def test_another_process_gives_the_same_fingerprint_also_once_the_hook_has_been_used(tmp_path, monkeypatch):
    expected = fingerprint(tmp_path, monkeypatch)["hooks (preprocess)"]
    code = "from program import preprocess as f; import raybatch.user_code.code_digest as d; f({}); print(d.digest(f))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == expected


@pytest.mark.parametrize("name", ["label_key", "pad_token", "block_size", "device"])
def test_every_setting_of_a_predictor_counts_apart_from_its_credentials(tmp_path, name):
    (tmp_path / "own.py").write_text("class Predictor:\n    pass\n")
    job = {"model": numbered(tmp_path / "weights.pt", 1), "predictor": tmp_path / "own.py"}
    planned(tmp_path, engine_kwargs={name: "first-value", "api_key": "old-secret"}, **job)
    assert planned(tmp_path, engine_kwargs={name: "first-value", "api_key": "new-secret"}, **job).is_stored
    with pytest.raises(raybatch.Refused, match=f"engine setting {name} was"):
        planned(tmp_path, engine_kwargs={name: "other"}, **job)
    stored = (tmp_path / "out/_raybatch/plan.json").read_text()
    assert "old-secret" not in stored and ("first-value" in stored) == (name in ("block_size", "device"))
