"""Stores the prompts of a run's first few rows."""

from contextlib import suppress

from raybatch.output.folder import Damaged, Folder
from raybatch.output.records import PromptRecord, PromptsRecord

KEPT_PROMPTS = 5
KEPT_CHARACTERS = 6000  # of each prompt


def prompts_name(run_id: str) -> str:
    return f"prompts-{run_id}.json"


def read_prompts(folder: Folder, run_id: str) -> list[PromptRecord]:
    """Return a run's stored prompts: none if their record is missing or damaged."""
    with suppress(Damaged):  # no result depends on it
        if stored := folder.read(prompts_name(run_id), PromptsRecord):
            return stored.prompts
    return []


class PromptLog:
    """Stores a few prompts for the report, which cannot build them later: hooks, input and tokenizer may be gone."""

    def __init__(self, folder: Folder, run_id: str) -> None:
        self._folder = folder
        self._run_id = run_id
        self._kept: dict[int, PromptRecord] | None = None

    def add(self, prompts: list[PromptRecord]) -> None:
        """Store these prompts as far as there is room. A row's new prompt replaces its old one."""
        if not prompts:
            return
        if self._kept is None:
            self._kept = {each.position: each for each in read_prompts(self._folder, self._run_id)}
        before = dict(self._kept)
        for each in prompts:
            if each.position in self._kept or len(self._kept) < KEPT_PROMPTS:
                self._kept[each.position] = each
        if self._kept != before:
            self._folder.replace(prompts_name(self._run_id), PromptsRecord(prompts=[*self._kept.values()]).as_stored())
