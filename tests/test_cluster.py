"""A Ray of several nodes with logical GPUs, on this machine."""

import dataclasses
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import pytest
import ray
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import ClusterConfig

import raybatch
from raybatch.datatypes import Answer, Result
from raybatch.engines import vllm
from raybatch.engines.choose import check_room, choose
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import GpuDemand
from raybatch.pipeline.batch import pack
from raybatch.pipeline.replica import GpuLocation
from raybatch.runner.batch_stream import header_of
from raybatch.runner.pool import ReplicaPool
from raybatch.runner.reading import with_header
from raybatch.runtime import cluster
from tests.support.helpers import (
    BASE_MODEL,
    HANG_SECONDS,
    by_id,
    numbered,
    read_rows,
    rows_done,
    settings_of,
    wait_for,
    write_jsonl,
)
from tests.support.stand_in import JOB, StandIn, standing_in

pytestmark = pytest.mark.slow


def headed(**options):
    return cluster.starting(Cluster, initialize_head=True, head_node_args={"include_dashboard": False} | options)


@pytest.fixture(scope="class")
def nodes():
    """A head that runs no work, as on KubeRay, and two workers with three GPUs each."""
    started = headed(num_cpus=0)
    for _ in range(2):
        cluster.starting(started.add_node, num_cpus=2, num_gpus=3)
    ray.init(address=started.address, log_to_driver=False)
    yield started
    ray.shutdown()
    started.shutdown()


def placed(replicas, **engine_kwargs):
    return vllm.replica_spec(settings_of(BASE_MODEL, concurrency=replicas), engine_kwargs)


