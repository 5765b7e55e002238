import flask

from promalloc.web.connections import ConnectionReaper


def hang_up():
    """Closes the server's connections from inside a request, so that its reply never arrives."""
    ConnectionReaper(int(flask.request.environ["SERVER_PORT"]), limit=0).close_all()
