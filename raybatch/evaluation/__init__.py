"""Scores a run against a reference, compares two runs, and renders a run's report."""
