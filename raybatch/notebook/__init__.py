"""For notebooks: a table in and a table out, and a model that stays loaded between calls."""
