"""The columns of a run's output, and finished items as rows that have them."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from raybatch.column_types import null_as_text, schema_from_text, schema_to_text, table, to_json
from raybatch.output.folder import Folder
from raybatch.output.formats import lines_table
from raybatch.processor import hook_columns
from raybatch.processor.finish import DETAIL_COLUMNS, RESULT_COLUMNS, announce_renamed, result_names
from raybatch.records import Item
from raybatch.runner.plan import Plan
from raybatch.runner.recipe import Recipe


class Layout:
    def __init__(self, plan: Plan, recipe: Recipe, folder: Folder) -> None:
        self._folder, self._recipe = folder, recipe
        self._inputs = plan.source.schema
        self._is_jsonl = plan.record["format"] == "jsonl"
        self.names = result_names(self._inputs.names)
        self._error = self.names["error"]
        preparer = recipe.preparer
        rows_choose = preparer.preprocess or "sampling_params" in self._inputs.names
        may_ask = {"responses": preparer.sampling.get("n", 1) > 1, "logprobs": "logprobs" in preparer.sampling}
        details = {name: kind for name, kind in DETAIL_COLUMNS.items() if rows_choose or may_ask[name]}
        self._results = RESULT_COLUMNS | details
        self._no_results = {self.names[name]: None for name in RESULT_COLUMNS}
        self._schema: pa.Schema | None = None
        announce_renamed(self.names, self._results)

    def settle(self, items: Sequence[Item]) -> bool:
        """Fix and store the schema. False while it still waits for a good row of postprocess."""
        if self._schema is None:
            stored = self._folder.read("schema.json")
            if stored is None:
                proposed = self._propose(items)
                if proposed is None:
                    return False
                with suppress(FileExistsError):  # then that of the other driver holds
                    self._folder.create("schema.json", {"arrow": schema_to_text(proposed)})
                return self.settle(items)
            self._schema = schema_from_text(stored["arrow"])
        return True

    def _propose(self, items: Sequence[Item]) -> pa.Schema | None:
        if not self._recipe.postprocess:
            return pa.schema([*self._inputs, *((self.names[name], kind) for name, kind in self._results.items())])
        columns = self._recipe.declared or hook_columns.infer(items, self._inputs)
        if columns is None:
            return None
        return hook_columns.with_error(
            pa.schema(each.with_type(null_as_text(each.type)) for each in columns), self._error
        )

    def rows(self, items: Sequence[Item]) -> pa.Table:
        """An item whose output does not fit gets an error here."""
        if self._recipe.postprocess:
            typed = not self._is_jsonl or self._recipe.declared is not None
            rows = hook_columns.rows(items, self._schema, self._error, typed)
            return lines_table([to_json(row) for row in rows]) if self._is_jsonl else table(rows, self._schema)
        if self._is_jsonl:
            return lines_table([self._line(item) for item in items])
        return table([item.row | (item.output or {self._error: item.error}) for item in items], self._schema)

    def _line(self, item: Item) -> bytes:
        results = item.output or self._no_results | {self._error: item.error}
        if item.line and item.row:
            # The input's own text keeps what parsing would change, such as the digits of 0.10000000000000000001.
            return item.line[:-1] + b", " + to_json(results)[1:]
        return to_json((item.row or dict.fromkeys(self._inputs.names)) | results)
