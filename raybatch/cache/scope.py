"""What decides the answers of a job beside its requests: the model, and its settings. Each scope has its own files."""

import hashlib
import os
from dataclasses import dataclass, field

from raybatch import models
from raybatch.column_types import to_json
from raybatch.engines.contract import Settings
from raybatch.job.fields import ModelFields
from raybatch.job.fingerprint import without_secrets
from raybatch.job.resources import FREE_AT_RESUME
from raybatch.records import Row, without_nulls
from raybatch.user_code.code_digest import digest_with_state

VERSION = 1  # of keys and entries


@dataclass(frozen=True)
class Scope:
    name: str
    about: Row = field(default_factory=dict)  # for people


def scope_of(settings: Settings) -> Scope:
    job, model = settings.job, settings.model
    # A resume may have another context, and keeps its old answers. Here they would pass for the new one's.
    free = frozenset() if settings.predictor else FREE_AT_RESUME - {"max_model_len"}
    given = without_secrets(job.engine_settings).items()
    facts = {
        "model": [job.endpoint, model.source] if job.endpoint else model.identity,
        "fields": {name: value for name, value in job.given("direct").items() if name in ModelFields.model_fields},
        # vLLM's load_format "dummy" gives random weights.
        "engine": {
            name: _essence(name, value) for name, value in sorted(given) if name not in free or value == "dummy"
        },
        "predictor": settings.predictor and settings.predictor.identity,
        "reasons": settings.task.reasons,
        "chat template": settings.chat_template,
    }
    name = f"v{VERSION}-{hashlib.sha256(to_json(without_nulls(facts))).hexdigest()[:32]}"
    about = {"model": model.source, "commit": model.commit, "endpoint": job.endpoint, "task": job.task}
    return Scope(name, without_nulls(about))


def _essence(name: str, setting: object) -> object:
    """A file counts by its content, and an object by its state."""
    if isinstance(setting, dict):
        return {key: _essence(key, inner) for key, inner in setting.items()}
    if isinstance(setting, list | tuple):
        return [_essence(name, inner) for inner in setting]
    if isinstance(setting, str | os.PathLike):
        is_read = os.path.isfile(setting) or (name == "tokenizer" and os.path.isdir(setting))
        return models.resolve(os.path.abspath(setting), is_own=True).identity if is_read else setting
    return setting if isinstance(setting, int | float | None) else digest_with_state([setting])
