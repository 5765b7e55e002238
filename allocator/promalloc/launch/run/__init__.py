"""Runs a job on a lease's nodes for `promalloc run`.

A launcher splits the job into tasks. The supervisor opens a link to each task's node, locally or by ssh, and
wrapper.sh runs the task there.
"""
