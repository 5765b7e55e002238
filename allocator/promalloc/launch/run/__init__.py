"""Runs a job on a lease's nodes for `promalloc run`.

A launcher splits the job into parts. The supervisor opens a link to each part's node, locally or by ssh, and
wrapper.sh runs the part there.
"""
