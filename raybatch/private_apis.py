"""Every use of a name that Ray, vLLM or CodeFlare keeps private. A test fails when one of them moves."""

import copy
import importlib
import logging
import os
import pkgutil
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import psutil

from raybatch.datatypes import Fields


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute while the block runs."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _silenced(owner: object, name: str) -> AbstractContextManager[None]:
    """Make a function do nothing while the block runs."""
    return _replaced(owner, name, lambda *arguments, **options: None)


def vllm_actor_options(engine_kwargs: Fields, config: Fields) -> Fields:
    """Return the actor options that Ray Data LLM would give a replica. `config` has its config's fields.

    Its public builder would also fetch the model, and start a process for a usage report while the job waits.
    """
    from ray.llm._internal.batch.stages.vllm_engine_stage import vLLMEngineStage

    group = copy.deepcopy(config.get("placement_group_config"))  # which it changes
    described = {"engine_kwargs": dict(engine_kwargs), "placement_group_config": group}
    options = {name: config.get(name) for name in ("accelerator_type", "runtime_env")}
    return dict(vLLMEngineStage(fn_constructor_kwargs=described, map_batches_kwargs=options).map_batches_kwargs)


# vLLM documents these and promises none of them. Each with its module, or the several that it has had.
VLLM_NAMES = {
    "ChatCompletionRequest": ["entrypoints.openai.chat_completion.protocol"],
    "ChatParams": ["renderers"],
    "HfRenderer": ["renderers.hf"],
    "LoRARequest": ["lora.request"],
    "ParserManager": ["parser.parser_manager"],
    "ReasoningParserManager": ["reasoning"],
    "ToolParserManager": ["tool_parsers"],
    "compress_token_type_ids": ["entrypoints.pooling.scoring.utils", "entrypoints.pooling.score.utils"],
    "get_tokenizer": ["tokenizers"],
    "is_mistral_tokenizer": ["utils.mistral"],
    "resolve_chat_template": ["renderers.hf"],
}


@cache
def from_vllm(name: str) -> Any:
    """Import one of `VLLM_NAMES` from the module that has it in the installed vLLM."""
    *earlier, last = VLLM_NAMES[name]
    for module in earlier:
        with suppress(ModuleNotFoundError):
            return getattr(importlib.import_module(f"vllm.{module}"), name)
    return getattr(importlib.import_module(f"vllm.{last}"), name)


def vllm_token_types(kinds: list[int]) -> Fields:
    """Return the extra_kwargs of PoolingParams for these token types."""
    return {"compressed_token_type_ids": from_vllm("compress_token_type_ids")(kinds)}


VLLM_CORE_MODULE = "vllm.v1.engine.core"


def vllm_core_from(context: object, at_launch: Callable[[], object]) -> AbstractContextManager[None]:
    """Make vLLM start its core's process from the multiprocessing `context`.

    In an actor it would otherwise spawn that process, which then imports all of vLLM again.
    """
    utils = importlib.import_module("vllm.v1.engine.utils")
    original = utils.get_mp_context  # which also sets variables for the core's own children

    def launching() -> object:
        original()
        at_launch()
        return context

    return _replaced(utils, "get_mp_context", launching)


def vllm_look_for_a_template(source: str, engine_kwargs: Fields) -> None:
    """Resolve the chat template ahead of time.

    vLLM does this for its first chat, and keeps what it learns from a dozen requests to the hub.
    """
    tokenizer = SimpleNamespace(
        name_or_path=engine_kwargs.get("tokenizer") or source, get_chat_template=lambda *_, **__: ""
    )
    config = SimpleNamespace(**{"revision": None, "code_revision": None, "trust_remote_code": False} | engine_kwargs)
    from_vllm("resolve_chat_template")(tokenizer, None, None, model_config=config)


# From vLLM 0.28, this lets a worker load its weights with OMP_NUM_THREADS threads, and then go down to one.
VLLM_THREADS_ARE_FOR_LOADING = {"VLLM_OMP_NUM_THREADS_SET_BY_VLLM": "1"}


def vllm_metrics_for_ray() -> type:
    """Return vLLM's logger class that exports its metrics through Ray."""
    from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger

    return RayPrometheusStatLogger  # type: ignore[no-any-return]


_Throttle = Callable[[Sized], object]
# By the thread that iterates a dataset. Ray makes its callbacks itself, so they can be handed nothing.
_executors: WeakKeyDictionary[threading.Thread, Any] = WeakKeyDictionary()
_throttles: WeakKeyDictionary[threading.Thread, _Throttle] = WeakKeyDictionary()


class _ExecutionControl:
    """An execution callback of Ray Data, whose base class is private."""

    def before_execution_starts(self, executor: object) -> None:
        _executors[threading.current_thread()] = executor
        self._throttle = _throttles[threading.current_thread()]

    def on_execution_step(self, executor: Any) -> None:
        _, last_stage = executor._output_node
        self._throttle(last_stage.output_queue)

    def __getattr__(self, event: str) -> Callable[..., None]:
        return lambda *arguments, **options: None


