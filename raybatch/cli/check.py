"""`raybatch check`: on the user's own hardware, does raybatch answer as plain vLLM does, and survive a kill?"""

import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from raybatch import models
from raybatch.engines import vllm
from raybatch.engines.vllm.engine import cpu_environment
from raybatch.errors import JobFailed, Refused
from raybatch.output.status import read_results, status
from raybatch.records import Fields
from raybatch.runtime import cluster
from raybatch.runtime.extras import require

log = logging.getLogger(__name__)

_MODELS = {"GPU": "Qwen/Qwen2.5-0.5B-Instruct", "CPU": "distilbert/distilgpt2"}  # the heads of both divide by two
_TOPICS = ("rivers", "printers", "bread", "trains", "bees", "chess", "glass", "tides")
_QUESTIONS = [f"Here is fact number {number} about {topic}:" for number in range(1, 9) for topic in _TOPICS]
_SAMPLING = {"temperature": 0, "max_tokens": 16}
_STEP_SECONDS = 1800
# In half precision, a greedy answer can change with the batch that it is in.
_SHARE_THAT_MUST_AGREE = {"GPU": 0.75, "CPU": 1.0}
_PLAIN_VLLM = """
import json, sys, vllm
if __name__ == "__main__":
    model, engine, sampling, texts = json.load(open(sys.argv[1]))
    llm, params = vllm.LLM(model, **engine), vllm.SamplingParams(**sampling)
    chats = [[{"role": "user", "content": text}] for text in texts]
    outputs = llm.chat(chats, params) if llm.get_tokenizer().chat_template else llm.generate(texts, params)
    json.dump([each.outputs[0].text for each in outputs], open(sys.argv[1], "w"))
"""


@dataclass
class Step:
    name: str
    outcome: str  # passed, failed or skipped
    seconds: float
    detail: str


@dataclass
class Report:
    model: str
    device: str
    hardware: Fields
    steps: list[Step] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return int(any(step.outcome == "failed" for step in self.steps))

    def __str__(self) -> str:
        gpus = ", ".join(f"{count} x {kind}" for kind, count in self.hardware["gpu_kinds"].items()) or "no GPU"
        lines = [f"{step.outcome:<8}{step.name:<22}{step.seconds:>5.0f} s  {step.detail}" for step in self.steps]
        heading = f"{self.model} on vLLM's {self.device} build, with {self.hardware['cpus']} CPUs and {gpus}"
        return "\n".join([heading, *lines])


def check(model: str | None, tensor_parallel_size: int, engine_kwargs: Fields) -> Report:
    require("vllm", "vllm")
    device = "CPU" if vllm.is_cpu_build() else "GPU"
    with cluster.connected(verbose=False):
        report = Report(model or _MODELS[device], device, cluster.hardware())
    if device == "GPU" and not report.hardware["gpus"]:
        raise Refused("Ray sees no GPU here, and this build of vLLM needs one.")
    context = min(1024, models.resolve(report.model).context or 1024)
    engine_kwargs = {"max_model_len": context} | (vllm.CPU_DEFAULTS if device == "CPU" else {}) | engine_kwargs
    with tempfile.TemporaryDirectory() as folder:
        trial = _Trial(Path(folder), report, engine_kwargs)
        steps: dict[str, Callable[[], str]] = {
            "plain vLLM": trial.plain_vllm,
            "one replica": lambda: trial.complete("one"),
            f"tensor parallel {tensor_parallel_size}": lambda: trial.complete("split", tensor_parallel_size),
            "kill and resume": trial.kill_and_resume,
        }
        for name, step in steps.items():
            log.info("Trying: %s.", name)
            begun = time.monotonic()
            try:
                if name.startswith("tensor") and device == "GPU" and report.hardware["gpus"] < tensor_parallel_size:
                    outcome, detail = "skipped", f"It needs {tensor_parallel_size} GPUs."
                else:
                    outcome, detail = "passed", step()
            except JobFailed as error:
                outcome, detail = "failed", str(error)
            report.steps.append(Step(name, outcome, round(time.monotonic() - begun, 1), detail))
    return report


