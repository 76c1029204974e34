"""The fields of a submission beyond those of its job."""

from pathlib import Path

from pydantic import Field

from raybatch.job.fields import Group

QUANTITY = r"^\d+(\.\d+)?([KMGT]i?)?$"


class Options(Group):
    working_dir: Path | None = Field(None, description="The folder that travels; by default that of the file given.")
    include: list[str] = Field([], description="A pattern for files that travel in any case, such as '*.pt'.")
    exclude: list[str] = Field([], description="A pattern for files that stay behind.")
    requirements: list[str] = Field([], description="A package, or a requirements.txt, to install on the cluster.")
    env: list[str] = Field([], description="The name of an environment variable to send.")
    max_resubmissions: int = Field(3, ge=0, le=100, description="How often to submit again after an eviction.")
    args: list[str] = Field([])
    cpus: float | None = Field(None, ge=0, description="CPUs for a script.")
    gpus: float | None = Field(None, ge=0, description="GPUs for a script.")
    memory: str | None = Field(None, pattern=QUANTITY, description="Memory for a script, such as 16Gi.")


class ClusterSpec(Group):
    image: str = Field(min_length=1, description="The image of the job's cluster, as from deploy/Containerfile.")
    workers: int | None = Field(None, ge=1, description="Worker pods; by default one for each replica.")
    worker_gpus: int | None = Field(None, ge=0, description="GPUs for each worker; by default those of one replica.")
    worker_cpus: int = Field(4, ge=1, description="CPUs for each worker.")
    worker_memory: str = Field("32Gi", pattern=QUANTITY, description="Memory for each worker.")
    shared_memory: str = Field("8Gi", pattern=QUANTITY, description="The size of /dev/shm, taken from that memory.")
    secrets: list[str] = Field([], description="A Secret whose keys become environment variables in every pod.")
    volumes: dict[str, str] = Field({}, description='Claims to mount in every pod, such as {"/data": "my-claim"}.')
    queue: str | None = Field(None, description="The Kueue LocalQueue.")
    priority_class: str | None = Field(None, description="The Kueue WorkloadPriorityClass.")
