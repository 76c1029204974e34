"""`scores` beside `choices` on each real engine in this environment: prompts of 500 tokens, and five choices."""

import argparse
import json
import random
import statistics
import sys
import time

from transformers import AutoTokenizer

import raybatch
from benchmarks import workloads
from tests.support.environment import stay_local
from tests.support.helpers import CHAT_MODEL

MOST = 1.5
CHOICES = ["positive", "positively not", "negative", "mostly neutral", "unclear"]


def rows_of(tokenizer: object, count: int, seed: int) -> list[dict]:
    """No two share a prefix, and their lengths end at every place of a block of vLLM's cache."""
    rng, around = (
        random.Random(seed),
        len(
            tokenizer.apply_chat_template(
                [{"role": "user", "content": ""}], add_generation_prompt=True, return_dict=False
            )
        ),
    )
    texts = (f"{seed} {n}. " + " ".join(workloads.event(rng) for _ in range(150)) for n in range(count))
    return [{"text": tokenizer.decode(tokenizer.encode(text)[: 484 + n % 32 - around])} for n, text in enumerate(texts)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "transformers"], required=True)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--engine-kwargs", type=json.loads, default={})
    arguments = parser.parse_args()
    stay_local()
    tokenizer, seconds = AutoTokenizer.from_pretrained(arguments.model), {False: [], True: []}
    job = {"model": arguments.model, "engine": arguments.engine, "choices": CHOICES, "temperature": 0}
    with raybatch.session(**job, engine_kwargs={"max_model_len": 1024} | arguments.engine_kwargs) as llm:
        for number in range(-2, 2 * arguments.runs):
            rows, begun = rows_of(tokenizer, arguments.rows if number >= 0 else 2, number), time.monotonic()
            answered = llm.apply(rows, scores=bool(number % 2))
            assert not any(row["error"] for row in answered)
            seconds[bool(number % 2)] += [round(time.monotonic() - begun, 1)] if number >= 0 else []
    ratio = round(statistics.median(seconds[True]) / statistics.median(seconds[False]), 2)
    tokens = statistics.mean(row["prompt_tokens"] for row in answered)
    print(json.dumps({"choices": seconds[False], "scores": seconds[True], "ratio": ratio, "tokens": tokens}))
    return int(ratio > MOST)


if __name__ == "__main__":
    sys.exit(main())
