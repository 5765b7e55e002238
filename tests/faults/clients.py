"""The clients of a fault run. Their choices depend on the seed and on the answers that they get."""

import time
from collections import deque
from contextlib import closing
from datetime import UTC, datetime
from itertools import count, cycle
from random import Random

from tests.faults.caller import (
    Caller,
    allocation,
    cancellation,
    dry_run,
    member_release,
    read,
    release,
    renewal,
    reservation,
)
from tests.faults.checker.availability import COSTLY_CLIENT
from tests.faults.checker.history import LIVE, succeeded
from tests.faults.site import BOOKED_POOL, PROBE_POOL, SHARED_POOL, TEAMS, USERS

_MAX_HELD = 2
_SHAPES = (
    {"gpus": 1},
    {"gpus": 1},
    {"gpus": 2},
    {"gpus": 4},
    {"gpus": 0.25},
    {"gpus": 0.5},
    {"gpus": 0.6},
    {"vram": "7GiB"},
    {"vram": "20GiB"},
    {"cpus": 10},
    {"memory": "40GiB"},
    {"gpus": 1, "workers": 2},
    {"gpus": 1, "workers": 2, "head": True},
    {"gpus": 0.5, "workers": 3, "colocate": True},
    {"workers": 2, "head": True},
)
_EXTRAS = (  # a field, its value, and the probability that a request has it
    ("wait", True, 0.2),
    ("ports", 2, 0.2),
    ("priority", 1, 0.1),
    ("preemptible", True, 0.25),
    ("grace", "1s", 0.5),
    ("max_runtime", "1h", 0.6),
    ("max_runtime", "10m", 0.3),
)
_SIXTEEN_GROUPS = [{"name": f"group-{n}", "workers": 39, "cpus": (n + 1) / 100} for n in range(16)]
_COSTLY_DRY_RUNS = (
    {"cpus": 0.001, "workers": 9000, "colocate": True},  # six nodes have ports for no more
    {"gpus": 0.5, "workers": 4000, "colocate": True},
    {"groups": _SIXTEEN_GROUPS, "colocate": True},
)
# It needs nearly all of the shared cores, so it waits in the queue, and a hold is planned for it.
_COSTLY_WAITING = {"cpus": 0.024, "workers": 3990, "colocate": True}
QUEUE_RACE, COSTLY_REQUEST = "requests that raced a waiting job", "costly requests"  # tags of calls
BOOKING_RACE = "requests that raced for a reserved time"
_BOOK_AHEAD, _BOOK_FOR = 10, 20  # seconds; the first is enough to preempt a guest


class Client:
    """Repeats `step` until the run is over."""

    operations_between_steps = 0  # made by the other clients

    def __init__(self, name, seed, addresses, recorder, finished):
        self._random, self._recorder, self._finished = Random(f"{seed} client {name}"), recorder, finished
        self._caller = Caller(name, addresses, recorder, Random(f"{seed} route {name}"), finished)
        self._jobs = (f"{name}-{serial}" for serial in count())

    def run(self):
        with closing(self._caller):
            next_step = 0
            while self._recorder.wait_for(next_step, self._finished):
                next_step = self._recorder.operations + self.operations_between_steps
                self.step()

    def step(self):
        raise NotImplementedError


class RandomClient(Client):
    """Asks for leases of many shapes, and renews, reads, releases or abandons them."""

    def __init__(self, number, *context):
        super().__init__(f"c{number}", *context)
        self._owner = {"team": TEAMS[number % len(TEAMS)], "user": USERS[number % len(USERS)]}
        self._held = {}  # the latest reply about each of its live leases
        self._recent = deque(maxlen=20)  # requests that made a lease, with the lease's id

    def step(self):
        random = self._random
        if self._recent and random.random() < 0.05:
            self._revisit(*random.choice(self._recent))
        elif (slot := random.randrange(_MAX_HELD)) >= len(self._held):
            self._ask()
        else:
            view = list(self._held.values())[slot]
            if view["state"] == "queued":
                actions = {self._poll: 6, self._renew: 2, self._release: 2}
            elif view["preempt_at"]:
                actions = {self._renew: 1, self._release: 4}
            else:
                has_several = len(view["members"]) > 1
                actions = {self._renew: 4, self._read: 1, self._release: 4, self._give_back: 4 * has_several}
            random.choices(list(actions), actions.values())[0](view["lease"])

    def _ask(self):
        random = self._random
        request = {
            "job": next(self._jobs),
            **self._owner,
            "select": SHARED_POOL,
            "cpus": random.choice((0.5, 1, 2, 4)),
            "memory": f"{random.choice((2, 4, 8, 16))}GiB",
            "ttl": "20s",
            **random.choice(_SHAPES),
        }
        request |= {field: value for field, value, probability in _EXTRAS if random.random() < probability}
        abandoned = random.random() < 0.02
        if abandoned:
            request["ttl"] = "2s"
        call, first_try = allocation(request), random.random()
        if first_try < 0.025:
            self._caller.race(call, call)
        elif first_try < 0.05:
            self._caller.hang_up(call)
        if succeeded(answer := self._caller.call(call)):
            view = answer["reply"]
            self._recent.append((request, view["lease"]))
            if view["state"] in LIVE and not abandoned:
                self._held[view["lease"]] = view

    def _revisit(self, request, lease):
        """Repeats a call about an earlier lease. Most of those have ended, and must stay ended."""
        self._random.choice((lambda _: self._caller.call(allocation(request)), self._read, self._renew))(
            lease
        )

    def _read(self, lease):
        self._call(read("read", f"/leases/{lease}", lease=lease))

    def _poll(self, lease):
        self._call(read("poll", f"/leases/{lease}?wait=1", lease=lease))

    def _renew(self, lease):
        self._call(renewal(lease))

    def _release(self, lease):
        self._call(release(lease, stopped=self._random.random() < 0.9))

    def _give_back(self, lease):
        member = self._random.choice(self._held[lease]["members"])["id"]
        self._call(member_release(lease, member, stopped=self._random.random() < 0.9))

    def _call(self, call):
        lease, reply = call["lease"], self._caller.call(call)["reply"]
        if lease in self._held and reply.get("state") in LIVE:
            self._held[lease] = reply
        else:
            self._held.pop(lease, None)


