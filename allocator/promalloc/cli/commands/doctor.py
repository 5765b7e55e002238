"""The `doctor` command, which checks the allocators and nodes through the API."""

import shlex
from collections.abc import Iterator
from difflib import get_close_matches

import click

from promalloc.cli.client_command import CommandResult, client_command
from promalloc.cli.commands.doctor_findings import (
    MAX_SHOWN,
    Finding,
    node_findings,
    show_findings,
    trouble_findings,
)
from promalloc.client.api import Client
from promalloc.client.errors import TOKEN_HINT, Json, Refused, Unreachable

MAX_DRY_RUNS = 100
_NOT_READY_ADVICE = {
    "telemetry_stale": "No job is placed until this is fixed. Check --prometheus or --scrape, the "
    "credentials, and telemetry.selector in the rules.",
    "store_unavailable": "No lease can change until this is fixed. Check the --db database and its disk.",
}
# The keys are the first words of the warnings of /-/ready.
_WARNING_ADVICE = {
    "rules rejected": "The last good rules still apply. Fix the file, and run `promalloc rules check`.",
    "signal": "Try its query in Prometheus. Until it works, the rules that test it may exclude every node.",
    "token file": "Fix or delete that line. The other tokens still work.",
    "clock": "Check the time service (NTP) of the allocator's machine.",
    "unknown leases": "If --db was changed, stop the allocator and move the leases with `promalloc db copy`.",
    "": "Grants stop once the last readings are too old. Check Prometheus and the allocator's credentials.",
}


@click.command()
@click.argument("node", required=False)
@client_command
def doctor(client: Client, node: str | None) -> CommandResult:
    """Explain why a node is missing or gets no work, and how to fix it. Exits 1 if there is a problem."""
    try:
        found = list(_check_node(client, node) if node else _check_all_nodes(client))
        found += trouble_findings(client.trouble(), node)
        # Ask each allocator separately, because failover would hide a broken one.
        found[:0] = [finding for url in client.urls for finding in _allocator_findings(Client(url))]
    except Unreachable as error:
        found = [_unreachable(error)]
    except Refused as refusal:
        if refusal.code != "unauthenticated":
            raise
        found = [Finding("problem", refusal.code, refusal.problem["detail"], TOKEN_HINT)]
    findings = list(dict.fromkeys(found))
    failed = any(finding.severity == "problem" for finding in findings)
    report = {"ok": not failed, "findings": [finding.to_json() for finding in findings]}
    return CommandResult(report, lambda _: show_findings(findings, node or "the cluster"), failed)


def _unreachable(error: Unreachable) -> Finding:
    advice = "Check that `promalloc serve` runs, and that this machine can reach its --listen address."
    return Finding("problem", "allocator_unreachable", f"{error}.", advice)


def _allocator_findings(client: Client) -> Iterator[Finding]:
    try:
        warnings = client.ready()["warnings"]
    except Unreachable as error:
        yield _unreachable(error)
        return
    except Refused as refusal:
        if refusal.code not in _NOT_READY_ADVICE:
            raise
        yield Finding("problem", refusal.code, refusal.problem["detail"], _NOT_READY_ADVICE[refusal.code])
        return
    for warning in warnings:
        advice = next(advice for start, advice in _WARNING_ADVICE.items() if warning.startswith(start))
        yield Finding("problem", "warning", warning, advice)


def _check_node(client: Client, name: str) -> Iterator[Finding]:
    try:
        node = client.get_node(name)
    except Refused as refusal:
        if refusal.code != "not_found":
            raise
        yield from _missing_node_findings(name, client.nodes(), client.newcomers())
        return
    yield from node_findings(node)
    if node["state"] == "ready":
        yield from _dry_run_findings(client, node, detailed=True)


def _check_all_nodes(client: Client) -> Iterator[Finding]:
    nodes = client.nodes()
    for node in nodes:
        yield from node_findings(node)
    ready = [node for node in nodes if node["state"] == "ready"]
    for node in ready[:MAX_DRY_RUNS]:
        yield from _dry_run_findings(client, node, detailed=False)
    if len(ready) > MAX_DRY_RUNS:
        detail = f"The rules were tried on only the first {MAX_DRY_RUNS} of {len(ready)} ready nodes."
        yield Finding("note", "not_all_tried", detail, "To try another node: promalloc doctor NODE")
    yield from _pending_newcomer_findings(client.newcomers())


def _missing_node_findings(name: str, nodes: list[Json], newcomers: list[Json]) -> Iterator[Finding]:
    """Explains why no node has this name: it is a newcomer, a misspelling, or has never been scraped."""
    announced = [
        each for each in newcomers if name in (each["node"], each["address"], _host(each["address"]))
    ]
    if announced:
        yield from (_newcomer_finding(each)._replace(severity="problem") for each in announced)
        addresses = {each["address"] for each in announced}
        yield from (found for node in nodes if node["name"] in addresses for found in node_findings(node))
        return
    if close := _similar_names(name, nodes):
        advice = f"Did you mean {' or '.join(close)}?"
    else:
        advice = (
            "Start an exporter on it, and add it to --scrape, or to a Prometheus job that telemetry.selector "
            "matches. A node is named after its host name, unless its exporter has --node."
        )
    yield Finding("problem", "unknown_node", f"No node is called {name}.", advice, name)
    # A target that has never answered has no name yet, so it could be the missing node.
    for node in nodes:
        if node["state"] == "provisioning":
            for finding in node_findings(node):
                yield finding._replace(severity="note", detail=f"It may be this target. {finding.detail}")
    yield from _pending_newcomer_findings(newcomers)


