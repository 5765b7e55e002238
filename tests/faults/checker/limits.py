"""Checks that what was certainly held at any one time is within the capacity and the quotas."""

from collections import Counter, defaultdict

from tests.faults.checker.history import HOLDING, Violation


def thousandths(amount):
    return round(amount * 1000)


def check_limits(histories, site):
    """Returns the violations, and the peak use of each kind of limit as a fraction of that limit."""
    limits, changes = _limits(site), defaultdict(list)
    for history in histories:
        for subject, amount, start, end in claims(history):
            if start < end:
                changes[subject] += [(start, amount, history.lease), (end, -amount, history.lease)]
    violations, peaks = [], Counter()
    for subject, steps in changes.items():
        kind, name = subject
        is_quota = kind.startswith(("team ", "user "))
        if is_quota and subject not in limits:
            continue
        limit = 1 if kind == "port" else limits.get(subject, 0)  # an unknown GPU has a capacity of 0
        held, total = Counter(), 0
        for when, amount, lease in sorted(steps):
            held[lease] += amount
            total += amount
            if amount > 0 and total > limit:
                detail = f"{kind} of {name}: {total} of {limit} held at {when:.3f} by {dict(+held)}"
                violations.append(Violation("over_quota" if is_quota else "over_capacity", detail))
            if not held[lease]:
                del held[lease]
            peaks[kind] = max(peaks[kind], total / (limit or 1))
    return violations, dict(sorted(peaks.items()))


def _limits(site):
    limits = {}
    for name, node in site["nodes"].items():
        limits["cores", name], limits["RAM", name] = thousandths(node["cpus"]), node["memory"]
        for uuid, memory in node["gpus"].items():
            limits["GPU share", f"{name} {uuid}"], limits["GPU memory", f"{name} {uuid}"] = 1000, memory
    for quota in site["quotas"]:
        owner = "team" if "team" in quota else "user"
        for resource in quota.keys() - {owner}:
            amount = quota[resource]
            limits[f"{owner} {resource}", quota[owner]] = (
                amount if resource == "memory" else thousandths(amount)
            )
    return limits


def claims(history):
    """Yields each amount that the lease certainly held, with the start and end of that time.

    A member is held from the first answer that shows it until the start of the last call that does. It is
    also held until the lease's deadline, unless its holder has asked to release it by then.
    """
    holding = [each for each in history.observations if each.state in HOLDING]
    if not holding:
        return
    deadline, owners = max(each.deadline for each in holding), history.request or holding[0].view
    first_seen, last_seen = {}, defaultdict(float)
    for observation in holding:
        for name, member in observation.members.items():
            last_seen[name] = max(last_seen[name], observation.start)
            for subject, amount in _amounts(member, owners):
                first_seen.setdefault((name, subject), (amount, observation.end))
    ends = {
        name: max(seen, min(deadline, history.release_requested_at(name))) for name, seen in last_seen.items()
    }
    for (name, subject), (amount, start) in first_seen.items():
        if amount:
            yield subject, amount, start, ends[name]


def _amounts(member, owners):
    node, cpus, memory = member["node"], thousandths(member["cpus"]), member["memory_bytes"]
    amounts = Counter({("cores", node): cpus, ("RAM", node): memory})
    amounts.update(("port", f"{node}:{port}") for port in member["ports"])
    for gpu in member["gpus"]:
        amounts["GPU share", f"{node} {gpu['uuid']}"] += thousandths(gpu["share"])
        amounts["GPU memory", f"{node} {gpu['uuid']}"] += gpu["vram_bytes"] or 0
    for owner in ("team", "user"):
        amounts[f"{owner} gpus", owners[owner]] = sum(thousandths(gpu["share"]) for gpu in member["gpus"])
        amounts[f"{owner} cpus", owners[owner]] = cpus
        amounts[f"{owner} memory", owners[owner]] = memory
    return amounts.items()
