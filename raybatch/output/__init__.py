"""The output: a numbered log of atomic parts, and the record of the run beside it."""
