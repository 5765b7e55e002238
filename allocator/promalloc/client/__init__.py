"""A small client for the HTTP API. Requests and replies are the API's own JSON."""

from promalloc.client.allocators import DEFAULT_URL
from promalloc.client.api import Client
from promalloc.client.errors import Json, PromallocError, Refused, Unreachable
from promalloc.client.keeping import HeldLease

__all__ = ["DEFAULT_URL", "Client", "HeldLease", "Json", "PromallocError", "Refused", "Unreachable"]
