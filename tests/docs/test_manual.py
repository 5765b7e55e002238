"""Tests that apply to every page of the manual: its links, and the examples that need no set-up."""

import json
import re
import shlex
import subprocess

import click
import pytest

from promalloc.cli.main import main
from promalloc.model.policy import Policy
from promalloc.rules.loader import load_policy
from promalloc.web.errors import STATUS_OF
from promalloc.web.schemas.lease_request import AllocateBody
from promalloc_exporter.options import parse_options
from tests.support.cluster import demo_cluster
from tests.support.manual import code_blocks, command_lines, read_pages
from tests.support.tools import REPOSITORY

PAGES = {
    str(path.relative_to(REPOSITORY)): path.read_text(encoding="utf-8")
    for path in sorted([*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").rglob("*.md")])
}
WHOLE_MANUAL = "\n".join(PAGES.values())
REQUEST = r"(/allocate|/adopt) -H 'Content-Type: application/json' -d '([^']*)'\n```\n"
EXAMPLES = [
    pytest.param(*found, id=f"{name} {found[1][:40]}")
    for name, text in PAGES.items()
    for found in re.findall(REQUEST + r"(?:[^`]*```json\n([^`]*)```)?", text)
]
SOURCES = ("allocator", "benchmarks", "deploy", "exporter", "grafana", "rules", "tests")


def is_part_of(shown, real):
    if isinstance(shown, dict):
        return all(key in real and is_part_of(value, real[key]) for key, value in shown.items())
    if isinstance(shown, list):
        return len(shown) <= len(real) and all(map(is_part_of, shown, real))
    return shown == real


def without_code_blocks(text):
    return re.sub(r"(?s)```.*?```", "", text)


def exists(path, anchor):
    if not (anchor and path.exists()):
        return path.exists()
    headings = re.findall(r"(?m)^#+ (.*)", without_code_blocks(path.read_text(encoding="utf-8")))
    return anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize(("route", "body", "shown"), EXAMPLES)
def test_a_request_gets_the_reply_that_is_shown(make_cluster, route, body, shown):
    cluster = demo_cluster(make_cluster)
    reply = cluster.http.post(route, json=json.loads(body))
    if not shown:
        assert reply.status_code in (200, 201), reply.json
        return
    if lease := json.loads(shown).get("lease"):
        shown = shown.replace(lease, reply.json["lease"])
    assert is_part_of(json.loads(shown), reply.json), reply.json


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = REPOSITORY / name
    links = re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", without_code_blocks(PAGES[name]))
    assert [
        (target, anchor)
        for target, anchor in links
        if not exists(page.parent / target if target else page, anchor)
    ] == []


def test_pages_that_the_sources_mention_exist():
    files = [
        *REPOSITORY.glob("*.yml"),
        *(path for each in SOURCES for path in (REPOSITORY / each).rglob("*")),
    ]
    mentions = {
        found
        for path in files
        if path.suffix in (".py", ".yml", ".yaml", ".json", ".html", ".js")
        for found in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text(encoding="utf-8"))
    }
    assert ("docs/alerts.md", "promallocnodedown") in mentions
    assert [(name, anchor) for name, anchor in mentions if not exists(REPOSITORY / name, anchor)] == []


def test_the_index_leads_to_every_page():
    assert "(docs/README.md)" in PAGES["README.md"]
    index = PAGES["docs/README.md"]
    names = [name.removeprefix("docs/") for name in PAGES if name.startswith("docs/")]
    assert [name for name in names if f"({name})" not in index] == ["README.md"]


def test_every_whole_rules_file_loads():
    files = [each for each in code_blocks(WHOLE_MANUAL, "yaml") if each.startswith("version:")]
    assert len(files) > 2
    assert Policy() not in [load_policy(each.encode()) for each in files]


def test_every_shell_example_is_valid_shell():
    for block in code_blocks(WHOLE_MANUAL, "sh"):
        subprocess.run(["sh", "-n", "-c", block], check=True)


def test_every_command_and_flag_exists():
    examples = "\n".join([*command_lines(WHOLE_MANUAL), *code_blocks(WHOLE_MANUAL, "console")])
    lines = re.findall(r"(?m)(?:^|^\$ |\$\(|exec allocator )promalloc ([^#|)\n]*)", examples)
    lines += re.findall(r"`promalloc ([a-z][^`]*)`", without_code_blocks(WHOLE_MANUAL))
    assert len(lines) > 100
    for line in lines:
        command, words = main, line.partition(" -- ")[0].split()
        while isinstance(command, click.Group) and words:
            assert words[0] in command.list_commands(None), line
            command = command.get_command(None, words.pop(0))
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, line


def test_every_exporter_command_parses():
    lines = command_lines(WHOLE_MANUAL, "promalloc-exporter ")
    assert len(lines) > 10
    for line in lines:
        assert parse_options(shlex.split(line, comments=True)[1:]) != parse_options([])


def test_the_reference_has_every_request_field_and_error_code():
    page = read_pages("reference/api")
    assert [name for name in [*AllocateBody.model_fields, *STATUS_OF] if f"`{name}`" not in page] == []


def test_the_reference_has_every_route(make_cluster):
    def normalized(route):
        return re.sub(r"/(\{\w+\}|[A-Z]+\b)", "/*", route)

    described = {normalized(each) for each in re.findall(r"`([A-Z]+ /\S*)`", read_pages("reference/api"))}
    paths = make_cluster().get("/openapi.json")["paths"]
    served = {normalized(f"{method.upper()} {path}") for path in paths for method in paths[path]}
    assert served and served - described == set()
