"""Fails when one of the private names in raybatch/private_apis.py moves."""

import inspect
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import RAYLET_EXECUTABLE
from ray._private.worker import listen_error_messages
from ray.data._internal.execution.operators.task_pool_map_operator import TaskPoolMapOperator
from ray.data.llm import vLLMEngineProcessorConfig
from ray.job_submission import JobSubmissionClient
from ray.llm._internal.batch.processor.vllm_engine_proc import build_vllm_engine_processor

from raybatch import private_apis
from raybatch.datatypes import without_nulls
from raybatch.pipeline.batch import pack
from raybatch.runner.batch_stream import BatchStream, task_options
from raybatch.runner.reading import with_header
from raybatch.runtime import cluster
from tests.support.helpers import BASE_MODEL, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


def test_ray_data_llms_stage_places_a_replica_as_its_public_builder_would():
    assert without_nulls(private_apis.vllm_actor_options({}, {})) == {"num_gpus": 1}
    group = {"bundle_per_worker": {"GPU": 1, "CPU": 2}}
    config = vLLMEngineProcessorConfig(model_source=BASE_MODEL, accelerator_type="A100", placement_group_config=group)
    engine_kwargs = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    options = private_apis.vllm_actor_options(engine_kwargs, dict(config))
    assert without_nulls(options) == {"num_gpus": 2, "num_cpus": 4, "accelerator_type": "A100"}
    assert "vLLMEngineStage(" in inspect.getsource(build_vllm_engine_processor)


def test_an_execution_can_be_stopped_from_another_thread(tmp_path):
    def sleep(row):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # with which Ray cancels, and which `&` turns off
        try:
            (tmp_path / "started").touch()
            while True:
                time.sleep(0.05)
        finally:
            (tmp_path / "ended").touch()

    dataset = ray.data.range(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(private_apis.control_execution, dataset.context, len).result()
        thread = pool.submit(threading.current_thread).result()
        waiting = pool.submit(lambda: list(dataset.map(sleep).iter_internal_ref_bundles()))
        wait_for((tmp_path / "started").exists)
        private_apis.stop_execution(thread)
        wait_for(lambda: waiting.done() and (tmp_path / "ended").exists())


def stream_of_300(folder):
    """A stream whose reader leaves a file in the folder for each batch that it makes."""

    def batches(block):
        for rank in range(300):
            (folder / str(rank)).touch()
            yield with_header(pack(None), rank, [rank])

    return BatchStream([None], lambda dataset: dataset.map_batches(batches, **task_options(1, is_local=True)))


def test_readers_stay_only_a_few_batches_ahead_of_a_consumer_that_is_slow(tmp_path):
    stream = stream_of_300(tmp_path)
    try:
        for taken in range(300):
            assert wait_for(lambda: stream.next_ready(1)).positions.tolist() == [taken]
            assert len(list(tmp_path.iterdir())) < taken + 100
            if taken == 0:  # in which time an execution that nothing holds back would have made them all
                assert len(ray.data.range(100, override_num_blocks=100).map(lambda row: row).take_all()) == 100
        wait_for(lambda: stream.is_finished)
    finally:
        stream.stop(is_complete=False)


def test_readers_wait_for_a_driver_that_is_slow_to_fetch_their_batches(tmp_path, monkeypatch):
    may_fetch = threading.Event()
    monkeypatch.setattr("raybatch.runner.batch_stream.header_of", lambda block: may_fetch.wait() and None)
    stream = stream_of_300(tmp_path)
    try:
        wait_for((tmp_path / "0").exists)
        # In this time, an execution that nothing holds back would make them all.
        assert len(ray.data.range(100, override_num_blocks=100).map(lambda row: row).take_all()) == 100
        assert len(list(tmp_path.iterdir())) < 300
    finally:
        may_fetch.set()
        stream.stop(is_complete=False)


def test_values_in_the_key_value_store_are_taken_once_and_in_order():
    for key in ("own/2", "own/1", "other/1"):
        private_apis.kv_put(key, key.encode())
    assert list(private_apis.kv_take("own/")) == [("own/1", b"own/1"), ("own/2", b"own/2")]
    assert not list(private_apis.kv_take("own/")) and len(list(private_apis.kv_take("other/"))) == 1


def test_a_task_may_have_more_than_two_blocks_waiting():
    context = SimpleNamespace()
    private_apis.let_tasks_run_ahead(context, 7)
    [changed] = vars(context)
    assert f"2 * self.data_context.{changed}" in inspect.getsource(TaskPoolMapOperator)


def test_the_prefix_router_takes_its_settings_and_reads_a_prompt():
    router = pkgutil.resolve_name(private_apis.PREFIX_ROUTER)
    assert {"imbalanced_threshold", "do_eviction"} <= inspect.signature(router.initialize_state).parameters.keys()
    assert "arg.prompt" in inspect.getsource(router)


def test_the_parts_of_codeflare_that_are_used():
    from codeflare_sdk import RayJob, RayJobClient

    assert "self.rayJobClient = " in inspect.getsource(RayJobClient) and callable(RayJob._build_rayjob_cr)
    assert "**kwargs" in inspect.getsource(JobSubmissionClient._do_request)
    assert "is_file" in inspect.signature(JobSubmissionClient._upload_package_if_needed).parameters


def test_the_dashboards_process_is_started_by_the_method_that_is_replaced():
    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)


def test_a_start_looks_for_its_node_after_the_method_that_is_replaced():
    assert ".get_node(" in inspect.getsource(Node.__init__).partition("self.start_ray_processes()")[2]


def test_a_start_goes_on_as_soon_as_its_node_has_joined_and_leaves_a_late_one_to_ray(monkeypatch):
    monkeypatch.setattr(Node, "start_ray_processes", lambda node: None)
    monkeypatch.setattr(private_apis, "_LOOKS_FOR_A_NODE", 4)
    for answers, unread in [([{}, {}, {"id": "node"}, {}], 1), ([{}] * 6, 2)]:
        client = SimpleNamespace(get_all_node_info=partial(answers.pop, 0))
        with private_apis.joining_promptly():
            Node.start_ray_processes(SimpleNamespace(get_gcs_client=lambda client=client: client))
        assert len(answers) == unread


def test_the_helpers_and_settings_that_a_private_ray_goes_without():
    for owner, name in private_apis.DATA_HELPERS:
        assert f"{name}(" in inspect.getsource(inspect.getmodule(pkgutil.resolve_name(owner)))
    assert {"no_monitor", "include_log_monitor"} <= inspect.signature(RayParams).parameters.keys()
    raylet = Path(RAYLET_EXECUTABLE).read_bytes()
    assert all(name.encode() in raylet for name in private_apis.QUIET_SETTINGS)


def test_worker_errors_are_printed_by_the_function_that_is_replaced():
    assert "print_to_stdstream(" in inspect.getsource(listen_error_messages)


def test_a_local_ray_is_known_to_be_of_fixed_size():
    assert private_apis.HEAD_NODE_RESOURCE in ray.cluster_resources()
    assert not cluster.can_grow()


def test_a_run_on_a_fixed_node_that_it_did_not_start_makes_no_helper_actors():
    code = """
import ray.data
from raybatch.runtime import cluster
from ray.data._internal import stats
with cluster.connected(verbose=False):
    print(stats.get_or_create_stats_actor.__name__, ray.data.range(3).count())
"""
    variables = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split() == ["_Nobody", "3"]
