"""The fields of a submission beyond those of its job."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from raybatch.job.fields import Group, flag
from raybatch.records import Fields

QUANTITY = r"^\d+(\.\d+)?([KMGT]i?)?$"
OneOrMore = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


def lacks_a_unit(quantity: str) -> bool:
    """Nobody means so few bytes."""
    return not quantity[-1].isalpha() and float(quantity) < 1 << 20


class Options(Group):
    working_dir: Path | None = flag(None, "The folder that travels; by default that of the file given.")
    include: OneOrMore = flag([], "A pattern for files that travel in any case, such as '*.pt'.")
    exclude: OneOrMore = flag([], "A pattern for files that stay behind.")
    requirements: OneOrMore = flag([], "A package, or a requirements.txt, to install on the cluster.")
    env: OneOrMore = flag([], "The name of an environment variable to send.")
    max_resubmissions: int = flag(3, "How often to submit again after an eviction.", ge=0, le=100)
    args: list[str] = Field([])
    cpus: float | None = flag(None, "CPUs for a script.", ge=0)
    gpus: float | None = flag(None, "GPUs for a script.", ge=0)
    memory: str | None = flag(None, "Memory for a script, such as 16Gi.", pattern=QUANTITY)


class ClusterSpec(Group):
    image: str = flag(..., "The image of the job's cluster, as from deploy/Containerfile.", min_length=1)
    workers: int | None = flag(None, "Worker pods; by default one for each replica.", ge=1)
    worker_gpus: int | None = flag(None, "GPUs for each worker; by default those of one replica.", ge=0)
    worker_cpus: int = flag(4, "CPUs for each worker.", ge=1)
    worker_memory: str = flag("32Gi", "Memory for each worker.", pattern=QUANTITY)
    shared_memory: str = flag("8Gi", "The size of /dev/shm, taken from that memory.", pattern=QUANTITY)
    secrets: OneOrMore = flag([], "A Secret whose keys become environment variables in every pod.")
    volumes: dict[str, str] = flag({}, 'Claims to mount in every pod, such as {"/data": "my-claim"}.')
    queue: str | None = flag(None, "The Kueue LocalQueue; by default the namespace's default one.")
    priority_class: str | None = flag(None, "The Kueue WorkloadPriorityClass.")
    pod_template: Path | Fields | None = flag(None, "A YAML file that is merged into every pod of the job's cluster.")

    @field_validator("worker_memory", "shared_memory")
    @classmethod
    def _with_a_unit(cls, quantity: str) -> str:
        if lacks_a_unit(quantity):
            raise ValueError(f"it needs a unit, as in {quantity}Gi")
        return quantity
