"""Where the allocator listens, and which names and pages it answers."""

import socket
from types import SimpleNamespace

import pytest
from click import ClickException

from promalloc.cli.guard import GuardOptions
from promalloc.web.app import create_app
from tests.support.cluster import node
from tests.web.auth.guarded import bearer, write_certificates, write_tokens

DEFAULTS = GuardOptions(tokens=None, no_auth=False, allow_host=(), rate_limit=0, tls_cert=None, tls_key=None)


def access_control(host="127.0.0.1", **options):
    return DEFAULTS._replace(**options).open(host, SimpleNamespace(getsockname=lambda: (host, 10836)))[0]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_it_needs_tokens_and_a_certificate_or_to_be_told(host, tmp_path, caplog):
    with pytest.raises(ClickException, match=r"--tokens FILE.*--no-auth"):
        access_control(host)
    assert socket.gethostname().lower() in access_control(host, no_auth=True).host_names
    assert "no authentication" in caplog.text
    write_tokens(tmp_path / "tokens")
    with pytest.raises(ClickException, match=r"unencrypted.*--tls-cert.*--plain-http"):
        access_control(host, tokens=tmp_path / "tokens")
    tls = write_certificates(tmp_path)
    assert access_control(host, tokens=tmp_path / "tokens", tls_cert=tls.cert, tls_key=tls.key).keyring
    assert "unencrypted" not in caplog.text
    assert access_control(host, tokens=tmp_path / "tokens", plain_http=True).keyring
    assert "unencrypted" in caplog.text
    with pytest.raises(ClickException, match="not both"):
        access_control(host, tokens=tmp_path / "tokens", tls_cert=tls.cert, tls_key=tls.key, plain_http=True)


def test_loopback_needs_nothing_but_a_named_token_file_must_be_there(tmp_path, caplog):
    assert [access_control(host).keyring for host in ("127.0.0.1", "127.0.0.9", "::1")] == [None] * 3
    assert caplog.text == ""
    with pytest.raises(ClickException, match="there is no token file"):
        access_control(tokens=tmp_path / "missing")
    with pytest.raises(ClickException, match="not both"):
        access_control(tokens=tmp_path / "missing", no_auth=True)


def test_an_empty_token_file_is_not_the_same_as_none(make_cluster, tmp_path):
    (tmp_path / "tokens").touch()
    http = create_app(make_cluster().service, access_control(tokens=tmp_path / "tokens")).test_client()
    assert http.get("/leases").status_code == 401


def test_only_addresses_and_known_names_are_answered(make_cluster, tmp_path):
    service, token = make_cluster().service, bearer(write_tokens(tmp_path / "tokens")["viewer"])
    own = ["127.0.0.1:1", "[::1]:1", "192.0.2.1", "LocalHost:1", "localhost.", "head.example:1"]
    others = ["other.example", "localhost.example", "127.0.0.1.example:1", "a.head.example", "a@localhost"]

    def answered(**options):
        http = create_app(service, access_control(**options)).test_client()
        replies = {each: http.get("/leases", headers={"Host": each, **token}) for each in own + others}
        return [each for each, reply in replies.items() if reply.status_code != 403]

    assert answered() == own[:-1]
    assert answered(allow_host=("Head.Example",)) == own
    assert answered(allow_host=("head.example",), tokens=tmp_path / "tokens") == own
    assert answered(tokens=tmp_path / "tokens") == own + others


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://localhost:8888"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"Origin": "http://localhost"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_a_post_with_no_body_is_taken_from_no_other_page(make_cluster, headers, status):
    cluster = make_cluster(node("a"))
    assert cluster.http.post("/nodes/a/drain", headers=headers).status_code == status
    assert cluster.get("/nodes/a")["drained"] == (status == 200)
