"""Prometheus's replies, through the whole reader: only TelemetryError, and no free GPU without evidence.

The first byte says which query gets the rest as its reply. Every other query is told of a busy GPU.
"""

import json
from contextlib import suppress
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

from promalloc.cluster.free import free
from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.node_status import NodeTracker
from promalloc.cluster.node_table import configured
from promalloc.model.node import NodeState
from promalloc.model.policy import Policy, SignalQuery
from promalloc.store.rows import as_json
from promalloc.telemetry import prometheus
from promalloc.telemetry.prometheus_api import read_reply
from promalloc.telemetry.scrape import GPU_INVENTORY, METRICS
from promalloc.telemetry.source import TelemetryError
from promalloc_exporter import names
from tests.fuzz.bounded import cpu_seconds
from tests.telemetry.nodes import MINIMAL

MAX_LENGTH = 4000
NOW, BEFORE = 1015, 1000
POLICY = Policy(signals={"s": SignalQuery("signal")})
BUSY = MINIMAL.replace('used_bytes{uuid="GPU-plain"} 0', 'used_bytes{uuid="GPU-plain"} 9e9')
BUSY = BUSY.replace('free_bytes{uuid="GPU-plain"} 24000000000', 'free_bytes{uuid="GPU-plain"} 15e9')
MORE = """\
promalloc_gpu_compute_processes{uuid="GPU-plain"} 0
promalloc_gpu_nvlink_info{uuid="GPU-plain",peers="1,2"} 1
promalloc_listening_ports_info{ports="29500-29502"} 1
promalloc_usage_processes{user="u",lease="l"} 1
promalloc_usage_cpu_cores{user="u",lease="l"} 1
promalloc_mig_info{uuid="MIG-1",parent="GPU-other",profile="1c.2g"} 1
promalloc_gpu_compute_mode{uuid="GPU-plain"} 3
promalloc_usage_memory_bytes{user="u"} 1
promalloc_unreadable_gpus{vendor="AMD"} 1
"""
ODD_VALUES = ["0", "1", "0.5", "2", "-1", "NaN", "+Inf", "1e18", "1e308", "", "x"]
QUERIES = LISTING, LIVENESS, WITNESSES, READINGS, FULL, SIGNAL = range(6)


