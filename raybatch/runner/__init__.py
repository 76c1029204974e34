"""A whole job, from file to file: the plan, the reader and the commit around the pipeline. Start at run.py."""
