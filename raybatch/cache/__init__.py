"""Answers kept across runs. keys.py says what an answer is filed under, and index_join.py finds it again."""
