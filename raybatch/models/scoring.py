"""Turns a classifier's or a reranker's logits into scores, as the model's own files say."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from raybatch.errors import Refused, RowError
from raybatch.models import Model
from raybatch.records import Row

Logits = NDArray[np.float32]
TEXT_CLASSIFIER = "ForSequenceClassification"
IMAGE_CLASSIFIER = "ForImageClassification"


def _sigmoid(logits: Logits) -> Logits:
    return np.exp(-np.logaddexp(0, -logits))


ACTIVATIONS: dict[str, Callable[[Logits], Logits]] = {"Identity": np.asarray, "Sigmoid": _sigmoid, "Tanh": np.tanh}


def best_label(config: Row, logits: Logits) -> Row:
    """Return the best label and its score, as transformers' pipeline does."""
    kind = config.get("problem_type")
    index = int(logits.argmax())
    if kind == "regression":
        score = logits[index]
    elif kind == "multi_label_classification" or len(logits) == 1:
        score = _sigmoid(logits)[index]
    else:
        score = 1 / np.exp(logits - logits[index]).sum()
    label = (config.get("id2label") or {}).get(str(index), f"LABEL_{index}")
    return {"label": label} | scored(score)


def scored(score: float) -> Row:
    """Return a score as a prediction, or raise RowError if it is not finite."""
    if not np.isfinite(score):
        raise RowError("The score is not a finite number. In half precision, a model may overflow: try float32.")
    return {"score": float(score)}


def reranked(activation: str, logits: Logits) -> Row:
    """Return a reranker's one logit as a prediction."""
    return scored(ACTIVATIONS[activation](logits)[0])


def check_classifier(model: Model) -> None:
    if not model.is_a(TEXT_CLASSIFIER, IMAGE_CLASSIFIER):
        raise Refused(f"{model.source} is not a text or image classifier. For a chat model, use --choices instead.")


def check_reranker(model: Model) -> None:
    """Refuse a model that is no reranker, to which sentence-transformers would give a head of random weights."""
    if model.is_a(TEXT_CLASSIFIER):
        labels = len(model.config.get("id2label") or ()) or model.config.get("num_labels", 2)
        if labels != 1:
            raise Refused(f"{model.source} is not a reranker: it gives {labels} scores, not one. Give --task classify.")
    elif not model.is_a("ForCausalLM") and _settings(model).get("model_type") != "CrossEncoder":
        raise Refused(f"{model.source} is not a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2.")


def _settings(model: Model) -> Row:
    return model.read_json("config_sentence_transformers.json") or {}


def activation_of(model: Model) -> str:
    """Return the class name of what CrossEncoder.predict applies to a reranker's one logit."""
    places = (_settings(model), model.config.get("sentence_transformers") or {})
    names = [*(each.get("activation_fn") for each in places), model.config.get("sbert_ce_default_activation_function")]
    return str(next(filter(None, names), "Sigmoid")).rpartition(".")[2]


def is_plain_reranker(model: Model) -> bool:
    """Return whether a model's score is just an activation of its logit for the pair of query and text."""
    has_more = len(model.read_json("modules.json") or ()) > 1 or _settings(model).get("default_prompt_name")
    return model.is_a(TEXT_CLASSIFIER) and not has_more and activation_of(model) in ACTIVATIONS
