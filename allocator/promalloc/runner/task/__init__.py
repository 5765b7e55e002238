"""Runs one task: it holds the lease, and starts and watches the parts on their nodes."""
