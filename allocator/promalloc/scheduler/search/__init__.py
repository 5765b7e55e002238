"""Finds a node and cards for every member of a job, or shows that there are none."""
