"""Drives a job of steps: writes a table, runs its step, and so on up to the output. Each of these can resume."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property

from raybatch import storage
from raybatch.engines.choose import check_room, choose
from raybatch.errors import JobFailed, Paused, Refused, describe
from raybatch.inputs import source as inputs
from raybatch.output import overwriting
from raybatch.output.folder import INPUT_FOLDER, StepsFolder
from raybatch.output.metadata import SchemaRecord, StepsRecord, TableRecord
from raybatch.output.part_log import PartLog
from raybatch.output.reader import in_input_order
from raybatch.output.status import Attempt, Status, build_status, shown_as_running, status
from raybatch.pipeline.resolved_job import EarlierRun, ResolvedJob, Subset
from raybatch.runner.changes import DifferentJob
from raybatch.runner.finalizing import finalize, unfinished_if_damaged
from raybatch.runner.plan import Plan, store_accepted_changes
from raybatch.runner.pool import SharedPool
from raybatch.runner.run import Runner
from raybatch.runtime.progress import Counts, ProgressReporter
from raybatch.steps import dropped_columns, tables, writing
from raybatch.steps.definition import in_step
from raybatch.steps.plan import fields_in, sharing_models
from raybatch.steps.step import Step, kept_inputs
from raybatch.steps.tables import Tables

log = logging.getLogger(__name__)


@dataclass
class StepsDriver:
    """Runs a job of steps in rounds. The first round has every row, and each later one retries the failed rows."""

    runner: Runner
    plan: Plan
    record: StepsRecord  # with the steps as they are now
    steps: list[Step]
    rounds: list[list[TableRecord]]  # each round's committed tables: one before each step, and one after the last
    edited: TableRecord | None  # to write again, since its step has changed
    shared_pool: SharedPool | None  # a session's
    _attempt: Attempt | None = None
    _has_run_a_step: bool = False

    def run(self) -> Status:
        """Run the steps that are not done, write the output, and return the job's status."""
        output = self.runner.folder
        job = self.plan.resolved.job
        if self.edited:
            self.rounds[0].pop()
        latest = self.rounds[-1] if self.rounds else []
        # Rows that have failed in a step which is still under way are retried by its own run.
        retries = job.retry_failed and bool(latest and latest[-1].may_be_retried)
        if retries or len(latest) <= len(self.steps):
            self._check_engines(self.steps if retries else self.steps[max(0, len(latest) - 1) :])
            self._begin()
        else:
            log.info("Nothing to do: every step is done, so no model is loaded.")
            with output.errors_as(Refused):
                store_accepted_changes(self.plan.record, output)
        with self._recording_outcome():
            self._finish_round(max(0, len(self.rounds) - 1))
            if retries:
                self._finish_round(len(self.rounds))
            parts = self._write_output()
        with output.errors_as():
            summary = build_status(output, self.plan.record, parts, finished=True)
        if self.runner.watch:
            self.runner.watch.report(Counts(summary.rows_total, summary.rows_done, summary.rows_failed))
        return summary

    @property
    def _folder(self) -> StepsFolder:
        return StepsFolder(self.runner.folder, (self.plan.record.steps or self.record).id)

    def _check_engines(self, steps: list[Step]) -> None:
        """Refuse the job now if any of these steps' engines could not start."""
        self.runner.connect()
        for group in sharing_models(steps):
            for step in group:
                with in_step(step.name):
                    resolved = (
                        self.shared_pool.bind(step.resolved)
                        if self.shared_pool
                        else step.resolved_with(**fields_in(group))
                    )
                    demand = choose(resolved.settings(), checks_room=False).demand
                    if not (self.shared_pool or step.job.cache):  # which may have every answer
                        check_room(demand)

    def _begin(self) -> None:
        """Store the job's plan, mark the output unfinished, and begin an attempt."""
        output = self.runner.folder
        plan = self.plan
        with output.errors_as(Refused):
            self.runner.probe()
            if plan.is_stored and plan.record.steps != self.record:
                stored = output.read_bytes("plan.json")
                plan.record.steps = self.record
                output.check_owned_by(plan.record.id)
                output.swap("plan.json", stored or b"", plan.record.as_stored())
            plan.record.steps = self.record
            self.runner.store(plan)
            output.mark_unfinished()
            self._folder.remove_obsolete_tables()
            self._begin_attempt()

    def _begin_attempt(self) -> None:
        if self._attempt:
            return
        details = {
            "run": (self.plan.record.steps or self.record).id,
            "job": self.plan.resolved.job_record(),
            "billed_units": 0,
        }
        self._attempt = Attempt(self.runner.folder, self.plan.record.id, **details)
        self.runner.stack.enter_context(self._attempt.heartbeat())

    @contextmanager
    def _recording_outcome(self) -> Iterator[None]:
        """Record in the attempt how the block ends."""
        try:
            with self.runner.folder.errors_as():
                yield
                if self._attempt:
                    self._attempt.update(state="finished")
        except Exception as error:
            if self._attempt and not isinstance(error.__cause__, storage.Outage):
                state = "paused" if isinstance(error, Paused) or self.runner.pause.signal else "failed"
                with suppress(Exception):  # the store may be the very thing that failed
                    self._attempt.update(state=state, message=describe(error, 1000))
            if isinstance(error, Refused) and self._has_run_a_step and not isinstance(error, DifferentJob):
                # It is no refusal once there has been work.
                raise JobFailed(str(error)) from None
            raise

    def _finish_round(self, number: int) -> None:
        """Run a round's remaining steps, with one loaded model for the steps that share it."""
        if number == len(self.rounds):
            self.rounds.append([])
        if not self.rounds[number]:
            self._add_table(number, self._failed_rows(number - 1) if number else self._input_rows())
        for group in sharing_models(self.steps[len(self.rounds[number]) - 1 :]):
            with ExitStack() as stack:  # which frees the GPUs for the next
                pool = self.shared_pool
                for step in group:
                    if self.rounds[number][-1].asked and not pool and len(group) > 1:
                        pool = self._pool_for(group, stack)
                    with in_step(step.name):
                        answered = self._run_with_results(
                            step, number, {} if self.shared_pool else fields_in(group), pool
                        )
                    if step is group[-1]:
                        stack.close()
                    self._add_table(number, answered)

    def _input_rows(self) -> Tables:
        keeps_lines = self.plan.record.format == "jsonl" and self.plan.resolved.job.columns is None
        return tables.from_input(self.plan.source, keeps_lines)

    def _failed_rows(self, number: int) -> Tables:
        """Return the rows that failed in this round, ready for the next."""
        rows = tables.to_retry(tables.read(self._folder, self.rounds[number][-1]))
        return dropped_columns.restored(rows, self._input_rows(), self._dropped) if self._dropped else rows

    @cached_property
    def _dropped(self) -> list[str]:
        """The input's columns that the output leaves out."""
        kept = set(kept_inputs(self.plan.resolved.job, self.steps))
        return [name for name in self.plan.source.schema.names if name not in kept]

    def _pool_for(self, group: list[Step], stack: ExitStack) -> SharedPool:
        with_adapters = next((step for step in group if step.job.lora_column), group[0])
        with in_step(with_adapters.name):
            return SharedPool(with_adapters.resolved_with(**fields_in(group)), stack)

    def _add_table(self, number: int, rows: Tables) -> None:
        """Write and commit a round's next table, with the rows that its step selects."""
        folder = self._folder
        index = len(self.rounds[number])
        step = self.steps[index] if index < len(self.steps) else None
        if not step and self._dropped:
            rows = (dropped_columns.blanked(each, self._dropped, self.steps) for each in rows)
        with in_step(step and step.name):
            name = folder.new_folder(number, index)
            table = tables.write(folder, name, step.select_rows(rows) if step else rows, step)
            if step and not (table.rows or number):
                raise Refused(f"where ({step.job.where:.200}) matches none of its rows.")
        folder.folder.check_owned_by(self.plan.record.id)
        replaced = self.edited if number == 0 and self.edited and self.edited.folder.startswith(f"0-{index}-") else None
        self.rounds[number].append(folder.commit(number, index, table, replaced))
        folder.remove_obsolete_tables()

    def _run_with_results(self, step: Step, number: int, fields: dict[str, object], pool: SharedPool | None) -> Tables:
        """Run the step, and return its table with the results."""
        folder = self._folder
        table = self.rounds[number][-1]
        if step.name:
            again = " again" if number else ""
            log.info(
                "Step %d of %d, %s: %s rows to ask%s.",
                step.index + 1,
                len(self.steps),
                step.name,
                f"{table.asked:,}",
                again,
            )
        if not table.asked:
            return map(step.without_results, tables.read(folder, table))
        run = folder.run_of(table)
        fields = fields | {"input": folder.url(table.folder, INPUT_FOLDER), "output": run.url}
        fields |= {"retry_failed": True, "max_error_rate": 1} if number else {}
        resolved = self._with_subset(step.resolved_with(**fields), step, number, table)
        resolved = dataclasses.replace(resolved, earlier_runs=self._runs_before(step, table))
        self._has_run_a_step = True
        self._run_step(step, resolved, table, pool)
        plan = run.plan()
        assert plan
        results = in_input_order(PartLog(run, plan.id, plan.format).load(), table.asked)
        return (step.with_results(*pair) for pair in tables.paired_with_results(tables.read(folder, table), results))

    def _runs_before(self, step: Step, table: TableRecord) -> tuple[EarlierRun, ...]:
        return tuple(
            EarlierRun(self._folder.run_of(each).url, is_of_this_step=index == step.index)
            for tables in self.rounds
            for index, each in enumerate(tables)
            if each.asked and each is not table
        )

    def _with_subset(self, resolved: ResolvedJob, step: Step, number: int, table: TableRecord) -> ResolvedJob:
        """Mark a run that has only some of the step's rows, with the result columns that earlier rounds had."""
        if table.asked == table.rows and not number:
            return resolved
        runs = (self._folder.run_of(each[step.index]) for each in reversed(self.rounds[:number]))
        earlier = next(filter(overwriting.has_answers, runs), None)
        plan = earlier and earlier.plan()
        stored = earlier.read(plan.schema_name, SchemaRecord) if earlier and plan else None
        return dataclasses.replace(resolved, subset=Subset(stored and stored.arrow))

    def _run_step(self, step: Step, resolved: ResolvedJob, table: TableRecord, pool: SharedPool | None) -> None:
        """Run one step's rows as an ordinary run in the table's folder."""
        runner = self.runner
        watch = None
        if job_watch := runner.watch:
            watch = ProgressReporter(
                lambda counts: job_watch.report(counts._replace(step=step.name or None)), job_watch.seconds
            )
        with ExitStack() as stack:
            run = Runner(
                self._folder.run_of(table), runner.pause, stack, runner.verbose, None, watch, pool, runner.is_temporary
            )
            run.other_steps_cost = self._cost_of_other_runs(table)
            plan = run.plan(resolved, inputs.files_of(resolved.job.input))
            if plan.source.rows != table.asked:
                raise tables.not_as_written(resolved.job.input)
            run.execute(plan)
        runner.pause.stop_deferring()

    def _cost_of_other_runs(self, table: TableRecord) -> float:
        if not any(step.job.token_prices or step.job.gpu_hour_price for step in self.steps):
            return 0
        runs = (
            self._folder.run_of(each) for tables in self.rounds for each in tables if each.asked and each is not table
        )
        return sum(status(run.url).cost or 0 for run in runs)

    def _write_output(self) -> PartLog:
        """Copy the rounds' last tables into the output's parts, and finalize it."""
        output = self.runner.folder
        last_tables = [each[-1] for each in self.rounds]
        record = self.plan.record = writing.plan_for(output, self.plan.record, last_tables)
        if self._attempt:
            self._attempt.run_id = record.id
        with unfinished_if_damaged(output):
            parts = PartLog(output, record.id, record.format).load()
        copier = writing.OutputCopier(self.plan.resolved.job, self.steps, parts, record.rows)
        if parts.totals()["rows_done"] < record.rows:
            output.mark_unfinished()
            self._begin_attempt()
            copier.copy(writing.merged(self._folder, last_tables))
        images = [file for file in self.plan.source.files if self._has_run_a_step and file.kind.is_one_image]
        with nullcontext() if self._attempt else shown_as_running(output, record):
            if not output.is_finished():
                self._remove_dropped_columns()
            finalize(copier, images)
        return parts

    def _remove_dropped_columns(self) -> None:
        """Remove what the steps' own files still hold of the columns that the output leaves out."""
        self._folder.remove_obsolete_tables()
        for run in self._folder.runs() if self._dropped else ():
            dropped_columns.remove_prompts_and_conversations(run)
