"""The fleet and quotas of a fault run: far less than its clients want."""

import yaml

GIB = 1 << 30
TEAMS = [f"team-{number}" for number in range(4)]
# Each user works for several teams, so that the two kinds of quota cut across each other.
USERS = [f"user-{number}" for number in range(5)]

SITE = {
    "nodes": {
        f"node-{number}": {
            "cpus": 16,
            "memory": 64 * GIB,
            "cards": {f"GPU-{number}-{index}": 40 * GIB for index in range(4)},  # usable memory
        }
        for number in range(6)
    },
    "quotas": [
        *({"team": team, "gpus": 8, "cpus": 32, "memory": 128 * GIB} for team in TEAMS),
        *({"user": user, "gpus": 7, "cpus": 28, "memory": 112 * GIB} for user in USERS),
    ],
}


def rules(quotas):
    return yaml.safe_dump(
        {
            "version": 1,
            "telemetry": {"stale_after": "5s", "steady_for": "0s", "warm_up": "2s"},
            "quotas": [quota | {"memory": f"{quota['memory'] // GIB}GiB"} for quota in quotas],
        }
    )
