"""What decides the answers of a job beside its requests: the model, and its settings. Each scope has its own files."""

import hashlib
from dataclasses import dataclass, field
from operator import attrgetter

from raybatch import migrations
from raybatch.column_types import to_json
from raybatch.engines.contract import Settings
from raybatch.job.fields import ModelFields
from raybatch.job.fingerprint import settings_that_change_answers
from raybatch.records import Row, without_nulls
from raybatch.runtime.credentials import redact

VERSION = 1  # of keys and entries


@dataclass(frozen=True)
class Scope:
    name: str
    about: Row = field(default_factory=dict)  # for people


def scope_of(settings: Settings) -> Scope:
    job, model = settings.job, settings.model
    facts = {
        "model": [job.endpoint, model.source] if job.endpoint else model.identity,
        "fields": {name: value for name, value in job.given("direct").items() if name in ModelFields.model_fields},
        "engine": settings_that_change_answers(job, attrgetter("identity")),
        "predictor": settings.predictor and settings.predictor.identity,
        "reasons": settings.task.reasons,
        "chat template": settings.chat_template,
        "rules": migrations.cache_namespace_rules(settings),
    }
    name = f"v{VERSION}-{hashlib.sha256(to_json(without_nulls(facts))).hexdigest()[:32]}"
    about = {"model": model.source, "commit": model.commit, "endpoint": job.endpoint, "task": job.task}
    return Scope(name, redact(without_nulls(about)))
