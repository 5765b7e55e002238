from collections.abc import Callable, Mapping
from typing import Protocol

from promalloc.model.policy import Policy
from promalloc.model.snapshot import Snapshot

Clock = Callable[[], float]
OnPart = Callable[[Snapshot], None]


class TelemetryError(Exception):
    """Nothing could be learnt. The message names the cause and holds no secret."""


class Source(Protocol):
    description: str
    pause: float  # seconds until the next read is worth making
    signal_problems: Mapping[str, str]

    def read(self, policy: Policy, on_part: OnPart | None = None) -> Snapshot:
        """A long read may give `on_part` what it has so far, which lacks only targets of stored nodes."""

    def start_over(self) -> None:
        """Forgets all that was read, since the clock that dated it has been set."""
