"""A job from start to end: plan, drive, conclude."""

import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import ray

from raybatch import storage
from raybatch.cache.lookup import Cache, Lookup
from raybatch.engines.contract import EngineSpec, Settings
from raybatch.errors import JobFailed, Paused, Refused, describe
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import SCAN_BYTES
from raybatch.inputs.source import in_threads
from raybatch.output import discarding
from raybatch.output.attempts import Attempt, shown_as_running
from raybatch.output.folder import Damaged, Folder
from raybatch.output.parts import PartLog
from raybatch.output.positions import Bitmap
from raybatch.output.prompts import read_prompts
from raybatch.output.records import SeenRecord
from raybatch.output.status import Status, summarise
from raybatch.pipeline.recipe import Recipe, kept_columns
from raybatch.pipeline.type_inference import observations_of
from raybatch.runner import consistency
from raybatch.runner.cached_rows import look_up_input
from raybatch.runner.conclusion import conclude, unfinished_if_damaged
from raybatch.runner.driver import Driver, facts_of
from raybatch.runner.layout import Layout
from raybatch.runner.ledger import Ledger
from raybatch.runner.plan import Plan, make_plan, store_accepted_changes, store_plan
from raybatch.runner.pool import ReplicaPool, SharedPool
from raybatch.runner.replacement import check_overwrite
from raybatch.runner.samples import other_samples
from raybatch.runner.signals import PauseRequest
from raybatch.runtime import cluster
from raybatch.runtime.parallel import map_in_tasks
from raybatch.runtime.progress import Watcher
from raybatch.runtime.worker_messages import MessageReceiver

log = logging.getLogger(__name__)

_QUICK_TO_SCAN = 8 << 20
_MANY_ROWS = 100_000
_LAUNCH_SECONDS = 0.4  # in which ray.init needs the interpreter. After them it only waits, and a scan has that time


