"""One job description behind its three spellings: YAML keys, flags and Python keywords. Start at fields.py."""
