"""The cards in a scrape of nvidia_gpu_exporter, which wraps nvidia-smi."""

from collections import defaultdict

from promalloc.telemetry.connection import number
from promalloc.telemetry.others.cards import (
    MOST_DEGREES,
    Card,
    Cards,
    Gauges,
    card,
    index_of,
    with_prefix,
    xid_faults,
)
from promalloc.telemetry.scrape import MAX_TEXT, Labels, Scrape, process_count

_INFO = "nvidia_smi_gpu_info"
_INDEX = "nvidia_smi_index"  # older versions have no such label on the info
_USED, _FREE, _TOTAL = (f"nvidia_smi_memory_{each}_bytes" for each in ("used", "free", "total"))
_UTILIZATION = "nvidia_smi_utilization_gpu_ratio"
_TEMPERATURE = "nvidia_smi_temperature_gpu"
_PROCESSES = "nvidia_smi_compute_apps"
_MIG_MODE = "nvidia_smi_mig_mode_current"
_XID_COUNT = "nvidia_smi_xid_errors_total"
_FAULTS = {
    "nvidia_smi_ecc_errors_uncorrected_volatile_total": "ecc_uncorrected",
    "nvidia_smi_remapped_rows_failure": "remap_failed",
    "nvidia_smi_gpu_recovery_action": "needs_reset",
}
_WHEN_COLLECTED = {"nvidia_smi_command_exit_code": 0, "nvidia_smi_last_collect_success": 1}
_FAILURES = "nvidia_smi_failed_scrapes_total"  # all that an old version serves while nvidia-smi fails
_MOST_COUNT = 1e9
_BY_CARD = {_INDEX, _USED, _FREE, _TOTAL, _UTILIZATION, _TEMPERATURE, _PROCESSES, _MIG_MODE, *_FAULTS}
METRICS = frozenset({_INFO, _XID_COUNT, _FAILURES, *_WHEN_COLLECTED, *_BY_CARD})


def read(scrape: Scrape) -> Cards:
    gauges: dict[str, Gauges] = defaultdict(Gauges)
    for name in _BY_CARD:
        for labels, value in scrape.others.get(name, ()):
            gauges[labels.get("uuid", "")].add(name, value)
    for labels, count in scrape.others.get(_XID_COUNT, ()):
        if count > 0:
            gauges[labels.get("uuid", "")].add(_XID_COUNT, number(labels.get("xid", "")))
    infos: dict[str, list[Labels]] = defaultdict(list)
    for labels, value in scrape.others.get(_INFO, ()):
        if value == 1 and 0 < len(uuid := labels.get("uuid", "")) <= MAX_TEXT:
            infos[uuid].append(labels)
    cards = {}
    for uuid, labelled in infos.items():
        indices = {labels["index"] for labels in labelled if labels.get("index")}
        index = index_of(indices or {f"{each:g}" for each in gauges[uuid].every(_INDEX, _MOST_COUNT)})
        if index is not None:
            cards[with_prefix(uuid)] = _card(with_prefix(uuid), index, labelled[0], gauges[uuid])
    collected = all(
        value == good for name, good in _WHEN_COLLECTED.items() for _, value in scrape.others.get(name, ())
    )
    return Cards(cards, whole=collected and 0 < len(cards) == len(infos))


def _card(uuid: str, index: int, info: Labels, gauges: Gauges) -> Card:
    processes, capability = gauges.one(_PROCESSES, _MOST_COUNT), number(info.get("compute_cap", ""))
    faults = [reason for name, reason in _FAULTS.items() if any(gauges.every(name, _MOST_COUNT))]
    return card(
        uuid,
        index,
        info.get("name", ""),
        total=gauges.size(_TOTAL),
        used=gauges.size(_USED),
        free=gauges.size(_FREE),
        utilization=gauges.one(_UTILIZATION, 1),
        temperature=gauges.one(_TEMPERATURE, MOST_DEGREES),
        faults=xid_faults(gauges.every(_XID_COUNT, _MOST_COUNT)) + faults,
        split=any(gauges.every(_MIG_MODE, 1)),
        processes=process_count(processes),
        compute_capability=capability if 0 < capability < 100 else None,
    )
