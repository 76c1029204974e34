"""Hooks and predictors: loaded, hashed, sent to the workers, and run in a process of their own."""
