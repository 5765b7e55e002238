import json
import shlex

from promalloc.cli.output import from_now, say, short_model, table
from promalloc.client import Json
from promalloc.core.units import format_size


def show_lease(lease: Json) -> None:
    if lease["lease"] is None:
        rules = ", ".join(lease["rules"]) or "none"
        say(f"It would fit; nothing is held. Nodes that fit: {lease['candidates']}. Rules: {rules}.")
    else:
        show_state(lease)
    say(f"Head: {lease['head']['node']} at {lease['head']['address']}:{lease['head']['port']}")
    say()
    table(
        ("MEMBER", "NODE", "ADDRESS", "GPUS", "CPUS", "RAM"),
        (
            (m["id"], m["node"], m["address"], _gpus(m["gpus"]), m["cpus"] or None, _size(m["memory_bytes"]))
            for m in lease["members"]
        ),
    )
    if lease["state"] == "active":
        say()
        for member in lease["members"]:
            say(f"On {member['node']}, before you start the job:")
            say(
                "  export "
                + " ".join(f"{name}={shlex.quote(value)}" for name, value in member["env"].items())
            )


def show_state(lease: Json) -> None:
    ending = "" if lease["ended_at"] else f"; its deadline is {from_now(lease['expires_at'])}"
    say(f"Lease {lease['lease']} is {lease['state']}{ending}.", "bold")


def show_leases(leases: list[Json]) -> None:
    if not leases:
        say("No leases.")
        return
    table(("LEASE", "STATE", "USER", "JOB", "NODES", "GPUS", "CPUS", "RAM", "ENDS"), map(_lease_row, leases))


def show_problem(problem: Json, retry_after: float | None) -> None:
    say(f"Refused ({problem['code']}): {problem.get('detail')}", "red", err=True)
    if problem.get("nearest"):
        say(err=True)
        rows = [
            (m["node"], "maybe" if m["waiting_helps"] else "never", m["reason"], m["detail"])
            for m in problem["nearest"]
        ]
        table(("NODE", "LATER", "REASON", "DETAIL"), rows, err=True)
        say(err=True)
    if problem.get("suggestion"):
        say(f"This fits now: promalloc allocate {shlex.join(_as_flags(problem['suggestion']))}", err=True)
    if retry_after:
        say(f"Try again in {retry_after:g} s.", err=True)


def _as_flags(request: Json) -> list[str]:
    flags = []
    for field, value in request.items():
        if field == "select":
            values = [f"{key}={each}" for key, wanted in value.items() for each in wanted]
        else:
            values = value if isinstance(value, list) else [value]
        for each in values:
            flags += [f"--{field.replace('_', '-')}", each if isinstance(each, str) else json.dumps(each)]
    return flags


def _lease_row(lease: Json) -> tuple[object, ...]:
    members = lease["members"]
    more = f" +{len(members) - 1}" if members[1:] else ""
    gpus = sum(gpu["share"] for member in members for gpu in member["gpus"])
    cpus = sum(member["cpus"] for member in members)
    return (
        *(lease[field] for field in ("lease", "state", "user", "job")),
        members[0]["node"] + more,
        f"{gpus:g}" if gpus else None,
        f"{cpus:g}" if cpus else None,
        _size(sum(member["memory_bytes"] for member in members)),
        from_now(lease["ended_at"] or lease["expires_at"]),
    )


def _gpus(gpus: list[Json]) -> str | None:
    if not gpus:
        return None
    first = gpus[0]
    part = f", {first['share']:g} share, {_size(first['vram_bytes'])}" if first["share"] < 1 else ""
    return f"{','.join(str(gpu['index']) for gpu in gpus)} ({short_model(first['model'])}{part})"


def _size(size: int | None) -> str | None:
    return format_size(size) if size else None
