"""The model's replicas on Ray Serve."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from raybatch.datatypes import OnText, Request, Result, Row
from raybatch.engines.contract import Engine, EngineSpec
from raybatch.errors import JobFailed, Refused, RowError, describe, job_failure_in
from raybatch.pipeline.replica import Replica
from raybatch.private_apis import PREFIX_ROUTER
from raybatch.runtime import cluster, gpu_info, packages
from raybatch.runtime.console import notice, past_notices
from raybatch.runtime.credentials import Credentials

TextDelta = tuple[int, str, bool]  # what OnText takes
Outcome = Result | RowError | JobFailed  # errors travel as values, or Serve would log each with a traceback
_ACTOR_OPTIONS = ("num_cpus", "num_gpus", "resources", "accelerator_type", "runtime_env")


class ModelReplica:
    """One engine as a Serve replica. Positional arguments are only for Serve's router, which reads `prompt`."""

    def __init__(self, start_engine: Callable[[], Engine], credentials: Credentials) -> None:
        cluster.set_up_worker(credentials)
        self._replica = Replica(start_engine)
        self._replica.start()
        self.check_health()

    def check_health(self) -> None:
        if self._replica.fatal:
            raise self._replica.fatal

    async def answer(self, *routing: object, request: Request, on_text: OnText | None = None) -> Outcome:
        try:
            return await self._replica.ask(request, on_text)
        except (RowError, JobFailed) as error:
            return error

    async def stream(self, *routing: object, request: Request) -> AsyncIterator[TextDelta | Outcome]:
        """Yield an answer's text as it is generated, and then its outcome."""
        deltas: asyncio.Queue[TextDelta | None] = asyncio.Queue()
        answering = asyncio.ensure_future(self.answer(request=request, on_text=lambda *delta: deltas.put_nowait(delta)))
        answering.add_done_callback(lambda _: deltas.put_nowait(None))
        try:
            while delta := await deltas.get():
                yield delta
            yield answering.result()
        finally:
            answering.cancel()  # the client has gone

    async def slots(self) -> int | None:
        return getattr(await self._replica.engine(), "slots", None)

    async def notices(self) -> list[str]:
        return past_notices()

    async def gpus(self) -> list[Row]:
        found = await asyncio.to_thread(gpu_info.visible)
        return [{name: getattr(each, name) for name in ("name", "memory_bytes", "memory_used_bytes")} for each in found]


@contextmanager
def deployed(engine: EngineSpec, name: str, verbose: bool) -> Iterator[DeploymentHandle]:
    """Deploy the replicas, and yield their handle. They replace any that a killed server left under this name."""
    if "ray_remote_args_fn" in engine.actor_options:
        raise Refused("The server cannot honour pipeline parallelism or vLLM's Ray executor: a replica has one node.")
    if (
        ray.__version__.startswith("2.55.")
        and int(packages.installed_versions("protobuf")["protobuf"].partition(".")[0]) >= 7
    ):
        raise Refused("Ray Serve 2.55 does not work with protobuf 7. Install 'protobuf<7', or a later Ray.")
    routing = {}
    if engine.demand.replicas > 1:
        # By default it ignores load, and keeps every prompt for ever.
        tuning = {"imbalanced_threshold": 8, "do_eviction": True}
        routing["request_router_config"] = RequestRouterConfig(
            request_router_class=PREFIX_ROUTER, request_router_kwargs=tuning
        )
    logs = {"enable_access_log": False, "log_level": logging.INFO if verbose else logging.ERROR}
    deployment = serve.deployment(
        ModelReplica,
        num_replicas=engine.demand.replicas,
        ray_actor_options={key: value for key, value in engine.actor_options.items() if key in _ACTOR_OPTIONS},
        max_ongoing_requests=1 << 20,  # the server has limits of its own
        max_constructor_retry_count=1,  # a replica has tried three times by then
        graceful_shutdown_timeout_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        health_check_timeout_s=120,
        **routing,
    )
    serve.start(proxy_location="Disabled", logging_config=logs)
    if name in serve.status().applications:
        serve.delete(name)  # first, because those hold the GPUs
    try:
        try:
            application = deployment.bind(engine.start, Credentials())
            handle = serve.run(application, name=name, route_prefix=None, logging_config=logs)
        except RuntimeError as error:
            raise job_failure_in(str(error)) or JobFailed(f"The model did not start: {describe(error)}") from None
        for line in handle.notices.remote().result():  # nobody sees a replica's own log
            notice.warning("%s", line)
        yield handle
    finally:
        cluster.briefly(lambda: serve.delete(name))
