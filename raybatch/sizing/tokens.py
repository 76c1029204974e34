"""Renders a job's prompts and counts their tokens: all of them, or a sample of a large input."""

import importlib.util
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from raybatch.engines.prompts import Prompts
from raybatch.errors import RowError, refusing
from raybatch.inputs import source as inputs
from raybatch.models import Model
from raybatch.pipeline import advice
from raybatch.pipeline.ordering import identity
from raybatch.pipeline.recipe import Recipe
from raybatch.pipeline.rows import prepare_row
from raybatch.records import Request

SAMPLE_ROWS = 20_000
_SAMPLE_PIECES = 40
_CHARACTERS_PER_TOKEN = 4  # of English, for when there is no tokenizer


@dataclass
class TokenCount:
    """The tokens and errors of the rows that were sampled."""

    rows: int = 0
    prompt_tokens: int = 0
    longest_prompt: int = 0
    most_completion_tokens: int = 0
    merged_tokens: int = 0  # of both kinds, in rows that will get the answer of an identical request
    too_long: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)


def load_prompts(model: Model, context: int, trust_remote_code: bool) -> Prompts | None:
    """Load the model's tokenizer. Returns None if transformers is not installed."""
    if importlib.util.find_spec("transformers") is None:
        return None
    from transformers import AutoProcessor, AutoTokenizer

    with refusing(f"Cannot load the tokenizer of {model.source}"):
        source = model.local_source(weights=False)
        kind = AutoProcessor if model.reads_images else AutoTokenizer
        loaded = kind.from_pretrained(source, revision=model.commit, trust_remote_code=trust_remote_code)
    return Prompts(loaded.tokenizer, context, None, loaded) if model.reads_images else Prompts(loaded, context, None)


def count(source: inputs.Source, recipe: Recipe, prompts: Prompts | None) -> TokenCount:
    """Count the tokens in a sample of the rows. Identical requests within a window count as merged."""
    pieces = source.pieces
    share = min(1, SAMPLE_ROWS / source.rows)
    if share < 1:
        pieces = pieces[:: max(1, min(int(1 / share), len(pieces) // _SAMPLE_PIECES))]
        share = min(1, SAMPLE_ROWS / sum(piece.rows for piece in pieces))
    found = TokenCount()
    asked = set[tuple[int, int]]()
    for piece in pieces:
        for item in itertools.islice(inputs.read(source.files[piece.file], piece), math.ceil(piece.rows * share)):
            found.rows += 1
            try:
                if not (request := prepare_row(recipe.task, recipe.preprocess, item).request):
                    raise RowError(item.error)
                before = found.prompt_tokens + found.most_completion_tokens
                _add(found, request, prompts)
                if recipe.asks_once and (same := identity(request)):
                    if (key := (item.position // recipe.job.order_window, hash(same))) in asked:
                        found.merged_tokens += found.prompt_tokens + found.most_completion_tokens - before
                    asked.add(key)
            except RowError as error:
                found.errors[str(error)] += 1
    return found


def advice_on(source: inputs.Source, recipe: Recipe) -> str | None:
    """Return advice on sharing the prompts' prefixes, if there is any. As in a run, it is from the first window."""
    if not advice.is_possible(recipe.task):
        return None
    prepared = (prepare_row(recipe.task, recipe.preprocess, item) for item in inputs.rows_of(source))
    return advice.on_the_order(recipe.task, advice.first_window(prepared, recipe.job.order_window))


def _add(found: TokenCount, request: Request, prompts: Prompts | None) -> None:
    """Add one request to the count."""
    limit = request.sampling.get("max_tokens", 0)
    if request.inputs:
        values = ([each] if isinstance(each, str) else [each.get("query"), each.get("text")] for each in request.inputs)
        texts = itertools.chain.from_iterable(values)
        request = Request(prompt="\n".join(each for each in texts if isinstance(each, str)), sampling=request.sampling)
    if prompts:
        if "max_tokens" in request.sampling:
            request, _ = prompts.prepared(request)
        text, marked_up = prompts.render(request)
        length = len(prompts.tokenize(request, text, marked_up))
        limit = max(0, min(limit, prompts.context - length))
    else:
        text = request.prompt or "\n".join(f"{each['role']}: {each.get('content')}" for each in request.messages or ())
        length = -(-len(text) // _CHARACTERS_PER_TOKEN)
    if len(found.examples) < 3:
        found.examples.append(text if len(text) <= 1000 else f"{text[:600]} [...] {text[-300:]}")
    found.longest_prompt = max(found.longest_prompt, length)
    if prompts and request.sampling.get("truncate"):
        found.prompt_tokens += min(length, prompts.context)
    elif prompts and length >= prompts.context + ("max_tokens" not in request.sampling):  # an answer needs room
        found.too_long += 1
    else:
        found.prompt_tokens += length
        found.most_completion_tokens += limit * request.sampling.get("n", 1)
