"""The fields of a submission beyond those of its job."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from raybatch.datatypes import Fields
from raybatch.job.fields import FieldGroup, flag
from raybatch.sizing.options import QUANTITY, WorkerSpec

OneOrMore = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


class SubmitOptions(FieldGroup):
    """What is sent with a submission, and the resources of a script."""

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


class ClusterSpec(WorkerSpec):
    """The cluster that is made for one job in a Kubernetes namespace."""

    image: str = flag(..., "The image of the job's cluster, as from deploy/Containerfile.", min_length=1)
    secrets: OneOrMore = flag([], "A Secret whose keys become environment variables in every pod.")
    volumes: dict[str, str] = flag({}, 'Claims to mount in every pod, such as {"/data": "my-claim"}.')
    queue: str | None = flag(None, "The Kueue LocalQueue; by default the namespace's default one.")
    priority_class: str | None = flag(None, "The Kueue WorkloadPriorityClass.")
    pod_template: Path | Fields | None = flag(None, "A YAML file that is merged into every pod of the job's cluster.")
