"""Defines the store's errors, and turns the database drivers' errors into them."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import exc


class StoreError(Exception):
    """The database cannot be used. Unless this is a CommitUnknown, nothing was written."""


class CommitUnknown(StoreError):
    """The commit was sent and not confirmed. The next write finds out from the revision."""


class HistoryLost(StoreError):
    """The changes since a revision are not all there: read `Transaction.current` instead."""


def reason(error: BaseException) -> str:
    """Returns the first line of an error's text. PostgreSQL's further lines may quote a whole row."""
    return " ".join(str(error).strip().partition("\n")[0].split())


@contextmanager
def as_store_error(*driver_errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except exc.DBAPIError as error:
        raise StoreError(reason(error.orig or error)) from None
    except exc.TimeoutError:
        raise StoreError("every connection to it is busy") from None
    except driver_errors as error:
        raise StoreError(reason(error)) from None