def control_execution(context: Any, throttle: _Throttle) -> None:
    """Prepare the DataContext of a dataset that this thread will iterate, so that `stop_execution` can end it.

    `throttle` is called after each step of Ray Data's scheduler, and may block it. It gets the queue of the outputs
    that the thread has yet to take, on which Ray Data puts no limit of its own.
    """
    _throttles[threading.current_thread()] = throttle
    context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, _ExecutionControl]


def stop_execution(thread: threading.Thread) -> None:
    """Cancel the tasks of the dataset that a thread iterates. Closing its iterator would wait for their next block."""
    if executor := _executors.get(thread):
        executor.shutdown(force=True)
    if not thread.is_alive():  # these refer to the thread in turn, and so would keep it for ever
        _executors.pop(thread, None)
        _throttles.pop(thread, None)


def kv_put(key: str, value: bytes) -> None:
    """Store a value in the cluster's key-value store."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value)


def kv_take(prefix: str) -> Iterator[tuple[str, bytes]]:
    """Remove and yield the values whose keys begin with a prefix, in the order of their keys."""
    from ray.experimental import internal_kv

    for key in sorted(internal_kv._internal_kv_list(prefix)):
        value = internal_kv._internal_kv_get(key)
        internal_kv._internal_kv_del(key)
        yield key.decode(), value


def with_its_own_context(dataset: Any) -> Any:
    """Return a copy of a dataset that no longer shares its settings with those that it was made from."""
    return dataset.copy(dataset, _deep_copy=True)


def let_tasks_run_ahead(context: Any, blocks: int) -> None:
    """Let a task have this many blocks waiting.

    Ray Data stops a task that has two blocks waiting, and collects them only ten times a second.
    """
    context._max_num_blocks_in_streaming_gen_buffer = blocks


def without_memory_detector(context: Any) -> None:
    """Turn off Ray Data's detector of high memory use.

    Every 30 s it asks for a pool's dynamic options, and Ray Data LLM makes a placement group for each call.
    """
    config = context.issue_detectors_config = copy.copy(context.issue_detectors_config)
    config.detectors = [each for each in config.detectors if each.__name__ != "HighMemoryIssueDetector"]


def without_api_server() -> AbstractContextManager[None]:
    """Keep ray.init from starting the dashboard's process.

    With the dashboard and usage reports off, all it does is ask cloud metadata addresses where it runs.
    """
    from ray._private.node import Node

    return _silenced(Node, "start_api_server")


# Off, or far less often. Each of Ray's processes wakes for these, and on a few cores every waking stalls the engine.
QUIET_SETTINGS = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
}


@contextmanager
def without_reporting(keeps_logs: bool) -> Iterator[None]:
    """Make ray.init start no dashboard in this block, and nothing that only feeds one or an autoscaler."""
    from ray._private.node import Node

    start = Node.start_head_processes

    def start_quietly(node: Any) -> None:
        # As variables, since Ray does not start with a setting that it does not know.
        for name in QUIET_SETTINGS.keys() - os.environ.keys():
            os.environ[name] = QUIET_SETTINGS[name]
            stack.callback(os.environ.pop, name)
        node._ray_params.update(no_monitor=True, include_log_monitor=keeps_logs)
        start(node)

    with ExitStack() as stack, without_api_server(), _replaced(Node, "start_head_processes", start_quietly):
        yield


_LOOKS_FOR_A_NODE = 150
_SECONDS_BETWEEN_LOOKS = 0.02


def joining_promptly() -> AbstractContextManager[None]:
    """Make ray.init wait for its new node in short polls. By itself it looks only once a second."""
    from ray._private.node import Node

    start = Node.start_ray_processes

    def start_and_wait(node: Any) -> None:
        start(node)
        for _ in range(_LOOKS_FOR_A_NODE):  # a node that is later still is left to Ray
            if node.get_gcs_client().get_all_node_info():
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    return _replaced(Node, "start_ray_processes", start_and_wait)


class _Nobody:
    """An actor's handle whose calls go nowhere. Workers unpickle it."""

    def __getattr__(self, method: str) -> SimpleNamespace:
        if method.startswith("_"):
            raise AttributeError(method)
        return SimpleNamespace(remote=lambda *arguments, **options: None)


