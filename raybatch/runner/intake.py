"""A job's files, and what they say of the job: a table, a folder of images, or OpenAI batch lines."""

from raybatch.inputs import source as inputs
from raybatch.inputs.files import InputFile
from raybatch.job.fields import HOOK_FIELDS, Job
from raybatch.pipeline.recipe import Recipe, make_recipe
from raybatch.tasks import batch_lines

_TREAT_IT_AS_A_TABLE = ("prompt", "hooks", "predictor", *HOOK_FIELDS)


def take_in(job: Job) -> tuple[Recipe, list[InputFile]]:
    files = inputs.files_of(job.input)
    for file in files if job.quoting else ():
        file.dialect = {"quoting": job.quoting}
    if not any(getattr(job, name) for name in _TREAT_IT_AS_A_TABLE) and (first := batch_lines.first_lines(files[0])):
        return make_recipe(batch_lines.job_for(job, first), batch_lines.BatchLines), files
    if files[0].kind.is_one_image and not job.image_column:
        job = job.model_copy(update={"image_column": "image"})
    recipe = make_recipe(job)
    recipe.task.input_folder = files[0].url.removesuffix(files[0].name)
    return recipe, files
