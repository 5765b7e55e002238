"""Serves a Flask app on a socket."""

import logging
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from flask import Flask
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.server import create_server
from waitress.task import ErrorTask

from promalloc.web.failures import too_large
from promalloc.web.problems import MEDIA_TYPE, Problem


@contextmanager
def serving(app: Flask, listener: socket.socket, tls: ssl.SSLContext | None = None) -> Iterator[None]:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a burst of requests is nothing to warn of
    sockets: dict[Any, Any] = {}
    server: Any = create_server(
        app,
        map=sockets,
        sockets=[listener],
        threads=8,
        connection_limit=900,  # under the usual limit of 1,024 open files
        asyncore_use_poll=True,
        max_request_body_size=8 * 1024 * 1024,  # below this a body is read, so its sender sees the 413
        max_request_header_size=32 * 1024,
        ident="promalloc",
    )
    server.channel_class = _Channel
    thread = threading.Thread(target=server.run, name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.task_dispatcher.shutdown(timeout=3)
        server.trigger.pull_trigger(lambda: wasyncore.close_all(sockets))
        thread.join(3)


class _ProblemTask(ErrorTask):
    """Answers what never reaches Flask, such as broken HTTP, with problem JSON too."""

    def execute(self) -> None:
        error = self.request.error  # type: ignore[attr-defined]
        problem = {413: too_large(), 500: Problem("internal_error", "The allocator failed.")}.get(error.code)
        problem = problem or Problem("invalid_request", f"The HTTP request was refused: {error.reason}.")
        body = msgspec.json.encode(problem.body)
        self.status = f"{problem.body['status']} {problem.body['title']}"
        self.response_headers = [("Content-Type", MEDIA_TYPE), ("Connection", "close")]
        self.close_on_finish = True
        self.content_length = len(body)
        self.write(body)


class _Channel(HTTPChannel):
    error_task_class = _ProblemTask
