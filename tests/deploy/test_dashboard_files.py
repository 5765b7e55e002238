import pytest

from tests.deploy.dashboards import DASHBOARDS, PANELS


# The SDK favours a newer format, which older Grafana versions cannot load.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_committed_dashboards_are_what_the_generator_writes():
    from grafana.generator.files import OUTPUT_DIRECTORY, render

    committed = {file.name: file.read_text() for file in OUTPUT_DIRECTORY.iterdir()}
    assert committed == render(), "Run: python -m grafana.generator"


def test_dashboards_name_no_particular_data_source():
    variables = [variable for dashboard in DASHBOARDS for variable in dashboard["templating"]["list"]]
    queries = [variable for variable in variables if variable["type"] == "query"]
    targets = [target for panel in PANELS for target in panel["targets"]]
    assert {user["datasource"]["uid"] for user in [*queries, *PANELS, *targets]} == {"${datasource}"}
    assert {variable["name"] for variable in variables if variable["type"] == "datasource"} == {"datasource"}
