"""`--task embed` on the embedded engine beside SentenceTransformer.encode, on texts of mixed lengths."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

import raybatch
from benchmarks.workloads import event
from raybatch.runtime.cluster import connected
from tests.support.helpers import EMBEDDING_MODEL, read_rows, write_jsonl


def peer(texts: list[str]) -> tuple[float, np.ndarray]:
    model = SentenceTransformer(EMBEDDING_MODEL, device="cpu")
    begun = time.monotonic()
    vectors = model.encode(texts, batch_size=32)
    return time.monotonic() - begun, vectors


def embedded(texts: list[str]) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as name, connected(verbose=False):
        source, output = (
            write_jsonl(Path(name, "in.jsonl"), ({"text": text} for text in texts)),
            Path(name, "o.parquet"),
        )
        job = {
            "model": EMBEDDING_MODEL,
            "engine": "transformers",
            "engine_kwargs": {"device": "cpu"},
            "ask_once": False,
        }
        done = raybatch.run(source, output, task="embed", batch_size=32, **job)
        return done.attempts[-1]["working_seconds"], np.array([row["embedding"] for row in read_rows(output)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    rng = random.Random(0)
    texts = ["; ".join(event(rng) for _ in range(rng.randint(1, 12))) for _ in range(1500)]
    runs = [(peer(texts), embedded(texts)) for _ in range(parser.parse_args().runs)]
    theirs, ours = (len(texts) / statistics.median(run[side][0] for run in runs) for side in (0, 1))
    cosine = min((first * second).sum(1).min() for (_, first), (_, second) in runs)
    print(
        json.dumps(
            {"rows a second": {"encode": theirs, "embedded": ours}, "ratio": ours / theirs, "lowest cosine": cosine}
        )
    )


if __name__ == "__main__":
    main()
