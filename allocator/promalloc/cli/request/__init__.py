"""Builds a request from flags, Slurm's options and a request file, and turns one back into flags."""
