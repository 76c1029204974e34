"""Where a row's time goes without a model: each stage of the runner in turn, in one process, in microseconds."""

import asyncio
import gc
import json
import pickle
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.scale import write_input
from raybatch.inputs.source import rows_of
from raybatch.job.fields import load_job
from raybatch.output.folder import OutputFolder
from raybatch.output.part_log import PartLog
from raybatch.pipeline.batch import RowStream, decode_batch
from raybatch.pipeline.ordering import MAX_BATCH_ROWS, BatchBuilder
from raybatch.pipeline.replica import Feeder, Replica
from raybatch.pipeline.row_processing import finish_row, prepare_row
from raybatch.runner.checkpoint import Checkpoint
from raybatch.runner.output_schema import OutputSchema
from raybatch.runner.plan import make_plan, recognise_input, store_plan
from tests.support.stand_in import JOB, StandIn


def main(folder: Path, rows: int = 200_000) -> None:
    found = {}

    def timed(name: str, work: Callable):
        begun = time.process_time()
        result = work()
        found[name] = round(1e6 * (time.process_time() - begun) / rows, 1)
        return result

    async def answer(batches: list) -> None:
        feeder = Feeder(Replica(partial(StandIn, 256)))
        for batch in batches:
            await feeder.answer(batch)

    def commit(batches: list) -> None:
        for batch in batches:
            checkpoint.add([pickle.loads(batch)], 0)
            checkpoint.commit(everything=False)

    job = load_job({"input": write_input(folder / "in", rows), "output": folder / "out", "temperature": 0} | JOB)
    job = job.model_copy(update={"reasoning_parser": "none"})  # so that the columns are known at once
    output, (resolved, files) = OutputFolder(job.output), recognise_input(job)
    plan = timed("scan for types", lambda: make_plan(resolved, files, output))
    store_plan(plan, output)
    output_schema = OutputSchema(plan)
    output_schema.settle(output)
    checkpoint = Checkpoint(PartLog(output, plan.record.id, "parquet"), output_schema, rows, job)
    finish = partial(finish_row, resolved.task, None, output_schema.columns.names)
    kept = output_schema.projection.kept
    gc.disable()  # or the time would grow with all that this one process holds
    items = timed("parse", lambda: list(rows_of(plan.source)))
    items = timed("prepare", lambda: [prepare_row(resolved.task, None, item) for item in items])
    batches = timed("merge and order", lambda: list(BatchBuilder(smallest=MAX_BATCH_ROWS).batches(items, rows)))
    batches = timed(
        "pickle", lambda: [decode_batch(RowStream(batch, 0, kept=kept).batch_of(batch)) for batch in batches]
    )
    timed("the stand-in and its queue", lambda: asyncio.run(answer(batches)))
    batches = timed("finish", lambda: [list(map(finish, batch)) for batch in batches])
    batches = timed("convert to Arrow", lambda: [pickle.dumps(output_schema.finished(batch)) for batch in batches])
    timed("admit and commit", lambda: commit(batches))
    print(json.dumps(found | {"in all": round(sum(found.values()), 1)}, indent=2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
