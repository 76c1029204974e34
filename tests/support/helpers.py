import contextlib
import io
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
from huggingface_hub import snapshot_download
from PIL import Image

import raybatch
from raybatch import models
from raybatch.datatypes import without_nulls
from raybatch.engines.contract import EngineSettings
from raybatch.job.fields import load_job
from raybatch.pipeline.resolved_job import resolve_job

ROOT = Path(__file__).parents[2]
SERVERS = ROOT / ".tools/servers/bin"
FRUGAL_GO = {"GOMAXPROCS": "1", "GOGC": "400"}  # with which these servers take about a third less CPU time
HANG_SECONDS = 300  # no promise of speed: on a busy machine, Ray may need a second start
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODEL = "distilbert/distilgpt2"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOOL_MODEL = "ibm-granite/granite-4.0-350m"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WEATHER = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
_ports_given = set()


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(path, count):
    return write_jsonl(path, ({"id": index, "text": f"row {index}"} for index in range(count)))


def read_rows(path):
    """An output as a user would read it, without raybatch."""
    path = Path(path)
    lines = [path] if path.suffix == ".jsonl" else sorted(path.glob("*.jsonl"))
    if lines:
        return [json.loads(line) for file in lines for line in file.read_bytes().splitlines()]
    return pq.read_table(path).to_pylist()


def by_id(rows):
    found = {row["id"]: row for row in rows}
    assert len(found) == len(rows), "a row is doubled"
    return found


def free_port():
    """Never the same one twice: the system may offer a port again before its server has bound it."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def wait_for(condition, seconds=HANG_SECONDS):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.1)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def rows_done(output):
    try:
        return raybatch.status(output).rows_done
    except raybatch.Refused:
        return 0


def command(*arguments):
    return [sys.executable, "-m", "raybatch", *map(str, arguments)]


def cli(*arguments, timeout=800, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=timeout, **options)


@contextlib.contextmanager
def started(words, **options):
    """A process that is ended, with all that it started, when the block ends."""
    process = psutil.Popen(list(map(str, words)), **options)
    try:
        yield process
    finally:
        kill_tree(process)


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(processes, seconds):
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not any(map(is_alive, processes)), seconds)
    left = [each.as_dict(["pid", "status", "cmdline"]) for each in processes if is_alive(each)]
    assert not left, f"alive after {seconds} s: {left}"


def replicas_under(process):
    """The engine actors among a process's descendants."""
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "".join(child.cmdline()[:1]).startswith("ray::ReplicaActor"):
                found.append(child)
    return found


def settings_of(model, chat_template=None, **fields):
    """What a job with these fields asks of its engine. `model` is a name or a Model."""
    model = model if isinstance(model, models.ResolvedModel) else models.resolve(model)
    resolved = resolve_job(load_job({"input": "in", "output": "out", "model": model.source} | without_nulls(fields)))
    return EngineSettings(
        resolved.job, resolved.task, model, None, chat_template, adapters=resolved.adapter_of_the_job(model)
    )


def commit_of(name):
    """The one that raybatch loads. A mirror may name a later one as its main, and not list its files."""
    return models.resolve(name).commit


def _model_folder(name):
    wanted = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(name, revision=commit_of(name), allow_patterns=wanted, ignore_patterns="onnx/*"))


def copy_model(name, fs, url):
    for file in _model_folder(name).glob("*.*"):
        fs.put_file(str(file), f"{url}/{file.name}")
    return url


def altered_model(name, folder, **changes):
    """A copy of a model, in which each named JSON file has other values or, for None, is gone."""
    shutil.copytree(_model_folder(name), folder, copy_function=lambda source, target: Path(target).symlink_to(source))
    for stem, values in changes.items():
        file = folder / f"{stem}.json"
        before = json.loads(file.read_text())
        file.unlink()
        if values is not None:
            file.write_text(json.dumps(before | values))
    return str(folder)


def picture(colour, size=(64, 64), kind="PNG"):
    buffer = io.BytesIO()
    Image.new("RGB", size, colour).save(buffer, kind)
    return buffer.getvalue()


def batch_line(custom_id, text="Hi", **body):
    body = {"messages": [{"role": "user", "content": text}]} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
