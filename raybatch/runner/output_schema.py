"""Stores and widens the schema of a run's output, and converts finished items into the rows of a part."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from operator import attrgetter

import pyarrow as pa

from raybatch.column_types import to_json
from raybatch.datatypes import Item, Row
from raybatch.errors import Refused
from raybatch.inputs.passthrough import Projection, trim_passthrough
from raybatch.output.finished_rows import FinishedRows
from raybatch.output.folder import OutputFolder
from raybatch.output.formats import json_line, lines_table
from raybatch.output.metadata import SchemaRecord
from raybatch.output.part_log import PartLog
from raybatch.output.schema_widening import same_schema, with_schema
from raybatch.pipeline.output_columns import Observations, merged, observations_of, with_observations
from raybatch.runner.plan import Plan


class OutputSchema:
    """The output's schema. Each replica has a copy, and converts its own rows once the schema is known.

    A replica widens its copy of the schema as its rows require. The driver merges these, and stores the result before
    it commits such rows. Parts that were committed earlier are converted when they are read, and at the run's end.
    """

    def __init__(self, plan: Plan) -> None:
        self._task = plan.resolved.task
        self._inputs = plan.source.schema
        self._texts = plan.source.unmarked_texts
        self.is_jsonl = plan.record.format == "jsonl"
        self.columns = plan.output_columns()
        self._count_names = plan.count_names if plan.resolved.runs_a_program else None
        self._kept = list(self.columns.kept)
        self._keeps_all = plan.resolved.job.columns is None and len(self._kept) == len(self._inputs)
        self.schema: pa.Schema = None
        self._stored: pa.Schema = None
        self._may_be_declared_late = bool(self.columns.declared and not plan.record.fingerprint.get("output_schema"))
        self._schema_name = ""
        self.is_subset = plan.resolved.is_subset
        self.projection = None
        needs_the_row = self._task.needs_the_row_to_finish and not self._count_names
        if not (self.is_jsonl or self.columns.has_postprocess or needs_the_row):
            self.projection = Projection(plan.resolved.columns_read(), self.columns.kept)

    @property
    def is_settled(self) -> bool:
        """True once the schema is known, or if the output needs none."""
        return self.schema is not None or self._task.writes_lines

    def settle(
        self,
        folder: OutputFolder,
        items: Sequence[Item] = (),
        has_parts: bool = False,
        is_due: bool = False,
        is_all: bool = False,
    ) -> bool:
        """Store the first schema. False while it still waits for a good row to show the columns.

        Rows that are due to be committed do not wait for a late column. A subset's last rows wait for nothing, and nor
        does a program, which may drop any number of rows.
        """
        if not self.is_settled:
            if not self._schema_name:
                plan = folder.plan()
                self._schema_name = plan.schema_name if plan else "schema.json"
            stored = folder.read(self._schema_name, SchemaRecord)
            columns = self.columns
            if stored is None and (columns.is_open or columns.late) and has_parts:  # new columns might not be theirs
                raise folder.damaged(self._schema_name, "is missing")
            if stored is None:
                is_declared = columns.has_postprocess and columns.declared is not None
                waits = (columns.is_open and not is_declared) or (columns.late and not is_due)
                is_final = self.is_subset and is_all
                if waits and not (is_final or self._count_names) and all(item.output is None for item in items):
                    return False
                proposed = self._first_schema(items, is_final)
                with suppress(FileExistsError):  # then that of the other driver holds
                    folder.create(self._schema_name, SchemaRecord(arrow=proposed).as_stored())
                return self.settle(folder)
            self.schema = self._stored = stored.arrow
        return True

    def _first_schema(self, items: Sequence[Item], is_final: bool) -> pa.Schema:
        schema = pa.schema([*self._kept, *self.columns.schema(items, is_final)])
        return with_observations(schema, self.columns.observe(items)) if self._may_widen else schema

    @property
    def _may_widen(self) -> bool:
        return self.columns.may_widen and not (self.is_jsonl or self._task.writes_lines)

    def _own(self, schema: pa.Schema) -> pa.Schema:
        """Return the job's columns, without those that it keeps of the input."""
        return pa.schema(list(schema)[len(self._kept) :])

    def _with_own(self, schema: pa.Schema, own: pa.Schema) -> pa.Schema:
        """Return the kept input columns of `schema`, followed by `own`."""
        return pa.schema([*islice(schema, len(self._kept)), *own])

    def _of_a_part(self, schema: pa.Schema) -> pa.Schema:
        """Return the schema as a part's file has it, with a named job's results in their struct."""
        own = self._own(schema)
        struct = self.columns.struct
        return self._with_own(schema, struct.table(own.empty_table()).schema if struct else own)

    def _widened(self, schema: pa.Schema, *more: Observations) -> pa.Schema:
        """Return `schema` itself if these observations add nothing to it."""
        if (known := observations_of(schema)) is None:
            known = self.columns.implied_by(self._own(schema))
        if (observations := merged(known, *more)) == known:
            return schema
        own = self.columns.widened(self._own(schema), observations)
        return with_observations(self._with_own(schema, own), observations)

    def unified(self, folder: OutputFolder, batches: list[FinishedRows]) -> list[FinishedRows]:
        """Return these rows with one schema, which is stored first if they widen it."""
        if not self._may_widen:
            return batches
        more = [observations_of(each.rows.schema) or {} for each in batches]
        while self._widened(self._stored, *more) is not self._stored:
            self._stored = self._store(folder, lambda stored: self._widened(stored, *more))
        self.schema, schema = self._stored, self._of_a_part(self._stored)
        return [replace(each, rows=with_schema(each.rows.replace_schema_metadata(), schema)) for each in batches]

    def _store(self, folder: OutputFolder, change: Callable[[pa.Schema], pa.Schema]) -> pa.Schema:
        """Replace the stored schema, which another driver may be changing too, and return the new one."""
        while True:
            data = folder.read_bytes(self._schema_name)
            old = folder.read(self._schema_name, SchemaRecord)
            if data is None or old is None:
                raise folder.damaged(self._schema_name, "is missing")
            new = SchemaRecord(arrow=change(old.arrow))
            if old.of_the_parts or not same_schema(old.arrow, new.arrow):
                new.of_the_parts = self._of_a_part(new.arrow)
            with suppress(FileExistsError):
                folder.swap(self._schema_name, data, new.as_stored())
                return new.arrow

    def apply_a_late_declaration(self, parts: PartLog) -> None:
        """Give a run that began without output_schema the declared types, if all its good rows fit them."""
        if not (self._may_be_declared_late and self.settle(parts.folder, has_parts=bool(parts.parts))):
            return
        declared = self._with_own(self._stored, self.columns.widened(self._own(self._stored), {}))
        if not same_schema(declared, self._stored):
            if not self.is_jsonl and (misfit := parts.first_type_mismatch(self._of_a_part(declared))):
                raise Refused(f"output_schema does not fit the rows that {parts.folder.url} holds: {misfit}.")
            parts.folder.mark_unfinished()
            self.schema = self._stored = self._store(parts.folder, lambda _: declared)

    def finished(self, items: Sequence[Item]) -> FinishedRows:
        """Return the items as FinishedRows, with their table if the schema is known.

        An item whose output does not fit gets an error here.
        """
        if self._count_names:
            return self._finished_by_a_program(items, self._count_names)
        if self.is_settled:
            return FinishedRows.of(items, self._rows(items))
        trim_passthrough(items)
        return FinishedRows.of(items)

    def _finished_by_a_program(self, items: Sequence[Item], count_names: Sequence[str | None]) -> FinishedRows:
        outputs = [each for item in items for each in item.outputs or ()]
        rows = self._rows(outputs)
        if any(map(attrgetter("error"), outputs)):  # which making the table may have added to
            for item in items:
                item.error = item.error or next((each.error for each in item.outputs or () if each.error), None)
        return FinishedRows.of_a_program(items, rows, count_names)

    def _rows(self, items: Sequence[Item]) -> pa.Table:
        """Return the items as a table in the output's format."""
        if self._task.writes_lines:
            return lines_table([to_json(item.output or self._task.failure(item)) for item in items])
        schema = self.schema
        if self._may_widen and (observations := self.columns.observe(items)):
            schema = self.schema = self._widened(schema, observations)
        own = self._own(schema)
        if not self.is_jsonl:
            made = self.columns.table(items, own)
            # With the stored fields, and with the observations that `unified` needs.
            stored = self._with_own(schema, self._own(made.schema)).with_metadata(schema.metadata or {})
            return pa.table(made.columns, schema=stored)
        results = self.columns.results(items, own, typed=self.columns.declared is not None)
        if struct := self.columns.struct:
            results = list(map(struct.row, results))
        elif self.columns.has_postprocess:
            return lines_table([json_line(None, {}, row, self._texts) for row in results])
        return lines_table([self._line(item, row) for item, row in zip(items, results, strict=True)])

    def _line(self, item: Item, results: Row) -> bytes:
        if not self._keeps_all:
            return json_line(None, {field.name: item.row.get(field.name) for field in self._kept}, results, self._texts)
        if not item.row:
            return json_line(None, dict.fromkeys(self._inputs.names), results, self._texts)
        return json_line(item.line, item.row, results, self._texts)
