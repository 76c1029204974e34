"""A cascade without Ray or a model: its embeddings and the model's labels are given."""

from dataclasses import dataclass

import numpy as np

from raybatch.cascade.calibration import Guarantee
from raybatch.cascade.rounds import Cascade, Outcome
from raybatch.output import positions


@dataclass
class InMemory:
    vectors: np.ndarray
    equal_means_same_request: bool = True

    @property
    def dimensions(self):
        return self.vectors.shape[1]

    def map(self, function, wanted=None):
        rows = np.arange(len(self.vectors)) if wanted is None else wanted
        for chunk in np.array_split(rows, 1 + len(rows) // 10_000):
            yield chunk, function(self.vectors[chunk])


@dataclass
class Simulated:
    rounds: list
    outcome: Outcome
    given: np.ndarray  # each row's label in the output
    is_asked: np.ndarray
    asked_twice: int


def simulate(vectors, labels, agreement, seed=0, confidence=0.95):
    """Run the rounds, with `labels` in the model's place. A label of None is a row that the model fails."""
    cascade = Cascade(Guarantee(len(labels), agreement, confidence), InMemory(vectors), seed)
    rounds, known, times_asked = [], {}, np.zeros(len(labels), int)
    while not isinstance(decision := cascade.decide(rounds, known), Outcome):
        rounds.append(decision)
        times_asked[asked := positions.decode(decision.asked)] += 1
        known |= {position: labels[position] for position in asked.tolist() if labels[position]}
    given, is_asked = np.array(labels, object), np.ones(len(labels), bool)
    for label, rows in decision.rows_by_label.items():
        assert not times_asked[rows].any(), "a row that the model has answered took the proxy's label"
        given[rows], is_asked[rows] = label, False
    return Simulated(rounds, decision, given, is_asked, int((times_asked > 1).sum()))
