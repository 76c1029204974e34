"""The fingerprint: everything in a job that changes an answer, in the form that a run stores and a rerun compares."""

import json
import os
from collections.abc import Callable, Mapping
from operator import attrgetter

from raybatch import models
from raybatch.column_types import to_json
from raybatch.datatypes import Fields, without_nulls
from raybatch.job.endpoint_url import deployment_of
from raybatch.job.fields import Job
from raybatch.job.resources import changes_answers
from raybatch.runtime.credentials import without_secrets
from raybatch.user_code import code_digest
from raybatch.user_code.loading import Code

VERSION_KEY = "fingerprint version"
VERSION = 4
# Run format 1 stores these even at their defaults. Any other field is left out there, so a new one refuses no old run.
_ALWAYS_STORED = ("task", "prompt", "system", "pooling", "image_column", "seed")


def fingerprint(job: Job, indirect: Fields, code: Mapping[str, Code | None]) -> Fields:
    """Return a job's fingerprint. migrations.py has those of earlier versions.

    `indirect` holds what the fields of that kind stand for, and `code` the hooks and the predictor.
    """
    settings = settings_that_change_answers(job, attrgetter("digest"))
    if not (indirect.get("sampling truncate") or job.predictor or (job.chunk and not job.chunk_tokens)):
        # Then the context only decides which rows fail or are cut off, which is what --retry-failed is for.
        settings.pop("max_model_len", None)
    digests = {name: code_digest.digest(each) for name, each in code.items()}
    return fingerprint_entries(job, indirect, digests, settings) | {VERSION_KEY: VERSION}


def fingerprint_entries(job: Job, indirect: Fields, code_digests: Fields, engine_settings: Fields) -> Fields:
    """Return a fingerprint's entries apart from its version, as plain JSON values without secrets."""
    entries = {name: getattr(job, name) for name in _ALWAYS_STORED} | job.given("direct") | indirect
    entries |= {f"hooks ({name})": digest for name, digest in code_digests.items()}
    entries |= {f"engine setting {name}": value for name, value in engine_settings.items()}
    entries |= without_nulls({"Azure deployment": deployment_of(job.endpoint)})
    return dict(without_secrets(json.loads(to_json(entries))))


def settings_that_change_answers(job: Job, hash_of: Callable[[models.ResolvedModel], object]) -> Fields:
    """Return the engine settings that tell two jobs apart, for both a resume and a cache.

    A file that a setting names counts by `hash_of` its content, and an object by its state.
    """

    def comparable(name: str, value: object) -> object:
        if isinstance(value, dict):
            return {key: comparable(key, inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [comparable(name, inner) for inner in value]
        if isinstance(value, str | os.PathLike):
            is_read = os.path.isfile(value) or (name == "tokenizer" and os.path.isdir(value))
            return hash_of(models.resolve(os.path.abspath(value), is_own=True)) if is_read else value
        return value if isinstance(value, int | float | None) else code_digest.digest_with_state([value])

    given = sorted(without_secrets(job.engine_settings).items())
    # Nothing is known of a predictor's settings, so they all count.
    return {name: comparable(name, value) for name, value in given if job.predictor or changes_answers(name, value)}
