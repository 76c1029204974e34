"""Writes and reads a run's output: a numbered log of atomically written parts, with the run's records beside it."""
