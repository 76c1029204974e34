"""The options that size a job's workers, and the hardware and speed that `raybatch plan` assumes."""

from pydantic import field_validator

from raybatch.job.fields import FieldGroup, flag

QUANTITY = r"^\d+(\.\d+)?([KMGT]i?)?$"


def lacks_a_unit(quantity: str) -> bool:
    """Return whether a size is a bare number of bytes that is too small for anyone to mean it."""
    return not quantity[-1].isalpha() and 0 < float(quantity) < 1 << 20


def bytes_in(quantity: str) -> int:
    """Return the bytes in a size such as 16Gi."""
    number, unit = quantity.rstrip("KMGTi"), quantity.lstrip("0123456789.")
    return int(float(number) * (1024 if unit.endswith("i") else 1000) ** " KMGT".index(unit[:1]))


class WorkerSpec(FieldGroup):
    """The size of the workers of a job's own cluster, which `plan`, `check` and `submit` all take."""

    workers: int | None = flag(None, "Worker pods; by default one for each replica.", ge=1)
    worker_gpus: int | None = flag(None, "GPUs for each worker; by default those of one replica.", ge=0)
    worker_cpus: int = flag(4, "CPUs for each worker. Unless given, they are raised to what it needs.", ge=1)
    worker_memory: str = flag(
        "32Gi", "Memory for each worker. Unless given, it is raised to what it needs.", pattern=QUANTITY
    )
    worker_disk: str | None = flag(
        None, "Ephemeral storage for each worker, or 0 to request none; by default what it needs.", pattern=QUANTITY
    )
    shared_memory: str = flag("8Gi", "The size of /dev/shm, taken from a worker's memory.", pattern=QUANTITY)

    @field_validator("worker_memory", "worker_disk", "shared_memory")
    @classmethod
    def _with_a_unit(cls, quantity: str | None) -> str | None:
        if quantity and lacks_a_unit(quantity):
            raise ValueError(f"it needs a unit, as in {quantity}Gi")
        return quantity

    @field_validator("worker_memory", "shared_memory")
    @classmethod
    def _not_zero(cls, quantity: str) -> str:
        if not bytes_in(quantity):
            raise ValueError("it must be more than 0")
        return quantity


# In GiB, as the driver reports them.
GPU_MEMORY = {
    "T4": 15, "L4": 22, "A10": 22, "A10G": 22, "V100": 16, "L40S": 44, "A100-40": 40, "A100": 79, "H100": 79,
    "H200": 139, "B200": 178,
}  # fmt: skip


class Assumptions(WorkerSpec):
    """The hardware and the speed that `raybatch plan` assumes."""

    gpu: str | None = flag(None, f"The GPU to size for: {', '.join(GPU_MEMORY)}, or its memory in GiB.")
    cluster_gpus: int | None = flag(None, "The cluster's GPUs; by default the cluster is asked.", ge=0)
    tokens_per_second: float | None = flag(None, "Prompt and completion tokens, of one replica.", gt=0)
    like: str | None = flag(None, "The output of an earlier run, for its speed and its answers' length.")
