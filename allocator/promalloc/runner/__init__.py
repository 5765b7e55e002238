"""Runs submitted jobs: one background process for each user and machine, and the calls that drive it.

The job commands and the runner share only a private folder. A command changes the job database, and wakes the
runner. The runner gets a lease for each task, starts it detached on its nodes, and records how it ended.
"""
