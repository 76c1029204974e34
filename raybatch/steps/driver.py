"""Drives a job of steps: stores its plan, and runs its segments one after the other. Each of these can resume."""

import dataclasses
import itertools
import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from raybatch import storage
from raybatch.datatypes import Fields
from raybatch.engines.choose import check_room, choose
from raybatch.engines.contract import EngineSettings
from raybatch.errors import JobFailed, Paused, Refused, describe
from raybatch.inputs import source as inputs
from raybatch.output import overwriting
from raybatch.output.finished_rows import FinishedRows
from raybatch.output.folder import PROGRAM_FORMAT_VERSION, OutputFolder, StepsFolder
from raybatch.output.journal import Journal
from raybatch.output.metadata import RunRecord, StepRecord, StepsRecord, TableRecord
from raybatch.output.part_log import PartLog
from raybatch.output.positions import Bitmap
from raybatch.output.status import Attempt, Status, status_of
from raybatch.pipeline.resolved_job import ResolvedJob
from raybatch.runner import changes
from raybatch.runner.changes import DifferentJob
from raybatch.runner.finalizing import CopiedRows, finalize, unfinished_if_damaged
from raybatch.runner.output_schema import OutputSchema
from raybatch.runner.plan import Plan, store_accepted_changes, store_record
from raybatch.runner.pool import SharedPool
from raybatch.runner.run import Runner
from raybatch.runtime.progress import Counts, ProgressReporter
from raybatch.steps import format_1, own_run
from raybatch.steps.definition import in_step
from raybatch.steps.plan import engine_needs, has_a_local_model, lead_of, replica_fields
from raybatch.steps.segment import SegmentPlan, segment_job, sharing_rate_limits
from raybatch.steps.step import Step
from raybatch.steps.walk import MISSING_ANSWER

log = logging.getLogger(__name__)

Segment = list[Step]


