"""`promalloc rules test`, and the recipes of the manual that it runs."""

import re

import pytest
from click.testing import CliRunner

from promalloc.cli import rule_test_file
from promalloc.cli.main import main
from tests.support.manual import code_blocks, read_pages

RECIPES = {
    section.partition("\n")[0]: code_blocks(section, "yaml")
    for section in re.split(r"(?m)^## ", read_pages("how-to/write-a-policy"))[1:]
}
FLEET = "nodes: [{name: a, gpus: 8, gpu_model: NVIDIA H100}]\n"


@pytest.fixture
def rules_test(tmp_path):
    def run(rules, tests, encoding="utf-8"):
        (tmp_path / "rules.yaml").write_text(rules)
        (tmp_path / "tests.yaml").write_bytes(tests.encode(encoding))
        files = [str(tmp_path / name) for name in ("rules.yaml", "tests.yaml")]
        return CliRunner().invoke(main, ["rules", "test", *files], catch_exceptions=False)

    return run


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_passes_its_tests_and_they_fail_without_it(rules_test, name):
    rules, tests = RECIPES[name]
    assert (done := rules_test(rules, tests)).exit_code == 0, done.output
    assert "FAILED" in rules_test("version: 1", tests).output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_way_of_saving_makes_no_difference(rules_test, encoding):
    rules, tests = RECIPES["Desktops work at night"]
    saved = (
        tests.replace("\n", "\r\n")
        .replace("result: busy", "Result: BUSY")
        .replace("tue 20:00", "Tuesday 8pm")
    )
    assert rules_test(rules, saved, encoding).output == rules_test(rules, tests).output


@pytest.mark.parametrize(
    ("expect", "failure"),
    [
        ("{result: busy}", "expected busy, but got granted: it runs on a"),
        ("{nodes: b}", "expected nodes b, but got a"),
        ("{gpu_model: A100}", "but got NVIDIA H100"),
        ("{max_runtime: 1h}", "expected max_runtime 1h, but got none"),
        ("{preemptible: true}", "expected it to be preemptible"),
        ("{priority: 5}", "expected priority 5, but got 0"),
        ("{cpus: 2}", "expected 2 cores, but got 0 cores"),
        ("{rule: x}", "expected rule x to apply"),
    ],
)
def test_each_expectation_can_fail(rules_test, expect, failure):
    done = rules_test(
        "version: 1", f"{FLEET}tests:\n- {{request: {{gpus: 1, priority: 5}}, expect: {expect}}}"
    )
    assert (done.exit_code, "tests.yaml:3: " in done.output, failure in done.output) == (1, True, True), (
        done.output
    )


@pytest.mark.parametrize(
    ("tests", "problem"),
    [
        (FLEET, "the file has no tests"),
        (FLEET + "tests: [{request: {gpus: 1}}]", "a test needs expect"),
        (FLEET + "tests: [{request: {gpu_modle: a}, expect: {result: busy}}]", "did you mean gpu_model?"),
        (FLEET + "tests: [{request: {gpus: 1}, expect: {result: grantd}}]", "did you mean granted?"),
        (FLEET + "tests: [{request: {gpus: 1}, expect: {result: busy, nodes: a}}]", "only for a grant"),
        (FLEET + "tests: [{request: {gpus: 1}, at: 3/4/2027, expect: {result: busy}}]", "could mean"),
        (
            FLEET + "tests: [{request: {gpus: 1}, maintenance: [{nodes: b}], expect: {nodes: a}}]",
            "no node is called",
        ),
        ("nodes: [{name: a}, {name: a}]", "another node is named"),
        ("nodes: [{name: a, count: 1000}, {name: b}]", "may have 1000 nodes"),
        ("nodes: [{name: a, signals: {flaps: 1}}]", "no signal 'flaps'"),
    ],
)
def test_a_bad_file_of_tests_is_explained(rules_test, tests, problem):
    done = rules_test("version: 1", tests)
    assert (done.exit_code, problem in done.output) == (1, True), done.output


def test_the_manual_names_every_key():
    page = read_pages("how-to/try-rules-first")
    records = [each for each in vars(rule_test_file).values() if isinstance(each, rule_test_file.Record)]
    assert records and [key for each in records for key in each.keys if f"`{key}`" not in page] == []
