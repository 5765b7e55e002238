"""What a GPU exporter forgets of one machine's cards, though it holds until the machine reboots."""

from msgspec.structs import replace

from promalloc.core.hardware import GpuSpec
from promalloc.core.snapshot import GpuSample
from promalloc.core.units import MIB
from promalloc.telemetry.others.cards import Card, Cards

_ROUNDING = 4 * MIB


class CardHistory:
    def __init__(self) -> None:
        self._specs: dict[str, tuple[GpuSpec, float]] = {}  # each with when it was last shown
        self._faults: dict[str, dict[str, float]] = {}

    def complete(self, cards: Cards, taken_at: float, up_since: float) -> list[Card]:
        """The cards shown and those that vanished, each with every fault since the boot."""
        indices = {card.spec.index for card in cards.by_uuid.values()}
        vanished = {
            uuid: (spec, shown_at)
            for uuid, (spec, shown_at) in self._specs.items()
            if uuid not in cards.by_uuid and spec.index not in indices and shown_at > up_since
        }
        self._specs = vanished | {
            uuid: (self._steady(card.spec), taken_at) for uuid, card in cards.by_uuid.items()
        }
        completed = []
        for uuid, (spec, _) in self._specs.items():
            sample = GpuSample() if uuid in vanished else cards.by_uuid[uuid].sample
            completed.append(Card(spec, self._with_faults(uuid, sample, taken_at, up_since)))
        return completed

    def _steady(self, spec: GpuSpec) -> GpuSpec:
        """Used and free are each rounded to MiB. A sum that wobbles would rewrite the inventory."""
        old, _ = self._specs.get(spec.uuid, (spec, 0))
        if old is not spec and old.usable and spec.usable and abs(old.usable - spec.usable) <= _ROUNDING:
            return replace(spec, memory=old.memory, usable=old.usable)
        return spec

    def _with_faults(self, uuid: str, sample: GpuSample, taken_at: float, up_since: float) -> GpuSample:
        """DCGM shows only the last Xid, and a hardware Xid is often followed by an application's."""
        faults = {reason: at for reason, at in self._faults.pop(uuid, {}).items() if at > up_since}
        faults |= dict.fromkeys(sample.faults, taken_at)
        if not faults:
            return sample
        self._faults[uuid] = faults
        return replace(sample, healthy=False, faults=tuple(sorted(faults)))
