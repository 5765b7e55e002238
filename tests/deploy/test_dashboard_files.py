import re

from grafana.generator.files import DASHBOARDS, render


def test_committed_dashboards_are_what_the_generator_writes():
    committed = {file.name: file.read_text() for file in DASHBOARDS.iterdir()}
    assert committed == render(), "Run: python -m grafana.generator"


def test_dashboards_name_no_particular_data_source():
    references = re.findall(r'"datasource": ({[^}]*}|"[^"]*")', "".join(render().values()))
    assert references
    assert [reference for reference in references if '"uid": "${datasource}"' not in reference] == []
