"""`scores` with many labels on real vLLM: its requests for a row, and its distance from a plain forward pass.

The labels and the texts are those of a file of JSON lines, such as BANKING77's.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

from raybatch.datatypes import Item
from raybatch.engines.choose import choose
from raybatch.engines.vllm import scorer, startup
from raybatch.runtime import cluster
from tests.support.environment import stay_local
from tests.support.helpers import CHAT_MODEL, settings_of
from tests.test_scores import asked, by_a_forward_pass

MOST_SHARE, MOST_WHEN_SURE, MOST_ERROR = 0.5, 10, 0.01
PROMPTS = {
    "labels not shown": "Name the intent of this message to a bank: {text}",
    "labels shown": "Intents: {labels}.\nWhich one fits this message? Answer with the intent alone.\n{text}",
    "label given": "Repeat this text exactly, and write nothing else: {label}",
}


async def measure(arguments: argparse.Namespace, labels: list[str], rows: list[dict]) -> dict[str, dict]:
    job = {"choices": labels, "engine": "vllm", "engine_kwargs": {"max_model_len": 1024}}
    scoring, choosing = (settings_of(arguments.model, **job, scores=each) for each in (True, False))
    # That guard is for an actor. It would kill this process as it exits, and so hide its status.
    with mock.patch.object(startup, "end_children_with_this_process"):
        engine, found = await asyncio.to_thread(choose(scoring).start), {}

    async def answer(text: str, task: object = scoring.task) -> dict:
        item = Item(0, {"text": text})
        return task.results(item, await engine.answer(task.prepare(item)))

    async def seconds_for(texts: list[str], task: object) -> float:
        await engine._engine.reset_prefix_cache()
        begun = time.monotonic()
        await asyncio.gather(*(answer(text, task) for text in texts))
        return time.monotonic() - begun

    for name in arguments.prompts:
        texts = [PROMPTS[name].format(labels=", ".join(labels), **row) for row in rows]
        results, requests = [], []
        with (
            mock.patch.object(scorer, "_tree_of", wraps=scorer._tree_of) as tree_of,
            mock.patch.object(engine._scorer, "_ask", wraps=engine._scorer._ask) as ask,
        ):
            for text in texts:
                results.append(await answer(text))
                requests.append(ask.call_count - sum(requests))
        nodes = len(scorer._tree_of(*tree_of.call_args.args))
        found[name] = {
            "nodes": nodes,
            "requests": requests,
            "share of the nodes": round(statistics.mean(requests) / nodes, 3),
            "median confidence": round(statistics.median(each["confidence"] for each in results), 3),
            "time / that of choices": round(
                await seconds_for(texts, scoring.task) / await seconds_for(texts, choosing.task), 1
            ),
        }
        print(name, json.dumps(found[name]), file=sys.stderr)
        found[name]["checked"] = list(zip(texts, results, strict=True))[: arguments.checked * (name != "labels shown")]
    await engine.close()
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines with a text and a label.")
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--rows", type=int, default=12)
    parser.add_argument("--checked", type=int, default=3, help="Rows of each short prompt that get a forward pass.")
    parser.add_argument("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--is-sure", action="store_true", help="The model repeats a label as told, as granite does.")
    arguments = parser.parse_args()
    stay_local()
    rows = [json.loads(line) for line in arguments.data.read_text().splitlines()]
    labels = sorted({row["label"] for row in rows})
    with cluster.connected(verbose=False):
        found = asyncio.run(measure(arguments, labels, random.Random(0).sample(rows, arguments.rows)))
    is_missed = False
    for each in found.values():
        if checked := each.pop("checked"):
            texts, results = zip(*checked, strict=True)
            pairs = zip(results, by_a_forward_pass(arguments.model, asked(texts), labels), strict=True)
            each["error"] = max(abs(ours["scores"][label] - plain[label]) for ours, plain in pairs for label in labels)
        is_missed |= each.get("error", 0) > MOST_ERROR or each["share of the nodes"] > MOST_SHARE
    if arguments.is_sure:
        is_missed |= max(found["label given"]["requests"]) > MOST_WHEN_SURE
    print(json.dumps(found))
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
