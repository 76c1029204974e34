"""A whole job, from file to file: the plan, the read and the commit around the processor."""
