"""The requests and replies of the rerank route, which OpenAI lacks, as vLLM, Jina and Cohere have them."""

from raybatch.errors import RowError
from raybatch.openai_format import calls, replies
from raybatch.records import Request, Result, Row, without_nulls
from raybatch.request import messages

ROUTE = "/v1/rerank"


def parse(given: object, names: tuple[str, ...]) -> tuple[list[Request], int | None]:
    """Return a request for each document, and how many of the best to give back."""
    if not isinstance(given, dict):
        raise RowError("The body must be a JSON object.")
    body = without_nulls(given)
    calls.check_model(body.pop("model", names[0]), names)
    if not isinstance(query := body.pop("query", None), str):
        raise RowError("query must be a text.")
    documents = calls.texts("documents", body.pop("documents", None))
    top_n = body.pop("top_n", 0)
    if not (isinstance(top_n, int) and top_n >= 0):
        raise RowError("top_n must be a whole number, 0 or more.")
    if body not in ({}, {"truncate_prompt_tokens": -1}):
        raise RowError(
            f"{min(body)!r:.60} cannot be honoured here. To cut a long text, set truncate_prompt_tokens to -1."
        )
    pairs = ({"query": messages.text(query), "text": each} for each in documents)
    return [Request(sampling={"truncate": bool(body)}, inputs=[pair]) for pair in pairs], top_n or None


def reply(model: str, requests: list[Request], results: list[Result], top_n: int | None) -> Row:
    """Return the body of a reply, with the `top_n` best documents in order."""
    texts = [pair["text"] for request in requests for pair in request.inputs or ()]
    scores = [(result.prediction or {})["score"] for result in results]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[:top_n]
    return {
        "id": replies.new_id("rerank-"),
        "model": model,
        "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), replies.usage(results)["prompt_tokens"]),
        "results": [{"index": n, "document": {"text": texts[n]}, "relevance_score": scores[n]} for n in best],
    }
