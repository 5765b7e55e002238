"""Turns a node's JSON into the findings of `promalloc doctor`, and prints findings."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from promalloc.cli.output import from_now, say
from promalloc.client.errors import Json
from promalloc.model.units import counted, format_size

MAX_SHOWN = 10


class Finding(NamedTuple):
    """One result of a check. A problem needs fixing, and a note only explains something."""

    severity: Literal["problem", "note"]
    code: str
    detail: str
    advice: str
    node: str | None = None

    def to_json(self) -> Json:
        """Returns the finding as --json prints it, where the advice has the key `mend`."""
        return {"mend" if name == "advice" else name: value for name, value in self._asdict().items()}


def show_findings(findings: list[Finding], subject: str) -> None:
    """Prints problems, then notes. Each code is shown at most MAX_SHOWN times."""
    by_code = defaultdict(list)
    for finding in sorted(findings, key=lambda each: each.severity != "problem"):
        by_code[finding.severity, finding.code].append(finding)
    for (severity, _), group in by_code.items():
        shown = group[:MAX_SHOWN]
        for finding, following in zip(shown, [*shown[1:], None], strict=True):
            say(f"{severity.capitalize()}: {finding.detail}", "red" if severity == "problem" else "")
            if following is None or following.advice != finding.advice:
                say(f"  {finding.advice}")
        if more := len(group) - len(shown):
            say(f"  And {more} more of this kind: --json lists them all.")
        say()
    problems = sum(finding.severity == "problem" for finding in findings)
    say(f"Found {counted(problems, 'problem')}." if problems else f"Nothing is wrong with {subject}.", "bold")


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
_CHECK_DRIVER_ADVICE = "Run nvidia-smi on the machine, and see its exporter's log."
_NO_DRIVER_ADVICE = "promalloc reads only NVIDIA GPUs, and needs their driver. The node still takes CPU jobs."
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


def node_findings(node: Json) -> Iterator[Finding]:
    """Yields what is wrong with a node's state and with its GPUs."""
    checks = [_state_findings, _drain_findings, _gpu_findings]
    checks += [_unusable_gpu_findings] if node["state"] == "ready" else []
    return (finding._replace(node=node["name"]) for check in checks for finding in check(node))


def _state_findings(node: Json) -> Iterator[Finding]:
    name, state, reason = node["name"], node["state"], node["reason"] or ""
    if state in _STATE_ADVICE:
        code, advice = state, _STATE_ADVICE[state].format(node=shlex.quote(name))
        for start, conflict_advice in _NAME_CONFLICT_ADVICE.items():
            if reason.startswith(start):
                code, advice = "disputed", conflict_advice
        seen = f" Last seen {from_now(node['last_seen'])}." if node["last_seen"] else ""
        yield Finding("problem", code, f"{name} is {state}: {reason}.{seen}", advice)
    elif state == "ready" and reason:
        advice = _NO_DRIVER_ADVICE if "cannot read" in reason else _CHECK_DRIVER_ADVICE
        yield Finding("problem", "degraded", f"{name} is ready, but {reason}.", advice)


def _drain_findings(node: Json) -> Iterator[Finding]:
    name, state, reason = node["name"], node["state"], node["reason"] or ""
    detail = f"{name} is out of service ({state}): {reason}."
    if state not in ("draining", "maintenance"):  # the reason is that of a worse state, such as down
        detail = f"{name} is {state}, and is also drained or withdrawn."
    if node["drained"] and node["withdrawn"]:
        also = ", and then `promalloc undrain` it" if reason.startswith("drained") else ""
        advice = f"On the machine, run `promalloc-exporter rejoin`{also}."
        yield Finding("problem", "withdrawn", detail, advice)
    elif node["drained"]:
        yield Finding("problem", "drained", detail, _undrain_advice(name))


def _undrain_advice(node: str) -> str:
    return f"When the work on it is done: promalloc undrain {shlex.quote(node)}"


