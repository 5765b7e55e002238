"""Cuts a view's list into pages, so that a large cluster is no more work for the browser."""

from collections.abc import Sequence
from math import ceil
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]


def one_page(items: Sequence[T], page: int, size: int) -> tuple[Sequence[T], Json]:
    """Returns a page's items, and its place. Pages count from 1, and one past the end gives the last."""
    pages = max(1, ceil(len(items) / size))
    page = min(page, pages)
    return items[(page - 1) * size : page * size], {"matching": len(items), "page": page, "pages": pages}


def without_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None and value is not False}
