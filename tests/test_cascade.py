"""The statistics of `agreement`, without Ray."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raybatch.cascade.calibration import Guarantee, above_the_cut, label_agreement
from raybatch.cascade.proxy import Proxy
from raybatch.cascade.rounds import Cascade, TargetTooLow, fewest_rows_asked, why_no_proxy
from raybatch.output import positions
from tests.support.cascade import InMemory, simulate
from tests.support.stand_in import label_of, vector_of

ROWS = 3000
VECTORS = np.array([vector_of(number) for number in range(ROWS)])
LABELS = np.array([label_of(number) for number in range(ROWS)], object)


@settings(max_examples=40)
@given(
    st.lists(st.booleans(), min_size=8, max_size=11), st.integers(2, 6), st.sampled_from([0.6, 0.8]), st.integers(5, 9)
)
def test_over_every_possible_sample_the_target_is_missed_no_more_often_than_allowed(is_wrong, drawn, target, tenths):
    rows, is_wrong = len(is_wrong), np.array(is_wrong)
    guarantee = Guarantee(rows, target, tenths / 10)
    tolerated, margins, misses = guarantee.tolerated(rows, drawn), np.arange(rows) // 3.0, 0
    for sample in map(np.array, itertools.combinations(range(rows), drawn)):
        is_above = above_the_cut(margins, np.cos(np.arange(rows)), sample[is_wrong[sample]], tolerated)
        is_above[sample] = False
        misses += (is_above & is_wrong).sum() > guarantee.budget
    assert misses / math.comb(rows, drawn) <= 1 - guarantee.confidence + 1e-9


def test_the_budget_is_exact_where_floats_are_not():
    assert [Guarantee(1000, target, 0.95).budget for target in (0.9, 0.93, 0.999, 0.9995)] == [100, 70, 1, 0]


@pytest.mark.parametrize("order", [np.arange(ROWS), LABELS.argsort(kind="stable")], ids=["mixed", "sorted"])
def test_most_rows_take_the_proxys_label_and_the_target_is_met(order):
    done = simulate(VECTORS[order], LABELS[order], 0.95)
    assert 0.95 <= (done.given == LABELS[order]).mean() < 1 and not done.asked_twice
    assert fewest_rows_asked(Guarantee(ROWS, 0.95, 0.95)) <= done.is_asked.sum() < 0.35 * ROWS
    assert done.outcome.by_label.keys() == set(LABELS)


def test_each_decision_follows_from_the_seed_and_the_earlier_rounds():
    done = simulate(VECTORS, LABELS, 0.95, seed=7)
    for number, expected in enumerate(done.rounds):
        asked = [each for earlier in done.rounds[:number] for each in positions.decode(earlier.asked).tolist()]
        resumed = Cascade(Guarantee(ROWS, 0.95, 0.95), InMemory(VECTORS), 7)
        again = resumed.decide(done.rounds[:number], {each: LABELS[each] for each in reversed(asked)})
        assert again.asked == expected.asked
    first, second = (Proxy.from_text(each.proxy).predict(VECTORS)[1] for each in (again, expected))
    assert np.array_equal(first, second) and simulate(VECTORS, LABELS, 0.95, seed=8).rounds[0] != done.rounds[0]


def test_a_row_that_the_model_fails_counts_as_a_disagreement():
    failing = np.where(np.random.default_rng(0).random(ROWS) < 0.2, None, LABELS)
    assert (simulate(VECTORS, failing, 0.95).given == failing).mean() >= 0.95


def test_rows_that_repeat_each_other_are_asked_in_one_round():
    repeated = np.arange(ROWS) % 1000
    done = simulate(VECTORS[repeated], LABELS[repeated], 0.95)
    texts = [set(repeated[positions.decode(each.asked)]) for each in done.rounds]
    assert sum(map(len, texts)) == len(set().union(*texts)) and (done.given == LABELS[repeated]).mean() >= 0.95


@pytest.mark.parametrize("vectors", [VECTORS, np.ones_like(VECTORS)], ids=["unrelated", "all alike"])
def test_a_proxy_that_learns_nothing_labels_nothing(vectors):
    done = simulate(vectors, np.random.default_rng(0).permutation(LABELS), 0.9)
    assert done.is_asked.all() and done.outcome.reason and not done.asked_twice


@pytest.mark.parametrize("share", [0.93, 0.985, 1])
def test_a_target_that_one_label_meets_is_refused_with_one_that_it_does_not(share):
    labels = np.where(np.arange(ROWS) < share * ROWS, "no", "yes").astype(object)
    with pytest.raises(TargetTooLow, match="the label 'no'") as stop:
        simulate(VECTORS, labels, 0.9)
    advised = float(str(stop.value).split("--agreement ")[1].partition(",")[0])
    assert share <= advised <= 1 and (advised == 1 or simulate(VECTORS, labels, advised).rounds)


def test_a_small_input_and_a_target_of_one_need_no_proxy():
    assert "too few" in why_no_proxy(Guarantee(300, 0.95, 0.95))
    assert "too few" in why_no_proxy(Guarantee(3000, 0.9999, 0.95))
    assert why_no_proxy(Guarantee(10**6, 1, 0.95)) and not why_no_proxy(Guarantee(3000, 0.95, 0.95))


def test_a_labels_interval_holds_its_true_agreement():
    random, held = np.random.default_rng(0), 0
    for _ in range(100):
        drawn = random.binomial(400, 0.1)
        low, high = label_agreement(200, drawn, random.binomial(drawn, 0.2), 400, 8000).confidence_interval
        held += low <= 1 - 0.2 * 800 / (200 + drawn + 800) <= high
    assert held >= 95 and label_agreement(5, 0, 0, 400, 8000).agreement is None
