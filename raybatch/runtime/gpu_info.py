"""Lists this node's GPUs, and explains a failure on them. It asks nvidia-smi, since torch would take memory on each."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

_QUERY = "index,uuid,name,driver_version,compute_cap,memory.total,memory.used"
# For the CUDA that torch was built for: the oldest driver, and the oldest compute capability.
_OLDEST = {"12": (525, 7.0), "13": (580, 7.5)}


@dataclass(frozen=True)
class Gpu:
    """One GPU, as nvidia-smi reports it."""

    name: str
    driver: str
    capability: float
    memory_bytes: int
    memory_used_bytes: int

    def __str__(self) -> str:
        return f"{self.name} ({self.memory_bytes / 2**30:.0f} GiB, compute {self.capability}, driver {self.driver})"


def visible() -> list[Gpu]:
    """Return the GPUs that Ray has given to this process, or else all of the node's."""
    command = ["nvidia-smi", f"--query-gpu={_QUERY}", "--format=csv,noheader,nounits"]
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    found = []
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        for line in subprocess.run(command, capture_output=True, text=True, timeout=8).stdout.splitlines():
            index, uuid, name, driver, *numbers = (each.strip() for each in line.split(","))
            capability, total, used = (float(each) if each[:1].isdigit() else 0 for each in numbers)  # or "[N/A]"
            if not given or {index, uuid} & set(given.split(",")):
                found.append(Gpu(name, driver, capability, int(total) << 20, int(used) << 20))
    return found


def too_old_message(gpus: list[Gpu]) -> str | None:
    """Return a message if a GPU or its driver is too old for this build of torch.

    Call it only after a failure. With NVIDIA's compatibility package, an older driver may well work.
    """
    cuda = str(getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or "13").partition(".")[0]
    driver, capability = _OLDEST.get(cuda, _OLDEST["13"])
    for gpu in gpus:
        if 0 < gpu.capability < capability:
            return (
                f"The {gpu.name} is too old: it has compute capability {gpu.capability}, and this build for "
                f"CUDA {cuda} needs {capability}. Use a newer GPU, such as a T4, an L4 or an A100."
            )
        if (major := re.match(r"\d+", gpu.driver)) and int(major[0]) < driver:
            return (
                f"The NVIDIA driver is too old: it is {gpu.driver}, and this build for CUDA {cuda} needs {driver} or "
                "later. Update the driver, or install builds of torch and vLLM for an older CUDA."
            )
    return None
