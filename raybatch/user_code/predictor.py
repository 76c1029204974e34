"""What runs in a predictor's own process."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from raybatch.column_types import plain
from raybatch.errors import RowError, describe, line_of
from raybatch.records import Row

if TYPE_CHECKING:
    from raybatch.user_code.shipping import UserCode


def load(predictor: "UserCode", path: str, pickled_settings: bytes) -> Callable[[list[Row]], Any]:
    """Construct the user's predictor, and return the function that predicts a batch. It runs in the child process."""
    return partial(_predict, predictor.load()(path, **pickle.loads(pickled_settings)))


def _predict(own: Any, rows: list[Row]) -> list[Any] | RowError:
    """Return a prediction or an error for each row, or one error for them all."""
    try:
        returned = own.predict(rows)
        if hasattr(returned, "iterrows"):
            returned = returned.to_dict("records")
        elif hasattr(returned, "tolist"):
            returned = returned.tolist()
    except (Exception, SystemExit) as error:
        if "CUDA error" in str(error):  # after which the device fails every row of this process
            raise
        return RowError(f"The model raised {describe(error)}{line_of(error)}")
    if not isinstance(returned, list | tuple) or len(returned) != len(rows):
        return RowError("predict must return a list with one prediction for each row.")
    return list(map(_plain, returned))


def _plain(prediction: object) -> Any:
    try:
        return plain(prediction)
    except RowError as error:
        return error
