"""One entry in the registry is all that a new rule attribute needs."""

import pytest

from promalloc.cluster.attributes import (
    NODE_ATTRIBUTES,
    REQUEST_ATTRIBUTES,
    FromAccounting,
    FromGpuSample,
    FromGpuSpec,
    FromNodeConfig,
    FromNodeSample,
    FromRequest,
)
from promalloc.model.request import Request
from promalloc.model.selectors import ValueKind
from promalloc.rules.loader import load_policy
from promalloc.scheduler.outcome import Placement
from promalloc.scheduler.place import place
from tests.scheduler.world import World


def decide(rule, request):
    world = World(1, 12, load_policy(f"version: 1\nrules: [{rule}]".encode()))
    return place(world.cluster, request, world.now)


@pytest.mark.parametrize(
    ("attribute", "refusal"),
    [
        (FromNodeConfig(ValueKind.NUMBER, lambda node: len(node.spec.gpus)), "never_fits"),
        (FromGpuSpec(ValueKind.SIZE, lambda gpu: gpu.usable), "never_fits"),
        (FromNodeSample(ValueKind.SIZE, lambda sample: sample.memory_used), "busy"),
        (FromGpuSample(ValueKind.TEXT, lambda reading: str(reading.temperature)), "busy"),
        (FromAccounting(ValueKind.SIZE, lambda free: free.memory // 2), "busy"),
    ],
)
def test_a_new_node_attribute_is_loaded_tested_and_explained(monkeypatch, attribute, refusal):
    monkeypatch.setitem(NODE_ATTRIBUTES, "new", attribute)
    one = "1B" if attribute.kind is ValueKind.SIZE else "1"
    assert isinstance(decide(f"{{require: {{new: {{min: {one}}}}}}}", Request(gpus=1000)), Placement)
    refused = decide(f"{{require: {{new: {{max: {one}, not: {one}}}}}}}", Request(gpus=1000))
    assert refused.code == refusal
    assert "new must be at most 1" in refused.detail


def test_a_new_request_attribute_can_be_used_in_when(monkeypatch):
    ports = FromRequest(ValueKind.NUMBER, lambda request, _: request.ports)
    monkeypatch.setitem(REQUEST_ATTRIBUTES, "ports", ports)
    rule = "{when: {ports: {min: 3}}, deny: too many ports}"
    assert decide(rule, Request(ports=3)).code == "denied"
    assert isinstance(decide(rule, Request(ports=2)), Placement)
