"""Checks every step against the columns that will reach it, before the first one runs."""

import pyarrow as pa

from raybatch.errors import Refused
from raybatch.job.fields import ITEM, Job
from raybatch.pipeline.explode import ForEach, field_at
from raybatch.pipeline.nesting import check_free
from raybatch.pipeline.recipe import kept_columns
from raybatch.request.template import spelled_as
from raybatch.steps import columns
from raybatch.steps.definition import in_step
from raybatch.steps.step import Step


def check(steps: list[Step], inputs: pa.Schema) -> None:
    """Refuse steps whose names, conditions or templates do not fit the columns that will reach them."""
    rows = inputs.empty_table()
    taken = list(inputs.names)
    for name in filter(lambda name: name.startswith(columns.OWN), taken):
        raise Refused(f"The input's column '{name}' has a name that a job of steps keeps for itself.")
    for step in steps:
        with in_step(step.name):
            check_free(step.name, taken)
    for step in steps:
        with in_step(step.name):
            if for_each := step.job.for_each:
                _refuse_later_steps(step, "for_each", for_each.partition(".")[0])
                item = ForEach(for_each, step.view.before(rows, step.index, has_item=False).schema).item
                rows = rows.append_column(item.with_name(columns.of_step(ITEM, step.index)), pa.nulls(0, item.type))
                _check_items(step, taken)
            _check_column_uses(step, step.view.before(rows, step.index).schema)
            rows = step.without_results(rows)


def kept_inputs(job: Job, steps: list[Step]) -> list[str]:
    """Return the input columns that the field `columns` keeps. What the steps add is kept in any case."""
    view = steps[0].view
    added = {name.casefold() for name in view.added(len(steps))}
    asked = job.columns and [name for name in job.columns if name.casefold() not in added]
    return view.inputs if (kept := kept_columns(asked, view.inputs)) is None else kept


def _check_items(step: Step, inputs: list[str]) -> None:
    """Refuse a for_each whose column of elements would take the name of an input column or a step."""
    others = [*inputs, *(each.name or "" for each in step.view.steps)]
    for name, stored in step.view.added(step.index).items():
        if stored.startswith(f"{columns.OWN}{ITEM}") and name.casefold() in map(str.casefold, others):
            raise Refused(f"for_each needs the column '{name}' for its elements, and that name is taken.")


def _refuse_later_steps(step: Step, user: str, name: str) -> None:
    for index, each in enumerate(step.view.steps):
        if index >= step.index and each.name and each.name.casefold() == name.strip().casefold():
            raise Refused(f"{user} uses '{name}', which is {'this very' if index == step.index else 'a later'} step.")


def _check_column_uses(step: Step, visible: pa.Schema) -> None:
    """Check a step's conditions, settings and templates against the columns that it sees."""
    task = step.recipe.task
    added = step.view.added(step.index)
    step.row_filter(visible)
    if step.recipe.postprocess and not step.name:
        raise Refused("With for_each or when, postprocess needs a name for the column of what it returns.")
    read = {*task.setting_columns, *(() if task.template or step.recipe.preprocess else task.prompt_columns)}
    for name in (name for name in added if name.casefold() in read):
        raise Refused(f"It would take the results of the step {name} for its own {name}. Give that step another name.")
    task.check_templates(visible.names)
    if step.recipe.preprocess:  # which may give the templates anything
        return
    for template in task.templates():
        for name in sorted(template.variables):
            _refuse_later_steps(step, f"The {template.name}", name)
        for root, *path in template.paths():
            if column := spelled_as(str(root), added):
                field_at(visible.field(column), path, f"The {template.name}")
    task.check_columns(visible.names)
