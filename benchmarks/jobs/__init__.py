"""Times the starting of real processes by promalloc's runner, Slurm, HyperQueue and xargs."""
