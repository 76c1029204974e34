"""A job's files, and what they say of the job: a table, a folder of images, or OpenAI batch lines."""

import array
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raybatch.errors import Refused
from raybatch.inputs import source as inputs
from raybatch.inputs.files import InputFile
from raybatch.job import HOOK_FIELDS, Job
from raybatch.openai_format import calls, lines
from raybatch.pipeline.batch_lines import LinePreparer
from raybatch.pipeline.recipe import Recipe, make_recipe, with_preparer
from raybatch.records import Row

_LINES_TO_RECOGNISE, _MOST_LINES_TO_TRY = 20, 1000
_TREAT_IT_AS_A_TABLE = ("prompt", "hooks", "predictor", *HOOK_FIELDS)


@dataclass(frozen=True)
class Intake:
    job: Job
    recipe: Recipe
    files: list[InputFile]


def take_in(job: Job) -> Intake:
    files = inputs.files_of(job.input)
    for file in files:
        if job.quoting and file.format == "csv":
            file.dialect = {"quoting": job.quoting}
    if not any(getattr(job, name) for name in _TREAT_IT_AS_A_TABLE) and (first := batch_lines_at_the_top(files[0])):
        return _batch_file(job, files, first)
    if files[0].format == "image" and not job.image_column:
        job = job.model_copy(update={"image_column": "image"})
    folder = files[0].url.removesuffix(files[0].name)
    return Intake(job, with_preparer(make_recipe(job, job.seed), input_folder=folder), files)


def batch_lines_at_the_top(file: InputFile) -> list[Row]:
    if file.format not in ("jsonl", "array"):
        return []
    rows = itertools.islice(inputs.placed_rows(file, _MOST_LINES_TO_TRY), _LINES_TO_RECOGNISE)
    return [row for _, row in rows if lines.is_line(row)]


def _batch_file(job: Job, files: list[InputFile], first: list[Row]) -> Intake:
    for name in ("system", "image_column"):
        if getattr(job, name):
            raise Refused(f"{name} cannot be honoured with an OpenAI batch file, whose lines are whole requests.")
    if job.format == "parquet" or job.output.lower().endswith(".parquet"):
        raise Refused("An OpenAI batch file gives JSON lines. Name a .jsonl file or a folder as the output.")
    tasks = [calls.TASKS[route] for route in map(lines.route_of, first) if route in calls.TASKS]
    task = max(tasks, key=tasks.count) if tasks and "task" not in job.model_fields_set else job.task
    job = job.model_copy(update={"format": "jsonl", "task": task})
    recipe = make_recipe(job, job.seed)
    preparer = LinePreparer(**vars(recipe.preparer), model_names=calls.model_names(job.model, job.served_model_name))
    settings = recipe.identity.settings | {"kind of input": "OpenAI batch lines"}
    identity = dataclasses.replace(recipe.identity, settings=settings)
    return Intake(job, dataclasses.replace(recipe, preparer=preparer, identity=identity, is_batch_file=True), files)


def refuse_repeated_ids(files: list[InputFile]) -> None:
    """Keeps eight bytes for each line, and reads again only to name the places."""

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
