"""A query is rejected if no server could run it, and only then."""

import json

import pytest
from click.testing import CliRunner

from promalloc.cli.main import main
from promalloc.rules.document import RulesError
from promalloc.rules.file import RulesFile
from promalloc.telemetry.prometheus_api import PrometheusAccess, PrometheusClient, QueryRejected
from tests.rules.loading import load, problems
from tests.support.victoria import victoria_metrics

BROKEN = {
    "max(rate(up[5m])": "a ( is never closed",
    "rate(up[5m)": "a [ is never closed",
    "rate(up[5m)]": "brackets close in the wrong order",
    "rate(up[5m]))": "a ) was never opened",
    'up{job="a"': "a { is never closed",
    "range_median(up[5i] default 0": "a ( is never closed",
    'up{job="a}': "a quotation mark is never closed",
    "up{job=\u201ca\u201d}": "curly quotation marks",
    "up +": "missing after an operator",
    "up and": "missing after an operator",
    "up{job=}": "missing after an operator",
    "up * / 2": "missing before an operator",
    "up && up": "write `and` or `or`",
    "up = 1": "compared with ==",
    "free memory": "no operator between them",
    "sum by node (up)": "need parentheses",
    "up{job=a}": "needs quotation marks",
    "up{job}": "needs a value",
    'up{job=="a"}': "matched with =",
    'up{job="a" node="b"}': "no comma",
    "rate(up[5min])": "needs a duration",
    'up{job=~"gpu-(1|2"}': "not a regular expression",
    'up{job=~"*-gpu"}': "not a regular expression",
    'up{job=~"(?!test).*"}': "look-ahead",
    r'up{job=~"a\.b"}': "write each backslash twice",
    "# up": "only a comment",
}
METRICS_QL = [
    "rate(up)",
    "up default 0",
    "range_median(up[5i]) if up > 1",
    "median(up) by (node) limit 3",
    'WITH (f = {job="a"}, s = "x") up{f, node=s}',
    "rate(up[1h-5m]) keep_metric_names",
    "(up, down,)",
    r"a\(b + c.d",
    'up{job="(" + "b"} # not closed: [ "',
    r'up{job=~"[\\w-.]+|\\Q(\\E"}',
    r"up{job=~`gpu-\d+`}",
]
NEWER_PROMQL = [
    '{"gpu.memory", "node.name"="a"}',
    "rate(up[5m * 2])",
    "max_over_time(up[step()])",
    "increase(up[5m] anchored)",
    "up + fill_right(0) down",
    "a_function_of_next_year(up)",
]


def rules_with(query):
    return f"version: 1\nsignals:\n  mine:\n    query: {json.dumps(query)}\n"


@pytest.mark.parametrize(("query", "cause"), BROKEN.items())
def test_a_broken_query_is_rejected_with_its_line_and_cause(query, cause):
    ((line, message),) = problems(rules_with(query))
    assert line == 4
    assert "mine" in message and cause in message


@pytest.mark.parametrize(
    "query", [*METRICS_QL, *NEWER_PROMQL, "up offset NaN", "(" * 9000 + "up" + ")" * 9000]
)
def test_a_query_that_only_the_parser_cannot_read_is_left_to_the_server(query):
    assert load(rules_with(query)).signals["mine"].query == query


def test_the_most_lenient_server_agrees(tmp_path):
    with victoria_metrics(tmp_path, []) as url:
        server = PrometheusClient(PrometheusAccess(url))

        def accepts(query):
            try:
                server.query(query)
            except QueryRejected:
                return False
            return True

        assert [query for query in (*BROKEN, *METRICS_QL) if accepts(query)] == METRICS_QL


def test_a_selector_with_a_broken_pattern_is_rejected():
    ((line, message),) = problems("version: 1\ntelemetry:\n  selector: job=~'gpu-[12'\n")
    assert line == 3 and "not a regular expression" in message
    assert load("version: 1\ntelemetry:\n  selector: job=~`gpu-\\d`\n").telemetry.selector == r"job=~`gpu-\d`"


def test_the_check_the_start_and_a_reload_all_reject_it(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text(rules_with("up"))
    serving = RulesFile(path)
    path.write_text(rules_with("max(up"))
    result = CliRunner().invoke(main, ["rules", "check", str(path)])
    assert result.exit_code == 1 and result.output.startswith(f"{path}:4: ")
    with pytest.raises(RulesError):
        RulesFile(path)
    assert not (serving.poll() or serving.poll())
    assert serving.problems and serving.policy.signals["mine"].query == "up"


def test_the_check_warns_of_a_function_that_it_does_not_know(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text(rules_with("rat(up[5m])"))
    result = CliRunner().invoke(main, ["rules", "check", str(path)])
    assert result.exit_code == 0 and "unknown function with name 'rat'" in result.stderr
