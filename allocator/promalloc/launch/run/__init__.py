"""Runs a job on a lease's nodes, for `run`, `shell` and the runner.

A launcher splits the job into parts, and wrapper.sh runs each part on its node, locally or by ssh. For `run`
and `shell`, the supervisor keeps a link to each wrapper. The runner starts the wrappers detached instead.
"""
