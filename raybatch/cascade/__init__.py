"""The statistics of `agreement`: a cheap proxy labels the rows that it is sure of, and the model labels the others.

Nothing here uses Ray or a store. runner/cascade_run.py asks the model and keeps the records.
"""
