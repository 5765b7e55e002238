"""The job database, which the job commands and the runner share."""
