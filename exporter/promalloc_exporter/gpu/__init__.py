"""Reading NVIDIA GPUs through NVML, and remembering their faults."""
