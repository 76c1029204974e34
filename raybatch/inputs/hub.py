"""A dataset on the Hugging Face hub, at one commit."""

import logging
from functools import partial

from raybatch import storage
from raybatch.errors import Refused
from raybatch.inputs.features import IS_A_DATASET
from raybatch.inputs.listing import Reading
from raybatch.records import Fields

log = logging.getLogger(__name__)

DATASETS = "hf://datasets/"


def at_a_commit(source: str, reading: Reading) -> tuple[str, Fields]:
    """The input with the commit in its URL, and what its files note of that. Any other input stays as it is."""
    if not source.startswith(DATASETS):
        return source, {}
    from huggingface_hub import HfApi

    fs, path = storage.locate(source)
    try:
        named = storage.patiently(fs, partial(fs.resolve_path, path))
    except FileNotFoundError as error:
        raise Refused(f"The hub has no dataset {error}. A private or gated one needs HF_TOKEN.") from None
    identity = f"{named.repo_id}@{named.revision}"
    begun_on, commit = reading.pin()
    if begun_on == identity:
        log.info("The dataset is read at the commit %s, at which this run began.", commit)
    else:
        about = partial(HfApi(fs.endpoint).dataset_info, named.repo_id, revision=named.revision)
        commit = storage.patiently(fs, about).sha
    url = f"{DATASETS}{named.repo_id}@{commit}/{named.path_in_repo}".rstrip("/")
    return url, {"pin": [identity, commit], IS_A_DATASET: True}
