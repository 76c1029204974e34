"""A verdict on a run: its score against a reference, and how it differs from another."""
