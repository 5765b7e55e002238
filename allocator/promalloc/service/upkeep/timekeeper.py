"""Watches the system clock, and follows a change to it only once that has lasted.

Until then the allocator goes by its own steady clock, so a short jump changes nothing. When it does follow,
the leases' times and the usage count move with the clock, in one transaction.
"""

import logging
from collections.abc import Callable
from functools import partial
from math import inf

from promalloc.model.clock_steps import CLOCK_SKEW, ClockStep, after_step, without_future_times
from promalloc.model.lease import Lease
from promalloc.model.policy import MAX_STALE_AFTER
from promalloc.model.units import format_duration
from promalloc.service.clock import SteadyClock
from promalloc.service.ledger import Ledger
from promalloc.service.state import State
from promalloc.service.upkeep.meter import METER_INTERVAL, Redated, count_across_step
from promalloc.service.writer import Write
from promalloc.store import usage

log = logging.getLogger(__name__)
TOLERANCE = 5.0  # a smaller difference is made up gradually, with no warning
CONFIRM_AFTER = 60.0
WARN_FOR = 600.0
_LONG_ABSENCE = 600.0
# A running allocator counts usage every METER_INTERVAL, so one whose clock is ahead shows within this time.
_REPAIR_AFTER = METER_INTERVAL + 15
_LEAP_DOUBTED_FOR = 86_400.0
_ADVICE = "check the time service (NTP) of the allocator's machine"


