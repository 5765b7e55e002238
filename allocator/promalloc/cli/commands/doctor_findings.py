"""Turns a node's JSON into the findings of `promalloc doctor`, and prints findings."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from promalloc.cli.output import from_now, say
from promalloc.client.errors import Json
from promalloc.model import remedies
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


_NO_DRIVER_ADVICE = "promalloc reads only NVIDIA GPUs, and needs their driver. The node still takes CPU jobs."


def node_findings(node: Json) -> Iterator[Finding]:
    """Yields what is wrong with a node's state and with its GPUs."""
    checks = [_state_findings, _drain_findings, _gpu_findings]
    checks += [_unusable_gpu_findings] if node["state"] == "ready" else []
    return (finding._replace(node=node["name"]) for check in checks for finding in check(node))


def _state_findings(node: Json) -> Iterator[Finding]:
    name, state, reason = node["name"], node["state"], node["reason"] or ""
    if advice := remedies.for_node(state, name):
        conflict = remedies.for_conflict(reason)
        code, advice = ("disputed", conflict) if conflict else (state, advice)
        seen = f" Last seen {from_now(node['last_seen'])}." if node["last_seen"] else ""
        yield Finding("problem", code, f"{name} is {state}: {reason}.{seen}", advice)
    elif state == "ready" and reason:
        advice = _NO_DRIVER_ADVICE if "cannot read" in reason else remedies.CHECK_DRIVER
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
            yield Finding("problem", "gpu_faulty", detail, remedies.for_faults(gpu["uuid"], gpu["faults"]))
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


def trouble_findings(trouble: list[Json], node: str | None) -> Iterator[Finding]:
    """Yields the trouble that a node's own JSON does not show, on one node or on all."""
    for each in (each for each in trouble if node in (None, each["node"])):
        if each["lease"] or each["reservation"] or each["kind"] in ("gpu_missing", "gpu_hot"):
            severity: Literal["problem", "note"] = (
                "note" if each["kind"] in ("orphaned", "gpu_hot") else "problem"
            )
            yield Finding(severity, each["kind"], each["detail"], each["remedy"], each["node"])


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
        yield Finding("problem", "gpu_unknown", detail, f"{remedies.CHECK_DRIVER} Such GPUs are not granted.")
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


def _gpu_list(gpus: list[Json]) -> str:
    indices = dict.fromkeys(str(gpu["index"]) for gpu in gpus)
    return f"{'GPU' if len(indices) == 1 else 'GPUs'} {', '.join(indices)}"
