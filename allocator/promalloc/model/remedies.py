"""Says how to mend a node or a GPU, in the same words for `promalloc doctor` and for the status page."""

import shlex
from collections.abc import Collection

_STATE_ADVICE = {
    "provisioning": "Check that the target can be scraped, and is of a kind in telemetry.sources. "
    "If it is not a node, remove it from the targets, or exclude it with telemetry.selector.",
    "lost": "Add it to the scrape targets again. If it is gone for good: promalloc forget {node}",
    "down": "Check that the machine is on, that its exporter runs, and that no firewall blocks the port.",
    "stale": "Check that Prometheus still scrapes it, and then its exporter's log.",
    "unreachable": "Give its exporter an --address that other machines can reach, or open the firewall. "
    "If only the allocator cannot reach it, set telemetry.probe: disabled in the rules.",
    "flapping": "Wait. If it recurs, look at its network and the scrape timeout: promalloc events {node}",
}
CHECK_DRIVER = "Run nvidia-smi on the machine, and see its exporter's log."
_RESET_ADVICE = (
    "On the machine, run `promalloc-exporter withdraw` so that the exporter releases the driver, "
    "reset the GPU, and run `promalloc-exporter rejoin`."
)
# The driver stops reporting these faults once their cause is gone.
_SELF_CLEARING_FAULT_ADVICE = {
    "needs_reboot": "Reboot the machine.",
    "needs_reset": _RESET_ADVICE,
    "needs_recovery": "Run `nvidia-smi -q` on the machine, and take the GPU recovery action that it shows.",
    "insufficient_power": "Check its power cables, and reboot the machine.",
    "irq_issue": "Check the kernel log for interrupt errors, and reboot the machine.",
}
_NAME_CONFLICT_ADVICE = {
    "two machines": "Give each its own name, with the exporter's --node or else a `node` target label.",
    "two nodes": "Run one exporter on each machine, and scrape it under one name.",
}


def for_node(state: str, name: str) -> str | None:
    """Returns the remedy for a node's state, or None if that state needs none."""
    return _STATE_ADVICE[state].format(node=shlex.quote(name)) if state in _STATE_ADVICE else None


def for_conflict(reason: str) -> str | None:
    """Returns the remedy if a node's reason says that it shares its name or its GPUs with another."""
    return next((text for start, text in _NAME_CONFLICT_ADVICE.items() if reason.startswith(start)), None)


def for_missing_gpu(node: str) -> str:
    return (
        "Power-cycle the machine, and check that the GPU and its cables are firmly in place. "
        f"If it was taken out on purpose, drain the node once: promalloc drain {shlex.quote(node)}"
    )


def for_faults(uuid: str, faults: Collection[str]) -> str:
    persistent = [fault for fault in faults if fault not in _SELF_CLEARING_FAULT_ADVICE]
    advice = next((text for fault, text in _SELF_CLEARING_FAULT_ADVICE.items() if fault in faults), "")
    if advice and not persistent:
        return f"{advice} The fault then clears by itself."
    clear = f"promalloc-exporter --clear-fault {shlex.quote(uuid)}"
    return (
        f"{advice or _RESET_ADVICE} Once it is repaired or replaced, run there: {clear} "
        "(with another exporter, reboot)"
    )
