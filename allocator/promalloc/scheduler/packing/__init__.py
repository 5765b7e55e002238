"""Implements the `pack` strategy: it learns what is asked for, and grants what will be missed least."""
