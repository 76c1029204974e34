"""One set of columns for all the rows of an output, whether they are good or failed."""

from collections.abc import Sequence, Sized

import pyarrow as pa

from raybatch.column_types import field_of, fits, is_json, merge_all, shape_of, storable
from raybatch.pipeline import columns
from raybatch.pipeline.recipe import Recipe
from raybatch.records import Item, Row


class Outline:
    """The columns that a job adds to its input or, with postprocess, puts in the input's place.

    It keeps nothing of the recipe but facts, because it travels to replicas that may be unable to import a hook.
    An `embedding_size` of None is taken from the first good row, and -1 leaves it open.
    """

    def __init__(
        self,
        recipe: Recipe,
        inputs: pa.Schema,
        with_ray_columns: bool = False,
        embedding_size: int | None = None,
        repeats_prefix: bool = False,
    ) -> None:
        self._inputs, self._embedding_size = inputs, embedding_size
        self._has_postprocess, self._declared, self._parsed = bool(recipe.postprocess), recipe.declared, recipe.parsed
        self.names = columns.Names(inputs.names, repeats_prefix)
        self.error = self.names["error"]
        task = recipe.preparer.task
        # Whether it takes rows to know the columns, and so a later row may not fit.
        self.is_open = bool(recipe.postprocess or recipe.predictor or task == "embed")
        self.always = [*columns.OF_TASK[task], *["parsed"] * bool(recipe.parsed)]
        self._known = [*self.always, *_details(recipe, inputs.names), *columns.OF_RAY[task] * with_ray_columns]
        if not (recipe.postprocess or recipe.is_batch_file):
            self.names.announce(self._known)

    def schema(self, items: Sequence[Item]) -> pa.Schema:
        """As far as the good ones of these items show it."""
        good = [(item.row, item.output) for item in items if item.output is not None] if self.is_open else []
        shown = self._declared or [self._inferred(name, good) for name in dict.fromkeys(n for _, o in good for n in o)]
        fields = {field.name: field.with_type(storable(field.type)) for field in shown}
        if self._has_postprocess:
            fields = fields or {field.name: field for field in self._inputs}
            fields.pop(self.error, None)
            return pa.schema([*fields.values(), (self.error, pa.string())])
        if self._declared:
            fields = {self.names[name]: field.with_name(self.names[name]) for name, field in fields.items()}
        known = {self.names[name]: self._field(name, good) for name in self._known}
        return pa.schema([*known.values(), *(field for name, field in fields.items() if name not in known)])

    def _field(self, name: str, good: list[tuple[Row, Row]]) -> pa.Field:
        column = self.names[name]
        if self._parsed and name == "parsed":
            return self._parsed.with_name(column)
        if name in ("embedding", "embeddings"):
            size = self._embedding_size or next(
                (len(each[column]) for _, each in good if each.get(column) is not None), -1
            )
            return pa.field(column, pa.list_(pa.float32(), size))
        return pa.field(column, columns.TYPES[name])

    def _inferred(self, name: str, good: list[tuple[Row, Row]]) -> pa.Field:
        values = [output.get(name) for _, output in good]
        # For a column that is only passed on, more is known than these few rows show.
        if self._inputs.get_field_index(name) >= 0 and all(
            _same(row.get(name), output.get(name)) for row, output in good
        ):
            return self._inputs.field(name)
        own = next((each for each in (*columns.TYPES, *self.always) if self.names[each] == name), name)
        is_vector = own in ("embedding", "embeddings") and all(
            isinstance(value, Sized) and len(value) for value in values
        )
        if self.names[own] == name and (is_vector or own in columns.TYPES or own in self.always):
            field = self._field(own, good if is_vector else [])
            if is_json(field) or all(fits(value, field.type) for value in values):
                return field
        return field_of(name, merge_all({shape_of(value) for value in values}))

    def rows(self, items: Sequence[Item], schema: pa.Schema, typed: bool = True) -> list[Row]:
        """Each item's values for `schema`. When `typed`, an item that does not fit becomes a failed row."""
        kinds = {field.name: None if is_json(field) or not typed else field.type for field in schema}

        def holds(name: str, value: object) -> bool:
            return name in kinds and (kinds[name] is None or fits(value, kinds[name]))

        made = []
        for item in items:
            for name, value in item.output.items() if typed and self.is_open and item.output else ():
                if not holds(name, value):
                    problem = f"is not a {kinds[name]}" if name in kinds else "is not one of the output's columns"
                    item.output = None
                    item.error = (
                        f"{'postprocess' if self._has_postprocess else 'The model'} returned a row that does not "
                        f"fit: '{name}' {problem} ({value!r:.80}). "
                        "Declare output_schema to set the columns and their types."
                    )
                    break
            values = item.output
            if values is None:
                values = {name: value for name, value in item.row.items() if holds(name, value)}
            made.append(dict.fromkeys(kinds) | values | {self.error: item.error})
        return made


def _details(recipe: Recipe, given: list[str]) -> list[str]:
    preparer = recipe.preparer
    if preparer.task != "generate" or recipe.predictor:
        return []
    rows_choose = preparer.preprocess or "sampling_params" in given
    asked = {
        "responses": rows_choose or preparer.sampling.get("n", 1) > 1,
        "logprobs": rows_choose or "logprobs" in preparer.sampling,
        "tool_calls": rows_choose or {"tools", "chat_template_kwargs"} & {*given, *preparer.template_kwargs},
    }
    return [name for name in columns.DETAILS if asked[name]]


def _same(first: object, second: object) -> bool:
    return type(first) is type(second) and ((first == second) is True or (first != first and second != second))