@dataclass
class Runner:
    folder: Folder
    pause: PauseRequest
    stack: ExitStack
    verbose: bool
    overwrite_record: str | None = None  # stored once `overwrite` has acted
    watch: Watcher | None = None
    pool: SharedPool | None = None
    is_temporary: bool = False
    is_connected: bool = False
    other_steps_cost: float = 0

    def __post_init__(self) -> None:
        self.background = self.stack.enter_context(ThreadPoolExecutor(1))  # which go on while Ray shuts down

    def plan(self, recipe: Recipe, files: list[InputFile]) -> Plan:
        recipe = self.pool.bind(recipe) if self.pool else recipe
        return make_plan(recipe, files, self.folder, partial(self._scan, files))

    def carry_out(self, plan: Plan) -> Status:
        folder, recipe, layout = self.folder, plan.recipe, Layout(plan)
        parts = PartLog(folder, plan.record.id, plan.record.format)
        with folder.errors_as(Refused):
            if plan.is_stored:
                with unfinished_if_damaged(folder):
                    parts.load().store_checks()
                layout.apply_a_late_declaration(parts)
                if parts.totals()["rows_done"] < plan.source.rows:
                    folder.mark_unfinished()
            checkpoint = Ledger(parts, layout, plan.source.rows, recipe.job)
            seen = self._checked_requests(plan, checkpoint)
            if checkpoint.rows_done == checkpoint.rows:
                store_accepted_changes(plan.record, folder)
                log.info("Nothing to do: all %s rows are already done, so no model is loaded.", f"{checkpoint.rows:,}")
                with shown_as_running(folder, plan.record):
                    self._conclude(plan, checkpoint)
                if self.watch:
                    self.watch.report(checkpoint.counts)
                return summarise(folder, plan.record, parts, finished=True)
            if not recipe.task.turn:  # whose job has done so
                self.probe()
        settings = plan.settings()
        self.connect()
        cache, lookup = self._look_up(plan, settings, checkpoint.done)
        pool = self.pool or ReplicaPool()
        engine = pool.engine_for(settings) if not lookup or lookup.misses(checkpoint.done) else None
        with folder.errors_as(Refused):
            checkpoint, attempt = self._begin(plan, layout, parts, engine)
            is_priced = recipe.job.token_prices or recipe.job.gpu_hour_price
            earlier = summarise(folder, plan.record, checkpoint.parts, finished=False).cost if is_priced else 0
        spent = self.other_steps_cost + (earlier or 0)
        monitor = consistency.Monitor(plan, folder, settings, seen)
        driver = Driver(
            plan=plan,
            settings=settings,
            checkpoint=checkpoint,
            attempt=attempt,
            monitor=monitor,
            pool=pool,
            engine=engine,
            cache=cache,
            lookup=lookup,
            messages=self._messages,
            pause=self.pause,
            watch=self.watch,
            earlier_cost=spent,
        )
        with attempt.heartbeat():
            summary = self._drive(plan, driver)
        if cache and cache.store:
            self.background.submit(cache.store.tidy)
        return summary

    @cached_property
    def _messages(self) -> MessageReceiver:
        self.connect()
        receiver = MessageReceiver()
        self.stack.callback(receiver.close)
        return receiver

    def _look_up(self, plan: Plan, settings: Settings, done: Bitmap) -> tuple[Cache, Lookup] | tuple[None, None]:
        """Look the input up in the job's cache, before any engine is asked for."""
        recipe, source = plan.recipe, plan.source
        if not (recipe.job.cache or plan.record.seeds_by_request):
            return None, None
        cache = Cache(settings, recipe.job.seed if plan.record.seeds_by_request else None)
        if cache.store:
            cache.store.tidy()  # after jobs that were killed
            if source.rows >= _MANY_ROWS:
                log.info("Looking %s rows up in the cache.", f"{source.rows:,}")
        folder = self.stack.enter_context(tempfile.TemporaryDirectory(prefix="raybatch-"))
        in_tasks = partial(map_in_tasks, is_local=source.is_local, channel=self._messages.channel)
        others = other_samples(recipe, cache.namespace) if recipe.task.turn else None
        lookup = look_up_input(cache, recipe, source, done, folder, in_tasks, others)
        if cache.store:
            log.info("The cache has the answers of %s of %s rows.", f"{lookup.hits:,}", f"{done.missing:,}")
            if lookup.misses(done):
                cache.store.check_writable()
        return cache, lookup

    def _checked_requests(self, plan: Plan, checkpoint: Ledger) -> SeenRecord:
        seen, hook = consistency.stored_for(plan, self.folder, checkpoint.done), plan.recipe.preprocess
        if consistency.has_requests_to_check(plan, seen):
            if hook and hook.may_use_ray:
                self.connect()
            consistency.check_requests(plan, self.folder, seen)
        return seen

    def probe(self) -> None:
        if not self.folder.probe():
            log.warning("This store ignores conditional writes: run only one driver on %s at a time.", self.folder.url)

    def store(self, plan: Plan) -> None:
        """The first writes, which come only once the job is known to be sound."""
        if plan.is_stored:
            store_accepted_changes(plan.record, self.folder)
            discarding.sweep(self.folder, plan.record)
        else:
            if plan.recipe.job.overwrite:
                check_overwrite(self.folder)
            store_plan(plan, self.folder)
        if plan.recipe.job.overwrite and self.overwrite_record:
            self.folder.replace(self.overwrite_record, {"plan": plan.record.id})

    def _begin(self, plan: Plan, layout: Layout, parts: PartLog, engine: EngineSpec | None) -> tuple[Ledger, Attempt]:
        folder, job = self.folder, plan.recipe.job
        self.store(plan)
        if not plan.is_stored:
            parts = PartLog(folder, plan.record.id, plan.record.format)
        checkpoint = Ledger(parts.load(), layout, plan.source.rows, job)  # again, because starting took a while
        layout.settle(folder, has_parts=bool(parts.parts))
        if checkpoint.rows_done < checkpoint.rows:
            folder.mark_unfinished()
        self.pause.defer()
        facts = facts_of(engine) | {"job": plan.recipe.job_record(), "hardware": cluster.hardware()}
        attempt = Attempt(folder, plan.record.id, **facts)
        if checkpoint.rows_done:
            log.info("Resuming: %s of %s rows are already done.", f"{checkpoint.rows_done:,}", f"{checkpoint.rows:,}")
        return checkpoint, attempt

    def _drive(self, plan: Plan, driver: Driver) -> Status:
        checkpoint, parts = driver.checkpoint, driver.checkpoint.parts
        try:
            try:
                driver.run()
            except JobFailed:
                if parts.totals()["rows_done"] < checkpoint.rows or checkpoint.rows_done < checkpoint.rows:
                    raise
            self._conclude(plan, checkpoint, plan.source.files)
        except Exception as error:
            state = "paused" if isinstance(error, Paused) or self.pause.signal else "failed"
            if not isinstance(error.__cause__, storage.Outage):
                with suppress(Exception):  # the store may be the very thing that failed
                    driver.attempt.update(state=state, message=describe(error, 1000), **driver.figures())
            if isinstance(error, Damaged):  # which is no refusal once there has been work
                raise JobFailed(str(error)) from None
            kept = 0 if self.is_temporary else parts.totals()["rows_done"]
            if isinstance(error, JobFailed) and 0 < kept < checkpoint.rows:
                advice = f"{kept:,} of {checkpoint.rows:,} rows are committed; a rerun goes on from there."
                raise JobFailed(f"{error}\n{advice}") from None
            raise
        with self.folder.errors_as():
            driver.attempt.update(state="finished", **driver.figures())
            return summarise(self.folder, plan.record, parts, finished=True)

    def _conclude(self, plan: Plan, checkpoint: Ledger, files: Sequence[InputFile] = ()) -> None:
        # For a step, its job decides.
        if not plan.recipe.task.turn and _may_quote_a_dropped_column(plan, checkpoint):
            with self.folder.errors_as():
                discarding.remove_prompts(self.folder, plan.record)
        conclude(checkpoint, files)

    def connect(self) -> None:
        if not self.is_connected:
            self.stack.enter_context(cluster.connected(self.verbose))
            self.is_connected = True
            self.pause.listen()  # Ray has just put in its own handler

    def _scan(self, files: list[InputFile], scans: list[Callable[[], Any]]) -> list[Any]:
        """Run a pass over the input. Parsing holds the interpreter's lock, so a large input gets Ray's processes."""
        size = sum(file.size for file in files if file.kind.is_slow_to_scan)
        if size <= _QUICK_TO_SCAN:
            return in_threads(scans)
        if len(scans) == 1 or size <= 2 * SCAN_BYTES:
            self.background.submit(time.sleep, 0 if ray.is_initialized() else _LAUNCH_SECONDS)
            scanning = self.background.submit(in_threads, scans)
            self.connect()
            return scanning.result()
        log.info("Scanning %.1f GB of input.", sum(file.size for file in files) / 1e9)
        return list(map_in_tasks(scans, "://" not in files[0].url, self._messages.channel))


def _may_quote_a_dropped_column(plan: Plan, checkpoint: Ledger) -> bool:
    """True if the run's prompts may quote something that its output leaves out."""
    recipe, inputs = plan.recipe, plan.source.schema.names
    if recipe.postprocess and not recipe.job.name:  # whose rows take the place of the input's
        schema = checkpoint.layout.schema
        observed = (observations_of(schema) if schema else None) or {}
        if not all(name in observed and observed[name].is_passed_on for name in inputs):
            return True
        # Those observations are only of the rows that have the column.
        with checkpoint.parts.folder.errors_as():
            return not all(each.is_row_whole for each in read_prompts(checkpoint.parts.folder, plan.record.id))
    if (kept := kept_columns(recipe.job.columns, inputs)) is None:
        return False
    read = recipe.columns_read()
    return any(read is None or name.casefold() in read for name in inputs if name not in kept)
