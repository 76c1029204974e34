"""What a model is asked to do with a row. Each task is one class, and base.py says what it declares."""

from functools import cache
from pkgutil import resolve_name

from raybatch import registry
from raybatch.tasks.base import Task


@cache
def by_name() -> dict[str, type[Task]]:
    """Return the class of each task in the registry, by its name."""
    return {name: resolve_name(target) for name, target in registry.TASKS.items()}


def of_route(route: str) -> str | None:
    """Return the name of the task that answers a route of the server or of a batch line."""
    return next((name for name, kind in by_name().items() if route in kind.routes), None)
