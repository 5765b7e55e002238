"""Decisions as pure functions of their arguments: no I/O, clock or threads."""
