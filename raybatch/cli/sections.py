"""Sorts a job's flags under the headings of --help."""

from pydantic import BaseModel

from raybatch.job import fields

# A field goes where it is named, or else with the smallest group that has it.
_SECTIONS: dict[str, tuple[str | type[BaseModel], ...]] = {
    "A first job": ("output", "model", "prompt", "max_tokens", "temperature", "limit", "concurrency"),
    "Prompts and answers": ("system", "json_schema", "choices", "scores", "seed", fields.RequestFields),
    "Reading the input": (fields.InputFields,),
    "Choosing rows and columns": (fields.RowFields, "sample"),
    "The output, resuming and errors": ("retry_failed", "overwrite", "cache", fields.OutputFields),
    "The model and its engine": ("task", "engine", fields.ModelFields, "served_model_name"),
    "GPUs and speed": (fields.PoolFields, fields.OrderFields),
    "A hosted endpoint": (fields.Work,),
    "Cost": ("gpu_hour_price", "token_prices", "max_cost"),
    "Your own code": (fields.CodeFields,),
    "Several steps": ("steps", fields.StepFields),
    "Others": (fields.Job,),
}


def sections_of(group: type[BaseModel]) -> dict[str, str | None]:
    """Return each field's heading, in the order of --help. Only a job has enough flags for headings."""
    if group is not fields.Job:
        return dict.fromkeys(sorted(group.model_fields, key=lambda name: not group.model_fields[name].is_required()))
    headings = {member: title for title, members in _SECTIONS.items() for member in members}
    kinds = sorted((each for each in headings if not isinstance(each, str)), key=lambda kind: len(kind.model_fields))

    def member_for(name: str) -> str | type[BaseModel]:
        return name if name in headings else next(kind for kind in kinds if name in kind.model_fields)

    in_order = sorted(group.model_fields, key=lambda name: list(headings).index(member_for(name)))
    return {name: headings[member_for(name)] for name in in_order}
