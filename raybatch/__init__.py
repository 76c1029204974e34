"""Batch LLM inference on Ray: one answer for each row, through evictions."""

import importlib
from typing import TYPE_CHECKING

from raybatch.errors import CallFailed, JobFailed, Paused, RaybatchError, Refused
from raybatch.runtime.ca_bundle import add_ca_bundles
from raybatch.runtime.cache_folders import move_unwritable_caches
from raybatch.runtime.packages import require

if TYPE_CHECKING:
    from ray.data.llm import vLLMEngineProcessorConfig

    from raybatch.entry_point import run
    from raybatch.evaluation.comparison import Comparison, compare
    from raybatch.evaluation.report import status
    from raybatch.evaluation.score import Score, evaluate
    from raybatch.notebook import Session, apply, session
    from raybatch.output.reader import results
    from raybatch.output.status import Status
    from raybatch.pipeline.processor import build_llm_processor, build_processor
    from raybatch.remote.client import Client
    from raybatch.remote.handle import JobHandle, JobStatus
    from raybatch.remote.kube.check import ProjectReport
    from raybatch.sizing.forecast import Forecast, plan

# These run at import, because every worker needs them too.
move_unwritable_caches()
add_ca_bundles()

__version__ = "0.1.0"
__all__ = [
    "CallFailed",
    "Client",
    "Comparison",
    "Forecast",
    "JobFailed",
    "JobHandle",
    "JobStatus",
    "Paused",
    "ProjectReport",
    "RaybatchError",
    "Refused",
    "Score",
    "Session",
    "Status",
    "apply",
    "build_llm_processor",
    "build_processor",
    "compare",
    "evaluate",
    "plan",
    "results",
    "run",
    "session",
    "status",
    "vLLMEngineProcessorConfig",
]

# Imported on first use: Ray takes a second, and its config class brings in torch and vLLM.
_HOMES = {
    "raybatch.evaluation.comparison": ("Comparison", "compare"),
    "raybatch.evaluation.report": ("status",),
    "raybatch.evaluation.score": ("Score", "evaluate"),
    "raybatch.notebook": ("apply", "Session", "session"),
    "raybatch.output.reader": ("results",),
    "raybatch.output.status": ("Status",),
    "raybatch.pipeline.processor": ("build_llm_processor", "build_processor"),
    "raybatch.remote.client": ("Client",),
    "raybatch.remote.handle": ("JobHandle", "JobStatus"),
    "raybatch.remote.kube.check": ("ProjectReport",),
    "raybatch.entry_point": ("run",),
    "raybatch.sizing.forecast": ("Forecast", "plan"),
    "ray.data.llm": ("vLLMEngineProcessorConfig",),
}


def __getattr__(name: str) -> object:
    """Import a public name at its first use."""
    if name == "vLLMEngineProcessorConfig":
        require("embedded", "torch", "transformers")
    if name in ("Client", "ProjectReport"):
        require("codeflare", "codeflare_sdk", "pathspec")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'raybatch' has no attribute '{name}'")
