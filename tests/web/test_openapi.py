import re

import jsonschema
from openapi_spec_validator import validate

from promalloc.site.demo import mixed_fleet


def test_the_document_is_valid_and_has_every_route(make_cluster):
    cluster = make_cluster()
    document = cluster.get("/openapi.json")
    validate(document)
    served = {
        (re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule), method.lower())
        for rule in cluster.http.application.url_map.iter_rules()
        if not rule.endpoint.startswith("page_")
        for method in rule.methods - {"HEAD", "OPTIONS"}
    }
    assert served == {(path, method) for path, methods in document["paths"].items() for method in methods}


def test_replies_match_their_schemas(make_cluster):
    cluster = make_cluster(*mixed_fleet(10))
    document = cluster.get("/openapi.json")
    names = {"lease_id": cluster.grant(gpus=1, gpu_model="MIG")["lease"], "name": "demo-07-mig"}
    names |= {"kind": "torchrun", "member": "worker-0"}
    bodies = (
        {"gpus": 0.5},
        {"gpus": 1, "dry_run": True},
        {"gpus": 8, "workers": 5},
        {"gpus": 9},
        {"total": {"gpus": 16}, "head": True, "ports": 2},
        {"gpus": -1},
    )
    calls = [("/allocate", "post", body) for body in bodies]
    calls += [("/adopt", "post", {"user": "demo-user"})] * 2
    calls += [(path, method, None) for path, methods in document["paths"].items() for method in methods]
    statuses = set()
    for path, method, body in calls:
        reply = cluster.http.open(path.format(**names), method=method, json=body)
        described = document["paths"][path][method]["responses"][str(reply.status_code)]
        schema = described["content"][reply.mimetype]["schema"] | {"components": document["components"]}
        jsonschema.validate(reply.json if reply.is_json else reply.text, schema)
        statuses.add(reply.status_code)
    assert statuses >= {200, 201, 400, 409, 415, 422}
