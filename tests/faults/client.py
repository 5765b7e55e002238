"""What a client does. The seed decides its choices; the answers and their timing decide the rest."""

from collections import deque
from itertools import count
from random import Random

from tests.faults.caller import Caller
from tests.faults.checker.history import LIVE, succeeded
from tests.faults.site import TEAMS, USERS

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
_EXTRAS = (  # each with its odds
    ("wait", True, 0.2),
    ("ports", 2, 0.2),
    ("priority", 1, 0.1),
    ("max_runtime", "1h", 0.6),
    ("max_runtime", "10m", 0.3),
)


class Client:
    def __init__(self, number, seed, addresses, recorder, finished):
        self._chance, self._finished = Random(f"{seed} client {number}"), finished
        self._caller = Caller(number, addresses, recorder, Random(f"{seed} route {number}"), finished)
        self._owner = {"team": TEAMS[number % len(TEAMS)], "user": USERS[number % len(USERS)]}
        self._keys = (f"c{number}-{serial}" for serial in count())
        self._held = {}  # the latest view of each live lease that it looks after
        self._answered = deque(maxlen=20)  # recent requests that made a lease, with the lease's id

    def run(self):
        try:
            while not self._finished.is_set():
                self._step()
        finally:
            self._caller.close()

    def _step(self):
        chance = self._chance
        if self._answered and chance.random() < 0.05:
            self._look_back(*chance.choice(self._answered))
        elif (slot := chance.randrange(_MAX_HELD)) >= len(self._held):
            self._ask()
        else:
            view = list(self._held.values())[slot]
            if view["state"] == "queued":
                actions = {self._poll: 6, self._renew: 2, self._release: 2}
            else:
                gang = len(view["members"]) > 1
                actions = {self._renew: 4, self._read: 1, self._release: 4, self._give_back: 4 * gang}
            chance.choices(list(actions), actions.values())[0](view["lease"])

    def _ask(self):
        chance = self._chance
        request = {
            "job": next(self._keys),
            **self._owner,
            "cpus": chance.choice((0.5, 1, 2, 4)),
            "memory": f"{chance.choice((2, 4, 8, 16))}GiB",
            "ttl": "20s",
            **chance.choice(_SHAPES),
        }
        request |= {field: value for field, value, odds in _EXTRAS if chance.random() < odds}
        abandoned = chance.random() < 0.02
        if abandoned:
            request["ttl"] = "2s"
        if chance.random() < 0.05:
            first_try = chance.choice((self._caller.race, self._caller.hang_up))
            first_try("POST", "/allocate", op="allocate", key=request["job"], request=request)
        if succeeded(call := self._allocate(request)):
            view = call["reply"]
            self._answered.append((request, view["lease"]))
            if view["state"] in LIVE and not abandoned:
                self._held[view["lease"]] = view

    def _allocate(self, request):
        return self._caller.call("POST", "/allocate", op="allocate", key=request["job"], request=request)

    def _look_back(self, request, lease):
        """Most of these leases have ended, and must stay so."""
        self._chance.choice((lambda _: self._allocate(request), self._read, self._renew))(lease)

    def _read(self, lease):
        self._about(lease, "read", "GET", "")

    def _poll(self, lease):
        self._about(lease, "poll", "GET", "?wait=1")

    def _renew(self, lease):
        self._about(lease, "renew", "POST", "/renew")

    def _release(self, lease):
        self._about(lease, "release", "DELETE", self._stopped())

    def _give_back(self, lease):
        member = self._chance.choice(self._held[lease]["members"])["id"]
        self._about(lease, "give_back", "DELETE", f"/members/{member}{self._stopped()}", member=member)

    def _stopped(self):
        return "?stopped=true" if self._chance.random() < 0.9 else ""

    def _about(self, lease, op, method, rest, **facts):
        call = self._caller.call(method, f"/leases/{lease}{rest}", op=op, lease=lease, **facts)
        if lease in self._held and call["reply"].get("state") in LIVE:
            self._held[lease] = call["reply"]
        else:
            self._held.pop(lease, None)
