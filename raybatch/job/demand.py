"""The GPUs that a job needs: one answer for the engines, for `raybatch plan`, and for the size of a cluster."""

from dataclasses import dataclass

from raybatch.job.engine_options import parallel_sizes
from raybatch.job.fields import Job
from raybatch.records import Fields


@dataclass(frozen=True)
class Demand:
    replicas: int
    gpus_each: float
    nodes_each: int = 1  # over which a replica's GPUs may spread

    @property
    def billed_units(self) -> float:
        """What a price for an hour applies to: the GPUs or, where there are none, the replicas."""
        return self.replicas * (self.gpus_each or 1)


def demand_of(job: Job, engine_kwargs: Fields, has_gpus: bool) -> Demand:
    """`engine_kwargs` are those that the engine takes. Without `has_gpus`, a job that names no share runs on CPUs."""
    if job.gpus_per_replica is not None:
        return Demand(job.concurrency, job.gpus_per_replica)
    if job.endpoint or not has_gpus:
        return Demand(job.concurrency, 0)
    tensor, pipeline = (1, 1) if job.predictor else parallel_sizes(engine_kwargs)
    return Demand(job.concurrency, tensor * pipeline, pipeline)
