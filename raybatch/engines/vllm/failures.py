"""Why vLLM failed: the errors in its log, their remedies, and which of them the next start can avoid."""

import re
from pathlib import Path

_LESS_MEMORY = "Use a larger tensor_parallel_size, a larger GPU or a quantised model"
# What vLLM, torch or Triton says, and the same with its remedy.
_REMEDIES = {
    r"Free memory on device \S* ?\(([\d.]+)/([\d.]+) GiB\)": (
        r"Only \1 of the GPU's \2 GiB are free. End what else uses it, or lower gpu_memory_utilization."
    ),
    r"estimated maximum model length is (\d+)": (
        r"Beside the model, the memory holds a context of only \1 tokens. Set max_model_len in engine_kwargs to "
        r"at most that, or use a larger tensor_parallel_size."
    ),
    r"No available memory for the cache blocks": f"The model leaves no memory for its cache. {_LESS_MEMORY}.",
    r"CUDA out of memory|OutOfMemoryError": f"The GPU's memory ran out. {_LESS_MEMORY}, or lower max_num_seqs.",
    r"exceeds available Mamba cache blocks \((\d+)\)": (
        r"Beside the model, the memory holds the state of only \1 requests. Set max_num_seqs in engine_kwargs to "
        r"at most that."
    ),
    r"driver on your system is too old|driver version is insufficient|unsupported toolchain": (
        "The NVIDIA driver is too old for this build of vLLM. One for CUDA 13 needs driver 580 or later: update it."
    ),
    r"no kernel image is available": "The GPU is too old for this build of vLLM. Use a T4 or a newer one.",
    r"Bfloat16 is only supported on GPUs": "The GPU is too old for bfloat16. Set dtype to float16 in engine_kwargs.",
    r"Failed to find C compiler|Python\.h: No such file": (
        "Triton needs a C compiler and Python's headers. Install gcc and python3-dev, or use deploy/Containerfile."
    ),
    r"Could not find nvcc|nvcc: not found": (
        "A kernel of this model has to be compiled with nvcc. Install the CUDA toolkit, and set CUDA_HOME."
    ),
    r"cannot import name '(\w+)' from 'transformers": (
        r"This vLLM needs \1, which this transformers lacks. Install an older one: for vLLM 0.26, 'transformers<5.17'."
    ),
}
# A smaller batch may cure these. It cannot free memory that another process holds, so that error is not among them.
OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemoryError|No available memory for the cache blocks|estimated maximum model length"
    r"|exceeds available Mamba cache blocks"
)
BACKEND_REFUSED = re.compile(r"Selected backend \S+ is not valid")
# What vLLM's CPU build dies with when it spreads the prompt of a seeded request over two steps.
SPLIT_SEEDED_PROMPT = re.compile("CPU Generator does not use offset")


class Log:
    """Reads errors from the replica's log, where vLLM's own processes print why they died."""

    def __init__(self) -> None:
        files = (Path(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2))
        self._starts = {file: file.stat().st_size for file in files if file.is_file()}

    def errors(self) -> list[str]:
        """Return the errors that were logged since this reader was made."""
        found = []
        for path, start in self._starts.items():
            with path.open("rb") as file:
                file.seek(max(start, path.stat().st_size - 200_000))
                found += errors_in(file.read().decode(errors="replace"))
        return found


def errors_in(log: str) -> list[str]:
    """Return the lines of a log that name an exception, apart from those that only point at another."""
    found = re.findall(r"\b([\w.]*(?:Error|Exception): .+)", log)
    return [line for line in found if "root cause" not in line and "EngineDeadError" not in line]


def with_remedy(causes: list[str]) -> str:
    """Return a plain line with a remedy for the last cause that is known, or else the last cause itself."""
    for cause in reversed(causes):
        for sign, remedy in _REMEDIES.items():
            if found := re.search(sign, cause):
                return found.expand(remedy)
    return causes[-1]
