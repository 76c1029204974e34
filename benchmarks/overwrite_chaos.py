"""Kills and fails jobs during --overwrite, and judges the output by its files after each fault.

Each job asks an echo server on loopback. Its prompt has a number, the generation, which every answer repeats.
"""

import csv
import errno
import io
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from raybatch import cli, storage
from tests.support.helpers import numbered
from tests.support.openai_server import EchoServer, text_of

ROWS = 30
OUTPUTS = ("out", "out.jsonl", "out.parquet", "out.csv", "steps", "steps.jsonl")
FAULTS = {"kill at a write": 5, "kill at a time": 1, "pause": 1, "the store refuses": 2, "the key expires": 1}
HARMS = ("missing", "not whole, or mixed", "gone back", "asked after the old output was removed", "unfinished")
_WRITES = ("create", "replace", "compare_and_swap", "remove", "rename_empty", "remove_folder")
_PRELOADED = ["ray.data", "s3fs", "raybatch.entry_point", __name__]


@dataclass
class Fault:
    kind: str = ""
    after: int = 0  # steps, two to a write; or requests; or tenths of a second
    spares_the_replacement: bool = False  # and so strikes as the replacement takes the output's place


def drive(words: list[str], environment: dict, fault: Fault, log: Path, struck: Path) -> None:
    """Run the command in this process, which strikes itself when the fault is due."""
    os.environ.update(environment)  # which the fork server has lost, as it ran stay_local
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    os.dup2(2, 1)
    steps = itertools.count()

    def strike() -> None:
        struck.touch()
        if fault.kind == "the store refuses":
            raise PermissionError(errno.EACCES, "The store refuses")
        os.kill(os.getpid(), signal.SIGTERM if fault.kind == "pause" else signal.SIGKILL)

    def step(path: str) -> None:
        if not (fault.spares_the_replacement and "/replacements/" in path):
            number = next(steps)
            if number == fault.after or (number > fault.after and fault.kind == "the store refuses"):
                strike()

    def watched(write):
        def wrapper(fs, path, *arguments, **options):
            step(path)
            result = write(fs, path, *arguments, **options)
            step(path)
            return result

        return wrapper

    if fault.kind == "kill at a time":
        timer = threading.Timer(fault.after / 10, strike)
        timer.daemon = True
        timer.start()
    elif fault.kind in ("kill at a write", "pause", "the store refuses"):
        for name in _WRITES:
            setattr(storage, name, watched(getattr(storage, name)))
    sys.exit(cli.main(words))


