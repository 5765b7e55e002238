"""Serves a Flask app on a socket: llhttp parses, and each connection has a thread of its own.

A request is read, decided and answered in one thread, which is quicker than a hand-over from an event loop
to a pool, and a stalled client or a long poll holds up only itself.
"""

from promalloc.http_server.acceptor import serving

__all__ = ["serving"]
