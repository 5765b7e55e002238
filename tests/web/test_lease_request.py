"""One schema both parses a request and renders it."""

import pytest

from promalloc.model.request import Request
from promalloc.web.schemas.lease_request import AllocateBody

MEMBER = {
    "gpus": 0.5,
    "cpus": 2,
    "memory": "16GiB",
    "disk": "500GiB",
    "gpu_model": ["A100", "H100"],
    "min_gpu_memory": "40GiB",
    "select": {"pool": ["a", "b"], "rack": ["r1"]},
}
BODIES = [
    MEMBER | {"workers": 2, "colocate": True, "mix_models": True, "near": "head", "head": MEMBER},
    {"vram": "8GiB", "job": "j", "user": "u", "team": "t", "priority": -1, "ttl": "2h", "max_runtime": "3h"},
    {
        "total": {"gpus": 12, "cpus": 1.5, "memory": "500GiB"},
        "uneven": True,
        "same": ["site"],
        "spread": "rack",
    },
    {"groups": [MEMBER | {"name": "train", "workers": 2}], "head": {"cpus": 1, "own_node": True}},
    {"near": {"latitude": 52.4, "longitude": 4.9}, "resident": "llama", "ports": 2},
    {"preemptible": True, "grace": "2m", "reservation": "r"},
]


@pytest.mark.parametrize("body", BODIES)
def test_a_request_is_rendered_as_it_was_sent(body):
    assert AllocateBody.render(AllocateBody.model_validate(body).to_request()) == body


def test_the_schema_and_the_examples_have_every_field_of_a_request():
    fields = set(Request.__struct_fields__) - {"adopted", "max_priority"}
    assert set(AllocateBody.model_fields) - {"resumes", "wait", "dry_run"} == fields
    assert {name for body in BODIES for name in body} == fields
