"""Times a durable grant of 64 workers x 8 GPUs over HTTP on 5,000 nodes, with and without `same: rack`.

Run as `python -m benchmarks.gang_latency`. It exits with 1 if a median is over the target.
"""

import time
from statistics import median, quantiles

from benchmarks.rig import allocator_on, floor_in, machine, scratch

NODES = 5000
TARGET_MS = 40
GANG = {"workers": 64, "gpus": 8, "cpus": 32, "memory": "256GiB"}
REQUESTS = {"anywhere": GANG, "same rack": GANG | {"same": "rack"}}
# The fleet fills and empties over two scrapes, so grants meet refreshes and other jobs.
ROUNDS, CALLS_PER_ROUND, SECONDS_PER_ROUND, JOBS_KEPT = 60, 5, 2, 30
AFTER_PAUSE = "first after a pause"


def main() -> int:
    times: dict[str, list[float]] = {name: [] for name in ("floor", *REQUESTS, AFTER_PAUSE)}
    held: list[str] = []
    with scratch() as directory, floor_in(directory) as floor, allocator_on(NODES, directory) as allocator:
        for _ in range(ROUNDS):
            started = time.monotonic()
            for name, request in [*REQUESTS.items()] * CALLS_PER_ROUND:
                taken, lease = allocator.timed("POST", "/allocate", request, 201)
                times[name].append(taken)
                held.append(lease["lease"])
                times["floor"].append(floor.timed("POST", "/allocate", GANG, 201)[0])
            times[AFTER_PAUSE].append(times["anywhere"][-CALLS_PER_ROUND])
            while len(held) > JOBS_KEPT:
                allocator.timed("DELETE", f"/leases/{held.pop(0)}?stopped=true", None, 200)
            time.sleep(max(0, started + SECONDS_PER_ROUND - time.monotonic()))
    print(f"64 workers x 8 GPUs on {NODES} nodes, {ROUNDS * CALLS_PER_ROUND} calls each; {machine()}")
    for name, taken_by in times.items():
        middle, high = median(taken_by), quantiles(taken_by, n=10)[8]
        ratio = middle / median(times["floor"])
        print(f"{name}: median {middle:.1f} ms, p90 {high:.1f} ms, {ratio:.1f} x floor")
    print(f"target: medians of at most {TARGET_MS} ms")
    return int(any(median(times[name]) > TARGET_MS for name in REQUESTS))


if __name__ == "__main__":
    raise SystemExit(main())