@dataclass
class StepsDriver:
    """Runs a job of steps. The last segment's run is that of the output."""

    runner: Runner
    plan: Plan
    steps: list[Step]
    records: list[StepRecord]  # of the steps as they are now
    unchanged: int  # how many of the first steps keep the answers that are stored
    shared_pool: SharedPool | None  # a session's
    _attempt: Attempt | None = None
    _has_run_a_step: bool = False

    def run(self) -> Status:
        """Run what is not done, finalize the output, and return the job's status."""
        output = self.runner.folder
        with output.errors_as(Refused):
            is_done = self._is_done()
        if is_done:
            with output.errors_as(Refused):
                store_accepted_changes(self.plan.record, output)
        else:
            self._check_engines()
            self._begin()
        with self._recording_outcome():
            if self.plan.record.format_version < PROGRAM_FORMAT_VERSION:
                record = self.plan.record
                finalize(CopiedRows(PartLog(output, record.id, record.format), record.rows))
            elif is_done:
                self._run_segment([], None)
            else:
                self._run_segments()
        with output.errors_as():
            summary = status_of(output)
        assert summary
        if self.runner.watch:
            self.runner.watch.report(Counts(summary.rows_total, summary.rows_done, summary.rows_failed))
        return summary

    @property
    def _folder(self) -> StepsFolder:
        return StepsFolder(self.runner.folder, self.plan.record.job_id)

    @property
    def _segments(self) -> list[Segment]:
        groups = itertools.groupby(self.steps, lambda step: self.records[step.index].segment)
        return [list(steps) for _, steps in groups]

    @property
    def _is_edited(self) -> bool:
        stored = self.plan.record.steps
        return stored is not None and not self.unchanged == len(self.steps) == len(stored.steps)

    def _output_rows(self) -> tuple[Bitmap, Bitmap]:
        """Return the input rows that the output has, and those of them that have failed."""
        record = self.plan.record
        with unfinished_if_damaged(self.runner.folder):
            return PartLog(self.runner.folder, record.id, record.format).load().done_and_failed(record.rows)

    def _is_done(self) -> bool:
        """True if the output has every row, and none is to be retried."""
        retries_failed = self.plan.resolved.job.retry_failed
        if not self.plan.is_stored or self._is_edited:
            return False
        if self.plan.record.format_version < PROGRAM_FORMAT_VERSION:
            with unfinished_if_damaged(self.runner.folder):
                return format_1.is_written(self.runner.folder, self.plan.record, retries_failed)
        done, failed = self._output_rows()
        return not (done.missing or (retries_failed and len(failed.positions())))

    def _check_engines(self) -> None:
        """Refuse the job now if any step's engine could not start."""
        self.runner.connect()
        for step in self.steps:
            with in_step(step.name):
                demand = choose(self._settings_of(step), checks_room=False).demand
                if not (self.shared_pool or step.job.cache):  # which may have every answer
                    check_room(demand)

    def _sharing_replicas(self, step: Step) -> list[Step]:
        """Return the steps of this step's segment, and of any beside it that need the same local model."""

        def model_of(segment: Segment) -> object:
            return engine_needs(lead.job) if has_a_local_model(lead := lead_of(segment)) else segment[0].index

        groups = ([step for each in some for step in each] for _, some in itertools.groupby(self._segments, model_of))
        return next(group for group in groups if group[0].index <= step.index <= group[-1].index)

    def _resolved(self, step: Step) -> ResolvedJob:
        """Return a step's job on the replicas that serve it."""
        if self.shared_pool and step.resolved.needs_a_model:
            return self.shared_pool.bind(step.resolved_with())
        return step.resolved_with(**replica_fields(step, self._sharing_replicas(step)))

    def _settings_of(self, step: Step) -> EngineSettings:
        resolved = self._resolved(step)
        settings = resolved.settings()
        if resolved.loaded or not (record := self.records[step.index]).adapters:
            return settings
        run = changes.as_a_run(self.plan.record, record)
        return dataclasses.replace(settings, adapters=changes.recorded_adapters(run, resolved, settings.model))

    def _begin(self) -> None:
        """Store the job's plan, mark the output unfinished, and begin an attempt."""
        output = self.runner.folder
        plan = self.plan
        with output.errors_as(Refused):
            self.runner.probe()
            stored = plan.record.steps
            now = StepsRecord(id=plan.record.job_id, steps=self.records)
            if not stored:
                plan.record.steps = now
            elif self._is_edited or plan.record.format_version < PROGRAM_FORMAT_VERSION:
                self._start_the_output_again(stored, now)
            elif stored != now:
                data = output.read_bytes("plan.json")
                plan.record.steps = now
                output.check_owned_by(plan.record.id)
                output.swap("plan.json", data or b"", plan.record.as_stored())
            self.runner.store(plan)
            self._adopt_the_stored_steps()
            output.mark_unfinished()
            details = {"run": self._folder.id, "job": plan.resolved.job_record(), "billed_units": 0}
            self._attempt = Attempt(output, plan.record.id, **details)
            self.runner.stack.enter_context(self._attempt.heartbeat())

    def _start_the_output_again(self, stored: StepsRecord, now: StepsRecord) -> None:
        """Store a plan without any committed rows. The journal has the answers from which they are made again."""
        output = self.runner.folder
        old = self.plan.record
        if old.format_version < PROGRAM_FORMAT_VERSION:
            journal = Journal.of(output, old)
            kept = self.steps[: self.unchanged]
            journal.write(format_1.answers(self._folder, stored, kept))
            if len(kept) == len(format_1.step_records(self._folder, stored)):  # or an edited `where` may keep more
                journal.write(format_1.dropped_rows(self._folder, stored, kept, self.plan.source.rows))
        fields = {"format_version": PROGRAM_FORMAT_VERSION, "rows": self.plan.source.rows, "steps": now}
        record = old.model_copy(update=fields | {"id": uuid.uuid4().hex[:12]})
        try:
            overwriting.supersede_run(output, old, record, with_results=True)
        except FileExistsError:
            raise JobFailed(f"Another driver is writing to {output.url}, so this one has stopped.") from None
        self.plan.record = record

    def _adopt_the_stored_steps(self) -> None:
        """Take the steps' ids from the stored plan, which may be that of another driver of the same job."""
        assert self.plan.record.steps
        stored = self.plan.record.steps.steps
        if [each.fingerprint for each in stored] != [each.fingerprint for each in self.records]:
            raise Refused(f"Another driver has just begun a different job in {self.runner.folder.url}.")
        self.plan.is_stored = True
        self.records = stored
        for step, record in zip(self.steps, stored, strict=True):
            step.id = record.id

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
                    if MISSING_ANSWER in str(error):  # so that the earlier segments look at every row again
                        self._folder.remove_segments()
            if isinstance(error, Refused) and self._has_run_a_step and not isinstance(error, DifferentJob):
                # It is no refusal once there has been work.
                raise JobFailed(str(error)) from None
            raise

    def _run_segments(self) -> None:
        """Run each segment, with one loaded model for those that share it."""
        groups = itertools.groupby(self._segments, lambda segment: self._sharing_replicas(segment[0])[0].index)
        for segments in (list(some) for _, some in groups):
            with ExitStack() as stack:  # which frees the GPUs for the next
                lead = lead_of([step for segment in segments for step in segment])
                pool = self.shared_pool if lead.resolved.needs_a_model else None
                if not pool and len(segments) > 1:
                    with in_step(lead.name):
                        pool = SharedPool(self._resolved(lead), stack)
                for segment in segments:
                    if len(self._segments) > 1:
                        names = ", ".join(step.name for step in segment)
                        log.info("Step%s %s.", "s" * (len(segment) > 1), names)
                    if segment[0].job.agreement:
                        with in_step(segment[0].name):
                            self._run_on_a_table(segment[0], pool)
                    else:
                        self._run_segment(segment, pool)
                    self._has_run_a_step = True
        if self.steps[-1].job.agreement:
            self._run_segment([], None)

    def _run_segment(self, own: Segment, pool: SharedPool | None) -> None:
        """Run one segment. One without steps only makes the output's rows, from the journal."""
        steps = self.steps[: own[-1].index + 1] if own else self.steps
        is_last = len(steps) == len(self.steps)
        settings = sharing_rate_limits({step.index: self._settings_of(step) for step in own})
        fields: Fields = {}
        if own:
            job = settings[lead_of(own).index].job
            fields = {name: getattr(job, name) for name in replica_fields(lead_of(own), own)}
        plan = SegmentPlan(
            self.plan.record,
            segment_job(self.plan.resolved.job, steps, len(steps) - len(own), fields),
            self.plan.source,
            is_stored=True,
            whole=self.plan.resolved.job,
            output=self.runner.folder,
            job_record=self.plan.record,
            step_settings=settings,
            is_last=is_last,
        )
        folder = self.runner.folder if is_last else self._folder.segment([self.records[step.index] for step in own])
        if not is_last:
            plan.record = self._segment_record(folder, plan)
        with self._runner_in(folder, own[-1].name if own else None, pool) as runner:
            runner.execute(plan)

    def _segment_record(self, folder: OutputFolder, plan: SegmentPlan) -> RunRecord:
        """Return the stored record of a segment's run, which begins with the rows that the output has already."""
        job = self.plan.record
        if not (record := folder.plan()):
            kept = job.model_dump(include={"format_version", "rows", "model", "fingerprint"})
            new = RunRecord(**kept, id=uuid.uuid4().hex[:12], format="parquet", input=job.input)
            record = store_record(folder, new, takes_over=False, replaces=None, overwrite=False)
        record.accepted_changes = job.accepted_changes
        done, failed = self._output_rows()
        positions = done.positions()
        plan.has_all_rows = not len(positions)
        if len(positions) and not (parts := PartLog(folder, record.id, record.format).load()).parts:
            schema = OutputSchema(dataclasses.replace(plan, record=record))
            schema.settle(folder)
            parts.append(FinishedRows.without_rows(positions, failed.has(positions), schema.schema.empty_table()))
        return record

    def _run_on_a_table(self, step: Step, pool: SharedPool | None) -> None:
        """Ask a step in an ordinary run, go on with one that is under way, and add the results to the journal."""
        folder = self._folder
        journal = Journal.of(self.runner.folder, self.plan.record)
        tables = folder.tables_of(step.id)
        if tables and folder.has_rows(tables[-1]):
            self._ask_a_table(step, tables[-1], len(tables) > 1, pool, journal)
            if not step.job.retry_failed:
                return
        done, failed = self._output_rows()
        skipped = ~(~done | failed) if step.job.retry_failed else done
        steps = self.steps[: step.index + 1]
        table = own_run.write_table(steps, self.plan.source, skipped, folder, journal, len(tables))
        if table.asked:
            self._ask_a_table(step, folder.commit(len(tables), step.id, table), bool(tables), pool, journal)

    def _ask_a_table(
        self, step: Step, table: TableRecord, is_retry: bool, pool: SharedPool | None, journal: Journal
    ) -> None:
        folder = self._folder
        resolved = own_run.job_on(step, self._resolved(step), folder, table, is_retry)
        with self._runner_in(folder.run_of(table), step.name, pool) as runner:
            earlier = status_of(runner.folder)  # whose cost the run adds again
            runner.other_steps_cost -= (earlier and earlier.cost) or 0
            runner.execute(runner.plan(resolved, inputs.files_of(resolved.job.input)))
        journal.write(own_run.results_of(step, folder, table))
        folder.remove_tables(table)

    @contextmanager
    def _runner_in(self, folder: OutputFolder, step_name: str | None, pool: SharedPool | None) -> Iterator[Runner]:
        """Yield the runner of one of the job's runs."""
        outer = self.runner
        watch = None
        if job_watch := outer.watch:
            watch = ProgressReporter(
                lambda counts: job_watch.report(counts._replace(step=step_name or None)), job_watch.seconds
            )
        with ExitStack() as stack:
            runner = Runner(folder, outer.pause, stack, outer.verbose, None, watch, pool, outer.is_temporary)
            if any(step.job.token_prices or step.job.gpu_hour_price for step in self.steps):
                so_far = status_of(outer.folder)
                runner.other_steps_cost = (so_far and so_far.cost) or 0
            yield runner
        outer.pause.stop_deferring()
