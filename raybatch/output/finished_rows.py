"""Holds finished rows on their way to a commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.datatypes import Item, size_of_item
from raybatch.output.positions import Positions

# For each count in a part's record, the attribute of an Item that adds to it.
_COUNTED = {
    "rows_cut_off": "cut_off",
    "rows_merged": "is_duplicate",
    "rows_from_cache": "is_from_cache",
    "rows_from_proxy": "is_from_proxy",
    **{name: name for name in ("prompt_tokens", "completion_tokens", "cached_tokens")},
}


@dataclass(frozen=True, eq=False)
class FinishedRows:
    """Finished rows, held in columns so that the driver does no work for each one."""

    positions: Positions
    errors: NDArray[np.object_]
    reply_models: NDArray[np.object_]
    request_hashes: NDArray[np.object_]
    labels: NDArray[np.object_]
    counts: NDArray[np.int64]  # one row for each entry of _COUNTED, and one column for each finished row
    rows: Any  # a table as in a part or, while the output's columns are unknown, an array of the items

    @classmethod
    def of(cls, items: Sequence[Item], rows: pa.Table | None = None) -> "FinishedRows":
        """Collect finished items. `rows` is their table, if the output's schema is known."""

        def column(name: str, kind: type = np.int64) -> NDArray[Any]:
            return np.fromiter(map(attrgetter(name), items), kind, len(items))

        counts = np.array([column(name) for name in _COUNTED.values()])
        held = np.fromiter(items, object, len(items)) if rows is None else rows
        models, hashes = column("reply_model", object), column("request_hash", object)
        return cls(column("position"), column("error", object), models, hashes, column("label", object), counts, held)

    @classmethod
    def copied(cls, positions: Positions, errors: NDArray[np.object_], rows: pa.Table) -> "FinishedRows":
        """Wrap rows that are copied from another run, where their tokens are already counted."""
        nothing = np.full(len(positions), None)
        counts = np.zeros((len(_COUNTED), len(positions)), np.int64)
        return cls(positions, errors, nothing, nothing, nothing, counts, rows)

    @classmethod
    def joined(cls, several: "Sequence[FinishedRows]") -> "FinishedRows":
        """Concatenate several, each of which holds a table."""
        return cls(
            np.concatenate([each.positions for each in several]),
            np.concatenate([each.errors for each in several]),
            np.concatenate([each.reply_models for each in several]),
            np.concatenate([each.request_hashes for each in several]),
            np.concatenate([each.labels for each in several]),
            np.concatenate([each.counts for each in several], axis=1),
            pa.concat_tables(each.rows for each in several).combine_chunks(),
        )

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, which: slice | NDArray[np.intp]) -> "FinishedRows":
        rows = self.rows[which] if isinstance(which, slice) else self.rows.take(which)
        models, hashes, labels = self.reply_models[which], self.request_hashes[which], self.labels[which]
        counts = self.counts[:, which]
        return FinishedRows(self.positions[which], self.errors[which], models, hashes, labels, counts, rows)

    @property
    def has_table(self) -> bool:
        """True if `rows` is a table with the output's schema."""
        return isinstance(self.rows, pa.Table)

    @property
    def table_bytes_of_items(self) -> int:
        """The size that the items will have as a table: far more than their pickle's, where they share values."""
        return 0 if self.has_table else sum(map(size_of_item, self.rows))

    @property
    def is_failed(self) -> NDArray[np.bool_]:
        return np.asarray(np.not_equal(self.errors, np.array(None)), bool)

    @property
    def is_merged(self) -> NDArray[np.bool_]:
        return np.asarray(self.counts[list(_COUNTED).index("rows_merged")], bool)

    @property
    def is_from_cache(self) -> NDArray[np.bool_]:
        return np.asarray(self.counts[list(_COUNTED).index("rows_from_cache")], bool)

    def tally(self) -> dict[str, int]:
        """Return the counts for a part's record. A failed row counts neither as cut off nor as the proxy's."""
        is_failed = self.is_failed
        sums = dict(zip(_COUNTED, self.counts.sum(axis=1).tolist(), strict=True))
        for name in ("rows_cut_off", "rows_from_proxy"):
            sums[name] -= int(self.counts[list(_COUNTED).index(name), is_failed].sum())
        return {"rows_done": len(self), "rows_failed": int(is_failed.sum())} | sums
