"""Optional dependencies."""

import importlib.util

from raybatch.errors import Refused


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Refused(
                f"This needs {module}, which is not installed. In raybatch's checkout, run: pip install '.[{extra}]'"
            )
