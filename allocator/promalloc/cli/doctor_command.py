from collections.abc import Iterator

import click

from promalloc.cli.calling import Answer, client_command
from promalloc.cli.doctor_findings import Finding, show_findings
from promalloc.cli.doctor_missing import missing_findings, waiting_findings
from promalloc.cli.doctor_nodes import node_findings
from promalloc.cli.doctor_rules import dry_run_findings
from promalloc.client import Client, Refused, Unreachable
from promalloc.client.errors import TOKEN_HINT

MAX_DRY_RUNS = 100
_MEND_READY = {
    "telemetry_stale": "No job is placed until this is mended. Check --prometheus or --scrape, the "
    "credentials, and telemetry.selector in the rules.",
    "store_unavailable": "No lease can change until this is mended. Check the disk and file of --db.",
}
_MEND_WARNING = {
    "rules rejected": "The last good rules still apply. Mend the file, and run `promalloc rules check`.",
    "signal": "Try its query in Prometheus. Until it works, the rules that test it may remove every node.",
    "token file": "Mend or delete that line. The other tokens work meanwhile.",
    "clock": "Check the time service (NTP) of the allocator's machine.",
    "unknown leases": "If --db was changed, stop the allocator and move the leases with `promalloc db copy`.",
    "": "Grants stop once the last readings are too old. Check Prometheus and the allocator's credentials.",
}


@click.command()
@click.argument("node", required=False)
@client_command
def doctor(client: Client, node: str | None) -> Answer:
    """Say why a node is missing or gets no work, and how to mend it. Exits 1 if something is wrong."""
    try:
        found = list(_one_node(client, node) if node else _all_nodes(client))
        # Each by itself, since failing over would hide the one in trouble.
        found[:0] = [finding for url in client.urls for finding in _allocator_findings(Client(url))]
    except Unreachable as error:
        found = [_unreachable(error)]
    except Refused as refusal:
        if refusal.code != "unauthenticated":
            raise
        found = [Finding("problem", refusal.code, refusal.problem["detail"], TOKEN_HINT)]
    findings = list(dict.fromkeys(found))
    failed = any(finding.severity == "problem" for finding in findings)
    return Answer(
        {"ok": not failed, "findings": [finding._asdict() for finding in findings]},
        lambda: show_findings(findings, node or "the cluster"),
        failed,
    )


def _unreachable(error: Unreachable) -> Finding:
    mend = "Check that `promalloc serve` runs, and that this machine can reach its --listen address."
    return Finding("problem", "allocator_unreachable", f"{error}.", mend)


def _allocator_findings(client: Client) -> Iterator[Finding]:
    try:
        warnings = client.ready()["warnings"]
    except Unreachable as error:
        yield _unreachable(error)
        return
    except Refused as refusal:
        if refusal.code not in _MEND_READY:
            raise
        yield Finding("problem", refusal.code, refusal.problem["detail"], _MEND_READY[refusal.code])
        return
    for warning in warnings:
        mend = next(mend for start, mend in _MEND_WARNING.items() if warning.startswith(start))
        yield Finding("problem", "warning", warning, mend)


def _one_node(client: Client, name: str) -> Iterator[Finding]:
    try:
        node = client.get_node(name)
    except Refused as refusal:
        if refusal.code != "not_found":
            raise
        yield from missing_findings(name, client.nodes(), client.newcomers())
        return
    yield from node_findings(node)
    if node["state"] == "ready":
        yield from dry_run_findings(client, node, in_depth=True)


def _all_nodes(client: Client) -> Iterator[Finding]:
    nodes = client.nodes()
    for node in nodes:
        yield from node_findings(node)
    ready = [node for node in nodes if node["state"] == "ready"]
    for node in ready[:MAX_DRY_RUNS]:
        yield from dry_run_findings(client, node, in_depth=False)
    if len(ready) > MAX_DRY_RUNS:
        detail = f"The rules were tried on only the first {MAX_DRY_RUNS} of {len(ready)} ready nodes."
        yield Finding("note", "not_all_tried", detail, "For another: promalloc doctor NODE")
    yield from waiting_findings(client.newcomers())
