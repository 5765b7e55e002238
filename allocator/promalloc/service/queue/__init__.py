"""Starts waiting jobs, and tells callers where theirs stand."""
