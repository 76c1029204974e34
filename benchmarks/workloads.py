"""The prompts and engine settings of each workload of the speed benchmark."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

_THINGS = [
    "printer",
    "router",
    "laptop",
    "badge",
    "server",
    "monitor",
    "invoice",
    "package",
    "contract",
    "licence",
    "camera",
    "battery",
]
_EVENTS = [
    "failed",
    "arrived",
    "expired",
    "restarted",
    "overheated",
    "vanished",
    "doubled",
    "leaked",
    "froze",
    "recovered",
]
_PLACES = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Seoul", "Turin", "Accra", "Hanoi", "Leeds"]
SYSTEM = "You answer questions about the incident log that follows. Use only the log, and keep the answer short."


@dataclass
class Workload:
    chats: list[list[dict[str, str]]]
    max_tokens: int
    cache_tokens: int  # the size of the KV cache
    shared: int = 0  # the number of documents


def _asked(texts: list[str], system: str | None = None) -> list[list[dict[str, str]]]:
    first = [{"role": "system", "content": system}] if system else []
    return [[*first, {"role": "user", "content": text}] for text in texts]


def event(rng: random.Random) -> str:
    return f"the {rng.choice(_THINGS)} in {rng.choice(_PLACES)} {rng.choice(_EVENTS)} on day {rng.randrange(365)}"


def _documents(rng: random.Random, count: int, questions: int, cache_tokens: int) -> Workload:
    logs = [f"Log {number}: " + "; ".join(event(rng) for _ in range(40)) for number in range(count)]
    texts = [f"{log}.\n\nQuestion {n}: say whether {event(rng)}." for log in logs for n in range(questions)]
    rng.shuffle(texts)
    return Workload(_asked(texts, SYSTEM), 4, cache_tokens, count)


def make(name: str, scale: int, gsm8k: Path | None) -> Workload:
    """`scale` multiplies the rows, for hardware that is faster than two cores."""
    rng = random.Random(name)
    if name == "documents":
        return _documents(rng, 16 * scale, 16, cache_tokens=2304 * scale)
    if name == "documents-cached":
        return _documents(rng, 8 * scale, 8, cache_tokens=20_000 * scale)
    if name == "repeats":
        texts = [f"Write a long story in which {event(rng)}." for _ in range(48 * scale)] * 2
        rng.shuffle(texts)
        return Workload(_asked(texts), 64, 20_000 * scale)
    if name == "gsm8k":
        assert gsm8k, "give --gsm8k"
        lines = gsm8k.read_text().splitlines()[: 64 * scale]
        return Workload(_asked([json.loads(line)["question"] for line in lines]), 48, 20_000 * scale)
    return Workload(_asked([f"Explain why {event(rng)}." for _ in range(100)]), 16, 20_000)


NAMES = ("documents", "documents-cached", "repeats", "gsm8k", "short")
