"""Bad input gets a 4xx that names the field, and never a 500."""

import json
import socket
from contextlib import closing
from http.client import HTTPResponse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promalloc import server
from promalloc.web.app import create_app
from promalloc.web.http_server import serving
from promalloc.web.schemas.lease_request import AllocateBody
from tests.support.cluster import Cluster, node


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("api"), [node("a", 8), node("b", 8)])) as made:
        yield made


def post(cluster, body, path="/allocate", **options):
    return cluster.http.post(path, data=body, **{"content_type": "application/json", **options})


@pytest.mark.parametrize(
    ("body", "field", "remedy"),
    [
        ('{"gpus": 1', "body", "line 1"),
        ("", "body", "not JSON"),
        ("[1]", "body", "JSON object"),
        (b'{"job": "\xff"}', "body", "UTF-8"),
        ("[" * 30_000, "body", "nested too deeply"),
        ('{"workers": ' + "9" * 5000 + "}", "body", "too many digits"),
        ('{"gpus": 1, "gpus": 2}', "gpus", "twice"),
        ('{"gpu": 1}', "gpu", "did you mean gpus?"),
        ('{"gpus": "1"}', "gpus", "number"),
        ('{"gpus": true}', "gpus", "number"),
        ('{"gpus": NaN}', "gpus", "finite"),
        ('{"cpus": 1e999}', "cpus", "finite"),
        ('{"gpus": -1}', "gpus", "greater than or equal to 0"),
        ('{"gpus": 1.5}', "gpus", "whole number of GPUs"),
        ('{"gpus": 0.0001}', "gpus", "three decimals"),
        ('{"workers": 1000000000}', "workers", "10000"),
        ('{"workers": 0}', "workers", "1"),
        ('{"memory": 64}', "memory", "needs its unit"),
        ('{"memory": "64"}', "memory", "a number and a unit"),
        ('{"memory": "1,5GB"}', "memory", "not a size"),
        ('{"ttl": 30}', "ttl", "needs its unit"),
        ('{"ttl": "0s"}', "ttl", "at least 1s"),
        ('{"gpus": 1, "vram": "1GiB"}', "vram", "combined with gpus"),
        ('{"gpu_model": "H100"}', "gpu_model", "add gpus or vram"),
        ('{"job": "a\\nb"}', "job", "one line"),
        ('{"job": "\\ud800"}', "job", ""),
        ('{"select": {"pool": 3}}', "select.pool", "string"),
        ('{"wait": "yes"}', "wait", "boolean"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_names_its_field_and_the_remedy(cluster, body, field, remedy):
    reply = post(cluster, body)
    assert (reply.status_code, reply.mimetype) == (400, "application/problem+json")
    assert (reply.json["code"], reply.json["status"]) == ("invalid_request", 400)
    (error,) = reply.json["errors"]
    assert error["field"] == field
    assert remedy in error["message"]


def test_every_bad_field_is_named_at_once(cluster):
    errors = post(cluster, '{"gpus": -1, "memory": 3, "colour": "red"}').json["errors"]
    assert {each["field"] for each in errors} == {"gpus", "memory", "colour"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_is_read(cluster, encoding):
    assert post(cluster, '{\r\n"gpus": 1, "dry_run": true\r\n}\r\n'.encode(encoding)).status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "code"),
    [
        ("POST", "/allocate", {"data": '{"gpus": 1}'}, 415, "json_required"),
        ("POST", "/allocate", {"json": {"job": "x" * 70_000}}, 413, "too_large"),
        ("POST", "/allocate?dry_run=true", {"json": {}}, 400, "invalid_request"),
        (
            "POST",
            "/allocate",
            {"json": {}, "headers": {"Idempotency-Key": "k" * 256}},
            400,
            "invalid_request",
        ),
        ("GET", "/allocate", {}, 405, "method_not_allowed"),
        ("GET", "/nowhere", {}, 404, "not_found"),
        ("GET", "/leases/none", {}, 404, "not_found"),
        ("POST", "/leases/%00/renew", {}, 404, "not_found"),
        ("DELETE", "/leases/none", {}, 404, "not_found"),
        ("DELETE", "/leases/none?stopped=perhaps", {}, 400, "invalid_request"),
        ("GET", "/nodes/none", {}, 404, "not_found"),
        ("POST", "/nodes/none/drain", {}, 404, "not_found"),
        ("GET", "/leases?limit=0", {}, 400, "invalid_request"),
        ("GET", "/leases?after=" + "9" * 30, {}, 400, "invalid_request"),
        ("GET", "/leases?state=asleep", {}, 400, "invalid_request"),
        ("GET", "/nodes?colour=red", {}, 400, "invalid_request"),
    ],
)
def test_every_error_is_problem_json(cluster, method, path, options, status, code):
    reply = cluster.http.open(path, method=method, **options)
    assert (reply.status_code, reply.json["code"], reply.mimetype) == (
        status,
        code,
        "application/problem+json",
    )
    assert cluster.get("/leases")["leases"] == []


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b"GET /%s HTTP/1.1\r\n\r\n" % (b"a" * 40_000), "invalid_request"),
        (b"POST /allocate HTTP/1.1\r\nContent-Length: 9000000000\r\n\r\n", "too_large"),
    ],
    ids=["URL", "body"],
)
def test_an_oversized_request_gets_problem_json_too(cluster, sent, code):
    listener = server.listen("127.0.0.1", 0)
    with (
        serving(create_app(cluster.service), listener),
        socket.create_connection(listener.getsockname(), timeout=30) as connection,
    ):
        connection.sendall(sent)
        answer = HTTPResponse(connection)
        answer.begin()
        assert json.loads(answer.read())["code"] == code


FIELDS = st.sampled_from(sorted(AllocateBody.model_fields))
PLAUSIBLE = st.sampled_from([0, 1, 2, 0.5, 1024, 10_000, "1GiB", "0B", "1024PiB", "1s", "H100", "[", "a"])
VALUES = st.recursive(
    PLAUSIBLE | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=10),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(FIELDS | st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)


@settings(max_examples=600)
@given(st.dictionaries(FIELDS, PLAUSIBLE | VALUES, max_size=4))
def test_no_body_gives_a_500(cluster, body):
    reply = post(cluster, json.dumps(body | {"dry_run": True}))
    assert reply.status_code in (200, 400, 403, 409, 422), reply.json
