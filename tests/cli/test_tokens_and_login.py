"""Tokens in the database, with several teams and with an expiry, and the login files that carry them."""

import json
import os
from contextlib import closing

import pytest
import yaml

from promalloc import server
from promalloc.client.settings import settings_path
from promalloc.rules.file import RulesFile
from promalloc.service.service import Service
from promalloc.store.store import Store
from promalloc.web.app import create_app
from promalloc.web.auth.access_control import AccessControl
from promalloc.web.auth.keyring import Keyring
from promalloc.web.http_server import TlsFiles, serving
from tests.support.cluster import node, run_loops
from tests.support.manual import code_blocks, read_pages
from tests.web.auth.guarded import Guarded, bearer, write_certificates


@pytest.fixture
def guarded(make_cluster, serve, monkeypatch, tmp_path):
    made = Guarded(make_cluster(node("a", gpus=8)), tmp_path / "tokens")
    serve(made.app)
    monkeypatch.setenv("PROMALLOC_TOKEN", made.secrets["admin"])
    monkeypatch.chdir(tmp_path)
    return made


def listed(run):
    return json.loads(run("tokens", "list", "--json").stdout)["tokens"]


def test_a_new_or_revoked_token_holds_on_another_allocator(guarded, run, tmp_path):
    cluster, copy = guarded.cluster, tmp_path / "copy"
    copy.write_bytes(guarded.token_file.read_bytes())
    with closing(Service(Store(cluster.database), RulesFile(None), cluster, lambda: cluster.now)) as other:
        http = create_app(other, AccessControl(Keyring(copy))).test_client()
        secrets = [run("tokens", "create", "bob").stdout.strip(), guarded.secrets["teammate"]]
        assert [http.get("/nodes", headers=bearer(each)).status_code for each in secrets] == [200, 200]
        assert run("tokens", "revoke", "bob").stdout.count("Revoked") == 2
        run_loops(other, "database")
        assert [http.get("/nodes", headers=bearer(each)).status_code for each in secrets] == [401, 401]
    events = cluster.get("/events?kind=token&actor=ops")["events"]
    assert [each["action"] for each in events] == ["created", "revoked", "revoked"]
    stored = b"".join(path.read_bytes() for path in cluster.database.parent.glob("leases.db*"))
    assert secrets[0].encode() not in stored and "bob" not in [each["user"] for each in listed(run)]


def test_a_change_to_the_token_file_is_an_event(guarded, run):
    run("tokens", "revoke", "bob", "--tokens", guarded.token_file)
    guarded.cluster.wait(1)
    guarded.call("admin", "GET /nodes")
    guarded.cluster.wait(1)
    assert [each["action"] for each in guarded.cluster.get("/events?kind=token&user=bob")["events"]] == [
        "created",
        "revoked",
    ]


def test_nobody_can_plant_a_token_while_none_is_needed(cluster, run):
    assert "takes no tokens" in run("tokens", "create", "eve", "--role", "admin", status=1).stderr


@pytest.mark.parametrize("in_file", [False, True])
def test_a_request_picks_one_of_its_token_s_teams(guarded, run, in_file):
    where = ["--tokens", guarded.token_file] * in_file
    guarded.secrets["eve"] = run(
        "tokens", "create", "eve", "--team", "nlp", "--team", "Vision", *where
    ).stdout.strip()
    replies = [
        guarded.call("eve", "POST /allocate", {"gpus": 1, "team": team}).json
        for team in (None, "vision", "x")
    ]
    assert [each.get("team") for each in replies] == ["nlp", "Vision", None]
    assert "is for the teams 'nlp', 'Vision'" in replies[2]["detail"]


@pytest.mark.parametrize("role", ["user", "admin"])
def test_a_token_that_has_expired_only_serves_its_running_jobs(guarded, run, role):
    cluster, call = guarded.cluster, guarded.call
    guarded.secrets["eve"] = run(
        "tokens", "create", "eve", "--role", role, "--expires", "2099-01-01 00:00Z"
    ).stdout.strip()
    own, other = (call(each, "POST /allocate", {"gpus": 1}).json["lease"] for each in ("eve", "owner"))
    waiting = call("eve", "POST /allocate", {"gpus": 8, "wait": True}).json["lease"]
    cluster.now = 4070908800
    assert "expired on 2099-01-01" in call("eve", "POST /allocate", {"gpus": 1}).json["detail"]
    routes = ("GET /nodes", "GET /tokens", f"GET /leases/{other}", f"DELETE /leases/{other}")
    assert [call("eve", each).status_code for each in routes] == [401, 401, 403, 403]
    assert [each["lease"] for each in call("eve", "GET /leases?user=ann").json["leases"]] == [own, waiting]
    assert call("eve", f"POST /leases/{own}/renew", {"max_runtime": "300d"}).status_code == 401
    assert call("eve", f"POST /leases/{waiting}/renew").status_code == 401
    assert call("eve", "GET /nodes/a").status_code == 200
    routes = (f"GET /leases/{own}", f"POST /leases/{own}/renew", f"DELETE /leases/{own}")
    assert [call("eve", each).status_code for each in routes] == [200] * 3