def _pending_newcomer_findings(newcomers: list[Json]) -> Iterator[Finding]:
    return (_newcomer_finding(each) for each in newcomers if each["state"] == "pending")


def _newcomer_finding(newcomer: Json) -> Finding:
    who, state = f"{newcomer['node']} at {newcomer['address']}", newcomer["state"]
    if state == "accepted":
        detail = f"{who} is accepted, but no scrape has shown it yet."
        advice = "Wait for a scrape. Prometheus must read the allocator's /targets by http_sd."
    else:
        detail = f"{who} " + ("was rejected." if state == "rejected" else "is waiting to be accepted.")
        advice = f"If it is yours: promalloc accept {shlex.quote(newcomer['address'])}"
    return Finding("note", f"newcomer_{state}", detail, advice, newcomer["node"])


def _similar_names(name: str, nodes: list[Json]) -> list[str]:
    """Returns the nodes that `name` may mean: by address, by short host name, or else by spelling."""
    wanted = name.casefold()
    same = [
        node["name"]
        for node in nodes
        if wanted in (node["address"].casefold(), _host(node["name"]).casefold())
        or _short(wanted) == _short(node["name"].casefold())
    ]
    return same[:MAX_SHOWN] or get_close_matches(name, [node["name"] for node in nodes], cutoff=0.7)


def _host(address: str) -> str:
    return (address.rpartition(":")[0] or address).strip("[]")


def _short(name: str) -> str:
    return name if name[:1].isdigit() else name.partition(".")[0]


def _dry_run_findings(client: Client, node: Json, detailed: bool) -> Iterator[Finding]:
    """Tries a minimal request on a ready node, and explains a refusal.

    `detailed` also reports normal conditions: the node is busy, or a rule excludes some of its GPUs.
    """
    name = node["name"]
    asked, request = _smallest_request(node)
    problem = _refusal(client, node, request)
    if problem is None:
        free = sum(gpu["state"] == "free" and not gpu["parent"] for gpu in node["gpus"])
        if detailed and free > 1:
            rejection = _rejection(_refusal(client, node, {"gpus": free}) or {}, name)
            if rejection and rejection["rule"]:
                detail = f"{name} can give one GPU, but not all {free} that are free: {rejection['detail']}."
                yield Finding("note", "rule", detail, _rule_advice(rejection), name)
    elif problem["code"] == "denied" and "rule" not in problem:
        detail = f"The rules were not tried on the nodes. {problem['detail']}"
        yield Finding("note", "not_all_tried", detail, "Use a token that may allocate a GPU.")
    elif problem["code"] == "denied":
        advice = "The rules deny even a minimal request from this user, so no node could be checked."
        yield Finding("problem", "denied", problem["detail"], advice)
    elif rejection := _rejection(problem, name):
        detail = f"{name} cannot take a job of {asked}: {rejection['detail']}."
        if rejection["rule"]:
            yield Finding("problem", "rule", detail, _rule_advice(rejection), name)
        elif not rejection["waiting_helps"]:
            advice = "Check its `reserve` and labels, and the rules' `defaults` and `same`."
            yield Finding("problem", "never_fits", detail, advice, name)
        elif detailed:
            advice = f"See what is using it: promalloc nodes {shlex.quote(name)}"
            yield Finding("note", "busy", detail, advice, name)


def _smallest_request(node: Json) -> tuple[str, Json]:
    """Returns a description and the fields of the smallest request that suits the node."""
    if any(not gpu["parent"] and gpu["state"] != "split" for gpu in node["gpus"]):
        return "one GPU", {"gpus": 1}
    if any(gpu["parent"] for gpu in node["gpus"]):
        return "1GiB of GPU memory", {"vram": "1GiB"}
    return "one core", {"cpus": 1}


def _refusal(client: Client, node: Json, request: Json) -> Json | None:
    """Returns the refusal of a dry run on this node, or None if the request fits."""
    try:
        client.allocate(**request, select={"node": node["labels"].get("node", node["name"])}, dry_run=True)
    except Refused as refusal:
        return refusal.problem
    return None


def _rejection(problem: Json, name: str) -> Json | None:
    """Returns the refusal's entry for the named node, if it has one."""
    return next((rejection for rejection in problem.get("nearest", ()) if rejection["node"] == name), None)


def _rule_advice(rejection: Json) -> str:
    return f"If that is not intended, change the rule {rejection['rule']}, or the attribute that it tests."
