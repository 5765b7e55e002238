"""The cards in a scrape of NVIDIA's dcgm-exporter."""

from collections import defaultdict

from promalloc.core.units import MIB
from promalloc.telemetry.others.cards import MOST_DEGREES, Card, Cards, Gauges, card, index_of, xid_faults
from promalloc.telemetry.scrape import MAX_TEXT, Labels, Scrape

_USED, _FREE, _RESERVED, _TOTAL = (f"DCGM_FI_DEV_FB_{each}" for each in ("USED", "FREE", "RESERVED", "TOTAL"))
_UTILIZATION = "DCGM_FI_DEV_GPU_UTIL"
_TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"
_LAST_XID = "DCGM_FI_DEV_XID_ERRORS"
_MIG_MODE = "DCGM_FI_DEV_MIG_MODE"
_FAULTS = {
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": "ecc_uncorrected",
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": "remap_failed",
}
_BELOW_BLANKS = 0x7FFFFFF0 - 1
METRICS = frozenset(
    {_USED, _FREE, _RESERVED, _TOTAL, _UTILIZATION, _TEMPERATURE, _LAST_XID, _MIG_MODE, *_FAULTS}
)


def read(scrape: Scrape) -> Cards:
    gauges: dict[str, Gauges] = defaultdict(Gauges)
    labelled: dict[str, list[Labels]] = defaultdict(list)
    for name in METRICS:
        for labels, value in scrape.others.get(name, ()):
            if 0 < len(uuid := labels.get("UUID", "")) <= MAX_TEXT:
                gauges[uuid].add(name, value)
                labelled[uuid].append(labels)
    cards = {
        uuid: _card(uuid, index, labelled[uuid], gauges[uuid])
        for uuid in gauges
        if (index := index_of({labels.get("gpu", "") for labels in labelled[uuid]})) is not None
    }
    return Cards(cards, whole=0 < len(cards) == len(gauges))


def _card(uuid: str, index: int, labelled: list[Labels], gauges: Gauges) -> Card:
    used, free, total = (gauges.size(name, MIB) for name in (_USED, _FREE, _TOTAL))
    if total is None and used is not None and free is not None:
        total = used + free + (gauges.size(_RESERVED, MIB) or 0)
    percent = gauges.one(_UTILIZATION, 100)
    faults = [reason for name, reason in _FAULTS.items() if any(gauges.every(name, _BELOW_BLANKS))]
    return card(
        uuid,
        index,
        max(labels.get("modelName", "") for labels in labelled),
        total=total,
        used=used,
        free=free,
        utilization=None if percent is None else percent / 100,
        temperature=gauges.one(_TEMPERATURE, MOST_DEGREES),
        faults=xid_faults(gauges.every(_LAST_XID, _BELOW_BLANKS)) + faults,
        # A slice's series carry its parent's UUID, and none of its own by which a job could use it.
        split=any("GPU_I_ID" in labels for labels in labelled) or any(gauges.every(_MIG_MODE, 1)),
    )
