"""The way of a row from its input columns to its result columns."""
