import getpass
import json
import re
import shlex
import subprocess
from datetime import UTC, datetime

import pytest

from promalloc.cli import output
from promalloc.model.units import GIB
from tests.support.allocator import COMMAND
from tests.support.cluster import node

TERMINAL = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}


def rows(result):
    return [re.split(r"\s{2,}", line) for line in result.stdout.splitlines()]


def test_allocate_shows_the_members_and_what_to_export(cluster, run):
    shown = run("allocate", "--gpus", 2, "--cpus", 1.5, "--memory", "64GiB", "--workers", 2)
    [lease] = cluster.get("/leases")["leases"]
    assert lease["user"] == getpass.getuser()
    assert shown.stdout.startswith(f"Lease {lease['lease']} is active")
    address = cluster.nodes["gpu-2"].address
    assert ["worker-1", "gpu-2", address, "0,1 (H100 80GB HBM3)", "1.5", "64GiB", "-"] in rows(shown)
    exports = [shlex.split(line)[1:] for line in shown.stdout.splitlines() if line.startswith("  export")]
    assert [dict(each.split("=") for each in line) for line in exports] == [
        m["env"] for m in lease["members"]
    ]


def test_every_flag_reaches_the_request(cluster, run):
    flags = (
        "--vram 20GiB --cpus 0 --memory 1GiB --disk 2GiB --gpu-model A100 --gpu-model H100 --workers 2 "
        "--min-gpu-memory 80GB --select Pool=training --select pool=desks --job j --user u --team t "
        "--priority -1 --ttl 5m --max-runtime 1h --json"
    )
    lease = json.loads(run("allocate", *flags.split()).stdout)
    request = cluster.service.store.lease(lease["lease"]).request
    assert (request.vram, request.cpus, request.memory, request.disk) == (20 * GIB, 0, GIB, 2 * GIB)
    assert (request.gpu_model, request.min_gpu_memory, request.workers) == (("A100", "H100"), 80 * 10**9, 2)
    assert request.select == (("pool", ("training", "desks")),)
    assert (request.job, request.user, request.team, request.priority) == ("j", "u", "t", -1)
    assert (request.ttl, request.max_runtime) == (300, 3600)


def test_a_dry_run_holds_nothing(cluster, run):
    shown = run("allocate", "--gpus", 0.5, "--dry-run").stdout
    assert "nothing is held" in shown and "0.5 share" in shown and "export" not in shown
    assert run("leases").stdout == "No leases.\n"


def test_a_refusal_explains_and_its_suggestion_works(cluster, run):
    cluster.grant(gpus=1, workers=2)
    flags = ["--gpus", 4, "--gpu-model", "H100 80GB", "--select", "pool=training"]
    shown = run("allocate", *flags, status=1)
    assert shown.stdout == ""
    assert shown.stderr.startswith("Refused (busy): ")
    assert re.search(r"(?m)^gpu-1 +maybe ", shown.stderr)
    assert json.loads(run("allocate", *flags, "--json", status=1).stdout)["code"] == "busy"
    assert (
        "is active" in run(*shlex.split(re.search("This fits now: promalloc (.*)", shown.stderr)[1])).stdout
    )


def test_a_repeated_key_gives_the_same_lease_and_fails_once_that_has_ended(cluster, run):
    command = ("allocate", "--gpus", 1, "--idempotency-key", "k", "--json")
    lease = json.loads(run(*command).stdout)
    assert json.loads(run(*command).stdout)["lease"] == lease["lease"]
    cluster.release(lease)
    assert json.loads(run(*command, status=1).stdout)["state"] == "released"


def test_renew_and_release(cluster, run):
    lease = cluster.grant(gpus=1)["lease"]
    assert json.loads(run("renew", lease, "--ttl", "2h", "--json").stdout)["ttl_seconds"] == 7200
    assert run("renew", lease).stdout.startswith(f"Lease {lease} is active; its deadline is ")
    assert run("release", lease).stdout == f"Lease {lease} is released.\n"
    assert cluster.gpus("gpu-1")[0] == "settling"
    assert json.loads(run("release", lease, "--stopped", "--json").stdout)["state"] == "released"
    assert cluster.gpus("gpu-1")[0] == "free"
    assert "Refused (lease_ended)" in run("renew", lease, status=1).stderr


def test_leases_are_listed_filtered_and_shown(cluster, run):
    gang = cluster.grant(gpus=2, cpus=4, memory="1GiB", workers=2, user="a", job="train")["lease"]
    ended = cluster.release(cluster.grant(gpus=0.5, user="b"))["lease"]
    assert [row[:8] for row in rows(run("leases"))] == [
        ["LEASE", "STATE", "USER", "JOB", "NODES", "GPUS", "CPUS", "RAM"],
        [gang, "active", "a", "train", "gpu-1 +1", "4", "8", "2GiB"],
    ]
    [_, row] = rows(run("leases", "--state", "all", "--user", "b"))
    assert row[:8] == [ended, "released", "b", "-", "gpu-1", "0.5", "-", "-"]
    assert json.loads(run("leases", "--json").stdout) == {"leases": [cluster.get(f"/leases/{gang}")]}
    assert run("leases", ended).stdout.startswith(f"Lease {ended} is released.")


