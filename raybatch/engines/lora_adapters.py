"""Finding and downloading the LoRA adapters that a replica's requests name."""

import itertools
import threading
from collections.abc import Callable

from raybatch.engines.contract import EngineSettings
from raybatch.errors import Refused, RowError
from raybatch.models import ResolvedModel
from raybatch.models.adapters import AdapterResolver


class AdapterFetcher:
    """Fetches each adapter once, to a folder on the replica's node.

    `to_folder` may raise Refused for an adapter that the engine cannot take.
    """

    def __init__(
        self, settings: EngineSettings, to_folder: Callable[[ResolvedModel], str] = ResolvedModel.local_source
    ) -> None:
        self._known = dict[str, ResolvedModel | str](settings.adapters)
        self._to_folder = to_folder
        self._finder = AdapterResolver(settings.model, settings.task.input_folder)
        self._outcomes: dict[str, tuple[int, str] | str] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()

    def find(self, name: str) -> ResolvedModel:
        """Return the adapter of this name. Each is looked for once, and a bad one is the error of all its rows."""
        with self._lock:
            if name not in self._known:
                try:
                    self._known[name] = self._finder.find(name)
                except Refused as error:
                    self._known[name] = str(error)
        if isinstance(adapter := self._known[name], str):
            raise RowError(adapter)
        return adapter

    def fetch(self, name: str) -> tuple[int, str]:
        """Return the adapter's number and its local folder, or raise RowError."""
        with self._lock:
            if name not in self._outcomes:
                try:
                    self._outcomes[name] = next(self._numbers), self._to_folder(self.find(name))
                except Refused as error:
                    self._outcomes[name] = str(error)
        if isinstance(outcome := self._outcomes[name], str):
            raise RowError(outcome)
        return outcome
