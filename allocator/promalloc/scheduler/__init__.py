"""Decides where jobs go, as pure functions of their arguments, with no I/O, clock or threads.

`place` is the entry point. It resolves a request under the rules, filters the nodes, scores those that are
left, and searches for a place for every member. `queue` adds quotas, holds and the order of waiting jobs.
"""
