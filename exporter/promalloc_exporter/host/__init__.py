"""Reads the host's address, cgroup limits and processes, and measures what the processes use."""
