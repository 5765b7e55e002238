"""Where a machine that is not among the nodes may be."""

import shlex
from collections.abc import Iterator
from difflib import get_close_matches

from promalloc.cli.doctor_findings import MAX_ALIKE, Finding
from promalloc.cli.doctor_nodes import node_findings
from promalloc.client import Json


def missing_findings(name: str, nodes: list[Json], newcomers: list[Json]) -> Iterator[Finding]:
    announced = [
        each for each in newcomers if name in (each["node"], each["address"], _host(each["address"]))
    ]
    if announced:
        yield from (newcomer_finding(each)._replace(severity="problem") for each in announced)
        addresses = {each["address"] for each in announced}
        yield from (found for node in nodes if node["name"] in addresses for found in node_findings(node))
        return
    if close := _close_names(name, nodes):
        mend = f"Did you mean {' or '.join(close)}?"
    else:
        mend = (
            "Start an exporter on it, and add it to the scrape targets: those of Prometheus that "
            "telemetry.selector matches, or --scrape. Its name is its host name, or the exporter's --node."
        )
    yield Finding("problem", "unknown_node", f"No node is called {name}.", mend, name)
    # A target that has never answered has told no name, so any of them may be this machine.
    for node in nodes:
        if node["state"] == "provisioning":
            for finding in node_findings(node):
                yield finding._replace(severity="note", detail=f"It may be this target. {finding.detail}")
    yield from waiting_findings(newcomers)


def waiting_findings(newcomers: list[Json]) -> Iterator[Finding]:
    return (newcomer_finding(each) for each in newcomers if each["state"] == "pending")


def newcomer_finding(newcomer: Json) -> Finding:
    who, state = f"{newcomer['node']} at {newcomer['address']}", newcomer["state"]
    if state == "accepted":
        detail = f"{who} is accepted, but no scrape has shown it yet."
        mend = "Wait for a scrape. Prometheus must read the allocator's /targets by http_sd."
    else:
        detail = f"{who} " + ("was rejected." if state == "rejected" else "waits to be accepted.")
        mend = f"If it is yours: promalloc accept {shlex.quote(newcomer['address'])}"
    return Finding("note", f"newcomer_{state}", detail, mend, newcomer["node"])


def _close_names(name: str, nodes: list[Json]) -> list[str]:
    """By address, by first part, as in gpu-1.example.org, and else by spelling."""
    wanted = name.casefold()
    same = [
        node["name"]
        for node in nodes
        if wanted in (node["address"].casefold(), _host(node["name"]).casefold())
        or _short(wanted) == _short(node["name"].casefold())
    ]
    return same[:MAX_ALIKE] or get_close_matches(name, [node["name"] for node in nodes], cutoff=0.7)


def _host(address: str) -> str:
    return (address.rpartition(":")[0] or address).strip("[]")


def _short(name: str) -> str:
    return name if name[:1].isdigit() else name.partition(".")[0]
