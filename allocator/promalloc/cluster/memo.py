"""Remembers the results of pure functions, without writing to the objects that they were computed from.

Many threads read one published state at once, so nothing may be cached on the state itself. Results are kept
here instead, for as long as their owner is alive. No lock is needed: each step is one dictionary operation,
and the worst that a race can do is to compute a result twice.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Generic, TypeVar, cast
from weakref import WeakKeyDictionary

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Memo(Generic[T]):
    """A bounded table of results for each owner, which must be immutable.

    A result is shared, so nobody may change it. It must not refer to its owner, or both would live for ever.
    """

    def __init__(self) -> None:
        self._tables: WeakKeyDictionary[Any, dict[Hashable, T]] = WeakKeyDictionary()

    def results_of(self, owner: object, max_size: int) -> dict[Hashable, T]:
        """Returns the owner's results, to read and add to. They start afresh once they exceed `max_size`."""
        results = self._tables.get(owner)
        if results is None or len(results) > max_size:
            results = self._tables[owner] = {}
        return results


def memoized(max_size: int = 1) -> Callable[[F], F]:
    """Memoizes a method of an immutable object by its positional arguments."""

    def decorate(method: F) -> F:
        memo = Memo[object]()

        @wraps(method)
        def remembering(owner: object, *arguments: Hashable) -> object:
            results = memo.results_of(owner, max_size)
            if (result := results.get(arguments)) is None:
                result = results[arguments] = method(owner, *arguments)
            return result

        return cast(F, remembering)

    return decorate


class lazy(Generic[T]):
    """A property that is computed once, for an object that one thread owns.

    Before Python 3.12, `functools.cached_property` has one lock for all instances, so that one caller's
    costly search would make every other search wait.
    """

    def __init__(self, method: Callable[[Any], T]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return cast(T, self)
        value = instance.__dict__[self._method.__name__] = self._method(instance)
        return value