class Timekeeper:
    """Notices changes to the system clock, and moves the allocator's clock and stored times with them.

    Call `check` often, and `follow` when `step_is_due`, from one thread.
    """

    def __init__(self, ledger: Ledger, clock: SteadyClock) -> None:
        self._ledger, self._clock = ledger, clock
        self._started_at, self._suspended = clock(), clock.time_suspended()
        self._warning: tuple[str, float] = "", -inf  # with the time until which it is shown
        self._jump: tuple[float, float] | None = None  # its size, and since when it has lasted
        self._leap_doubted_until = self._started_at + _LEAP_DOUBTED_FOR
        self._has_stepped = False
        with ledger.store.reading() as connection:
            self._last_run = usage.counted_until(connection)  # 0 in a new database
            ending_later = list(usage.ended_after(connection, self._started_at + CLOCK_SKEW))
        # A long outage cannot be told from a clock that is ahead, which NTP would soon correct.
        absence = self._started_at - self._last_run if self._last_run else 0
        ledger.clock_in_doubt = absence > _LONG_ABSENCE
        ledger.doubted_leap = max(0, absence)
        self._repair: tuple[float, float] | None = None  # when to look again, and the usage count's time
        leases = (*ledger.state.allocations.leases.values(), *ending_later)
        if absence < -CLOCK_SKEW or any(without_future_times(each, clock()) is not each for each in leases):
            self._repair = self._started_at + _REPAIR_AFTER, self._last_run
            self._warn(
                "the lease database holds times in the future, so this machine's clock is behind, or a clock "
                "was ahead earlier; unless the clock is corrected now, they will be set to the present: "
                + _ADVICE
            )

    @property
    def warning(self) -> str | None:
        text, until = self._warning
        return text if self._clock() < until else None

    @property
    def step_is_due(self) -> bool:
        """Whether a jump has lasted, or corrects a clock that the database shows to have been wrong."""
        if self._jump is None:
            return False
        seconds, since = self._jump
        absence = self._started_at - self._last_run
        is_correction = not _is_short(absence) and _is_short(absence + seconds) and not self._has_stepped
        return is_correction or self._clock() >= since + CONFIRM_AFTER

    def check(self) -> None:
        """Compares the two clocks, and repairs the database's future times once that is due."""
        ledger, now = self._ledger, self._clock()
        self._notice_jump(now)
        suspended, self._suspended = self._suspended, self._clock.time_suspended()
        if self._suspended - suspended > TOLERANCE:
            self._warn(
                f"the allocator's machine was suspended for {_duration(self._suspended - suspended)}, and "
                "leases get time to renew: turn off automatic suspend there"
            )
        if now > self._leap_doubted_until:
            ledger.doubted_leap = 0
        if not self._jump:
            ledger.clock_in_doubt &= now < self._started_at + CONFIRM_AFTER
            if self._repair and now >= self._repair[0]:
                self._repair_future_times(last_count=self._repair[1])

    def follow(self) -> None:
        """Sets the allocator's clock to the system's. Nothing may be reading telemetry meanwhile."""
        seconds = self._clock.difference()
        if self._jump is None or abs(seconds - self._jump[0]) > TOLERANCE:
            return

        def command(write: Write) -> None:
            step = self._step(seconds, usage.counted_until(write.transaction.connection))
            _redate(write, step, partial(_after_step, write.state, step))
            write.ends_batch = True  # a later command would write times by the old clock
            write.after_commit.append(partial(self._set_clock, seconds, step))

        self._ledger.write(command)

    def _set_clock(self, seconds: float, step: ClockStep) -> None:
        ledger = self._ledger
        self._clock.step(seconds)
        ledger.clock_in_doubt, ledger.clock_has_jumped = False, False
        ledger.doubted_leap = max(0, ledger.doubted_leap + seconds)
        ledger.start_over()
        self._jump, self._repair, self._has_stepped = None, None, True
        self._started_at, self._leap_doubted_until = (
            step.moved(self._started_at),
            step.after + _LEAP_DOUBTED_FOR,
        )
        self._warn(
            f"the system clock was set {_ahead_or_back(seconds)}, and the allocator has followed it; leases "
            f"keep the time that they had left. If the time is wrong now, {_ADVICE}"
        )

    def _notice_jump(self, now: float) -> None:
        difference = self._clock.difference()
        if abs(difference) <= TOLERANCE:
            self._clock.slew(difference)
            if self._jump:
                self._warn(
                    f"the system clock jumped {_ahead_or_back(self._jump[0])} and was right again after "
                    f"{_duration(now - self._jump[1])}; the allocator ignored it: {_ADVICE}"
                )
            self._jump = None
        elif self._jump is None or abs(difference - self._jump[0]) > TOLERANCE:
            self._jump = difference, now
            self._warn(
                f"the system clock has jumped {_ahead_or_back(difference)}; the allocator keeps its own "
                f"time, and will follow if the change lasts {_duration(CONFIRM_AFTER)}: {_ADVICE}",
                lasting=True,
            )
        self._ledger.clock_has_jumped = self._jump is not None

    def _step(self, seconds: float, counted_until: float) -> ClockStep:
        """Works out which of the stored times were written by the clock that is now being corrected."""
        before = self._clock()
        after, true_start = before + seconds, self._started_at + seconds
        if abs(counted_until - after) < abs(counted_until - before) and counted_until != self._last_run:
            # Another allocator has followed already, or was right all along.
            return ClockStep(before, after, max(self._started_at, before - abs(seconds) / 2))
        fits_last_run = true_start >= self._last_run - CLOCK_SKEW
        started_wrong = seconds < 0 or self._started_at < self._last_run - CLOCK_SKEW
        if fits_last_run and started_wrong and not self._has_stepped:
            return ClockStep(before, after, self._started_at)
        return ClockStep(before, after)

    def _repair_future_times(self, last_count: float) -> None:
        def command(write: Write) -> tuple[float, float, bool]:
            now, counted_until = self._clock(), usage.counted_until(write.transaction.connection)
            is_contested = counted_until != last_count and counted_until > now + CLOCK_SKEW
            if not is_contested:
                # By the clock that was ahead, the count has been standing still since about this start.
                step = ClockStep(counted_until + CLOCK_SKEW + now - self._started_at, now)
                _redate(write, step, lambda lease: without_future_times(lease, now))
            return now, counted_until, is_contested

        now, counted_until, is_contested = self._ledger.write(command)
        self._repair = (now + _REPAIR_AFTER, counted_until) if is_contested else None
        if is_contested:
            self._warn(
                "another allocator on this database has a clock that is ahead of this one's, and may end "
                "leases early: check the time service (NTP) of both machines"
            )
        else:
            self._warn(f"the lease database held times in the future, now set to the present: {_ADVICE}")

    def _warn(self, text: str, lasting: bool = False) -> None:
        if f"clock: {text}" != self.warning:
            log.warning("Clock: %s", text)
        self._warning = f"clock: {text}", inf if lasting else self._clock() + WARN_FOR


def _after_step(state: State, step: ClockStep, lease: Lease) -> Lease:
    """Returns the lease with its times moved by the step.

    A lease that has ended and settled is history, and changes only if its end alone was misdated.
    """
    is_history = not lease.live and state.lease(lease.id) is None
    if is_history and step.applies_to(lease.granted_at):
        return lease
    return without_future_times(after_step(lease, step), step.after)


def _redate(write: Write, step: ClockStep, change: Callable[[Lease], Lease]) -> None:
    """Stores each lease as `change` returns it, and makes the usage count agree."""
    transaction = write.transaction
    counted_until = usage.counted_until(transaction.connection)
    since = min(counted_until, step.before, step.after) - MAX_STALE_AFTER
    leases = [Redated(lease, change(lease)) for lease in transaction.current(ended_after=since).leases]
    write.change(*(new for old, new in leases if new != old))
    count_across_step(transaction, leases, step)


def _is_short(absence: float) -> bool:
    return -CLOCK_SKEW <= absence <= _LONG_ABSENCE


def _duration(seconds: float) -> str:
    return format_duration(round(seconds))


def _ahead_or_back(seconds: float) -> str:
    return f"{_duration(abs(seconds))} {'ahead' if seconds > 0 else 'back'}"
