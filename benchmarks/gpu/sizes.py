"""The models, rows and engine settings of the benchmark: for a GPU, for two CPU cores, and for a test."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contenders import Row
from benchmarks.workloads import event
from raybatch.engines.vllm import CPU_DEFAULTS

AGREEMENT = 0.9
TOPICS = ["Cards", "Transfers", "ATM", "Currency exchange", "Identity verification"]
_QUESTION = f"Classify the message into one of these categories: {', '.join(TOPICS)}.\n\nMessage: {{}}\n\nCategory:"


def _llama(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, **others: object) -> Row:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        **others,
    }


def _bert(hidden: int, layers: int) -> Row:
    return {
        "model_type": "bert",
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 32,
        "max_position_embeddings": 512,
    }


LLAMA_8B = _llama(4096, 14336, 32, 32, 8, vocab_size=128256)
LLAMA_1B = _llama(2048, 8192, 16, 32, 8, vocab_size=128256, tie_word_embeddings=True)
LLAMA_135M = _llama(576, 1536, 30, 9, 3, tie_word_embeddings=True)
LLAMA_TINY = _llama(128, 256, 2, 2, 1)


@dataclass(frozen=True)
class Size:
    """An event is a phrase of about 11 tokens."""

    models: dict[str, Row]  # the configs of the large, the small and the embedding model
    running: int  # the most requests in the engine's batch
    batch_tokens: int
    rows: int
    prompt_events: int
    answer_tokens: int
    documents: int
    document_events: int
    questions: int  # on each document
    cache_tokens: int  # for the documents, about a quarter of which fit
    texts: int  # to embed
    messages: int  # to label, if the user's file has so many


SIZES = {
    # The batch is vLLM's default on an H100. The cache of 4 GiB is about what the 8B model leaves on a 24 GB GPU.
    "gpu": Size(
        models={"large": LLAMA_8B, "small": LLAMA_1B, "embedding": _bert(384, 12)},
        running=1024,
        batch_tokens=16384,
        rows=4096,
        prompt_events=10,
        answer_tokens=64,
        documents=64,
        document_events=170,
        questions=12,
        cache_tokens=32768,
        texts=60_000,
        messages=100_000,
    ),
    "cpu": Size(
        models={"large": LLAMA_135M, "small": LLAMA_TINY, "embedding": _bert(384, 6)},
        running=64,
        batch_tokens=1024,
        rows=192,
        prompt_events=3,
        answer_tokens=24,
        documents=12,
        document_events=40,
        questions=8,
        cache_tokens=2048,
        texts=2000,
        messages=8000,
    ),
    "tiny": Size(
        models={"large": LLAMA_TINY, "small": LLAMA_TINY | {"tie_word_embeddings": True}, "embedding": _bert(64, 1)},
        running=8,
        batch_tokens=1024,
        rows=256,
        prompt_events=2,
        answer_tokens=16,
        documents=16,
        document_events=40,
        questions=4,
        cache_tokens=2048,
        texts=200,
        messages=1000,
    ),
}


def engine_settings(size: Size, model: str, on_cpu: bool) -> Row:
    """Return the settings that every contender gives to vLLM, for one of the size's models or for "real"."""
    settings: Row = {"max_num_seqs": size.running, "max_num_batched_tokens": size.batch_tokens}
    if model != "embedding":
        settings["max_model_len"] = min(4096, size.batch_tokens)
    if on_cpu:
        return CPU_DEFAULTS | settings
    if model == "embedding":
        return settings | {"dtype": "float16"}
    if model != "small":
        # Compiling would add minutes to the starts. The small model runs with vLLM's defaults, and so tries it.
        settings["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return settings


@dataclass(frozen=True)
class Workload:
    model: str  # large, small, embedding, or real for the user's own weights
    texts: list[str]
    answer_tokens: int = 0
    cache_tokens: int | None = None  # by default the cache has all the memory that is left
    question: str = "{}"  # around each text

    @property
    def is_labelled(self) -> bool:
        return self.question == _QUESTION


def _events(rng: random.Random, count: int) -> str:
    return "; ".join(event(rng) for _ in range(count))


def _distinct(rng: random.Random, rows: int, events: int) -> list[str]:
    return [f"{number}: {_events(rng, rng.randint(events // 2, events * 3 // 2))}. Explain." for number in range(rows)]


def workload(name: str, size: Size, scale: int, messages: Path | None) -> Workload:
    """Return a workload, which is the same each time. `scale` multiplies its rows, and `messages` has real texts."""
    rng, rows = random.Random(name), size.rows * scale
    match name:
        case "distinct":
            return Workload("large", _distinct(rng, rows, size.prompt_events), size.answer_tokens)
        case "distinct-small":
            return Workload("small", _distinct(rng, 4 * rows, size.prompt_events), size.answer_tokens)
        case "documents":
            logs = [f"Log {number}: {_events(rng, size.document_events)}" for number in range(size.documents * scale)]
            texts = [
                f"{log}.\n\nQuestion {n}: say whether {event(rng)}." for log in logs for n in range(size.questions)
            ]
            rng.shuffle(texts)
            return Workload("large", texts, size.answer_tokens // 8, size.cache_tokens)
        case "logs":
            logs = [f"Log {n}: {_events(rng, size.document_events)}" for n in range(4 * size.documents * scale)]
            return Workload("large", logs, size.answer_tokens // 8, size.cache_tokens)
        case "repeats":
            texts = 2 * [f"Write story {number}, in which {event(rng)}." for number in range(rows * 2 // 3)]
            rng.shuffle(texts)
            return Workload("large", texts, 2 * size.answer_tokens)
        case "texts":
            return Workload("embedding", _distinct(rng, size.texts * scale, events=6))
        case "questions":
            return Workload("real", [f"Explain why {event(rng)}." for _ in range(64)], answer_tokens=16)
        case "labels":
            texts = [json.loads(line)["text"] for line in messages.read_text().splitlines()]
            return Workload("real", rng.sample(texts, min(len(texts), size.messages * scale)), 16, question=_QUESTION)
    raise ValueError(name)
