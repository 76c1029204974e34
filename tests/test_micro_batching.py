"""Requests that are tokenised together get the tokens, and the errors, that each would get alone."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from raybatch.engines.micro_batching import MicroBatcher, result_or_exception
from raybatch.engines.tokenization import PoolingTokenizer
from raybatch.engines.vllm.chat import BatchEncoder
from raybatch.models.pooling_models import EmbeddingConfig
from tests.support.helpers import CHAT_MODEL, EMBEDDING_MODEL

pytestmark = pytest.mark.slow
TEXTS = ["Grüße, 世界 🙂", " two  spaces\n\n", "<|im_end|> [SEP]", "word " * 20_000, "x"]


def test_what_comes_meanwhile_is_one_batch_and_a_failure_or_a_cancellation_is_its_own():
    batches, go = [], threading.Event()

    def work(values):
        batches.append(values)
        go.wait()
        return [result_or_exception(lambda value: 6 // value, each) for each in values]

    async def ask(thread):
        together = MicroBatcher(work, thread)
        first = together(1, 0)
        await asyncio.sleep(0)
        later = [together(value, 0) for value in (2, 0, 3, 6)]
        later.pop(2).cancel()
        go.set()
        return await asyncio.gather(first, *later, return_exceptions=True)

    with ThreadPoolExecutor(1) as thread:
        one, two, zero, six = asyncio.run(ask(thread))
    assert batches == [[1], [2, 0, 3, 6]] and (one, two, six) == (6, 3, 1) and isinstance(zero, ZeroDivisionError)


@pytest.mark.parametrize("model", [CHAT_MODEL, EMBEDDING_MODEL])
def test_the_quick_way_gives_the_tokenizers_own_ids_unless_its_class_has_a_say(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer("which leaves its settings behind", truncation=True, max_length=3)
    encoder = BatchEncoder(tokenizer)
    assert encoder.backend
    for special in (True, False):
        assert encoder(TEXTS, special) == [tokenizer.encode(text, add_special_tokens=special) for text in TEXTS]
    tokenizer.__class__ = type("Own", (type(tokenizer),), {"_encode_plus": lambda *_, **__: {"input_ids": [[7]]}})
    assert BatchEncoder(tokenizer)(TEXTS, True) == [[7]]


@pytest.mark.parametrize("options", [{}, {"truncate": True}])
@pytest.mark.parametrize("query", [[], ["Which?"]])
def test_texts_and_pairs_together_are_as_each_alone(options, query):
    def seen(outcome):
        return str(outcome) if isinstance(outcome, Exception) else (outcome["input_ids"], outcome["token_type_ids"])

    texts = PoolingTokenizer("vllm", AutoTokenizer.from_pretrained(EMBEDDING_MODEL), EmbeddingConfig())
    for given in (TEXTS, [*TEXTS, "\ud800"]):
        asked = [([*query, text], options) for text in given]
        alone = [seen(result_or_exception(texts.tokenize, *each)) for each in asked]
        assert list(map(seen, texts.tokenize_batch(asked))) == alone
        assert ("too long" in alone[3]) != bool(options)
