"""Starts jobs on a lease. Each launcher module turns a lease into commands, and `run` executes them."""
