"""Prints leases for people."""

import shlex
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from promalloc.cli.output import abbreviated, from_now, say, short_model, table
from promalloc.cli.usage_summary import show_usage_summary
from promalloc.client.errors import Json
from promalloc.launch.lease_warnings import RESOURCE_WORDS, usage_warnings
from promalloc.model.units import counted, format_duration, format_size
from promalloc_exporter.port_ranges import port_ranges


def show_lease(lease: Json) -> None:
    """Prints a lease or a dry run in full: its state, its members and their environment variables."""
    if lease["lease"] is None:
        rules = ", ".join(lease["rules"]) or "none"
        say(f"It would fit; nothing is held. Nodes that fit: {lease['candidates']}. Rules: {rules}.")
    else:
        show_state(lease)
    if not lease["members"]:
        return
    say(f"Head: {lease['head']['node']} at {lease['head']['address']}:{lease['head']['port']}")
    if lease.get("search_exhausted"):
        say("The search reached its work limit, so a better placement may exist.")
    if use := _present_use(lease):
        say(f"Use: {use}")
    show_usage_summary(lease.get("usage_summary"), has_ended=bool(lease.get("ended_at")))
    for warning in usage_warnings(lease).values():
        say(warning, "yellow")
    say()
    table(
        ("MEMBER", "NODE", "ADDRESS", "GPUS", "CPUS", "RAM", "PORTS"),
        map(_member_row, lease["members"]),
        optional=("ADDRESS", "PORTS"),
    )
    if lease["state"] == "active":
        say()
        for member in lease["members"]:
            job = member["id"] if lease["members"][1:] else "the job"
            say(f"On {member['node']}, before you start {job}:")
            variables = (f"{name}={shlex.quote(value)}" for name, value in member["env"].items())
            say(f"  export {' '.join(variables)}")


def show_state(lease: Json) -> None:
    """Prints a lease's state, its deadline and its place in the queue."""
    why = f": {lease['end_reason']}" if lease.get("end_reason") else ""
    why += "" if lease.get("exit_code") is None else f"; its job exited with {lease['exit_code']}"
    ending = why if lease["ended_at"] else f"; its deadline is {from_now(lease['expires_at'])}"
    say(f"Lease {lease['lease']} is {lease['state']}{ending}.", "bold")
    if not lease["ended_at"]:
        limit = f"Its max_runtime ends {end}." if (end := _end_time(lease)) else ""
        say(f"Each renewal moves the deadline. {limit}".strip())
        if preemption := describe_preemption(lease):
            say(preemption, "yellow")
    for line in _queue_lines(lease):
        say(line)


def describe_preemption(lease: Json) -> str | None:
    """Tells the holder of a preemptible lease that it is one, or that it has been told to leave."""
    if lease.get("preempt_at"):
        return (
            f"It is preempted, as {lease['preempt_reason']}. Its time is up {from_now(lease['preempt_at'])}."
        )
    if lease["preemptible"]:
        grace = format_duration(lease["grace_seconds"])
        return f"It is preemptible: if it is told to leave, it has {grace} to stop."
    return None


def _queue_lines(lease: Json) -> list[str]:
    """Describes a queued lease: its position, what blocks it, and the nodes that are held for it."""
    if not (queue := lease.get("queue")):
        return []
    lines = [f"Place {queue['position']} of {queue['length']} in the queue."]
    if blocker := queue["blocked_by"]:
        lines.append(f"Blocked ({blocker['code']}): {blocker['detail']}")
    hold = queue["hold"] or {}
    if latest := from_now(hold.get("starts_by")):
        lines.append(f"Held for it: {abbreviated(hold['nodes'])}. It starts {latest} at the latest.")
    elif hold:
        held = abbreviated(hold["nodes"]) or "room in its quota"
        lines.append(
            f"Held for it: {held}. Unless a lease in its way ends, that lapses {from_now(hold['until'])}."
        )
    if queue["estimated_start"] and not hold.get("starts_by"):
        lines.append(f"Estimated start: {from_now(queue['estimated_start'])}.")
    return lines