def test_a_login_file_is_all_that_a_user_needs(guarded, run, monkeypatch, tmp_path):
    made, listener = write_certificates(tmp_path), server.listen("127.0.0.1", 0)
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    (tmp_path / "both.pem").write_bytes(made.key.read_bytes() + made.ca.read_bytes())
    with serving(guarded.app, listener, TlsFiles.checked(made.cert, made.key)):
        shown = run(
            "tokens",
            "create",
            "eve",
            "--team",
            "t",
            "--login-file",
            "eve.yaml",
            "--url",
            url,
            "--ca-file",
            "both.pem",
        )
        file = tmp_path / "eve.yaml"
        assert file.stat().st_mode & 0o777 == 0o600 and "PRIVATE" not in file.read_text()
        for name in ("PROMALLOC_URL", "PROMALLOC_TOKEN"):
            monkeypatch.delenv(name)
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
        logged_in = run("login", file)
        assert "You are eve, in t" in logged_in.stdout and "pma_" not in shown.output + logged_in.output
        assert json.loads(run("allocate", "--gpus", "1", "--json").stdout)["user"] == "eve"
    assert settings_path().stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "old",
    [
        "# mine\ngpus: 2\nURL:\n  - http://a\n  - http://b\n# why\nca-file: x\ntoken: old\njob: a # note\n",
        "\ufeff---\r\n  token: |\r\n    old\r\n  gpus: 2\r\n  job: a",
        "{token: old, gpus: 2, job: a}",
    ],
)
def test_logging_in_keeps_the_other_settings(guarded, run, old):
    run("tokens", "create", "eve", "--login-file", "eve.yaml")
    settings_path().parent.mkdir(parents=True)
    settings_path().write_bytes(old.encode())
    assert "PROMALLOC_TOKEN is set" in run("login", "eve.yaml").stderr
    new = settings_path().read_text()
    assert yaml.safe_load(new) | {"token": ""} == {
        "url": os.environ["PROMALLOC_URL"],
        "token": "",
        "gpus": 2,
        "job": "a",
    }
    assert "old" not in new and new.count("#") == old.count("#")


def test_a_refused_or_wrong_file_changes_nothing(guarded, run, tmp_path):
    run("tokens", "create", "eve", "--login-file", "eve.yaml")
    assert "exists" in run("tokens", "create", "dan", "--login-file", "eve.yaml", status=1).stderr
    run("tokens", "revoke", "eve")
    assert "revoked" in run("login", "eve.yaml", status=1).stderr
    (tmp_path / "bare").write_text(guarded.secrets["owner"])
    assert guarded.secrets["owner"] not in run("login", "bare", status=1).output
    assert not settings_path().exists() and "dan" not in [each["user"] for each in listed(run)]


@pytest.mark.parametrize(
    "saved",
    [
        code_blocks(read_pages("how-to/manage-tokens"), "csv")[0],
        "\ufeffOur users\r\n\r\nUser;Teams;Expires\r\n"
        "ann;vision, students;30 Sep 2099\r\n;;\r\n bob ;students;\r\n```",
    ],
)
def test_tokens_are_made_in_bulk(guarded, run, tmp_path, saved):
    (tmp_path / "users.csv").write_bytes(saved.encode())
    run("tokens", "create", "--from", "users.csv", "--out", "logins", "--expires", "2098-06-15 12:00Z")
    made = [
        (each["user"], each["teams"], each["expires_at"][:6]) for each in listed(run) if each["expires_at"]
    ]
    assert sorted(made) == [("ann", ["vision", "students"], "2099-0"), ("bob", ["students"], "2098-0")]
    assert "You are bob" in run("login", "logins/bob.login.yaml").stdout


@pytest.mark.parametrize(
    ("rows", "problem"),
    [("eve,\nEve,", "twice"), ("eve,\ndan,2001-01-01", "line 3"), ("eve,3/4/2099", "could mean")],
)
def test_a_bad_row_makes_no_token(guarded, run, tmp_path, rows, problem):
    (tmp_path / "users.csv").write_text(f"user,expires\n{rows}")
    before = listed(run)
    assert problem in run("tokens", "create", "--from", "users.csv", "--out", "logins", status=1).stderr
    assert listed(run) == before and not (tmp_path / "logins").exists()


def test_a_user_s_name_cannot_steer_its_file_elsewhere(guarded, run, tmp_path):
    (tmp_path / "users.csv").write_text("user\n../eve")
    run("tokens", "create", "--from", "users.csv", "--out", "logins")
    assert [each.name for each in (tmp_path / "logins").iterdir()] == ["..%2Feve.login.yaml"]


def test_a_column_that_would_be_left_out_makes_no_token(guarded, run, tmp_path):
    (tmp_path / "users.csv").write_text("user,group,valid until\ndan,students,2099-03-01\n")
    assert (
        "'group' is not known"
        in run("tokens", "create", "--from", "users.csv", "--out", "to", status=1).stderr
    )
    assert "dan" not in [each["user"] for each in listed(run)]


def test_a_login_that_cannot_be_tried_changes_nothing_and_shows_no_secret(guarded, run, tmp_path):
    secret, url = guarded.secrets["owner"], os.environ["PROMALLOC_URL"]
    (tmp_path / "tls").write_text(f"url: {url.replace('http', 'https')}\ntoken: {secret}")
    (tmp_path / "typo").write_text(f"{{url: x, token:{secret}}}")
    for file in ("tls", "typo", secret):
        assert secret[15:30] not in run("login", file, status=1).output
    assert not settings_path().exists()