def test_the_end_of_a_lease_is_its_max_runtime_and_not_its_next_renewal(cluster, run, monkeypatch):
    now = datetime.fromtimestamp(cluster.now, UTC)
    monkeypatch.setattr(output, "datetime", type("Clock", (datetime,), {"now": lambda _zone: now}))
    cluster.grant(cpus=1, ttl="2m")
    limited = cluster.grant(cpus=1, ttl="2m", max_runtime="3h")["lease"]
    assert [row[8] for row in rows(run("leases"))] == ["ENDS", "-", "in 3h"]
    assert "Its max_runtime ends in 3h." in run("leases", limited).stdout


def test_nodes_are_listed_filtered_and_shown(cluster, run):
    lease = cluster.grant(gpus=1, cpus=4, memory="12GiB")["lease"]
    cluster.nodes["gpu-1"].gpus[3].fault = "xid_79"
    cluster.nodes["gpu-2"].up = False
    cluster.nodes["new"] = node("new", up=False)
    cluster.scrape()
    listed = rows(run("nodes"))
    assert ["gpu-1", "ready", "H100 80GB HBM3", "2/4", "60/64", "500/512", "1 leased, 1 faulty"] in listed
    assert listed[-1] == ["Shown as free/total. 1 of 3 nodes ready, 2 GPUs free."]
    assert [row[0] for row in rows(run("nodes", "--state", "down"))[1:-2]] == ["gpu-2"]
    gpus = [(row[2], row[-1]) for row in rows(run("nodes", "gpu-1"))[-4:]]
    assert gpus == [("leased", lease), ("free", "-"), ("free", "-"), ("faulty", "xid_79")]
    nodes = json.loads(run("nodes", "--json").stdout)["nodes"]
    assert nodes == cluster.get("/nodes")["nodes"]
    for each in nodes:
        assert run("nodes", each["name"]).stdout.startswith(f"Node {each['name']} is {each['state']}")


def test_drain_and_undrain(cluster, run):
    assert re.fullmatch(
        r"Node gpu-1 is maintenance \(.*fans\)\.\n", run("drain", "gpu-1", "--reason", "fans").stdout
    )
    assert json.loads(run("drain", "gpu-2", "--json").stdout)["drained"] is True
    assert run("undrain", "gpu-1").stdout == "Node gpu-1 is ready.\n"
    assert json.loads(run("undrain", "gpu-2", "--json").stdout)["drained"] is False


@pytest.mark.parametrize("env", [{}, TERMINAL], ids=["pipe", "terminal"])
def test_markup_and_escapes_in_names_stay_text(cluster, run, env):
    markup = "[red]:smile:[/x] ?#%"
    cluster.nodes[markup] = node(markup, 8, gpu={"model": "a\x1b[2Jb"}, labels={"note": "a\x1b[2J\nb"})
    cluster.scrape()
    cluster.scrape(after=120)
    for command, status in [
        (("allocate", "--gpus", 8, "--job", markup), 0),
        (("allocate", "--gpus", 8), 1),
        (("leases",), 0),
        (("nodes",), 0),
        (("nodes", markup), 0),
        (("drain", markup, "--reason", markup), 0),
    ]:
        shown = run(*command, status=status, env=env).output
        assert markup in shown
        assert "\x1b[2J" not in shown
    shown = run("nodes", env=env).output
    assert r"a\x1b[2Jb" in shown
    assert ("\x1b[32mready" in shown) == bool(env)


def test_a_name_that_the_locale_cannot_show_is_escaped(cluster, monkeypatch):
    cluster.grant(cpus=1, job="café 🚀")
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    done = subprocess.run([*COMMAND, "leases"], capture_output=True, timeout=60)
    assert b"caf\xe9 \\U0001f680" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("allocate --gpus nan", 2, "is not a number"),
        ("allocate --select pool", 2, "write KEY=VALUE"),
        ("allocate --memory 64", 1, "'64' is not a size"),
        ("allocate --gpus 1e99", 1, "invalid_request"),
        ("allocate --gpus 1 --idempotency-key é", 1, "printable ASCII"),
        ("renew absent", 1, "not_found"),
        ("release ..", 1, "Refused"),
        ("drain absent", 1, "not_found"),
        ("leases --state actve", 1, "is not a state"),
        ("nodes --url http://[", 1, "URL is not valid"),
        ("serve", 2, "give either --prometheus URL or --scrape"),
        ("serve --scrape 127.0.0.1:99999", 2, "write [https://]HOST:PORT"),
        ("serve --prometheus ftp://127.0.0.1", 2, "write http[s]://"),
        ("up --listen 8000", 2, "write HOST:PORT"),
    ],
)
def test_a_mistake_gives_a_message(cluster, run, command, status, message):
    assert message in run(*command.split(), status=status).stderr


def test_no_allocator(run):
    assert "start one with `promalloc up`" in run("nodes", status=1).stderr
