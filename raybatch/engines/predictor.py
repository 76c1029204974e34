"""The user's own model: a class that loads once and predicts a batch of rows."""

import asyncio
import copy
import os
from functools import partial
from typing import Any

import numpy as np

from raybatch import cluster
from raybatch.column_types import plain, to_json
from raybatch.engines import images
from raybatch.engines.batcher import Batcher
from raybatch.engines.contract import EngineSpec, OnText, Settings, cores_for_one_of
from raybatch.errors import RowError
from raybatch.records import Request, Result, Row

_MAIN_COLUMN = {"classify": "label", "embed": "embedding", "generate": "response"}


def specify(settings: Settings) -> EngineSpec:
    gpus = float(cluster.gpu_count() > 0) if settings.gpus_per_replica is None else settings.gpus_per_replica
    demand, start = cluster.Demand(settings.replicas, gpus), partial(PredictorEngine, settings)
    return EngineSpec("predictor", start, demand, {"num_cpus": 0, "num_gpus": gpus})


class PredictorEngine:
    def __init__(self, settings: Settings) -> None:
        assert settings.predictor
        os.environ["OMP_NUM_THREADS"] = str(cores_for_one_of(settings.replicas))  # Ray gives an actor one thread
        self._own = settings.predictor(settings.model.local_source(), **settings.engine_kwargs)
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
        returned = self._own.predict(copy.deepcopy(rows))  # a batch that fails is tried again in halves
        if hasattr(returned, "iterrows"):
            returned = returned.to_dict("records")
        elif hasattr(returned, "tolist"):
            returned = returned.tolist()
        if not isinstance(returned, list | tuple) or len(returned) != len(rows):
            raise RowError("predict must return a list with one prediction for each row.")
        return list(returned)

    def _columns(self, prediction: Any) -> Row:
        prediction = plain(prediction)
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
