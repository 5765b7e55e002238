"""Capacity and quotas, summed over the times in which each member was surely held."""

from collections import Counter, defaultdict

from tests.faults.checker.history import HOLDING, Violation


def thousandths(amount):
    return round(amount * 1000)


def check_limits(stories, site):
    limits, changes = _limits(site), defaultdict(list)
    for story in stories:
        for subject, amount, start, end in _claims(story):
            if start < end:
                changes[subject] += [(start, amount, story.lease), (end, -amount, story.lease)]
    violations, peaks = [], Counter()
    for subject, steps in changes.items():
        kind, name = subject
        is_quota = kind.startswith(("team ", "user "))
        if is_quota and subject not in limits:
            continue
        limit = 1 if kind == "port" else limits.get(subject, 0)  # what the fleet lacks has no room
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
        for uuid, memory in node["cards"].items():
            limits["GPU share", f"{name} {uuid}"], limits["GPU memory", f"{name} {uuid}"] = 1000, memory
    for quota in site["quotas"]:
        owner = "team" if "team" in quota else "user"
        for resource in quota.keys() - {owner}:
            amount = quota[resource]
            limits[f"{owner} {resource}", quota[owner]] = (
                amount if resource == "memory" else thousandths(amount)
            )
    return limits


def _claims(story):
    """A member is held from the first answer that shows it, to the start of the last call that does.

    It is also held until the answered deadline, unless its holder has by then asked to free it.
    """
    holding = [each for each in story.sightings if each.state in HOLDING]
    if not holding:
        return
    deadline, owners = max(each.deadline for each in holding), story.request or holding[0].view
    first_seen, last_seen = {}, defaultdict(float)
    for sighting in holding:
        for name, member in sighting.members.items():
            last_seen[name] = max(last_seen[name], sighting.start)
            for subject, amount in _amounts(member, owners):
                first_seen.setdefault((name, subject), (amount, sighting.end))
    ends = {name: max(seen, min(deadline, story.asked_to_free(name))) for name, seen in last_seen.items()}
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
