"""What dry runs on one ready node say: the allocator's own decision, so that no rule is judged twice."""

import shlex
from collections.abc import Iterator

from promalloc.cli.doctor_findings import Finding
from promalloc.client import Client, Json, Refused


def dry_run_findings(client: Client, node: Json, in_depth: bool) -> Iterator[Finding]:
    """`in_depth` adds what is normal: a node that is only busy, or a rule that removes some of its GPUs."""
    name = node["name"]
    asked, request = _least_request(node)
    problem = _refusal(client, node, request)
    if problem is None:
        cards = sum(gpu["state"] == "free" and not gpu["parent"] for gpu in node["gpus"])
        if in_depth and cards > 1:
            miss = _miss(_refusal(client, node, {"gpus": cards}) or {}, name)
            if miss and miss["rule"]:
                detail = f"{name} can give one GPU, but not all {cards} that are free: {miss['detail']}."
                yield Finding("note", "rule", detail, _mend_rule(miss), name)
    elif problem["code"] == "denied" and "rule" not in problem:
        detail = f"The rules were not tried on the nodes. {problem['detail']}"
        yield Finding("note", "not_all_tried", detail, "Use a token that may allocate a GPU.")
    elif problem["code"] == "denied":
        mend = "The rules refuse this user's plain request, so they cannot be tried on a node."
        yield Finding("problem", "denied", problem["detail"], mend)
    elif miss := _miss(problem, name):
        detail = f"{name} cannot take a job of {asked}: {miss['detail']}."
        if miss["rule"]:
            yield Finding("problem", "rule", detail, _mend_rule(miss), name)
        elif not miss["waiting_helps"]:
            mend = "Check its `reserve` and labels, and the rules' `defaults` and `same`."
            yield Finding("problem", "never_fits", detail, mend, name)
        elif in_depth:
            yield Finding(
                "note", "busy", detail, f"See what holds it: promalloc nodes {shlex.quote(name)}", name
            )


def _least_request(node: Json) -> tuple[str, Json]:
    if any(not gpu["parent"] and gpu["state"] != "split" for gpu in node["gpus"]):
        return "one GPU", {"gpus": 1}
    if any(gpu["parent"] for gpu in node["gpus"]):
        return "1GiB of GPU memory", {"vram": "1GiB"}
    return "one core", {"cpus": 1}


def _refusal(client: Client, node: Json, request: Json) -> Json | None:
    try:
        client.allocate(**request, select={"node": node["labels"].get("node", node["name"])}, dry_run=True)
    except Refused as refusal:
        return refusal.problem
    return None


def _miss(problem: Json, name: str) -> Json | None:
    return next((miss for miss in problem.get("nearest", ()) if miss["node"] == name), None)


def _mend_rule(miss: Json) -> str:
    return f"If that is not meant, change the rule {miss['rule']}, or what it tests on the node."
