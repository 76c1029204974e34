"""Estimates what a job will need and cost, without loading its weights."""
