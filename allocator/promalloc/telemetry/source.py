"""Defines the interface through which the service reads telemetry."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from promalloc.model.policy import Policy, SignalQuery
from promalloc.model.snapshot import Report, Signal, Snapshot

Clock = Callable[[], float]
OnPart = Callable[[Snapshot], None]


class SignalTrial(NamedTuple):
    """What the queries of a rules file give, before that file is in force."""

    signals: Mapping[str, Signal]
    problems: Mapping[str, str]  # for each query that fails, the reason


class TelemetryError(Exception):
    """Means that a read failed. The message names the cause and contains no secret."""


class Source(Protocol):
    """Provides snapshots of all nodes. One thread calls `read` repeatedly."""

    description: str  # for messages, such as "Prometheus at URL"
    pause: float  # seconds to wait before the next read
    signal_problems: Mapping[str, str]  # for each signal whose query fails, the reason

    def read(self, policy: Policy, on_part: OnPart | None = None) -> Snapshot:
        """Returns the newest known state of every target, or raises TelemetryError.

        A long read may first call `on_part` with partial snapshots. These may lack only targets that belong
        to nodes in the stored inventory.
        """

    def try_signals(self, queries: Mapping[str, SignalQuery], reports: Sequence[Report]) -> SignalTrial:
        """Runs these queries once, and changes nothing that `read` returns. Any thread may call this."""

    def start_over(self) -> None:
        """Discards everything read so far. It is called after the system clock has been changed."""
