"""Reading NVIDIA cards through NVML, and remembering their faults."""