def show_leases(page: Json) -> None:
    if not (leases := page["leases"]):
        say("No leases.")
        return
    headings = ("LEASE", "STATE", "USER", "JOB", "NODES", "GPUS", "CPUS", "RAM", "ENDS", "USE")
    table(headings, map(_lease_row, leases), optional=("CPUS", "RAM", "ENDS", "JOB"))


def _short_warnings(lease: Json) -> list[str]:
    """Returns the warnings in a form that fits a table cell."""
    intruders = list(dict.fromkeys(each["user"] or "unknown" for each in lease.get("intruders") or ()))
    overuse = (lease.get("overuse") or {}).items()
    return [
        *([f"intruder: {abbreviated(intruders, 2)}"] if intruders else []),
        *(["on another lease's GPU"] if lease.get("trespasses") else []),
        *(
            f"too much {RESOURCE_WORDS.get(name, name)}" + (f" ({ratio:.3g}x)" if ratio else "")
            for name, ratio in overuse
        ),
    ]


def _end_time(lease: Json) -> str | None:
    """Describes when the lease ended or reaches its max_runtime. The ttl is ignored: renewals extend it."""
    if lease["ended_at"] or not (lease["granted_at"] and lease["max_runtime_seconds"]):
        return from_now(lease["ended_at"])
    end = datetime.fromisoformat(lease["granted_at"]) + timedelta(seconds=lease["max_runtime_seconds"])
    return from_now(end.isoformat())


def _lease_row(lease: Json) -> tuple[object, ...]:
    members, named = lease["members"], [lease[field] for field in ("lease", "state", "user", "job")]
    if not members:
        place = f"place {lease['queue']['position']}" if lease["queue"] else None
        return (*named, None, None, None, None, from_now(lease["ended_at"]), place)
    others = len({member["node"] for member in members}) - 1
    more = f" +{others}" if others else ""
    gpus = sum(gpu["share"] for member in members for gpu in member["gpus"])
    cpus = sum(member["cpus"] for member in members)
    return (
        *named,
        members[0]["node"] + more,
        f"{gpus:g}" if gpus else None,
        f"{cpus:g}" if cpus else None,
        _size(sum(member["memory_bytes"] for member in members)),
        _end_time(lease),
        _outcome(lease) or "; ".join(filter(None, [_present_use(lease, limit=2), *_short_warnings(lease)])),
    )


def _outcome(lease: Json) -> str | None:
    exit_code = lease.get("exit_code")
    return lease.get("end_reason") or (None if exit_code is None else f"exit code {exit_code}")


def _member_row(member: Json) -> tuple[object, ...]:
    name = f"{member['id']} ({member['group']})" if member.get("group") else member["id"]
    name += ", lost in a reboot" if member.get("state") == "lost" else ""
    amounts = _gpus(member["gpus"]), member["cpus"] or None, _size(member["memory_bytes"])
    return name, member["node"], member["address"], *amounts, port_ranges(set(member.get("ports", ())))


def _present_use(lease: Json, limit: int = 4) -> str:
    """Describes the measured use in at most `limit` figures, or says that the lease is idle or lost."""
    if lost := sum(member.get("state") == "lost" for member in lease["members"]):
        return f"{counted(lost, 'member')} lost in a reboot"
    if idle := lease.get("idle_seconds"):
        return f"idle for {format_duration(idle if idle < 120 else idle // 60 * 60)}"
    usage = lease.get("usage", {})
    formats: dict[str, Callable[[Any], str]] = {
        "gpu_utilization": lambda load: f"{load:.0%} GPU",
        "vram_bytes": lambda size: f"{format_size(size)} VRAM",
        "cpus": lambda cores: f"{cores:.1f} cores",
        "memory_bytes": lambda size: f"{format_size(size)} RAM",
    }
    return ", ".join(
        [describe(usage[key]) for key, describe in formats.items() if usage.get(key) is not None][:limit]
    )


def _gpus(gpus: list[Json]) -> str | None:
    if not gpus:
        return None
    first = gpus[0]
    part = f", {first['share']:g} share, {_size(first['vram_bytes'])}" if first["share"] < 1 else ""
    return f"{','.join(str(gpu['index']) for gpu in gpus)} ({short_model(first['model'])}{part})"


def _size(size: int | None) -> str | None:
    return format_size(size) if size else None
