"""Every use of a name that Ray, vLLM or CodeFlare keeps private. A test fails when one of them moves."""

import importlib
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import psutil

_ENGINE_STAGE = "vLLMEngineStage"


def vllm_actor_options(config: Any) -> dict[str, Any]:
    """How Ray Data LLM would place a replica of its engine stage."""
    from ray.data.llm import build_processor

    # The usage report would start a process, which imports vLLM while the job waits.
    with mock.patch("ray.llm._internal.batch.processor.vllm_engine_proc.get_or_create_telemetry_agent"):
        stage = build_processor(config).get_stage_by_name(_ENGINE_STAGE)
    options = stage.get_dataset_map_batches_kwargs(batch_size=config.batch_size, data_column="data")
    of_ray_data = ("fn_constructor_kwargs", "compute", "batch_size", "max_concurrency", "zero_copy_batch")
    return {name: value for name, value in options.items() if name not in of_ray_data}


def vllm_stage_class() -> Any:
    from ray.llm._internal.batch.stages.vllm_engine_stage import vLLMEngineStageUDF

    return vLLMEngineStageUDF


def start_vllm_stage(model: str, task: str, engine_kwargs: dict[str, Any], config: dict[str, Any]) -> Any:
    """Ray Data LLM's engine stage, in this process. `config` holds fields of Ray's config class."""
    chosen = {name: config[name] for name in ("max_pending_requests", "log_engine_metrics") if name in config}
    # Ray uses these only to call the stage, which raybatch never does, and to warn of a small batch.
    unused = {"data_column": "", "expected_input_keys": [], "batch_size": 1 << 20, "max_concurrent_batches": 1}
    engine_kwargs = engine_kwargs | {"task_type": task}
    return vllm_stage_class()(model=model, task_type=task, engine_kwargs=engine_kwargs, **chosen | unused)


def with_vllms_batch_sizes(is_serving: bool) -> AbstractContextManager[Any]:
    """Have vLLM choose the batch sizes for this device that its own server or its LLM class would get.

    Ray does not tell it how it is used, which leaves every GPU with 128 requests and 2,048 tokens a step.
    """
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    create = AsyncEngineArgs.create_engine_config
    use = UsageContext.OPENAI_API_SERVER if is_serving else UsageContext.LLM_CLASS
    return mock.patch.object(AsyncEngineArgs, "create_engine_config", lambda self, *_: create(self, use))


def vllm_parts(stage: Any) -> tuple[Any, int]:
    """A started stage's vLLM engine, whose outputs hold what the stage drops, and its limit on requests."""
    return stage.llm.engine, stage.max_pending_requests


class Executor:
    """Runs datasets in one thread, and lets another end their tasks and actors."""

    _starting = threading.Lock()

    def __init__(self) -> None:
        self._running: Any = None
        self._is_stopped = False

    def blocks(self, dataset: Any) -> Iterator[Any]:
        """References to the dataset's blocks."""
        executor = dataset._create_executor()
        execute = executor.execute

        def start(*arguments: Any, **options: Any) -> Any:
            with self._starting, _without_native_messages():
                if self._is_stopped:
                    raise InterruptedError
                self._running = executor
                return execute(*arguments, **options)

        executor.execute = start
        dataset._create_executor = lambda: executor
        for bundle in dataset.iter_internal_ref_bundles():
            yield from bundle.block_refs

    def stop(self) -> None:
        with self._starting:
            self._is_stopped = True
        if self._running:
            self._running.shutdown(force=True)


def let_tasks_run_ahead(context: Any, blocks: int) -> None:
    """Ray Data stops a task that has two blocks waiting, and collects them only ten times a second."""
    context._max_num_blocks_in_streaming_gen_buffer = blocks


@contextmanager
def _without_native_messages() -> Iterator[None]:
    """Ray's core prints a needless error about each actor pool that Ray Data starts."""
    saved = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keep ray.init from starting the dashboard's process.

    With the dashboard and usage reports off, all it does is ask cloud metadata addresses where it runs.
    """
    from ray._private.node import Node

    with mock.patch.object(Node, "start_api_server"):
        yield


def is_late_start(error: BaseException) -> bool:
    """A new node gives up if its agents need more than 15 s to load, as on a busy machine. No setting changes that."""
    return "node timed out during startup" in str(error)


def end_half_started_node(error: BaseException) -> None:
    """ray.shutdown does not know of a node whose start raised `error`, and leaves its processes running."""
    from ray._private.node import Node

    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    if node := next((owner for owner in owners if isinstance(owner, Node)), None):
        node.kill_all_processes(check_alive=False, wait=True)


def own_raylets() -> set[psutil.Process]:
    """Those that this process has started."""
    everyone = psutil.process_iter(["name", "ppid"])
    return {each for each in everyone if each.info == {"name": "raylet", "ppid": os.getpid()}}


def starting_worker_flag(node_id: str) -> str:
    """What the command line of a node's worker holds, until the worker has joined and takes another title."""
    return f"--node-id={node_id}"


def without_worker_errors() -> AbstractContextManager[Any]:
    """Ray prints a paragraph for each lost worker, whatever log_to_driver says."""
    return mock.patch("ray._private.worker.print_to_stdstream", lambda *arguments, **options: None)


def head_has_autoscaler() -> bool:
    """Run this on the head node. Ray has no call that says whether a cluster can grow.

    A fixed cluster's monitor has no autoscaling config. KubeRay's autoscaler is a sidecar, and leaves no monitor here.
    """
    import ray

    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        is_monitor = any("/autoscaler/" in word and word.endswith("monitor.py") for word in words)
        if is_monitor and any(word.startswith("--gcs-address=") and word.endswith(f":{port}") for word in words):
            return any(word.startswith("--autoscaling-config") for word in words)
    return True


HEAD_NODE_RESOURCE = "node:__internal_head__"
# Its public name, in ray.serve.llm, cannot be imported without vLLM.
PREFIX_ROUTER = "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"


def codeflare() -> Any:
    """The package, imported without its change to the whole program's logging."""
    with mock.patch("logging.basicConfig"):
        return importlib.import_module("codeflare_sdk")


def route_requests(job_client: Any, send: Callable[[Callable[..., Any]], Any]) -> None:
    """Pass each HTTP request of a RayJobClient, as a call that takes the options of requests, through `send`."""
    own = job_client.rayJobClient._do_request
    job_client.rayJobClient._do_request = lambda *arguments, **options: send(partial(own, *arguments, **options))


def rayjob_manifest(**arguments: Any) -> dict[str, Any]:
    """What CodeFlare's RayJob would submit. It loads a kubeconfig even when it is given a client."""
    with mock.patch("kubernetes.config.load_kube_config"):
        return dict(codeflare().RayJob(**arguments)._build_rayjob_cr())
