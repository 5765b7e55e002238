"""Simulated nodes, for people with no GPU, and for tests and benchmarks."""
