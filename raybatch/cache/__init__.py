"""Answers kept across runs. keys.py says what an answer is filed under, and search.py finds it again."""