class _Trial:
    """Each step is a process of its own, as a user's job is, and gives its GPUs back."""

    def __init__(self, folder: Path, report: Report, engine_kwargs: Fields) -> None:
        self._folder, self._report, self._engine_kwargs = folder, report, engine_kwargs
        self._reference: list[str] = []
        rows = (json.dumps({"id": index, "text": text}) for index, text in enumerate(_QUESTIONS))
        (folder / "in.jsonl").write_text("\n".join(rows))

    def plain_vllm(self) -> str:
        script, exchange = self._folder / "plain.py", self._folder / "plain.json"
        script.write_text(_PLAIN_VLLM)
        exchange.write_text(json.dumps([self._report.model, self._engine_kwargs, _SAMPLING, _QUESTIONS]))
        self._execute(str(script), str(exchange))
        self._reference = json.loads(exchange.read_bytes())
        return f"{len(self._reference)} greedy answers, as the reference."

    def complete(self, name: str, tensor_parallel_size: int = 1) -> str:
        self._execute(*self._job(name, {"tensor_parallel_size": tensor_parallel_size}))
        rows = read_results(str(self._folder / name)).sort_by("id").to_pylist()
        if [row["id"] for row in rows] != list(range(len(_QUESTIONS))):
            raise JobFailed("A row was lost or doubled.")
        equal = sum(row["response"] == text for row, text in zip(rows, self._reference, strict=False))
        detail = f"Every row once; {equal} of {len(rows)} answers equal plain vLLM's."
        if equal < _SHARE_THAT_MUST_AGREE[self._report.device] * len(rows):
            raise JobFailed(detail)
        return detail

    def kill_and_resume(self) -> str:
        output = self._folder / "killed"
        slowly = [*self._job(output.name, {"max_num_seqs": 1}), "--part-rows=1"]
        self._execute(*slowly, kill_when=lambda: len(list(output.glob("part-*"))) >= 3)
        kept = status(output).rows_done
        detail = self.complete(output.name)
        if kept == len(_QUESTIONS) or status(output).attempts[-1]["rows_done"] != len(_QUESTIONS) - kept:
            raise JobFailed(f"The kill came at {kept} rows, and the rerun did not do exactly the others.")
        return f"Killed at {kept} rows. {detail}"

    def _job(self, name: str, engine_kwargs: Fields) -> list[str]:
        settings = {"engine-kwargs": self._engine_kwargs | engine_kwargs, "sampling-params": _SAMPLING}
        flags = [f"--model={self._report.model}", "--engine=vllm"]
        flags += [f"--{flag}={json.dumps(value)}" for flag, value in settings.items()]
        return ["-m", "raybatch", "run", str(self._folder / "in.jsonl"), "-o", str(self._folder / name), *flags]

    def _execute(self, *arguments: str, kill_when: Callable[[], bool] = lambda: False) -> None:
        deadline, path = time.monotonic() + _STEP_SECONDS, self._folder / "log"
        with path.open("wb") as file:
            environment = cpu_environment() if self._report.device == "CPU" else None
            process = psutil.Popen([sys.executable, *arguments], stdout=file, stderr=subprocess.STDOUT, env=environment)
        try:
            while process.poll() is None:
                if kill_when():
                    return
                if time.monotonic() > deadline:
                    raise JobFailed(f"It did not end within {_STEP_SECONDS // 60} minutes.")
                time.sleep(0.05)
        finally:
            with suppress(psutil.Error):
                for each in [process, *process.children(recursive=True)]:
                    with suppress(psutil.Error):
                        each.kill()
                process.wait()
        if process.returncode:
            raise JobFailed(" ".join(path.read_text(errors="replace").strip().splitlines()[-2:])[-600:])
