"""The user's settings file, naming leases by a prefix or a job, and shell completion."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from promalloc import Client
from tests.support.manual import code_blocks, read_pages


@pytest.fixture
def settings(tmp_path):
    path = tmp_path / "config/promalloc/config.yaml"
    path.parent.mkdir(parents=True)
    return path


def granted(run, *flags):
    lease = json.loads(run("allocate", "--dry-run", "--json", *flags).stdout)
    member = lease["members"][0]
    return len(member["gpus"]), member["cpus"], lease["job"]


def test_flags_beat_variables_which_beat_the_file(cluster, run, settings, monkeypatch):
    url = os.environ["PROMALLOC_URL"]
    settings.write_text("url: [127.0.0.1:1, 127.0.0.1:2]\ntoken: of-the-file\nca_file: ca.pem")
    assert Client().urls == (url,) and Client("http://other").urls == ("http://other",)
    monkeypatch.delenv("PROMALLOC_URL")
    transport = Client()._transport
    assert transport.urls == ("https://127.0.0.1:1", "https://127.0.0.1:2")
    assert (transport.token, transport.ca_file) == ("of-the-file", str(settings.with_name("ca.pem")))
    settings.write_bytes(f"\ufeff# mine\r\nURL: {url}\r\n\r\n".encode())
    assert "gpu-1" in run("nodes").stdout


def test_default_fields_give_way_to_the_request(cluster, run, settings):
    settings.write_text("gpus: 1\ngpu_model: H100\ncpus-per-task: 4\njob: mine")
    assert granted(run) == (1, 4, "mine")
    assert granted(run, "--gpus", 2, "-J", "other") == (2, 4, "other")
    assert granted(run, "--vram", "1GiB") == (1, 4, "mine")
    assert granted(run, "--gpus", 0) == (0, 4, "mine")
    assert granted(run, "--total", "gpus=3") == (3, 0, "mine")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("tokn: s3cret", ":1: 'tokn' is neither a setting nor a request field: did you mean token?"),
        ("token: s3cret\ngpus: many", ":2: gpus"),
        ("token: [s3cret", "not valid YAML"),
        ("s3cret", "must be a mapping"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_its_secret_is_not_shown(cluster, run, settings, text, advice):
    settings.write_text(text)
    said = run("allocate", "--gpus", 1, status=1).stderr
    assert str(settings) in said and advice in said and "s3cret" not in said


def test_the_manuals_settings_load(cluster, run, settings):
    settings.write_text(*code_blocks(read_pages("reference/settings"), "yaml"))
    assert granted(run) == (1, 4, None)


def test_release_takes_several_ids_a_prefix_or_a_job_and_only_the_users_own(cluster, run, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ann")
    ids = iter(["aaaa222222", "aaab222222", "bbbb222222", "cccc222222", "dddd222222", "eeee222222"])
    monkeypatch.setattr("promalloc.service.allocator.new_id", ids.__next__)
    for user, job in [("ann", None)] * 3 + [("ann", "train")] * 2 + [("bob", "train")]:
        cluster.grant(gpus=1, user=user, job=job)
    assert "could mean aaaa222222, aaab222222" in run("release", "aaa", status=1).stderr
    assert "no lease 'eee'" in run("release", "eee", status=1).stderr
    assert "no lease 'zzz'" in run("release", "aaab", "zzz", "bbbb222222", status=1).stderr
    assert len(json.loads(run("release", "--job", "train", "--json").stdout)["leases"]) == 2
    assert "no live lease" in run("release", "--job", "train", status=1).stderr
    assert [each["lease"] for each in cluster.get("/leases")["leases"]] == ["aaaa222222", "eeee222222"]


def test_the_documented_completion_completes_commands_and_flags():
    [line] = code_blocks(read_pages("reference/settings"), "sh")
    script = f"""{line.splitlines()[0]}
        try() {{
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            _promalloc_completion promalloc; echo $COMPREPLY
        }}
        try promalloc subm; try promalloc submit --max-runn"""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True).split() == [
        "submit",
        "--max-running",
    ]


@pytest.mark.parametrize(
    ("command", "spared"), [("jobs", "requests"), ("leases", "yaml"), ("submit", "flask")]
)
def test_a_command_loads_only_what_it_needs(command, spared):
    program = f"from promalloc.cli.main import main; main.get_command(None, {command!r})"
    program += "; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "click" in loaded and not {spared, "numpy", "rich.console"} & set(loaded)
