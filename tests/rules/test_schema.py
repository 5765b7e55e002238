"""The schema for editors must agree with the loader."""

import json

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from promalloc.cli.main import main
from tests.docs.test_manual import WHOLE_MANUAL
from tests.rules.loading import EVERY_KEY, problems
from tests.support.manual import code_blocks, read_pages
from tests.support.tools import REPOSITORY

SCHEMA = json.loads(CliRunner().invoke(main, ["rules", "schema"]).output)
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)


def keys_in(schema):
    if isinstance(schema, list):
        return set().union(*map(keys_in, schema))
    if not isinstance(schema, dict):
        return set()
    return set(schema.get("properties", ())) | keys_in(list(schema.values()))


def test_it_is_a_schema_whose_keys_are_all_in_the_manual():
    VALIDATOR.check_schema(SCHEMA)
    manual = read_pages("reference/rules", "reference/waste")
    assert [key for key in keys_in(SCHEMA) if f"`{key}`" not in manual and f"{key}:" not in manual] == []


def test_it_accepts_every_shipped_and_documented_file():
    files = [each for each in code_blocks(WHOLE_MANUAL, "yaml") if each.startswith("version:")]
    files += [EVERY_KEY, *(path.read_text() for path in REPOSITORY.glob("rules/**/*.yaml"))]
    assert [error.message for each in files for error in VALIDATOR.iter_errors(yaml.safe_load(each))] == []


@pytest.mark.parametrize(
    "mistake",
    [
        "quota: []",
        "rules: [{requre: {arch: x86_64}}]",
        "rules: [{require: {gpu.modle: H100}}]",
        "rules: [{when: {gpu.model: H100}}]",
        "rules: [{require: {memory.free: {min: 8}}}]",
        "rules: [{max_runtime: two days}]",
        "rules: [{strategy: tight}]",
        "rules: [{reclaim_unused: {below: 5%}}]",
        "quotas: [{team: a, gpu_hours: 1, per: fortnight}]",
        "nodes: [{reserve: {gpus: 1, for: {max_runtime: {most: 2h}}}}]",
    ],
)
def test_it_rejects_what_the_loader_does(mistake):
    text = f"version: 1\n{mistake}"
    assert problems(text)
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
