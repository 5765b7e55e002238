"""A dictionary that is cheap to copy, for state that is copied at every write."""

from collections.abc import Iterator, KeysView, Mapping, Set, ValuesView
from typing import TypeVar

V = TypeVar("V")
_MAX_RECENT = 128


class LayeredDict(Mapping[str, V]):
    """Keeps its latest changes apart from the rest, which never changes and which all copies share.

    Unlike `collections.ChainMap`, it iterates almost as fast as a dict.
    """

    def __init__(self, shared: dict[str, V] | None = None, recent: dict[str, V] | None = None) -> None:
        self._shared, self._recent = {} if shared is None else shared, recent or {}

    def copy(self) -> "LayeredDict[V]":
        return LayeredDict(self._shared, self._recent.copy())

    def without(self, keys: Set[str]) -> "LayeredDict[V]":
        return LayeredDict({key: value for key, value in self._merged().items() if key not in keys})

    def changes_since(self, other: "LayeredDict[V]") -> list[tuple[V | None, V | None]]:
        """Returns the other's value and this one's, for each key where they are not the same object."""
        if self._shared is other._shared:
            keys = self._recent.keys() | other._recent.keys()
            return [(old, new) for key in keys if (old := other.get(key)) is not (new := self.get(key))]
        theirs = other._merged()
        changed = [
            (old, new) for key, new in self._merged().items() if (old := theirs.pop(key, None)) is not new
        ]
        return [*changed, *((old, None) for old in theirs.values())]

    def __setitem__(self, key: str, value: V) -> None:
        self._recent[key] = value
        if len(self._recent) > max(_MAX_RECENT, len(self._shared) // _MAX_RECENT):
            self._shared, self._recent = self._merged(), {}

    def __getitem__(self, key: str) -> V:
        return self._recent[key] if key in self._recent else self._shared[key]

    def get(self, key: str) -> V | None:  # type: ignore[override]
        return self._recent[key] if key in self._recent else self._shared.get(key)

    def __contains__(self, key: object) -> bool:
        return key in self._recent or key in self._shared

    def __len__(self) -> int:
        return len(self._shared) + sum(key not in self._shared for key in self._recent)

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged())

    def keys(self) -> KeysView[str]:
        return self._merged().keys()

    def values(self) -> ValuesView[V]:
        return self._merged().values()

    def _merged(self) -> dict[str, V]:
        return self._shared | self._recent
