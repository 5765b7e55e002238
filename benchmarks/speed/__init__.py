"""Times promalloc beside Kubernetes and Nomad, and as its fleet grows and fills."""
