"""One set of columns for all the rows of an output, whether they are good or failed. The task says which it adds."""

from collections.abc import Sequence, Sized

import pyarrow as pa

from raybatch import tasks
from raybatch.column_types import field_of, fits, is_json, merge_all, shape_of, storable
from raybatch.job.fields import ITEM
from raybatch.pipeline.names import Names
from raybatch.pipeline.nesting import Nest
from raybatch.pipeline.recipe import Recipe, kept_columns
from raybatch.records import Item, Row
from raybatch.runtime.console import notice
from raybatch.tasks.base import VECTOR
from raybatch.tasks.turns import CONVERSATION


class OutputColumns:
    """The columns that a job adds to its input or, with postprocess, puts in the input's place.

    A `vector_size` of None is taken from the first good row, and -1 leaves it open.
    """

    def __init__(
        self, recipe: Recipe, inputs: pa.Schema, vector_size: int | None = None, repeats_prefix: bool = False
    ) -> None:
        task = recipe.task
        self._inputs, self._vector_size = inputs, vector_size
        self.has_postprocess, self.declared = bool(recipe.postprocess), recipe.declared
        chosen = kept_columns(recipe.job.columns, inputs.names)
        if chosen is not None and recipe.job.for_each and ITEM not in chosen:
            chosen = [*chosen, ITEM]
        shown = inputs if chosen is None else pa.schema(map(inputs.field, chosen))
        # The input's columns that stand before the job's own. Beside postprocess, chosen ones count among its.
        replaces_rows = self.has_postprocess and not recipe.job.name
        self.kept, self._shown = (pa.schema([]), shown) if replaces_rows else (shown, pa.schema([]))
        self._beside_the_hook = chosen if chosen and replaces_rows else []
        taken = inputs.names if self.has_postprocess else [] if recipe.job.name else shown.names
        self.names = Names(() if task.writes_lines else taken, repeats_prefix)
        self.error = self.names["error"]
        self.nest = Nest(recipe.job.name, self.error, shown.names) if recipe.job.name else None
        self._carried = (
            {CONVERSATION: pa.field(CONVERSATION, pa.string())} if task.turn and task.turn.is_followed else {}
        )
        # Whether it takes rows to know the columns, and so a later row may not fit.
        self.is_open = self.has_postprocess or task.gives_rows or task.has_open_columns
        self._added = [*task.columns.names, *task.details_for(inputs.names, bool(recipe.preprocess))]
        self.late = [] if self.has_postprocess else task.late_columns.names
        self._added += task.ray_columns.names if task.adds_ray_columns else []
        # A column of postprocess that is named like any task's result gets that result's type.
        schemas = [each for kind in tasks.by_name().values() for each in (kind.columns, kind.details, kind.ray_columns)]
        own = (task.columns, task.details, task.late_columns)
        self._known = {field.name: field for schema in (*schemas, *own) for field in schema}
        if not self.has_postprocess:
            self.names.announce(self._added)
        if self.nest and not self.nest.has_own_error:
            notice.warning("The input already has a column 'error', so this job's is in '%s.error'.", self.nest.name)

    def schema(self, items: Sequence[Item], is_final: bool = False) -> pa.Schema:
        """As far as the good ones of these items show it. A final one has the late columns unless they show none."""
        good = [(item.row, item.output) for item in items if item.output is not None] if self.is_open else []
        returned = dict.fromkeys(name for _, output in good for name in output)
        shown = self.declared or [self._inferred(name, good) for name in returned]
        fields = {field.name: field.with_type(storable(field.type)) for field in shown}
        if self.has_postprocess:
            beside = {name: self._inputs.field(name) for name in self._beside_the_hook}
            fields = beside | fields if fields else {field.name: field for field in self._shown}
            fields.pop(self.error, None)
            return pa.schema([*(fields | self._carried).values(), (self.error, pa.string())])
        if self.declared:
            fields = {self.names[name]: field.with_name(self.names[name]) for name, field in fields.items()}
        outputs = [item.output for item in items if item.output] if self.late else []
        late = [name for name in self.late if any(self.names[name] in each for each in outputs)]
        late = self.late if is_final and not outputs else late
        added = {self.names[name]: self._field(name, good) for name in (*self._added, *late)} | self._carried
        return pa.schema([*added.values(), *(field for name, field in fields.items() if name not in added)])

    def _field(self, result: str, good: list[tuple[Row, Row]]) -> pa.Field:
        field = self._known[result].with_name(self.names[result])
        if field.type != VECTOR:
            return field
        sizes = (len(output[field.name]) for _, output in good if output.get(field.name) is not None)
        return field.with_type(pa.list_(pa.float32(), self._vector_size or next(sizes, -1)))

    def _inferred(self, name: str, good: list[tuple[Row, Row]]) -> pa.Field:
        values = [output.get(name) for _, output in good]
        is_passed_on = all(_same(row.get(name), output.get(name)) for row, output in good)
        if is_passed_on and self._inputs.get_field_index(name) >= 0:
            return self._inputs.field(name)  # of which more is known than these few rows show
        if result := next((each for each in self._known if self.names[each] == name), None):
            are_vectors = all(isinstance(value, Sized) and len(value) for value in values)
            field = self._field(result, good if are_vectors else [])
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
                        f"{'postprocess' if self.has_postprocess else 'The model'} returned a row that does not "
                        f"fit: '{name}' {problem} ({value!r:.80}). "
                        "Declare output_schema to set the columns and their types."
                    )
                    break
            values = item.output
            if values is None:
                values = {name: value for name, value in item.row.items() if holds(name, value)}
            elif self._beside_the_hook:
                beside = ((name, item.row.get(name)) for name in self._beside_the_hook)
                values = {name: value for name, value in beside if holds(name, value)} | values
            made.append(dict.fromkeys(kinds) | values | {self.error: item.error})
        return made


def _same(first: object, second: object) -> bool:
    return type(first) is type(second) and ((first == second) is True or (first != first and second != second))
