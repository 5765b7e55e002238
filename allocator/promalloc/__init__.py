"""Share a GPU cluster using only Prometheus. These names are the public Python API; the rest is private."""

from promalloc.client import Client, HeldLease, PromallocError, Refused, Unreachable

__all__ = ["Client", "HeldLease", "PromallocError", "Refused", "Unreachable"]
