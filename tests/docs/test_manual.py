"""The README and the manual say what the product does."""

import json
import re

import click
import pytest

from promalloc.cli.main import main
from promalloc.model.policy import Policy
from promalloc.rules.loader import load_policy
from promalloc.site.demo import mixed_fleet
from promalloc.web.errors import STATUS_OF
from promalloc.web.schemas.lease_request import AllocateBody
from tests.support.tools import REPOSITORY

PAGES = {
    str(path.relative_to(REPOSITORY)): path.read_text()
    for path in [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
}
REQUEST = r"(/allocate|/adopt) -H 'Content-Type: application/json' -d '([^']*)'\n```\n"
EXAMPLES = [
    pytest.param(*found, id=f"{name} {found[1][:40]}")
    for name, text in PAGES.items()
    for found in re.findall(REQUEST + r"(?:[^`]*```json\n([^`]*)```)?", text)
]


def is_part_of(shown, real):
    if isinstance(shown, dict):
        return all(key in real and is_part_of(value, real[key]) for key, value in shown.items())
    if isinstance(shown, list):
        return len(shown) <= len(real) and all(map(is_part_of, shown, real))
    return shown == real


@pytest.mark.parametrize(("route", "body", "shown"), EXAMPLES)
def test_a_request_gets_the_reply_that_is_shown(make_cluster, route, body, shown):
    cluster = make_cluster(*mixed_fleet(20), rules=(REPOSITORY / "rules/default.yaml").read_text())
    reply = cluster.http.post(route, json=json.loads(body))
    if not shown:
        assert reply.status_code in (200, 201), reply.json
        return
    if lease := json.loads(shown).get("lease"):
        shown = shown.replace(lease, reply.json["lease"])
    assert is_part_of(json.loads(shown), reply.json), reply.json


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name]):
        path = (REPOSITORY / name).parent / target if target else REPOSITORY / name
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_whole_rules_file_loads():
    files = [each for text in PAGES.values() for each in re.findall(r"```yaml\n(version:[^`]*)```", text)]
    assert len(files) > 2
    assert Policy() not in [load_policy(each.encode()) for each in files]


def test_every_command_and_flag_exists():
    lines = [
        line
        for text in PAGES.values()
        for block in re.findall(r"(?s)```sh\n(.*?)```", text)
        for line in re.findall(r"(?:^|\$\()promalloc ([^#|)\n]*)", block.replace("\\\n", ""), re.MULTILINE)
    ]
    assert len(lines) > 30
    for line in lines:
        command, words = main, line.partition(" -- ")[0].split()
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, line


def test_the_readme_leads_to_every_page():
    assert [
        name for name in PAGES if name.startswith("docs/") and f"({name})" not in PAGES["README.md"]
    ] == []


def test_the_manual_has_every_field_code_and_metric(make_cluster):
    metrics = re.findall(r"# TYPE (promalloc\w+)", make_cluster(*mixed_fleet(1)).http.get("/metrics").text)
    wanted = [*AllocateBody.model_fields, *STATUS_OF, *(each for each in metrics if "_created" not in each)]
    assert [
        name
        for name in wanted
        if f"`{name}`" not in PAGES["docs/reference/api.md"] + PAGES["docs/reference/metrics.md"]
    ] == []
