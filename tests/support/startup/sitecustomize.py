"""Runs first in each process that the tests start. Collecting garbage would take a quarter of its imports' time."""

import gc

gc.set_threshold(200_000)
