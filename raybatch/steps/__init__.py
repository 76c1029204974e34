"""A job of steps. Start at driver.py.

    input -> table 0 -> step 0 -> table 1 -> step 1 -> ... -> last table -> output

A table holds all the job's rows, in order, with the results so far. A step is an ordinary run on those that it asks.
"""
