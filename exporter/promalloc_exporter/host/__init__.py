"""Reading the host: its address, cgroup and processes."""
