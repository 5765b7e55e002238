"""The rules loader: problems with real lines, or a policy that works and survives a BOM and CRLF."""

import re

from promalloc.cluster.node_table import configured
from promalloc.model.hardware import NodeSpec
from promalloc.rules.document import RulesError
from promalloc.rules.loader import load_policy
from promalloc.rules.reader import MAX_PROBLEMS
from tests.fuzz.bounded import cpu_seconds
from tests.rules.loading import EVERY_KEY
from tests.support.tools import REPOSITORY

MAX_LENGTH = 2000
WORDS = [
    *dict.fromkeys(re.findall(r"[\w.]+:? ?", EVERY_KEY)),
    *("<<: ", "&a ", "*a", "---\n", "%YAML 1.1\n", "%TAG ! ", "\n  - ", "? ", "|+\n", ">2\n", "null", "1e99"),
    *(
        "\\U",
        "\\ud83d",
        "\ufeff",
        "\x85",
        "\u2028",
        "\t",
        "[!",
        "discovery: ",
        "accept: ",
        "::1/128",
        "same: ",
    ),
]
# Short files, since the mutator finds more in many small runs than in a few large ones.
SEEDS = [
    *(f"version: 1\n{part}".encode() for part in re.split(r"\n(?=\w)", EVERY_KEY)[1:]),
    *(re.sub(rb"(?m)^ *#.*\n", b"", path.read_bytes()) for path in REPOSITORY.glob("rules/examples/*.yaml")),
    b"version: 1\ndiscovery: {accept: [10.0.0.0/24, 'fd00::/8']}",
    b'{"version": 1, "rules": [{"deny": "\\ud83d\\ude80", "same": ["rack"], "reclaim_idle": "1h"}]}',
    b"version: 1\nnodes:\n- &a {match: {name: '[a-c]*'}}\n- <<: *a\n  labels:\n    k: |\n      v",
    "version: 1\nqueue: {hold_for: 0s}".encode("utf-16"),
]
NODE = NodeSpec("ws-1", arch="x86_64", cpu_model="AMD EPYC 9654", labels={"pool": "desks"})


def check(data):
    with cpu_seconds(2):
        try:
            policy = load_policy(data)
        except RulesError as error:
            _check_problems(error.problems, data)
            return
        _use(policy)
    if not data.startswith((b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf")) and b"\r" not in data:
        assert load_policy(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")) == policy


def _check_problems(problems, data):
    assert 0 < len(problems) <= MAX_PROBLEMS
    line_ends = sum(map(data.count, (b"\n", b"\r", b"\x85", b"\xe2\x80", b"( ", b") ", b" (", b" )")))
    for line, message in problems:
        assert 1 <= line <= line_ends + 1
        assert message.isprintable() and len(message) < 1500, message
        assert not re.search(r"Error|<class|object at", message) or re.search(
            rb"(?i)error|class|object", data
        )


def _use(policy):
    configured(NODE, policy)
    for rule in policy.rules:
        for test in (*rule.when, *rule.require, *(each for each in rule.prefer if each.selector)):
            test.selector.describe().encode()
            test.selector.accepts("NVIDIA H100" if test.selector.kind.textual else 1.0)
    for quota in policy.quotas:
        limits = list(quota.limits.values())
        assert (
            (quota.team or quota.user)
            and (limits or quota.per)
            and all(0 <= limit < 2**63 for limit in limits)
        )
