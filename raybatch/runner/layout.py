"""The stored schema of a run's output, and finished items as the rows of a part."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from raybatch.column_types import table, to_json
from raybatch.inputs.carried import Carrying, kept_columns, trim
from raybatch.output.finished import Finished
from raybatch.output.folder import Folder
from raybatch.output.formats import json_line, lines_table
from raybatch.output.records import SchemaRecord
from raybatch.pipeline.columns import OutputColumns
from raybatch.records import Item, Row
from raybatch.runner.plan import Plan
from raybatch.runtime.console import notice


class Layout:
    """Each replica has a copy, and lays out its own rows once it has the schema."""

    def __init__(self, plan: Plan) -> None:
        self._task, self._inputs, self._texts = plan.recipe.task, plan.source.schema, plan.source.unmarked_texts
        self.is_jsonl = plan.record.format == "jsonl"
        self.columns = OutputColumns(plan.recipe, self._inputs, repeats_prefix=plan.is_of_the_first_release)
        self._no_results = {self.columns.names[name]: None for name in self._task.columns.names}
        self._kept, self._keeps_all = list(self.columns.kept), plan.recipe.job.columns is None
        self.schema: pa.Schema = None
        self._schema_name, self.share = "", plan.recipe.share
        self.carrying = None
        if not (self.is_jsonl or self.columns.has_postprocess or self._task.needs_the_row_to_finish):
            self.carrying = Carrying(plan.recipe.columns_read(), self.columns.kept)

    @property
    def is_settled(self) -> bool:
        return self.schema is not None or self._task.writes_lines

    def settle(
        self,
        folder: Folder,
        items: Sequence[Item] = (),
        has_parts: bool = False,
        is_due: bool = False,
        is_all: bool = False,
    ) -> bool:
        """Fix and store the schema. False while it still waits for a good row to show the columns.

        Rows that are due to be committed do not wait for a late column. A share's last rows wait for nothing.
        """
        if not self.is_settled:
            if not self._schema_name:
                plan = folder.plan()
                self._schema_name = plan.schema_name if plan else "schema.json"
            stored, columns = folder.read(self._schema_name, SchemaRecord), self.columns
            if stored is None and (columns.is_open or columns.late) and has_parts:  # new columns might not be theirs
                raise folder.damaged(self._schema_name, "is missing")
            if stored is None:
                is_declared = columns.has_postprocess and columns.declared is not None
                waits = (columns.is_open and not is_declared) or (columns.late and not is_due)
                given = self.share and self.share.columns
                if waits and not (given or (self.share and is_all)) and all(item.output is None for item in items):
                    return False
                proposed = given or pa.schema([*self._kept, *columns.schema(items, is_final=True)])
                with suppress(FileExistsError):  # then that of the other driver holds
                    folder.create(self._schema_name, SchemaRecord(arrow=proposed).as_stored())
                return self.settle(folder)
            self.schema = stored.arrow
        return True

    def finished(self, items: Sequence[Item]) -> Finished:
        """An item whose output does not fit gets an error here."""
        if self.is_settled:
            return Finished.of(items, self._rows(items))
        trim(items)
        return Finished.of(items)

    def _rows(self, items: Sequence[Item]) -> pa.Table:
        if self._task.writes_lines:
            return lines_table([to_json(item.output or self._task.failure(item)) for item in items])
        own = pa.schema(list(self.schema)[len(self._kept) :])
        if self.columns.is_open:
            results = self.columns.rows(items, own, typed=not self.is_jsonl or self.columns.declared is not None)
        else:
            results = [item.output or self._no_results | {self.columns.error: item.error} for item in items]
        if not self.is_jsonl:
            return self._table(items, results, own)
        if nest := self.columns.nest:
            results = list(map(nest.row, results))
        elif self.columns.has_postprocess:
            return lines_table([json_line(None, {}, row, self._texts) for row in results])
        return lines_table([self._line(item, row) for item, row in zip(items, results, strict=True)])

    def _table(self, items: Sequence[Item], results: list[Row], own: pa.Schema) -> pa.Table:
        """A value that the shards' common type cannot hold fails its row, which would otherwise stop every rerun."""
        for name in self.columns.late:
            if (column := self.columns.names[name]) not in own.names and any(column in row for row in results):
                notice.warning(
                    "The first answers had no %s, so later ones lose theirs. --reasoning-parser keeps it.", name
                )
        misfits: dict[int, str] = {}
        kept = kept_columns(items, pa.schema(self._kept), misfits)
        made = table(results, own, misfits)
        for index, cause in misfits.items():
            items[index].error = items[index].error or cause
            results[index] = results[index] | {self.columns.error: items[index].error}
        made = table(results, own, {}) if misfits else made
        made = self.columns.nest.table(made) if self.columns.nest else made
        stored = list(self.schema)[: len(self._kept)]
        return pa.table(kept.columns + made.columns, schema=pa.schema([*stored, *made.schema]))

    def _line(self, item: Item, results: Row) -> bytes:
        if not self._keeps_all:
            return json_line(None, {field.name: item.row.get(field.name) for field in self._kept}, results, self._texts)
        if not item.row:
            return json_line(None, dict.fromkeys(self._inputs.names), results, self._texts)
        return json_line(item.line, item.row, results, self._texts)