class OverwriteChaos:
    """`root` is a folder's path or URL, and `fs` reads it without raybatch. `environment` is for the drivers."""

    def __init__(self, fs, root: str, folder: Path, environment: dict, seed: int) -> None:
        self._environment = environment
        self._fs, self._root, self._folder = fs, root, folder
        self._chance = random.Random(seed)
        self._source = numbered(folder / "in.jsonl", ROWS)
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(_PRELOADED)
        self._harm = Counter(dict.fromkeys(HARMS, 0))
        self._faults, self._found = Counter(), Counter()
        self._generations = dict.fromkeys(OUTPUTS, -1)

    def run(self, faults: int) -> dict:
        begun = time.monotonic()
        with closing(EchoServer()) as self._server:
            for name in itertools.cycle(OUTPUTS):
                if self._faults.total() >= faults or self._harm.total():
                    break
                if self._generations[name] < 0:
                    self._replace(name, with_faults=False)
                self._replace(name, with_faults=True)
                print(f"{self._faults.total()} faults, {self._harm.total()} harms", file=sys.stderr)
        return {
            "harm": dict(self._harm),
            "faults": dict(self._faults),
            "the output after a fault": dict(self._found),
            "replacements": sum(max(0, each) for each in self._generations.values()),
            "seconds": round(time.monotonic() - begun),
        }

    def _replace(self, name: str, with_faults: bool) -> None:
        """Go on as a user would: with --overwrite until a run has begun, and then with the plain command."""
        old = shown = self._generations[name]
        new = self._generations[name] = old + 1
        is_decided = False
        while True:
            fault = self._draw() if with_faults else Fault()
            overwrite = with_faults and not is_decided and not self._has_begun(name, new)
            self._server.bodies.clear()
            status, has_struck = self._attempt(name, new, fault, overwrite)
            self._harm[HARMS[3]] += is_decided and bool(self._server.bodies)
            before, shown = shown, self._shown_generation(name, (old, new))
            self._harm["gone back"] += before == new and shown == old
            is_decided = is_decided or shown != old
            if has_struck:
                self._faults[fault.kind] += 1
                self._found[{old: "the old one", new: "the new one", None: "no _SUCCESS"}[shown]] += 1
            if status == 0 or not has_struck:
                self._harm["unfinished"] += status != 0 or shown != new
                return

    def _draw(self) -> Fault:
        kind = self._chance.choices(list(FAULTS), list(FAULTS.values()))[0]
        after = self._chance.randrange(ROWS // 2 if kind == "the key expires" else 30)
        return Fault(kind, after, self._chance.random() < 0.7)

    def _has_begun(self, name: str, generation: int) -> bool:
        plans = (path for path in self._fs.find(self._hidden(name)) if path.endswith("/plan.json"))
        return any(f"generation-{generation} ".encode() in self._fs.cat_file(path) for path in plans)

    def _attempt(self, name: str, generation: int, fault: Fault, overwrite: bool) -> tuple[int | None, bool]:
        """Return the driver's exit status, and whether the fault struck."""
        struck, requests = self._folder / "struck", itertools.count()
        struck.unlink(missing_ok=True)

        def expire(body: dict) -> tuple | None:
            if fault.kind == "the key expires" and next(requests) >= fault.after:
                struck.touch()
                return 401, {}, f"The key has expired at {text_of(body)}."
            return None

        self._server.fault = expire
        prompt = f"generation-{generation} {{{{ text }}}}"
        task = ["--prompt", prompt]
        if name.startswith("steps"):
            task = ["--steps", json.dumps([{"name": "first", "prompt": prompt}, {"name": "last", "prompt": prompt}])]
        words = ["run", str(self._source), "-o", f"{self._root}/{name}", "--part-rows=8", *task]
        words += ["--model=echo", f"--endpoint={self._server.url}", *["--overwrite"] * overwrite]
        arguments = words, self._environment, fault, self._folder / "drivers.log", struck
        driver = self._processes.Process(target=drive, args=arguments)
        driver.start()
        driver.join()
        return driver.exitcode, struck.exists()

    def _hidden(self, name: str) -> str:
        return f"{self._root}/.{name}.raybatch" if "." in name else f"{self._root}/{name}"

    def _shown_generation(self, name: str, allowed: tuple[int, int]) -> int | None:
        """Return the generation that another tool would read, or None for a folder without _SUCCESS."""
        path = f"{self._root}/{name}"
        if not self._fs.exists(path if "." in name else f"{path}/_SUCCESS"):
            self._harm["missing"] += "." in name
            return None
        files = [path] if "." in name else self._fs.glob(f"{path}/part-*")
        rows = sorted((row for each in files for row in self._rows_in(each)), key=lambda row: int(row["id"]))
        answers = [row.get("last", row)["response"] for row in rows]
        for generation in allowed:
            if answers == [f"echo: generation-{generation} row {index}" for index in range(ROWS)]:
                return generation
        self._harm["not whole, or mixed"] += 1
        return None

    def _rows_in(self, path: str) -> list[dict]:
        data = self._fs.cat_file(path)
        if path.endswith(".csv"):
            return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"))))
        if path.endswith(".jsonl"):
            return [json.loads(line) for line in data.splitlines()]
        return pq.read_table(io.BytesIO(data)).to_pylist()
