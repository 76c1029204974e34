"""From an input path to rows, each with a position that never changes."""
