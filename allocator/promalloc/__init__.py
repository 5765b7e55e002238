"""Share a GPU cluster using only Prometheus. These names are the public Python API; the rest is private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from promalloc.client.api import Client
    from promalloc.client.errors import PromallocError, Refused, Unreachable
    from promalloc.client.held_lease import HeldLease
    from promalloc.runner.api import Jobs

__all__ = ["Client", "HeldLease", "Jobs", "PromallocError", "Refused", "Unreachable"]
_MODULES = {"Client": "client.api", "HeldLease": "client.held_lease", "Jobs": "runner.api"}


def __getattr__(name: str) -> object:
    """Imports a name when it is first used, so that a command loads only what it needs."""
    if name not in __all__:
        raise AttributeError(f"module 'promalloc' has no attribute {name!r}")
    return getattr(import_module(f"promalloc.{_MODULES.get(name, 'client.errors')}"), name)
