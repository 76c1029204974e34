"""What `raybatch plan` takes beyond the fields of its job."""

from pydantic import Field

from raybatch.job.fields import Group

# In GiB, as the driver reports them.
GPU_MEMORY = {
    "T4": 15, "L4": 22, "A10": 22, "A10G": 22, "V100": 16, "L40S": 44, "A100-40": 40, "A100": 79, "H100": 79,
    "H200": 139, "B200": 178,
}  # fmt: skip


class Assumptions(Group):
    gpu: str | None = Field(None, description=f"The GPU to size for: {', '.join(GPU_MEMORY)}, or its memory in GiB.")
    cluster_gpus: int | None = Field(None, ge=0, description="The cluster's GPUs; by default the cluster is asked.")
    tokens_per_second: float | None = Field(None, gt=0, description="Prompt and completion tokens, of one replica.")
    like: str | None = Field(None, description="The output of an earlier run, for its speed and its answers' length.")
