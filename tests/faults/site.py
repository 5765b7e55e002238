"""The fleet and quotas of a fault run, which are far smaller than what its clients want."""

import yaml

GIB = 1 << 30
TEAMS = [f"team-{number}" for number in range(4)]
# Each user works for several teams, so that user quotas and team quotas overlap.
USERS = [f"user-{number}" for number in range(5)]
# The probes and the reservations each have a node of their own, so that they know what is free on it.
SHARED_POOL, PROBE_POOL, BOOKED_POOL = {"pool": "shared"}, {"pool": "probe"}, {"pool": "booked"}


def _node(number, gpus, labels):
    usable_memory = {f"GPU-{number}-{index}": 40 * GIB for index in range(gpus)}
    return {"cpus": 16, "memory": 64 * GIB, "gpus": usable_memory, "labels": labels}


SITE = {
    "nodes": {
        **{f"node-{number}": _node(number, 4, SHARED_POOL) for number in range(6)},
        "probe-node": _node(6, 1, PROBE_POOL),
        "booked-node": _node(7, 1, BOOKED_POOL),
    },
    "min_runtime": 1,
    "quotas": [
        *({"team": team, "gpus": 8, "cpus": 32, "memory": 128 * GIB} for team in TEAMS),
        *({"user": user, "gpus": 7, "cpus": 28, "memory": 112 * GIB} for user in USERS),
    ],
}


def rules(quotas):
    """Returns the text of a rules file with these quotas."""
    return yaml.safe_dump(
        {
            "version": 1,
            "telemetry": {"stale_after": "5s", "steady_for": "0s", "warm_up": "2s"},
            "queue": {"min_runtime": f"{SITE['min_runtime']}s"},
            "quotas": [quota | {"memory": f"{quota['memory'] // GIB}GiB"} for quota in quotas],
        }
    )
