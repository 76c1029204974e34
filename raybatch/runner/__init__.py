"""A run, from its input files to its committed output. Start at scheduler.py, which attempt_loop.py runs."""
