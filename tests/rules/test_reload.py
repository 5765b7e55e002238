from promalloc.rules.file import RulesFile
from promalloc.site.demo import simulated_exporters
from tests.support.allocator import Allocator
from tests.support.cluster import node
from tests.support.waiting import wait_until


def denying(message):
    return f"version: 1\ntelemetry: {{steady_for: 0s}}\nrules:\n  - deny: {message}\n"


def save_by_rename(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def test_a_file_that_is_still_being_written_is_not_taken(tmp_path):
    path, text = tmp_path / "rules.yaml", denying("second")
    path.write_text(denying("first"))
    rules = RulesFile(path)
    for length in range(len(text) + 1):
        path.write_text(text[:length])
        assert not rules.poll()
        assert (rules.policy.rules[0].deny, rules.failures) == ("first", 0)
    assert rules.poll()
    assert rules.policy.rules[0].deny == "second"
    assert not rules.poll()


def test_a_file_that_goes_away_keeps_its_rules_and_counts_once(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text(denying("first"))
    rules = RulesFile(path)
    path.unlink()
    assert not any(rules.poll() for _ in range(5))
    assert (rules.policy.rules[0].deny, rules.failures) == ("first", 1)
    assert "No such file" in rules.problems[0].message
    path.write_text(denying("first"))
    assert [rules.poll(), rules.poll(), rules.problems] == [False, True, []]


def test_a_running_allocator_follows_edits_and_outlasts_a_bad_one(tmp_path):
    with (
        simulated_exporters([node("a", gpus=1)]) as targets,
        Allocator(tmp_path, "--scrape", *targets, rules=denying("first")) as allocator,
    ):

        def denial():
            return allocator.ask(gpus=1).json()["detail"].split()[-1]

        def shows(metric):
            return f"promalloc_allocator_{metric}\n" in allocator.call("GET", "/metrics").text

        allocator.wait_for_nodes(1)
        assert denial() == "first"
        save_by_rename(allocator.rules_file, denying("second"))
        wait_until(lambda: denial() == "second")

        save_by_rename(allocator.rules_file, denying("third").replace("deny", "denny"))
        wait_until(lambda: f"{allocator.rules_file}:4: unknown key 'denny'" in allocator.log)
        assert shows("rules_valid 0.0") and shows("rules_reload_failures_total 1.0")
        assert denial() == "second"

        allocator.rules_file.write_text("version: 1\ntelemetry: {steady_for: 0s}")
        wait_until(lambda: allocator.ask(gpus=1).status_code == 201)
        assert shows("rules_valid 1.0")