def _reply(text, stamps, kind="matrix", without=()):
    result = [
        {"metric": {"__name__": sample.name, "instance": "n", **sample.labels}}
        | (
            {"values": [[stamp, f"{sample.value:g}"] for stamp in stamps]}
            if kind == "matrix"
            else {"value": [stamps[-1], f"{sample.value:g}"]}
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name not in without
    ]
    body = {"status": "success", "data": {"resultType": kind, "result": result}}
    return json.dumps(body, separators=(",", ":")).encode()


def _replies(text, now):
    return {
        LISTING: _reply("up 1", [now], "vector"),
        LIVENESS: _reply("up 1", [BEFORE, now]),
        WITNESSES: _reply("scrape_series_added 0\nscrape_samples_scraped 14", [BEFORE, now]),
        READINGS: _reply(text, [now], without=GPU_INVENTORY),
        FULL: _reply(text, [now]),
        SIGNAL: _reply('x{uuid="GPU-plain"} 1', [now], "vector"),
    }


_FIRST, _SECOND = _replies(BUSY, BEFORE), _replies(BUSY, NOW)
SEEDS = [
    *(bytes([query]) + body for query, body in _replies(MINIMAL, NOW).items()),
    *(bytes([FULL]) + _reply(text, [NOW]) for text in (BUSY, MINIMAL + MORE)),
    bytes([LISTING]) + b'{"status":"error","error":"x","warnings":["y"],"isPartial":true}',
]
WORDS = [
    *sorted(METRICS),
    *(
        '"NaN"',
        '"+Inf"',
        '"-1"',
        '"0"',
        '"1"',
        '"1e308"',
        "1e308",
        "-1e308",
        "null",
        "\\ud800",
        "\\u0000",
        "[]",
    ),
    *(
        '"uuid":"GPU-plain",',
        '"uuid":"",',
        '"job":"j",',
        '"node":"m",',
        '"parent":"GPU-plain",',
        '[1015,"1"],',
    ),
    *('"value":[1015,"1"],', '"warnings":["w"],', '"isPartial":true,', "1e18", "1_0"),
]


class _Server:
    url = "http://127.0.0.1"

    def __init__(self):
        self.replies = _FIRST

    def query(self, expression, at=None, timeout=None):
        expression.encode()
        if expression.startswith("up"):
            return read_reply(200, self.replies[LISTING if at is None else LIVENESS])
        marks = {"scrape_": WITNESSES, "signal": SIGNAL, names.GPU_INFO: FULL, "|": READINGS}
        kind = next((kind for mark, kind in marks.items() if mark in expression), FULL)
        return read_reply(200, self.replies[kind])


def mutate(data, random):
    """Keeps the JSON whole, which a change of bytes seldom does. Raises if it is not whole to begin with."""
    reply = json.loads(data[1:])
    result = reply["data"]["result"]
    series = random.choice(result)
    point = random.choice(series.get("values") or [series["value"]])
    key = random.choice(
        [*series["metric"], "uuid", "parent", "job", "node", "index", "collector", "exported_uuid"]
    )
    match random.randrange(6):
        case 0:
            result.remove(series)
        case 1:
            result.insert(random.randrange(len(result)), series)
        case 2:
            series["metric"]["__name__"] = random.choice(sorted(METRICS))
        case 3:
            series["metric"][key] = random.choice(["", "GPU-plain", "MIG-1", "gpu", "1", "\0", "9" * 300])
        case 4:
            point[0] = random.choice([BEFORE, NOW, NOW + 0.001, NOW + 1, 0, -1e308, 1e308, 1e18])
        case 5:
            point[1] = random.choice(ODD_VALUES)
    return data[:1] + json.dumps(reply, separators=(",", ":")).encode()


def check(data):
    """Gives the UUIDs of the free GPUs."""
    if not data:
        return []
    query, body = data[0] % len(QUERIES), data[1:]
    server, now = _Server(), BEFORE
    source = prometheus.PrometheusSource(server, lambda: now, ())
    with cpu_seconds(1), patch.object(prometheus, "SHARD_TARGETS", 1 if query == FULL else 0):
        snapshot = source.read(POLICY)
        now = NOW
        # The good replies come last, since what a bad one left behind may break the next read.
        for server.replies in (_SECOND | {query: body}, _SECOND):
            with suppress(TelemetryError):
                snapshot = source.read(POLICY)
            if server.replies is not _SECOND:
                free_gpus = _free_gpus(snapshot)
    for uuid in free_gpus:
        assert query in (READINGS, FULL)
        _check_evidence(body, uuid)
    return free_gpus


def _free_gpus(snapshot):
    found, uuids = NodeTracker().update({}, snapshot, POLICY.telemetry, {}), []
    for spec, standing in zip(found.specs, found.statuses, strict=True):
        as_json(spec).encode()
        node = free(configured(spec, POLICY), standing, (), ())
        assert 0 <= node.cpus <= spec.cpus and 0 <= node.memory <= spec.memory < 2**63
        if standing.state is NodeState.READY:
            assert standing.sample.taken_at <= NOW, "a scrape from the future would never go stale"
            uuids += [
                gpu.uuid
                for gpu, free_gpu in zip(spec.gpus, node.gpus, strict=True)
                if free_gpu.state is GpuState.FREE
            ]
    return uuids


def _check_evidence(body, uuid):
    """Reads the reply again with the standard library."""
    reply = json.loads(body.decode(errors="replace"))
    assert reply["status"] == "success" and not reply.get("warnings") and not reply.get("isPartial")

    def values(name, **labels):
        return {
            float(text)
            for series in reply["data"]["result"]
            if series["metric"].items() >= {"__name__": name, "instance": "n", **labels}.items()
            for stamp, text in series.get("values", ())
            if stamp == NOW and "job" not in series["metric"]
        }

    assert values(names.NODE_INFO) and values(names.CPU_USED) and values(names.MEMORY_AVAILABLE)
    assert values(names.COLLECTOR_SUCCESS, collector="gpu") <= {1}
    if used := values(names.MIG_MEMORY_USED, uuid=uuid) if values(names.MIG_INFO, uuid=uuid) else None:
        assert max(used) < POLICY.telemetry.idle_below
        return
    assert values(names.GPU_HEALTHY, uuid=uuid) == {1}
    assert values(names.GPU_COMPUTE_PROCESSES, uuid=uuid) <= {0}
    assert values(names.GPU_MIG_ENABLED, uuid=uuid) <= {0}
    if not values(names.GPU_UNIFIED_MEMORY, uuid=uuid) - {0}:
        (used,) = values(names.GPU_MEMORY_USED, uuid=uuid)
        assert 0 <= used < POLICY.telemetry.idle_below