class TestFixedSize:
    def test_n_replicas_at_tensor_parallel_t_reserve_n_times_t_gpus_each_on_one_node(
        self, nodes, tmp_path, monkeypatch
    ):
        class Reporter(StandIn):
            """Takes vLLM's place in the replicas that Ray Data LLM has laid out."""

            async def answer(self, request, on_text=None):
                await super().answer(request)
                context = ray.get_runtime_context()
                gpus = context.get_accelerator_ids()["GPU"]
                return Result([Answer(f"{context.get_node_id()} {len(gpus)} {os.getpid()}", "stop")], 1, 1)

        spec = dataclasses.replace(placed(2, tensor_parallel_size=2), start=partial(Reporter, 1, seconds=0.5))
        monkeypatch.setattr("raybatch.runner.pool.choose", lambda *_: spec)
        with ThreadPoolExecutor() as pool:
            job = pool.submit(raybatch.run, numbered(tmp_path / "in.jsonl", 32), tmp_path / "out", **JOB)
            wait_for(lambda: ray.available_resources().get("GPU") == 6 - 2 * 2)
            job.result()
        replicas = [text.split() for text in {row["response"] for row in read_rows(tmp_path / "out")}]
        assert [gpus for _, gpus, _ in replicas] == ["2", "2"] and len({node for node, _, _ in replicas}) == 2
        wait_for(lambda: ray.available_resources().get("GPU") == 6)

    def test_replicas_of_a_predictor_share_a_gpu(self, nodes, tmp_path):
        class Reporter:
            def __init__(self, path):
                pass

            def predict(self, rows):
                return [ray.get_runtime_context().get_assigned_resources()["GPU"]] * len(rows)

        source = numbered(tmp_path / "in.jsonl", 2)
        raybatch.run(source, tmp_path / "out", model=source, predictor=Reporter, concurrency=2, gpus_per_replica=0.25)
        assert [row["label"] for row in read_rows(tmp_path / "out")] == ["0.25"] * 2
        wait_for(lambda: ray.available_resources().get("GPU") == 6)

    @pytest.mark.parametrize(("extra", "strategy"), [("distributed_executor_backend", "STRICT_PACK"), (None, "PACK")])
    def test_with_rays_executor_only_a_pipeline_may_span_nodes(self, nodes, extra, strategy):
        spec = placed(1, tensor_parallel_size=2, **{extra: "ray"} if extra else {"pipeline_parallel_size": 2})
        group = spec.actor_options["ray_remote_args_fn"]()["scheduling_strategy"].placement_group
        assert group.wait(HANG_SECONDS)
        table = ray.util.placement_group_table(group)
        ray.util.remove_placement_group(group)
        assert (table["strategy"], len(table["bundles"])) == (strategy, spec.demand.gpus_each)
        assert len(Counter(table["bundles_to_node_id"].values())) == (1 if extra else 2)

    @pytest.mark.parametrize(
        ("replicas", "size", "message"),
        [(4, 4, r"needs 16 GPU\(s\), 4 replica\(s\) x 4 each, and the cluster has 6"), (3, 2, "at most 3 on a node")],
    )
    def test_more_than_the_cluster_has_is_refused_at_once(self, nodes, replicas, size, message):
        with pytest.raises(raybatch.Refused, match=message):
            check_room(placed(replicas, tensor_parallel_size=size).demand)

    def test_a_pipeline_leaves_no_placement_group_and_its_nodes_each_get_the_model(self, nodes, tmp_path, monkeypatch):
        def fetch():
            (tmp_path / f"node-{ray.get_runtime_context().get_node_id()}").touch()
            return "the same path"

        def start():
            assert cluster.same_on_own_nodes(fetch) == "the same path"
            return StandIn(seconds=0.3, capacity=1)

        spec = dataclasses.replace(placed(1, tensor_parallel_size=2, pipeline_parallel_size=2), start=start)
        for module in ("runner.pool", "pipeline.processor"):
            monkeypatch.setattr(f"raybatch.{module}.choose", lambda *_: spec)
        detector = ray.data.DataContext.get_current().issue_detectors_config.high_memory_detector_config
        monkeypatch.setattr(detector, "detection_time_interval_s", 0.1)  # so a second stands for five minutes
        before, source = set(ray.util.placement_group_table()), numbered(tmp_path / "in.jsonl", 8)
        raybatch.run(source, tmp_path / "out", **JOB)
        assert len(raybatch.build_processor(**JOB)(ray.data.from_items(read_rows(source))).take_all()) == 8

        def states():
            return [each["state"] for key, each in ray.util.placement_group_table().items() if key not in before]

        wait_for(lambda: set(states()) == {"REMOVED"})
        assert len(states()) == 2 and len(list(tmp_path.glob("node-*"))) == 2

    @pytest.mark.parametrize(
        ("how", "replicas", "gpus", "fail_at"),
        [("run", 1, 3, 0), ("run", 2, 3, 0), ("processor", 2, 3, 0), ("run", 6, 1, 2), ("session", 1, 1, 2)],
        ids=["the only replica", "one of two", "in a processor", "one GPU, in mid-run", "a session's, in mid-run"],
    )
    def test_a_bad_node_or_gpu_does_not_end_a_job_that_has_another(
        self, nodes, tmp_path, monkeypatch, how, replicas, gpus, fail_at
    ):
        def start():
            here = repr(GpuLocation.here())
            with suppress(FileExistsError):
                os.symlink(here, tmp_path / "bad")  # the first place to be tried
            if os.readlink(tmp_path / "bad") == here:
                return StandIn(fail_at=fail_at, journal=tmp_path / "journal")
            wait_for(lambda: (tmp_path / "journal").exists() and (tmp_path / "journal").read_text().count("start") >= 3)
            return StandIn()

        for module in ("runner.pool", "pipeline.processor"):
            monkeypatch.setattr(
                f"raybatch.{module}.choose", lambda *_, **__: EngineSpec("stand-in", start, GpuDemand(replicas, gpus))
            )
        wait_for(lambda: ray.available_resources().get("GPU") == 6)
        source, job = numbered(tmp_path / "in.jsonl", 200), JOB | {"concurrency": replicas}
        if how == "run":
            raybatch.run(source, tmp_path / "out", **job)
            rows = read_rows(tmp_path / "out")
        elif how == "session":
            with raybatch.session(**job) as session:
                rows = session.apply(read_rows(source))
        else:
            rows = raybatch.build_processor(**job)(ray.data.from_items(read_rows(source))).take_all()
        assert sorted(by_id(rows)) == list(range(200)) and not any(row["error"] for row in rows)
        assert (tmp_path / "journal").read_text().count("start") == 3
        wait_for(lambda: ray.available_resources().get("GPU") == 6)

    def test_a_job_grows_as_gpus_come_and_gives_idle_ones_back_at_its_end(self, nodes, tmp_path, monkeypatch):
        def starts():
            return journal.read_text().count("start") if journal.exists() else 0

        journal, first, last = tmp_path / "journal", tmp_path / "first", tmp_path / "last"
        held = {f"q{index}": str(last if index == 0 else first) for index in range(200)}
        spec = EngineSpec("stand-in", partial(StandIn, 2, 0.02, held, journal), GpuDemand(1, 3))
        monkeypatch.setattr("raybatch.runner.pool.choose", lambda *_: spec)
        wait_for(lambda: ray.available_resources().get("GPU") == 6)
        other_job = ray.util.placement_group([{"GPU": 3}])
        assert other_job.wait(HANG_SECONDS)
        source = write_jsonl(tmp_path / "in.jsonl", ({"id": index, "text": text} for index, text in enumerate(held)))
        with ThreadPoolExecutor() as pool:
            job = pool.submit(raybatch.run, source, tmp_path / "out", max_concurrency=3, **JOB)
            try:
                wait_for(lambda: starts() == 1)
                ray.util.remove_placement_group(other_job)
                wait_for(lambda: starts() == 2)
                first.touch()
                wait_for(lambda: ray.available_resources().get("GPU") == 3)
            finally:
                first.touch()
                last.touch()
            [attempt] = job.result().attempts
        rows = by_id(read_rows(tmp_path / "out"))
        assert len({row["response"].split("|")[1] for row in rows.values()}) == 2 and 3 < attempt["billed_units"] < 6
        assert sorted(set(lines := journal.read_text().splitlines()) - {"start"}) == sorted(held)
        assert len(lines) - starts() == len(rows) == 200

    def test_a_bad_gpu_leaves_its_nodes_other_gpus_in_use_and_the_next_job_keeps_off_it(self, nodes, monkeypatch):
        monkeypatch.setattr("raybatch.runner.pool.choose", lambda _: EngineSpec("stand-in", StandIn, GpuDemand(1, 1)))
        with closing(ReplicaPool()) as pool:
            pool.engine_for(settings=None)
            [actor] = pool.actors(1)
            for node in nodes.worker_nodes:
                actor = pool.replace_failed_engine(actor, GpuLocation(node.node_id, ("0",)))
            wait_for(lambda: ray.available_resources().get("GPU") == 6 - 3)
            assert pool.has_room() and pool.actors(1) == [actor]
        wait_for(lambda: ray.available_resources().get("GPU") == 6)

    def test_a_batch_on_another_node_is_not_copied_to_the_driver(self, nodes):
        block = ray.remote(lambda: with_header(pack(b"x" * (1 << 20)), -3, [4, 5])).remote()
        ray.wait([block], fetch_local=False)
        rank, positions = header_of(block)
        holders = ray.experimental.get_object_locations([block])[block]["node_ids"]
        assert (rank, positions.tolist()) == (-3, [4, 5]) and ray.get_runtime_context().get_node_id() not in holders

    @pytest.mark.release
    def test_a_processor_grows_while_batches_wait(self, nodes, tmp_path, monkeypatch):
        def start():
            (tmp_path / ("second" if (tmp_path / "journal").exists() else "first")).touch()
            return StandIn(held={"q": str(tmp_path / "second")}, journal=tmp_path / "journal")

        monkeypatch.setattr(
            "raybatch.pipeline.processor.choose", lambda *_: EngineSpec("stand-in", start, GpuDemand(1, 3))
        )
        processor = raybatch.build_processor(max_concurrency=4, batch_size=2, **JOB)
        rows = processor(ray.data.from_items([{"text": "q"}] * 400)).take_all()
        assert len(rows) == 400 and len({row["response"].split("|")[1] for row in rows}) == 2

    def test_an_engine_that_starts_nowhere_ends_the_job(self, nodes, tmp_path, monkeypatch):
        spec = EngineSpec("stand-in", partial(StandIn, fail_at=0), GpuDemand(2, 3))
        monkeypatch.setattr("raybatch.runner.pool.choose", lambda *_: spec)
        with pytest.raises(raybatch.JobFailed, match="failed to start, after 3 tries"):
            raybatch.run(numbered(tmp_path / "in.jsonl", 9), tmp_path / "out", concurrency=2, **JOB)

    def test_a_lost_worker_and_a_lost_node_need_no_rerun_and_repeat_little(self, nodes, tmp_path):
        output, journal = tmp_path / "out", tmp_path / "journal"
        with standing_in(seconds=0.1, capacity=2, journal=journal), ThreadPoolExecutor() as pool:
            source = numbered(tmp_path / "in.jsonl", 600)
            job = pool.submit(raybatch.run, source, output, concurrency=3, part_rows=20, **JOB)
            wait_for(lambda: rows_done(output) >= 60)
            os.kill(int(read_rows(output)[0]["response"].split("|")[1]), signal.SIGKILL)
            wait_for(lambda: rows_done(output) >= 200)
            nodes.remove_node(next(iter(nodes.worker_nodes)), allow_graceful=False)
            assert len(job.result().attempts) == 1
        assert sorted(by_id(read_rows(output))) == list(range(600))
        lines = journal.read_text().splitlines()
        # Rows that were answered and not yet delivered are done again, more of them on a busy machine.
        assert lines.count("start") > 3 and len(lines) < 720


def test_on_a_cluster_that_can_grow_a_job_waits_for_gpus_and_says_so(caplog, monkeypatch):
    def gpus_of(**fields):
        return choose(settings_of(BASE_MODEL, **fields)).demand.gpus_each

    # As on KubeRay, whose autoscaler runs in a container of its own.
    head = headed(no_monitor=True)
    ray.init(address=head.address, log_to_driver=False)
    try:
        check_room(GpuDemand(2, 2))
        assert "needs 4 GPU(s)" in caplog.text and "Waiting for the autoscaler" in caplog.text
        assert (gpus_of(), gpus_of(gpus_per_replica=0), gpus_of(engine_kwargs={"device": "cpu"})) == (1, 0, 0)
        for resources in ({"CPU": 4, "GPU": 1}, {"CPU": 4}):  # as the second version of the autoscaler reports them
            config = ClusterConfig(node_group_configs=[{"resources": resources, "max_count": 2}])
            GcsClient(head.address).report_cluster_config(config.SerializeToString())
            assert gpus_of() == resources.get("GPU", 0)
    finally:
        ray.shutdown()
        head.shutdown()
