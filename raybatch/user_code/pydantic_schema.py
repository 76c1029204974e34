"""A Pydantic model as `json_schema`. The engine gets its schema, and the class itself validates each answer."""

import json
from typing import Any

from raybatch.datatypes import Row
from raybatch.errors import RowError, describe


class ModelSchema(dict[str, Any]):
    """A Pydantic model's JSON schema, which keeps the class while it stays in the driver."""

    def __init__(self, model: Any) -> None:
        super().__init__(model.model_json_schema())
        self.model = model
        self.serialization_schema: Row = model.model_json_schema(mode="serialization")

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)  # a worker may lack the user's imports

    def __deepcopy__(self, memo: object) -> "ModelSchema":
        return ModelSchema(self.model)

    @property
    def needs_the_class(self) -> bool:
        """True if the class has validators or fills in values, which its JSON schema cannot do."""
        return _has_code_or_defaults(self.model.__pydantic_core_schema__)


def _has_code_or_defaults(schema: object) -> bool:
    if isinstance(schema, list | tuple):
        return any(map(_has_code_or_defaults, schema))
    if not isinstance(schema, dict):
        return False
    kind = schema.get("type")
    is_code = isinstance(kind, str) and kind.startswith("function-")
    has_default = kind == "default" and schema.get("default", ...) is not None
    has_method = bool(schema.get("post_init") or schema.get("computed_fields"))
    return is_code or has_default or has_method or any(map(_has_code_or_defaults, schema.values()))


def validate_answer(model: Any, text: str) -> Any:
    """Return the JSON values of the instance that the model makes of an answer."""
    from pydantic import ValidationError

    try:
        return json.loads(model.model_validate_json(text).model_dump_json(by_alias=True))
    except ValidationError as error:
        problem = error.errors()[0]
        location = ".".join(map(str, ("$", *problem["loc"])))
        raise RowError(f"The answer is not a valid {model.__name__} at {location}: {problem['msg']:.200}.") from None
    except Exception as error:  # Pydantic passes on all but a ValueError and an AssertionError
        raise RowError(f"{model.__name__} raised {describe(error, 200)}") from None
