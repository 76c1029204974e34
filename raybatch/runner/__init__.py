"""A run, from its input files to its committed output. Start at scheduler.py, which run.py and driver.py set up."""
