"""The files in rules/, and docs/reference/rules.md."""

import re

import pytest

from promalloc.cluster.attributes import NODE_ATTRIBUTES, REQUEST_ATTRIBUTES
from promalloc.model.policy import TelemetrySettings
from tests.rules.loading import EVERY_KEY, load
from tests.support.tools import REPOSITORY

DEFAULT = REPOSITORY / "rules/default.yaml"
MANUAL = (REPOSITORY / "docs/reference/rules.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "path", [DEFAULT, *sorted(REPOSITORY.glob("rules/examples/*"))], ids=lambda p: p.name
)
def test_a_shipped_file_loads(path):
    assert load(path.read_bytes()).rules


def test_the_default_file_shows_the_built_in_settings():
    assert load(DEFAULT.read_bytes()).telemetry == TelemetrySettings()


def test_the_default_file_loads_with_its_examples_switched_on():
    text = DEFAULT.read_text()
    policy = load(re.sub(r"(?m)^( *)# ", r"\1", text))
    assert [rule.name for rule in policy.rules] == re.findall(r"- name: (\S+)", text)
    assert policy.signals and policy.nodes


def test_the_manual_s_examples_load():
    examples = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
    assert examples
    assert all(load(example) != load("version: 1") for example in examples)


def test_the_manual_names_every_key_and_field():
    keys = {key for key in re.findall(r"([a-z_.]+):", EVERY_KEY) if "." not in key}
    names = keys | {*NODE_ATTRIBUTES, *REQUEST_ATTRIBUTES}
    assert {name for name in names if f"`{name}`" not in MANUAL and f"{name}:" not in MANUAL} == set()
