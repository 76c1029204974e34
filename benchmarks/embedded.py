"""The embedded engine beside padded transformers.generate in input order, on prompts and answers of mixed lengths."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import raybatch
from tests.support.helpers import CHAT_MODEL, read_rows, write_jsonl
from tests.support.questions import QUESTIONS

BATCH_SIZE, MAX_TOKENS = 32, 48


def padded(texts: list[str]) -> tuple[float, list[str]]:
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype="float32")
    begun, answers = time.monotonic(), []
    for start in range(0, len(texts), BATCH_SIZE):
        chats = [[{"role": "user", "content": text}] for text in texts[start : start + BATCH_SIZE]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[:, inputs["input_ids"].shape[1] :]
        answers += tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return time.monotonic() - begun, answers


def embedded(texts: list[str]) -> tuple[float, list[str]]:
    with tempfile.TemporaryDirectory() as name:
        source, output = write_jsonl(Path(name, "in.jsonl"), ({"text": text} for text in texts)), Path(name, "o.jsonl")
        job = {"model": CHAT_MODEL, "engine": "transformers", "engine_kwargs": {"device": "cpu"}, "ask_once": False}
        done = raybatch.run(source, output, temperature=0, max_tokens=MAX_TOKENS, batch_size=BATCH_SIZE, **job)
        return done.attempts[-1]["working_seconds"], [row["response"] for row in read_rows(output)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    rng = random.Random(0)
    texts = [f"{'This is a note. ' * int(rng.expovariate(1 / 8))}{rng.choice(QUESTIONS)}" for _ in range(96)]
    runs = [(padded(texts), embedded(texts)) for _ in range(parser.parse_args().runs)]
    peer, own = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
    differing = max(sum(map(str.__ne__, theirs, ours)) for (_, theirs), (_, ours) in runs)
    print(json.dumps({"generate": peer, "embedded": own, "speed-up": peer / own, "answers that differ": differing}))


if __name__ == "__main__":
    main()
