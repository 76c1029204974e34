"""Run each of these from the checkout, as in `python -m benchmarks.chaos`."""

from tests.support.environment import stay_local

stay_local()
