"""The user's own model: a class that loads once and predicts a batch of rows."""

import asyncio
import math
import os
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from ray import cloudpickle

from raybatch.column_types import to_json
from raybatch.engines.batcher import Batcher
from raybatch.engines.contract import EngineSpec, OnText, Settings, cores_for_one_of
from raybatch.errors import RowError
from raybatch.records import Request, Result, Row
from raybatch.request import images
from raybatch.runtime import cluster
from raybatch.user_code.isolation import Lost, place_for
from raybatch.user_code.predictor import load

_MAIN_COLUMN = {"classify": "label", "embed": "embedding", "generate": "response"}
_MOST_LOSSES = 5  # each of which loads the model twice


def specify(settings: Settings) -> EngineSpec:
    gpus = float(cluster.gpu_count() > 0) if settings.gpus_per_replica is None else settings.gpus_per_replica
    demand, start = cluster.Demand(settings.replicas, gpus), partial(PredictorEngine, settings)
    return EngineSpec("predictor", start, demand, {"num_cpus": 0, "num_gpus": gpus})


class PredictorEngine:
    def __init__(self, settings: Settings) -> None:
        assert settings.predictor
        os.environ["OMP_NUM_THREADS"] = str(cores_for_one_of(settings.replicas))  # Ray gives an actor one thread
        self._start = partial(
            load, settings.predictor, settings.model.local_source(), cloudpickle.dumps(settings.engine_kwargs)
        )
        self._process = place_for(
            settings.predictor,
            "The predictor",
            settings.row_timeout,
            math.inf if settings.is_persistent else _MOST_LOSSES,
        )
        self._process.ready(self._start)
        self._good_row: Row | None = None
        self._main, self._image_column = _MAIN_COLUMN[settings.task], settings.image_column
        self.capacity = 2 * settings.batch_size
        self._batcher = Batcher(self._predict, settings.batch_size, self.capacity)

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        [row] = request.inputs or []
        if column := self._image_column:
            row = row | {column: await asyncio.to_thread(images.load, row[column])}
        [prediction] = await self._batcher([row])
        return Result([], None, None, prediction=self._columns(prediction))

    def _predict(self, rows: list[Row]) -> list[Any]:
        """A RowError has the batch halved. After a crash each row goes alone, which loads the model less often."""
        try:
            if len(rows) > 1:
                with suppress(Lost):
                    [outcome] = self._process.attempt(self._start, [rows], _label)
                    return self._taken(outcome, rows)
            return [self._alone(row) for row in rows]
        except RowError:
            raise
        except Exception as error:  # the engine's, such as a model that no longer loads
            return [error] * len(rows)

    def _alone(self, row: Row) -> Any:
        [outcome] = self._process.map(self._start, [[row]], _label)
        if isinstance(outcome, Lost) and outcome.is_crash and self._good_row is not None:
            try:
                list(self._process.attempt(self._start, [[self._good_row]], _label))
            except Lost as loss:
                raise RuntimeError(f"Also for a row that it had answered: {loss}") from None
        return outcome if isinstance(outcome, RowError) else self._taken(outcome, [row])[0]

    def _taken(self, outcome: list[Any] | RowError, rows: list[Row]) -> list[Any]:
        if isinstance(outcome, RowError):
            raise outcome
        self._good_row = rows[0]
        return outcome

    def _columns(self, prediction: Any) -> Row:
        columns = prediction if isinstance(prediction, dict) else {self._main: prediction}
        if error := columns.pop("error", None):
            raise RowError(str(error))
        if (value := columns.get(self._main)) is None:
            return columns
        if self._main != "embedding":
            return columns | {self._main: value if isinstance(value, str) else to_json(value).decode()}
        try:
            return columns | {"embedding": np.array(value, np.float32).reshape(len(value))}
        except (TypeError, ValueError):
            raise RowError("An embedding must be a flat list of numbers.") from None

    async def close(self) -> None:
        self._batcher.close()
        self._process.close()


def _label(rows: list[Row]) -> str:
    return f"the row {rows[0]!r:.120}" if len(rows) == 1 else f"a batch of {len(rows)} rows: {rows!r:.1000}"