class _FixedCluster:
    """Ray Data's view of a cluster that has no autoscaler. Someone may still add a node by hand."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def get_total_resources(self) -> object:
        import ray.data

        return ray.data.ExecutionResources.from_resource_dict(ray.cluster_resources())

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *arguments, **options: None


_DATA = "ray.data._internal"
DATA_HELPERS: dict[tuple[str, str], object] = {
    (f"{_DATA}.stats", "get_or_create_stats_actor"): _Nobody,
    (f"{_DATA}.stats:_StatsManager", "gen_dataset_id_from_stats_actor"): lambda: uuid.uuid4().hex[:8],
    (f"{_DATA}.execution.streaming_executor", "create_cluster_autoscaler"): _FixedCluster,
}


@contextmanager
def without_data_helpers() -> Iterator[None]:
    """Keep Ray Data from starting its two helper actors, for the dashboard and for autoscaling."""
    with ExitStack() as stack:
        for (owner, name), stand_in in DATA_HELPERS.items():
            with suppress(ImportError, AttributeError):  # then another version of Ray only starts more slowly
                stack.enter_context(_replaced(pkgutil.resolve_name(owner), name, stand_in))
        yield


def is_late_start(error: BaseException) -> bool:
    """True if a new node gave up because its agents needed more than 15 s to load, as on a busy machine.

    No setting changes that limit.
    """
    return "node timed out during startup" in str(error)


def end_half_started_node(error: BaseException) -> None:
    """Kill the processes of the node whose start raised `error`. ray.shutdown does not know of them."""
    from ray._private.node import Node

    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    if node := next((owner for owner in owners if isinstance(owner, Node)), None):
        node.kill_all_processes(check_alive=False, wait=True)


def own_raylets() -> set[psutil.Process]:
    """Return the raylets that this process has started."""
    everyone = psutil.process_iter(["name", "ppid"])
    return {each for each in everyone if each.info == {"name": "raylet", "ppid": os.getpid()}}


# In a worker's environment. Its command line is no mark: it takes another title before it has joined.
RAYLET_PID_VARIABLE = "RAY_RAYLET_PID"


def without_worker_errors() -> AbstractContextManager[None]:
    """Silence the paragraph that Ray prints for each lost worker, whatever log_to_driver says."""
    return _silenced(importlib.import_module("ray._private.worker"), "print_to_stdstream")


def head_has_autoscaler() -> bool:
    """True if the cluster has an autoscaler. Run this on the head node: Ray has no call that tells.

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


def head_may_get_nodes() -> bool:
    """True if nodes may still join, from KubeRay or an autoscaler. Run this on the head node."""
    return "KUBERAY_GEN_RAY_START_CMD" in os.environ or head_has_autoscaler()


def node_groups() -> list[dict[str, float]]:
    """The resources of each kind of node that the autoscaler may add. Its first version does not tell."""
    import ray.util.client
    from ray._private.state import state

    config = None if ray.util.client.ray.is_connected() else state.get_cluster_config()
    return [dict(group.resources) for group in config.node_group_configs if group.max_count] if config else []


HEAD_NODE_RESOURCE = "node:__internal_head__"
# Its public name, in ray.serve.llm, cannot be imported without vLLM.
PREFIX_ROUTER = "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"


@cache
def codeflare() -> ModuleType:
    """Import the CodeFlare SDK without its change to the whole program's logging."""
    logging.root.addHandler(placeholder := logging.NullHandler())  # with which basicConfig does nothing
    try:
        return importlib.import_module("codeflare_sdk")
    finally:
        logging.root.removeHandler(placeholder)


def route_requests(job_client: Any, send: Callable[[Callable[..., Any]], Any]) -> None:
    """Pass each HTTP request of a RayJobClient, as a call that takes the options of requests, through `send`."""
    original = job_client.rayJobClient._do_request
    job_client.rayJobClient._do_request = lambda *arguments, **options: send(partial(original, *arguments, **options))


def upload_archive(job_client: Any, path: str) -> str:
    """Upload an archive, and return its address on the cluster.

    Given the path as a working_dir, Ray 2.55 would go round the dashboard.
    """
    return str(job_client.rayJobClient._upload_package_if_needed(path, include_gitignore=False, is_file=True))


def rayjob_manifest(cluster: Fields, accelerators: Fields, api_client: object, **arguments: object) -> Fields:
    """Return the manifest that CodeFlare's RayJob would submit.

    This keeps it from loading a kubeconfig, which it does even when it is given a client.
    """
    sdk = codeflare()
    client_patch: AbstractContextManager[None] = nullcontext()
    if "ManagedClusterConfig" in vars(sdk):  # before 0.40, which also has one client for the whole process
        config = sdk.ManagedClusterConfig(worker_accelerators=accelerators, **cluster)
        client_patch = _replaced(
            importlib.import_module("codeflare_sdk.common.kubernetes_cluster.auth"), "api_client", api_client
        )
    else:
        config = sdk.ClusterConfiguration(
            name=arguments["job_name"], worker_extended_resource_requests=accelerators, **cluster
        )
        arguments["api_client"] = api_client
    with client_patch, _silenced(importlib.import_module("kubernetes.config"), "load_kube_config"):
        return dict(sdk.RayJob(cluster_config=config, **arguments)._build_rayjob_cr())
