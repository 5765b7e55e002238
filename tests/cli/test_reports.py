"""`promalloc events` and `promalloc waste`."""

import csv
import json

from promalloc.client.api import Client


def test_users_text_stays_text_in_tables_and_csv(cluster, run):
    lease = cluster.grant(gpus=1, user="=cmd|'x'", job="@SUM(A1)", team="[red]t", ttl="1d")
    cluster.start(lease)
    for _ in range(3):
        cluster.scrape(after=100)
    assert "=cmd|'x'" in run("waste").stdout
    [case] = csv.DictReader(run("waste", "--csv").stdout.splitlines())
    assert (case["kind"], case["user"], case["job"], case["team"]) == (
        "parked",
        "'=cmd|'x'",
        "'@SUM(A1)",
        "[red]t",
    )
    run("release", lease["lease"], "--reason", "+1;-2")
    last = list(csv.DictReader(run("events", "--csv").stdout.splitlines()))[-1]
    assert (last["action"], last["user"], last["reason"][:8]) == ("released", "'=cmd|'x'", "'+1;'-2;")
    assert "+1;-2" in run("events", "--lease", lease["lease"]).stdout
    assert run("waste").stdout == "Nothing is being wasted.\n"


def test_a_table_has_the_latest_events_and_json_has_all(cluster, run):
    for _ in range(60):
        cluster.release(cluster.grant(cpus=1), stopped=True)
    shown = run("events", "--kind", "lease")
    assert (len(shown.stdout.splitlines()), "latest 100" in shown.stderr) == (101, True)
    everything = json.loads(run("events", "--kind", "lease", "--json").stdout)["events"]
    assert len(everything) == 120 and Client().events(last=3) == everything[-3:]
    assert run("events", "--since", "2020-01-01", "--until", "2021-01-01").stdout == "No events.\n"
    assert "is not a kind" in run("events", "--kind", "leese", status=1).stderr
