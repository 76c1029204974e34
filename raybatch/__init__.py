"""Batch LLM inference on Ray: one answer for each row, through evictions."""

import importlib
from typing import TYPE_CHECKING, Any

from raybatch.errors import JobFailed, Paused, RaybatchError, Refused
from raybatch.runtime.caches import move_unwritable_caches
from raybatch.runtime.extras import require

if TYPE_CHECKING:
    from ray.data.llm import vLLMEngineProcessorConfig

    from raybatch.evaluation.comparison import Comparison, compare
    from raybatch.evaluation.score import Score, evaluate
    from raybatch.output.status import Status, status
    from raybatch.pipeline.build import build_llm_processor, build_processor
    from raybatch.remote.client import Client
    from raybatch.remote.handle import JobHandle, JobStatus
    from raybatch.runner.run import run
    from raybatch.sizing.forecast import Forecast, plan

move_unwritable_caches()  # here, because every worker imports raybatch too

__version__ = "0.1.0"
__all__ = [
    "Client",
    "Comparison",
    "Forecast",
    "JobFailed",
    "JobHandle",
    "JobStatus",
    "Paused",
    "RaybatchError",
    "Refused",
    "Score",
    "Status",
    "build_llm_processor",
    "build_processor",
    "compare",
    "evaluate",
    "plan",
    "run",
    "status",
    "vLLMEngineProcessorConfig",
]

# Imported on first use: Ray takes a second, and its config class brings in torch and vLLM.
_HOMES = {
    "Client": "raybatch.remote.client",
    "Comparison": "raybatch.evaluation.comparison",
    "compare": "raybatch.evaluation.comparison",
    "Score": "raybatch.evaluation.score",
    "evaluate": "raybatch.evaluation.score",
    "build_processor": "raybatch.pipeline.build",
    "Forecast": "raybatch.sizing.forecast",
    "JobHandle": "raybatch.remote.handle",
    "JobStatus": "raybatch.remote.handle",
    "plan": "raybatch.sizing.forecast",
    "Status": "raybatch.output.status",
    "build_llm_processor": "raybatch.pipeline.build",
    "run": "raybatch.runner.run",
    "status": "raybatch.output.status",
    "vLLMEngineProcessorConfig": "ray.data.llm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raybatch' has no attribute '{name}'")
    if name == "vLLMEngineProcessorConfig":
        require("embedded", "torch", "transformers")
    if name == "Client":
        require("codeflare", "codeflare_sdk", "pathspec")
    return getattr(importlib.import_module(_HOMES[name]), name)
