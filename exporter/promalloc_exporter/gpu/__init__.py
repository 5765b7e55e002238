"""Reads NVIDIA GPUs through NVML, NVIDIA's management library, and tracks their faults.

`driver` polls each GPU with `device`, and returns the values defined in `model`. `health` turns those into
faults, which `state_file` saves.
"""
