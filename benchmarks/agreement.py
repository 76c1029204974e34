"""`agreement` with a data set's own labels in the model's place: the rows asked, beside BARGAIN, and the guarantee.

It needs no model but that of the embeddings. For --bargain, first run: pip install --no-deps bargain==0.1.3
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.linear_model import LogisticRegression

from raybatch.cascade.calibration import Guarantee
from raybatch.cascade.proxy import Proxy
from raybatch.cascade.rounds import Cascade
from raybatch.output import positions
from tests.support.cascade import InMemory, simulate
from tests.support.helpers import EMBEDDING_MODEL

CONFIDENCE = 0.95
PEERS_TRAINING_ROWS = 1000
MOST_OF_THE_PEERS = 0.5
Data = tuple[np.ndarray, np.ndarray]  # the embeddings and the labels


def load(path: Path, model: str) -> Data:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    kept = Path(tempfile.gettempdir(), f"raybatch-{path.stem}-{len(rows)}-{Path(model).name}.npy")
    if not kept.exists():
        from sentence_transformers import SentenceTransformer

        np.save(kept, SentenceTransformer(model).encode([row["text"] for row in rows], batch_size=64))
    return np.load(kept), np.array([row["label"] for row in rows], object)


def with_bargain(vectors: np.ndarray, labels: np.ndarray, target: float, seed: int) -> tuple[float, float]:
    """Return the share of rows asked, and the agreement. Its training rows are right, and leave it more room."""
    import BARGAIN

    trained, rest = np.split(np.random.default_rng(seed).permutation(len(labels)), [PEERS_TRAINING_ROWS])
    classifier = LogisticRegression(C=30, max_iter=300).fit(vectors[trained], labels[trained])
    chances = classifier.predict_proba(vectors)

    class Cheap(BARGAIN.Proxy):
        def proxy_func(self, row: int) -> tuple[str, float]:
            return classifier.classes_[chances[row].argmax()], chances[row].max()

    class Model(BARGAIN.Oracle):
        def oracle_func(self, row: int, proposed: str) -> tuple[bool, str]:
            return labels[row] == proposed, labels[row]

    of_the_rest = 1 - (1 - target) * len(labels) / len(rest)
    sides = Cheap(verbose=False, max_workers=1), Model(verbose=False, max_workers=1)
    peer = BARGAIN.BARGAIN_A(*sides, of_the_rest, delta=1 - CONFIDENCE, verbose=False, seed=seed)
    given, is_asked = peer.process(rest.tolist(), return_oracle_usage=True)
    return (len(trained) + sum(is_asked)) / len(labels), 1 - (np.array(given) != labels[rest]).sum() / len(labels)


def rows_asked(data: Data, target: float, seeds: int, has_peer: bool) -> dict:
    runs = [simulate(*data, target, seed) for seed in range(seeds)]
    found = {
        "asked": statistics.mean(run.is_asked.mean() for run in runs),
        "lowest agreement": min((run.given == data[1]).mean() for run in runs),
        "rounds": statistics.mean(len(run.rounds) for run in runs),
        "asked twice": sum(run.asked_twice for run in runs),
    }
    held = [
        each.confidence_interval[0] <= (run.given[data[1] == label] == label).mean() <= each.confidence_interval[1]
        for run in runs
        for label, each in run.outcome.by_label.items()
    ]
    found["intervals that hold"] = np.mean(held) if held else 1
    if has_peer:
        asked, agreements = zip(*(with_bargain(*data, target, seed) for seed in range(seeds)), strict=True)
        found |= {"BARGAIN asked": statistics.mean(asked), "BARGAIN's lowest agreement": min(agreements)}
        found["asked / BARGAIN's"] = found["asked"] / found["BARGAIN asked"]
    return found


def variants(vectors: np.ndarray, labels: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    random = np.random.default_rng(0)
    shuffled = random.permutation(len(labels))
    yield "shuffled", vectors[shuffled], labels[shuffled]
    by_label = labels.argsort(kind="stable")
    yield "sorted", vectors[by_label], labels[by_label]
    # Nothing in their texts sets these rows apart, so the proxy is wrong about them where it is surest too.
    yield "a rare label", vectors, np.where(random.random(len(labels)) < 0.01, "rare", labels)
    weights = np.arange(1, 1 + len(labels)) ** -0.9  # by which a few texts make up several percent of the rows each
    repeated = random.choice(shuffled, len(labels), p=weights / weights.sum())
    yield "repeated texts", vectors[repeated], labels[repeated]


class Predicted(InMemory):
    """Embeddings on which the frozen proxy is run only once."""

    chunks = None

    def map(self, function: object, wanted: object = None) -> Iterator:
        if getattr(function, "__func__", None) is not Proxy.predict:
            return super().map(function, wanted)
        self.chunks = self.chunks or list(super().map(function))
        return iter(self.chunks)


def misses(vectors: np.ndarray, labels: np.ndarray, target: float, seeds: int) -> dict:
    """Freeze one run's proxy, and then draw its sample and cut anew with each seed."""
    *earlier, last = simulate(vectors, labels, target).rounds
    guarantee, embeddings = Guarantee(len(labels), target, CONFIDENCE), Predicted(vectors)
    trained_on = np.unique(np.concatenate([positions.decode(each.asked) for each in earlier]))
    wrong = []
    for seed in range(seeds):
        cascade = Cascade(guarantee, embeddings, seed)
        sample = np.sort(cascade._draw_sample(trained_on, len(positions.decode(last.drawn))))
        drawn = last.model_copy(update=dict.fromkeys(("drawn", "asked"), positions.encode(sample)))
        known = dict(zip(sample.tolist(), labels[sample], strict=True))
        predicted, is_above, _ = cascade._cut([*earlier, drawn], known)
        wrong.append((np.array(last.labels)[predicted[is_above]] != labels[is_above]).sum())
    missed = int((np.array(wrong) > guarantee.budget).sum())
    p_value = stats.binomtest(missed, seeds, 1 - CONFIDENCE, alternative="greater").pvalue
    return {"missed": missed, "of": seeds, "mean agreement": 1 - np.mean(wrong) / len(labels), "p": p_value}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines with a text and a label.")
    parser.add_argument("--model", default=EMBEDDING_MODEL)
    parser.add_argument("--targets", type=float, nargs="*", default=[0.95, 0.98])
    parser.add_argument("--at-most", type=float, nargs="*", default=[], help="Bounds each share asked, and its ratio.")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--bargain", action="store_true")
    parser.add_argument("--calibrations", type=int, default=0, metavar="N", help="Seeds of the sample, at 0.95.")
    arguments = parser.parse_args()
    data, is_missed = load(arguments.data, arguments.model), False
    limits = dict(zip(arguments.targets, arguments.at_most, strict=False))

    def show(name: object, found: dict) -> None:
        print(name, json.dumps({key: round(float(value), 4) for key, value in found.items()}), flush=True)

    for target in arguments.targets:
        show(target, found := rows_asked(data, target, arguments.seeds, arguments.bargain))
        is_missed |= found["asked"] > limits.get(target, 1) or found["asked twice"] > 0
        is_missed |= target in limits and found.get("asked / BARGAIN's", 0) > MOST_OF_THE_PEERS
    for name, vectors, labels in variants(*data) if arguments.calibrations else ():
        show(name, found := misses(vectors, labels, 0.95, arguments.calibrations))
        is_missed |= found["p"] < 0.01  # an exact bound may be met with equality, and so be passed by chance
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
