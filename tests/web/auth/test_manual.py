"""Tests the manual's examples of tokens and TLS."""

import re
import shlex
import subprocess

import pytest

from promalloc import server
from promalloc.cli.main import main
from promalloc.client.settings import settings_path
from promalloc.web.auth.rates import DEFAULT_RATE
from promalloc.web.auth.token_file import read_tokens
from promalloc_exporter.options import parse_options
from tests.support.manual import command_lines, read_pages
from tests.support.tools import tool
from tests.web.auth.guarded import promalloc, write_certificates

MANUAL = read_pages("how-to/manage-tokens", "how-to/set-up-tls", "reference/access")


@pytest.fixture
def as_admin(guarded, monkeypatch):
    listener = server.listen("127.0.0.1", 0)
    monkeypatch.setenv("PROMALLOC_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
    monkeypatch.setenv("PROMALLOC_TOKEN", guarded.secrets["admin"])
    with server.serving(guarded.app, listener):
        yield


def test_the_commands_and_the_prometheus_jobs_are_right(as_admin, tmp_path, monkeypatch):
    (tmp_path / "users.csv").write_text("user,teams\ndan,vision\n")
    monkeypatch.chdir(tmp_path)
    write_certificates(tmp_path)
    (tmp_path / "scrape.token").touch()
    for line in command_lines(MANUAL, "promalloc"):
        program, command, *arguments = shlex.split(line, comments=True)
        if program == "promalloc-exporter":
            parse_options([command, *arguments])
        elif command == "serve":
            main.get_command(None, command).make_context(command, arguments)
        elif command == "login":
            assert promalloc(command, *arguments).exit_code == 0 and settings_path().exists()
            settings_path().unlink()
        else:
            assert (done := promalloc(command, *arguments)).exit_code == 0, line + done.output
    assert [token.user for token in read_tokens(tmp_path / "tokens.jsonl")] == ["ops"]
    assert f"| {DEFAULT_RATE:,}, in bursts" in MANUAL

    (tmp_path / "prometheus.token").touch()
    (tmp_path / "prometheus.yml").write_text(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    subprocess.run([tool("promtool"), "check", "config", "prometheus.yml"], check=True, timeout=60)