def _gpu_findings(node: Json) -> Iterator[Finding]:
    for gpu in node["gpus"]:
        name = f"GPU {gpu['index']} of {node['name']} ({gpu['uuid']})"
        if gpu["state"] == "faulty" and not gpu["parent"]:
            detail = f"{name} is faulty: {', '.join(gpu['faults']) or 'no cause is given'}."
            yield Finding("problem", "gpu_faulty", detail, _fault_advice(gpu))
        if gpu["drain_reason"] is not None and not gpu["parent"]:
            detail = f"{name} is drained: {gpu['drain_reason'] or 'no reason is given'}."
            advice = f"{_undrain_advice(node['name'])} --gpu {gpu['index']}"
            yield Finding("note", "gpu_drained", detail, advice)
        for intruder in gpu["intruders"]:
            owner = intruder["user"] + (f" (lease {intruder['lease']})" if intruder["lease"] else "")
            memory = f", holding {format_size(intruder['vram_bytes'])}" if intruder["vram_bytes"] else ""
            detail = f"{name} is leased to {', '.join(gpu['leases'])}, but {owner} has processes on it"
            advice = (
                f"Ask {intruder['user']} to end them, and to start jobs with the `env` of their own lease. "
                "If that login is the lease's owner, give the owner a token with the same name as the login."
            )
            yield Finding("problem", "gpu_intruder", f"{detail}{memory}.", advice)


def _unusable_gpu_findings(node: Json) -> Iterator[Finding]:
    """Yields one finding for each reason that GPUs of a ready node cannot be granted."""
    name, gpus = node["name"], node["gpus"]
    if found := [gpu for gpu in gpus if gpu["compute_mode"] == "prohibited" and not gpu["parent"]]:
        detail = f"{name} has {_gpu_list(found)} in the prohibited compute mode, in which no job can run."
        command = f"nvidia-smi -i {found[0]['index']} -c DEFAULT"
        advice = f"If that is not intended, run as root on the machine: {command}"
        yield Finding("note", "gpu_prohibited", detail, advice)
    if found := [gpu for gpu in gpus if gpu["state"] == "unknown"]:
        detail = f"{name} has no usable readings for {_gpu_list(found)}."
        yield Finding("problem", "gpu_unknown", detail, f"{_CHECK_DRIVER_ADVICE} Such GPUs are not granted.")
    if found := [gpu for gpu in gpus if gpu["state"] == "foreign"]:
        held = format_size(sum(gpu["foreign_bytes"] or 0 for gpu in found))
        advice = (
            "End those processes, or lease their GPUs with `promalloc adopt`. "
            "If it is an idle background program, such as a desktop, give its name to the exporter's "
            "--helper. For nvidia_gpu_exporter, add --collect.compute-apps and use telemetry.helpers in the "
            "rules. With dcgm-exporter, a GPU that is given to a Kubernetes pod counts as in use. "
            "If nvidia-smi shows memory in use but no process, raise idle_below in the rules."
        )
        detail = f"{name} has {_gpu_list(found)} in use with no lease, holding {held}."
        yield Finding("note", "gpu_foreign", detail, advice)
    parents = {gpu["parent"] for gpu in gpus}
    if found := [gpu for gpu in gpus if gpu["state"] == "split" and gpu["uuid"] not in parents]:
        advice = (
            "Turn MIG off, or create slices and run promalloc-exporter, since other exporters omit them. "
            "Run `promalloc-exporter withdraw` before you change MIG, and `promalloc-exporter rejoin` after."
        )
        detail = f"{name} has {_gpu_list(found)} in MIG mode, with no slice to grant."
        yield Finding("problem", "gpu_split", detail, advice)


def _fault_advice(gpu: Json) -> str:
    persistent = [fault for fault in gpu["faults"] if fault not in _SELF_CLEARING_FAULT_ADVICE]
    advice = next((text for fault, text in _SELF_CLEARING_FAULT_ADVICE.items() if fault in gpu["faults"]), "")
    if advice and not persistent:
        return f"{advice} The fault then clears by itself."
    clear = f"promalloc-exporter --clear-fault {shlex.quote(gpu['uuid'])}"
    return (
        f"{advice or _RESET_ADVICE} Once it is repaired or replaced, run there: {clear} "
        "(with another exporter, reboot)"
    )


def _gpu_list(gpus: list[Json]) -> str:
    indices = dict.fromkeys(str(gpu["index"]) for gpu in gpus)
    return f"{'GPU' if len(indices) == 1 else 'GPUs'} {', '.join(indices)}"
