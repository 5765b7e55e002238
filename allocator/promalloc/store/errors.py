from collections.abc import Iterator
from contextlib import contextmanager
from sqlite3 import Error as SqliteError

from sqlalchemy.exc import DBAPIError


class StoreError(Exception):
    """The database cannot be used. Whatever was being written has been rolled back."""


@contextmanager
def as_store_error() -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise StoreError(str(error.orig)) from None
    except SqliteError as error:
        raise StoreError(str(error)) from None
