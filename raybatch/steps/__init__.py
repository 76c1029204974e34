"""A job of steps. Start at driver.py, and then read program.py.

    input --> segment 0 --> journal --> segment 1 --> journal --> last segment --> output

Consecutive steps that need at most one local model are a segment, which is one run of a built-in program. Every
segment reads the job's input, and takes the answers of the earlier segments from the journal. Most jobs have one.
"""
