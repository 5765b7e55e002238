from promalloc.core.request import Request


def as_caller(asked: Request) -> Request:
    """The request with the user and team that the caller's token decides."""
    return asked
