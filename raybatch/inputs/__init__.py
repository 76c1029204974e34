"""Finds and reads a job's input, as rows that each have a position that never changes."""
