"""Times a durable grant over HTTP on 1,000 nodes, beside an empty Flask route with one SQLite commit.

Run as `python -m benchmarks.grant_latency`. It exits with 1 if the ratio of the medians is over the target.
"""

import time
from statistics import median, quantiles

from benchmarks.rig import allocator_on, floor_in, machine, scratch

NODES = 1000
TARGET_RATIO = 4
REQUEST = {"gpus": 1, "cpus": 4, "memory": "16GiB"}
# Rounds take turns, so that both sides meet the same noise, and span two scrapes of the whole fleet.
ROUNDS, CALLS_PER_ROUND, SECONDS_PER_ROUND = 60, 50, 0.5


def main() -> int:
    times: dict[str, list[float]] = {"floor": [], "grant": []}
    with scratch() as directory, floor_in(directory) as floor, allocator_on(NODES, directory) as allocator:
        for _ in range(ROUNDS):
            started = time.monotonic()
            for name, caller in (("floor", floor), ("grant", allocator)):
                times[name] += (
                    caller.timed("POST", "/allocate", REQUEST, 201)[0] for _ in range(CALLS_PER_ROUND)
                )
            time.sleep(max(0, started + SECONDS_PER_ROUND - time.monotonic()))
    print(f"{NODES} nodes x 8 GPUs, {ROUNDS * CALLS_PER_ROUND} calls each; {machine()}")
    for name, taken in times.items():
        print(f"{name}: median {median(taken):.2f} ms, p99 {quantiles(taken, n=100)[98]:.2f} ms")
    ratio = median(times["grant"]) / median(times["floor"])
    print(f"ratio of medians: {ratio:.2f} (target: at most {TARGET_RATIO})")
    return int(ratio > TARGET_RATIO)


if __name__ == "__main__":
    raise SystemExit(main())
