"""A small client for the HTTP API. Requests and replies are the API's own JSON."""

from promalloc.client.api import Client
from promalloc.client.errors import Json, PromallocError, Refused, Unreachable
from promalloc.client.held_lease import HeldLease
from promalloc.client.transport import DEFAULT_URL

__all__ = ["DEFAULT_URL", "Client", "HeldLease", "Json", "PromallocError", "Refused", "Unreachable"]
