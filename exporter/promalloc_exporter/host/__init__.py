"""Accesses the host apart from its GPUs: its address, files, cgroup limits, processes and their usage."""
