"""From rows to their results, as stages of Ray Data. Start at stages.py."""
