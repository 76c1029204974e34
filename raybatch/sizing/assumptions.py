"""The options of `raybatch plan` beyond the fields of its job."""

from raybatch.job.fields import flag
from raybatch.sizing.worker_spec import WorkerSpec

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