class QueueRacer(Client):
    """Tries to take a GPU from a waiting job of high priority, at the moment that the GPU is released.

    The release goes to one allocator, and new requests go to the others. The GPU is the probe node's only
    one, which no other client asks for. In every second race, a job that waits for cores has the queue's one
    hold, so that only the order protects the waiting job.
    """

    operations_between_steps = 250

    def __init__(self, *context):
        super().__init__("racer", *context)
        self._hold_is_taken = cycle((True, False))

    def step(self):
        gpu, cores = {"gpus": 1}, {"cpus": 9}
        blocked = [cores, cores | {"priority": 101, "wait": True}] if next(self._hold_is_taken) else []
        wanted = [gpu, *blocked, gpu | {"priority": 100, "wait": True}]
        answers = [self._caller.call(self._allocation(each)) for each in wanted]
        if (answers[0]["status"], answers[-1]["status"]) == (201, 202):
            rivals = [self._allocation(gpu) | {"tag": QUEUE_RACE} for _ in range(2)]
            self._caller.race(release(answers[0]["reply"]["lease"]), *rivals)
            # Repeating a request settles it, if its allocator died in the race.
            answers += [self._caller.call(allocation(each["request"])) for each in rivals]
        # Waiting jobs are released first. One that gets cancelled is known to have waited through the race.
        leases = [each["reply"] for each in answers if succeeded(each)]
        for lease in sorted(leases, key=lambda each: each["state"] != "queued"):
            self._caller.call(release(lease["lease"]))

    def _allocation(self, fields):
        owner = {"user": "racer", "team": "racer"}
        return allocation({"job": next(self._jobs), **owner, "select": PROBE_POOL, "ttl": "30s", **fields})


class Booker(Client):
    """Asks all allocators at once for the same time on one GPU, and then uses the reservation that won.

    In every second race a preemptible guest has the GPU. In the others, a rival asks for a long lease on it.
    """

    operations_between_steps = 250

    def __init__(self, *context):
        super().__init__("booker", *context)
        self._has_guest = cycle((True, False))

    def step(self):
        start, has_guest = int(time.time()) + _BOOK_AHEAD, next(self._has_guest)
        when = {"start": datetime.fromtimestamp(start, UTC).isoformat(), "duration": f"{_BOOK_FOR}s"}
        calls = [reservation(self._request(when)) for _ in range(3 if has_guest else 2)]
        other = allocation(self._request({"ttl": "30s", "preemptible": has_guest, "user": "guest"}))
        answers = [self._caller.call(other)] if has_guest else []
        rivals = calls if has_guest else self._random.sample([*calls, other], 3)
        self._caller.race(*(each | {"tag": BOOKING_RACE} for each in rivals))
        # Repeating a request settles it, if its allocator died in the race.
        replies = [each["reply"] for each in [*answers, *map(self._caller.call, rivals)] if succeeded(each)]
        booked = [each["reservation"] for each in replies if "lease" not in each]
        for lease in (each for each in replies if "lease" in each):
            if booked:
                self._poll(lease, lambda view: view["preempt_at"], start)
            self._caller.call(release(lease["lease"]))
        for name in booked:
            self._use(name, start)
        for name in booked:
            self._caller.call(cancellation(name))

    def _use(self, name, start):
        job = self._request({"reservation": name, "ttl": "30s", "wait": True})
        if succeeded(answer := self._caller.call(allocation(job))):
            self._poll(answer["reply"], lambda view: view["members"], start + _BOOK_FOR / 2)
            self._caller.call(release(answer["reply"]["lease"]))

    def _poll(self, view, is_done, until):
        while view.get("state") in LIVE and not is_done(view) and time.time() < until:
            lease = view["lease"]
            view = self._caller.call(read("poll", f"/leases/{lease}?wait=2", lease=lease))["reply"]

    def _request(self, fields):
        owner = {"user": "booker", "team": "booker"}
        return {"job": next(self._jobs), **owner, "select": BOOKED_POOL, "gpus": 1, **fields}


class CostlyClient(Client):
    """Sends the requests that take the allocator longest to decide, and keeps one in the queue meanwhile."""

    operations_between_steps = 500

    def __init__(self, *context):
        super().__init__(COSTLY_CLIENT, *context)

    def step(self):
        common = {"user": COSTLY_CLIENT, "team": COSTLY_CLIENT, "select": SHARED_POOL, "ttl": "20s"}
        waiting = {"job": next(self._jobs), **common, **_COSTLY_WAITING, "wait": True, "priority": -1}
        answer = self._caller.call(allocation(waiting) | {"tag": COSTLY_REQUEST})
        self._caller.race(*(dry_run(common | each) | {"tag": COSTLY_REQUEST} for each in _COSTLY_DRY_RUNS))
        if succeeded(answer):
            self._caller.call(release(answer["reply"]["lease"]))
