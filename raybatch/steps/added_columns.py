"""Works out which columns a job's steps add to a row: their elements and their results, or lists of those."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from raybatch.job.fields import ELEMENT_COLUMNS, ITEM, ITEM_INDEX, Job

RESULTS = "results"
ALL_KINDS = (*ELEMENT_COLUMNS, RESULTS)


class Added(NamedTuple):
    """What one added column holds."""

    step: int
    kind: str  # RESULTS, or one of the ELEMENT_COLUMNS
    depth: int = 0  # how often it has been gathered into a list


def added_columns(
    jobs: Sequence[Job], kinds: Collection[str] = ALL_KINDS, last_step_kinds: Collection[str] = ALL_KINDS
) -> dict[str, Added]:
    """Return the columns that these steps add, of these kinds. The last step has added only `last_step_kinds` so far.

    An earlier step's `item` gives way to a later one's, and is gone once its rows are gathered.
    """
    names = [job.name for job in jobs]
    found: list[Added] = []
    for index, job in enumerate(jobs):
        if job.gather:
            first = names.index(job.gather)
            lists = (each._replace(depth=each.depth + 1) for each in found if each.step >= first)
            found = [each for each in found if each.step < first] + [each for each in lists if each.kind == RESULTS]
        own = ALL_KINDS if job.chunk else [ITEM, ITEM_INDEX, RESULTS] if job.for_each else [RESULTS]
        is_last = index == len(jobs) - 1
        found += [Added(index, kind) for kind in own if kind in kinds and (kind in last_step_kinds or not is_last)]
    innermost = max((each.step for each in found if each.kind == ITEM), default=None)

    def name_of(column: Added) -> str:
        if column.kind == RESULTS:
            return names[column.step] or ""
        return column.kind if column.step == innermost else f"{names[column.step]}_{column.kind}"

    return {name_of(each): each for each in found}


def kinds_with_free_names(jobs: Sequence[Job], inputs: Collection[str]) -> list[str]:
    """Return the kinds of column that the job adds. An input's or a step's own item_index or item_start wins."""
    taken = {name.casefold() for name in (*inputs, *(job.name or "" for job in jobs))}
    prefixes = ["", *(f"{job.name}_".casefold() for job in jobs if job.fan_out_path)]
    return [kind for kind in ALL_KINDS if kind in (ITEM, RESULTS) or taken.isdisjoint(each + kind for each in prefixes)]
