import re

import pytest

from promalloc.model.policy import (
    Condition,
    NodeEntry,
    Policy,
    Preference,
    Rule,
    SignalQuery,
    Strategy,
    TelemetrySettings,
)
from promalloc.model.request import Request
from promalloc.model.selectors import Selector, ValueKind
from promalloc.model.units import GIB
from tests.rules.loading import EVERY_KEY, load


def test_every_key_reaches_the_policy():
    policy = load(EVERY_KEY)
    assert policy.telemetry == TelemetrySettings('job="gpu", site!="b"', 90, 120, GIB, 90)
    assert policy.signals == {"flaps": SignalQuery("changes(up[1d])", 0)}
    match = (
        Condition("name", Selector(ValueKind.TEXT, ("ws-*",))),
        Condition("arch", Selector(ValueKind.TEXT, ("x86_64", "aarch64"))),
    )
    assert policy.nodes == (NodeEntry(match, {"pool": "desks"}, False, 2 * 10**9, 1500, 8 * GIB),)
    assert policy.rules == (
        Rule(
            "all",
            when=(
                Condition("workers", Selector(ValueKind.NUMBER, least=2, most=8)),
                Condition("ttl", Selector(ValueKind.DURATION, most=3600)),
            ),
            require=(
                Condition(
                    "gpu.model", Selector(ValueKind.MODEL, none_of=("H100", "H200"), allow_missing=True)
                ),
                Condition("memory.free", Selector(ValueKind.SIZE, least=GIB)),
            ),
            prefer=(
                Preference("signal.flaps", 2, low=True),
                Preference("cpu.free"),
                Preference("label.pool", selector=Selector(ValueKind.TEXT, ("desks",))),
            ),
            strategy=Strategy.BALANCE,
            defaults=Request(
                gpus=250,
                cpus=4000,
                memory=16 * GIB,
                disk=10**12,
                gpu_model=("A100",),
                min_gpu_memory=40 * 10**9,
                priority=-5,
                ttl=600,
                max_runtime=86400,
            ),
            max_runtime=7 * 86400,
        ),
        Rule("rule-2", defaults=Request(vram=20 * GIB), deny="Ask first."),
    )


@pytest.mark.parametrize("rest", ["", "telemetry:\nsignals: ~\nnodes: []\nrules:\n  -\n"])
def test_the_version_alone_is_enough(rest):
    assert load(f"version: 1\n{rest}") == Policy()


@pytest.mark.parametrize("text", ["no", "on", "1.10", "010", "1e3", "12:30", "2026-01-01"])
def test_what_yaml_would_convert_stays_text(text):
    policy = load(f"version: 1\nnodes:\n- labels:\n    rack: {text}\n  match:\n    name: {text}")
    assert policy.nodes[0].labels == {"rack": text}
    assert policy.nodes[0].match[0].selector.any_of == (text,)


def test_a_leading_zero_is_not_octal():
    assert load("version: 1\nnodes: [{reserve: {cpus: 010}}]").nodes[0].reserve_cpus == 10_000


@pytest.mark.parametrize(
    ("written", "text"), [('"null"', "null"), ("'! no'", "! no"), ("No!", "No!"), (r'"\ud83d\ude80"', "🚀")]
)
def test_odd_text_can_be_written(written, text):
    assert load(f"version: 1\nnodes:\n- labels:\n    a: {written}").nodes[0].labels == {"a": text}


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "capital keys": lambda text: re.sub(r"[a-z_.]+:", lambda key: key[0].upper(), text),
    "capital words": lambda text: re.sub(r"balance|allow|false|GiB|cpu.free", lambda w: w[0].upper(), text),
    "spaces round colons": lambda text: text.replace(": ", "  :   "),
    "spaces before units": lambda text: text.replace("GiB", " GiB").replace("1m30s", "1m 30s"),
    "blanks at line ends": lambda text: text.replace("\n", " \t\n"),
    "tabs after colons": lambda text: text.replace(": ", ":\t"),
    "empty rows": lambda text: text.replace("\n", "\n\n  \n"),
    "comments": lambda text: text.replace("\n", " # café\n"),
    "document markers": lambda text: f"%YAML 1.1\n---\n{text}...\n",
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_the_way_a_file_is_saved_makes_no_difference(way):
    assert load(SAVED_AS[way](EVERY_KEY)) == load(EVERY_KEY)


def test_anchors_and_merges_share_settings():
    nodes = "- &desk {idle_below: 1GiB, head_eligible: no}\n- {<<: *desk, head_eligible: yes}"
    assert load(f"version: 1\nnodes:\n{nodes}").nodes[1] == NodeEntry(head_eligible=True, idle_below=GIB)
