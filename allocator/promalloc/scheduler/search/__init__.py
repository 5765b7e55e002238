"""Finds a node and GPUs for every member of a job, or shows that there are none."""
