"""Random fleets and requests for tests of the scheduler alone."""

from msgspec.structs import replace

from promalloc.model.hardware import GpuSpec, NodeSpec
from promalloc.model.node import NodeState, NodeStatus
from promalloc.model.policy import Condition, Policy, Preference, Rule, Strategy
from promalloc.model.request import Group, Request
from promalloc.model.resources import Resources
from promalloc.model.selectors import Selector, ValueKind
from promalloc.model.snapshot import GpuSample, NodeSample, Use
from promalloc.model.units import GIB

MODELS = {"A100": 80 * GIB, "T4": 16 * GIB}


def _user(name):
    return (Condition("user", Selector(ValueKind.TEXT, (name,))),)


POLICY = Policy(
    rules=(
        Rule("cool", require=(Condition("gpu.temperature", Selector(ValueKind.NUMBER, most=80)),)),
        Rule("even", _user("even"), strategy=Strategy.BALANCE),
        Rule("picky", _user("picky"), (Condition("gpu.index", Selector(ValueKind.NUMBER, least=1)),)),
        Rule("cold", _user("cold"), prefer=(Preference("gpu.temperature", low=True), Preference("cpu.free"))),
    )
)


def some_specs(random, count):
    specs = []
    for row in range(count):
        name, usual, gpus = f"n{row:03}", random.choice(list(MODELS)), []
        for index in range(random.choice((0, 1, 2, 2, 4, 8, 8, 19))):
            model = usual if row % 11 or random.random() < 0.7 else "T4"
            gpus.append(GpuSpec(f"{name}-{index}", index, model, MODELS[model], MODELS[model]))
        cpus, memory = random.choice((16_000, 64_000)), random.choice((64, 512)) * GIB
        specs.append(
            NodeSpec(name, labels={"rack": f"r{row % 3}"}, cpus=cpus, memory=memory, gpus=tuple(gpus))
        )
    return specs


def some_status(random, spec, now):
    def reading():
        if random.random() < 0.05:
            return GpuSample(True, 4 * GIB, 1, temperature=60, uses=(Use("someone", "", 1, 4 * GIB),))
        return GpuSample(random.random() > 0.02, 0, 0, temperature=random.choice((40, 40, 40, 50, 95)))

    sample = NodeSample(now, random.choice((0, 0, 3000)), GIB, {gpu.uuid: reading() for gpu in spec.gpus})
    steady_at = now + random.choice((0, 0, 0, 5))
    return NodeStatus(NodeState.READY, None, sample, now + random.choice((10, 500, 500, 500)), steady_at)


def some_request(random):
    request = Request(
        gpus=random.choice((0, 250, 250, 600, 1000, 1000, 1000, 2000, 8000)),
        cpus=random.choice((None, 4000, 4000, 30_000)),
        memory=random.choice((None, 16 * GIB)),
        user=random.choice(("ann", "ann", "ann", "even", "picky", "cold")),
    )
    return replace(
        request,
        **random.choice(
            [
                *[{}] * 6,
                {"gpus": None, "vram": 10 * GIB},
                {"gpus": request.gpus or 1000, "gpu_model": ("T4",)},
                {"gpus": request.gpus or 1000, "min_gpu_memory": 40 * GIB},
                {"select": (("rack", ("r1",)),)},
                {"workers": 3},
                {"workers": 2, "same": ("rack",)},
                {"workers": 3, "colocate": True},
                {"head": Group(cpus=1000)},
                {"gpus": None, "total": Resources(gpus=6000), "uneven": True},
            ]
        ),
    )
