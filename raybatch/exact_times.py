"""Dates and times that Arrow can hold and Python cannot. Each is stored again as the Arrow value that it was."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

NANOSECONDS = pa.time64("ns")  # the one type whose nanoseconds Arrow drops without an error


@dataclass(frozen=True)
class OutOfRange:
    """A date, a timestamp or a duration beyond Python's limits, such as the year 10000. It prints as ISO text."""

    ticks: int  # not an Arrow scalar, which is pickled by way of Python's types
    kind: pa.DataType

    def __str__(self) -> str:
        if pa.types.is_duration(self.kind):
            return str(np.timedelta64(self.ticks, self.kind.unit))
        if pa.types.is_timestamp(self.kind):
            return f"{np.datetime64(self.ticks, self.kind.unit)}{'+00:00' if self.kind.tz else ''}"
        return str(np.datetime64(self.ticks, "D" if pa.types.is_date32(self.kind) else "ms").astype("datetime64[D]"))

    def __repr__(self) -> str:
        return repr(str(self))


class NanoTime(datetime.time):
    """A time of day with nanoseconds. A copy that `replace` makes has no `ticks`, and is a plain time."""

    ticks: int | None = None
    kind = NANOSECONDS

    def isoformat(self, timespec: str = "auto") -> str:
        if timespec != "auto" or self.ticks is None:
            return super().isoformat(timespec)
        return f"{super().isoformat('microseconds')}{self.ticks % 1000:03d}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return (*super().__reduce_ex__(protocol), vars(self))


def time_of(scalar: pa.Scalar) -> object:
    """Return a temporal scalar that is not null as a Python value that loses nothing of it."""
    try:
        value = scalar.as_py()
    except (OverflowError, ValueError):
        if pa.types.is_time(scalar.type):  # which is then no time of day
            raise
        return OutOfRange(scalar.value, scalar.type)
    if scalar.type == NANOSECONDS and scalar.value % 1000:
        value = NanoTime(value.hour, value.minute, value.second, value.microsecond)
        value.ticks = scalar.value
    return value


def scalar_of(value: object) -> pa.Scalar | None:
    """Return the Arrow scalar that a value of this module stands for, and None for any other."""
    if isinstance(value, OutOfRange | NanoTime) and value.ticks is not None:
        return pa.scalar(value.ticks, value.kind)
    return None


def with_scalars(value: Any) -> Any:
    """Return the value with each of this module's values as its Arrow scalar, at any depth."""
    if isinstance(value, dict):
        return {with_scalars(key): with_scalars(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(with_scalars, value))
    return value if (scalar := scalar_of(value)) is None else scalar
