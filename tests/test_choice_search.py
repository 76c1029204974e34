"""How few tokens `scores` and a greedy `choices` compute, on made-up models whose every probability is known."""

import asyncio
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from raybatch.datatypes import Answer
from raybatch.engines.early_stop import EarlyStop, choices_to_decide
from raybatch.engines.vllm.scorer import ChoiceScorer
from raybatch.request import scores

VOCABULARY, END = 200, 0


class MadeUpVllm:
    """Its logits are random, with this spread. It is sure of the tokens of `favourite`, if there is one."""

    def __init__(self, seed, spread, favourite=None):
        self._seed, self._spread, self._favourite, self.requests = seed, spread, favourite, 0
        self.vllm_config = SimpleNamespace(
            model_config=SimpleNamespace(try_get_generation_config=dict),
            cache_config=SimpleNamespace(num_gpu_blocks=100, block_size=16, enable_prefix_caching=True),
        )

    def logprobs_after(self, tokens):
        logits = self._spread * np.random.default_rng([self._seed, len(tokens), *tokens]).normal(size=VOCABULARY)
        if self._favourite and tuple(tokens) == self._favourite[: len(tokens)]:
            logits[(*self._favourite, END)[len(tokens)]] += 20
        return log_softmax(logits)

    def whole(self, choice):
        return sum(self.logprobs_after(choice[:at])[token] for at, token in enumerate((*choice, END)))

    async def generate(self, prompt, params, request_id, lora_request):
        self.requests += 1
        wanted = getattr(params, "logprob_token_ids", None) or params.allowed_token_ids
        assert len(wanted) <= (128 if hasattr(params, "logprob_token_ids") else 1)
        generated, steps = [], []
        while len(generated) < params.max_tokens and END not in generated:
            logprobs = self.logprobs_after([*prompt["prompt_token_ids"], *generated])
            steps.append({token: SimpleNamespace(logprob=logprobs[token]) for token in wanted})
            generated.append(max(getattr(params, "allowed_token_ids", range(VOCABULARY)), key=logprobs.__getitem__))
        yield SimpleNamespace(outputs=[SimpleNamespace(logprobs=steps, token_ids=generated)], num_cached_tokens=0)


def scored_by(model, choices, has_token_ids=True):
    params = type("SamplingParams", (SimpleNamespace,), {"__struct_fields__": ["logprob_token_ids"] * has_token_ids})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "vllm", SimpleNamespace(SamplingParams=params))
        scorer = ChoiceScorer(model, SimpleNamespace(eos_token_id=END))
        logprobs, _ = asyncio.run(scorer.logprobs({"prompt_token_ids": []}, choices, None))
    return result_of(choices, logprobs)


def result_of(choices, logprobs):
    result = scores.result_of(list(map(str, choices)), choices, logprobs, 1)
    return result.answers[0].text, result.prediction["scores"]


def choices_from(seed, count, first_tokens):
    random = np.random.default_rng(seed)
    rests = (random.integers(1, 4, random.integers(0, 7)).tolist() for _ in range(count))
    return tuple(dict.fromkeys((int(random.integers(1, first_tokens)), *rest) for rest in rests))


@pytest.mark.parametrize("seed", range(24))
def test_no_score_is_off_by_more_than_a_hundredth_and_the_answer_is_the_likeliest(seed):
    choices = choices_from(seed, (4, 77, 256)[seed % 3], (4, VOCABULARY)[seed % 2])
    model = MadeUpVllm(seed, spread=(0.01, 1, 3, 8)[seed // 6], favourite=choices[0][:2] if seed % 5 == 0 else None)
    answer, found = scored_by(model, choices, has_token_ids=seed % 7 > 0)
    best, expected = result_of(choices, list(map(model.whole, choices)))
    assert answer == best and found == pytest.approx(expected, abs=0.01) and math.isclose(sum(found.values()), 1)


def test_a_model_that_is_sure_takes_two_requests_however_long_its_label():
    choices = (*choices_from(0, 76, 40), favourite := tuple(range(1, 17)))
    answer, found = scored_by(model := MadeUpVllm(0, 1, favourite), choices)
    assert (answer, model.requests) == (str(favourite), 2) and found[answer] > 0.99


PIECES = ["a", "b", " ", "ab", "ba", " a", "aab", "b b", "é"]
_texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5)


@given(st.lists(_texts, min_size=1, max_size=6), st.data())
def test_an_answer_that_ends_early_is_the_choice_that_was_being_written_in_whatever_tokens(spellings, data):
    usual = {"".join(each): list(map(PIECES.index, each)) for each in spellings}
    early = EarlyStop(list(usual), usual.get, lambda tokens: "".join(PIECES[each] for each in tokens).strip())
    choice = rest = data.draw(st.sampled_from(list(usual)))
    written = []
    while rest and not (written and written[-1] in early.settings.get("stop_token_ids", ())):
        piece = data.draw(st.sampled_from([each for each in PIECES if rest.startswith(each)]))
        written.append(PIECES.index(piece))
        rest = rest.removeprefix(piece)
    as_decoded = "".join(PIECES[each] for each in written[:-1]) if rest or written[-1] in early._tokens else choice
    assert early.completed(Answer(as_decoded, "stop", written)).text == choice


def test_only_a_plain_greedy_choice_ends_early():
    greedy = {"structured_outputs": {"choice": ["a", "b"]}, "temperature": 0}
    assert choices_to_decide(greedy) == ("a", "b")
    others = ({"temperature": 1}, {"logprobs": 0}, {"stop": ["x"]}, {"structured_outputs": {"regex": "a"}})
    assert not any(choices_to_decide(greedy | other) for other in others)
