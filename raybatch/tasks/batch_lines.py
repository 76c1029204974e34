"""The lines of an OpenAI batch file, each of which is a whole request for another task, and gets a whole reply."""

import array
import hashlib
import itertools
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from raybatch import tasks
from raybatch.errors import Refused, RowError, describe
from raybatch.inputs import source as inputs
from raybatch.inputs.files import InputFile
from raybatch.job.fields import Job
from raybatch.openai_format import calls, lines, replies
from raybatch.records import Fields, Item, Request, Result, Row
from raybatch.request import sampling
from raybatch.tasks.base import Task

_LINES_TO_RECOGNISE, _MOST_LINES_TO_TRY = 20, 1000


class BatchLines(Task):
    """No job names this task. Its input does."""

    columns = pa.schema([])
    writes_lines = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._name, self._inner, self._seed = job.task, tasks.by_name()[job.task](job), job.seed
        self._model_names = calls.model_names(job.model, job.served_model_name)
        self.model_kind, self.sampling = self._inner.model_kind, self._inner.sampling
        self.context_of = self._inner.context_of  # type: ignore[method-assign]

    def request(self, item: Item, row: Row) -> Request:
        item.row, item.line = {"custom_id": row.get("custom_id")}, None  # all that the output repeats
        route = lines.checked_route(row)
        if route not in self._inner.routes:
            raise RowError(
                f"The url {route} is for the task {tasks.of_route(route)}, and this model's is {self._name}."
            )
        defaults = Request(sampling=self.sampling, template_kwargs=self._inner.template_kwargs)
        call = lines.parse(row, self._model_names, defaults)
        item.hook_keys = {"call": call}
        return sampling.seeded(call.requests.pop(), self._seed, item.position)

    def results(self, item: Item, result: Result) -> Row:
        assert item.hook_keys
        try:
            return lines.answered(item.row["custom_id"], replies.reply(item.hook_keys["call"], [result]))
        except ValueError as error:
            raise RowError(describe(error)) from None

    def failure(self, item: Item) -> Row:
        return lines.failed(item.row.get("custom_id"), str(item.error))

    def fingerprint(self) -> Fields:
        return self._inner.fingerprint() | {"kind of input": "OpenAI batch lines"}

    def check_columns(self, columns: Collection[str]) -> None:
        pass

    def check_files(self, files: list[InputFile]) -> None:
        """Refuse a repeated id. This keeps eight bytes for each line, and reads again only to name the places."""

        def ids() -> Iterator[tuple[int, str, str]]:
            for file in files:
                for place, row in inputs.placed_rows(file):
                    if (given := lines.id_of(row)) is not None:
                        digest = hashlib.blake2b(given.encode(errors="backslashreplace"), digest_size=8).digest()
                        yield int.from_bytes(digest, signed=True), given, f"{file.name}, {place}"

        digests = np.sort(np.frombuffer(array.array("q", (digest for digest, _, _ in ids())), np.int64))
        suspects = set(digests[1:][digests[1:] == digests[:-1]][:1000].tolist())
        places: dict[str, str] = {}
        for digest, given, place in ids() if suspects else ():
            if digest in suspects and places.setdefault(given, place) != place:
                raise Refused(f"The custom_id {given!r:.80} is given twice: at {places[given]}, and at {place}.")


def first_lines(file: InputFile) -> list[Row]:
    """The batch lines among a file's first rows."""
    rows = itertools.islice(inputs.placed_rows(file, _MOST_LINES_TO_TRY), _LINES_TO_RECOGNISE)
    return [row for _, row in rows if lines.is_line(row)]


def job_for(job: Job, first: list[Row]) -> Job:
    """With the format that such lines need and, unless the job names one, the task that most of them ask for."""
    for name in ("system", "image_column"):
        if getattr(job, name):
            raise Refused(f"{name} cannot be honoured with an OpenAI batch file, whose lines are whole requests.")
    if job.format == "parquet" or job.output.lower().endswith(".parquet"):
        raise Refused("An OpenAI batch file gives JSON lines. Name a .jsonl file or a folder as the output.")
    asked = [tasks.of_route(route) for route in map(lines.route_of, first) if route in calls.ROUTES]
    task = max(asked, key=asked.count) if asked and "task" not in job.model_fields_set else job.task
    return job.model_copy(update={"format": "jsonl", "task": task})
