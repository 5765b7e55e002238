"""Replays a list of jobs through the allocator's own queue and rules, on a virtual clock."""
