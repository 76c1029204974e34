"""The stored schema of a run's output, and finished items as the rows of a part."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from raybatch.column_types import schema_from_text, schema_to_text, table, to_json
from raybatch.output.finished import Finished
from raybatch.output.folder import Folder
from raybatch.output.formats import lines_table
from raybatch.processor.outline import Outline
from raybatch.processor.recipe import Recipe
from raybatch.records import Item, Row
from raybatch.runner.plan import Plan


class Layout:
    """Each replica has a copy, and lays out its own rows if the schema was settled before it started."""

    def __init__(self, plan: Plan, recipe: Recipe) -> None:
        self.has_postprocess, self._is_batch_file = bool(recipe.postprocess), recipe.is_batch_file
        self._is_declared = recipe.declared is not None
        self._inputs = plan.source.schema
        self.is_jsonl = plan.record["format"] == "jsonl"
        self._outline = Outline(recipe, self._inputs)
        self.names = self._outline.names
        self._no_results = {self.names[name]: None for name in self._outline.always}
        self._kept = [] if recipe.postprocess else list(self._inputs)  # the columns before the job's own
        self._schema: pa.Schema = None

    @property
    def is_settled(self) -> bool:
        return self._schema is not None or self._is_batch_file

    def settle(self, folder: Folder, items: Sequence[Item] = ()) -> bool:
        """Fix and store the schema. False while it still waits for a good row to show the columns."""
        if not self.is_settled:
            stored = folder.read("schema.json")
            if stored is None:
                is_declared = self.has_postprocess and self._is_declared
                if self._outline.is_open and not is_declared and all(item.output is None for item in items):
                    return False
                proposed = pa.schema([*self._kept, *self._outline.schema(items)])
                with suppress(FileExistsError):  # then that of the other driver holds
                    folder.create("schema.json", {"arrow": schema_to_text(proposed)})
                return self.settle(folder)
            self._schema = schema_from_text(stored["arrow"])
        return True

    def finished(self, items: Sequence[Item]) -> Finished:
        """An item whose output does not fit gets an error here."""
        return Finished.of(items, self._rows(items) if self.is_settled else None)

    def _rows(self, items: Sequence[Item]) -> pa.Table:
        if self._is_batch_file:
            return lines_table([to_json(item.output) for item in items])
        own = pa.schema(list(self._schema)[len(self._kept) :])
        if self._outline.is_open:
            results = self._outline.rows(items, own, typed=not self.is_jsonl or self._is_declared)
        else:
            results = [item.output or self._no_results | {self._outline.error: item.error} for item in items]
        if not self.is_jsonl:
            columns = table([item.row for item in items], pa.schema(self._kept)).columns + table(results, own).columns
            return pa.table(columns, schema=self._schema)
        if self.has_postprocess:
            return lines_table([to_json(row) for row in results])
        return lines_table([self._line(item, row) for item, row in zip(items, results, strict=True)])

    def _line(self, item: Item, results: Row) -> bytes:
        if item.line and item.row:
            # The input's own text keeps what parsing would change, such as the digits of 0.10000000000000000001.
            return item.line[:-1] + b", " + to_json(results)[1:]
        return to_json((item.row or dict.fromkeys(self._inputs.names)) | results)
