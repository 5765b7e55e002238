"""The CA and the certificates of a site beyond loopback."""

import re
import socket
import ssl
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from promalloc.site import certificates
from promalloc.site.certificates import Validity
from promalloc.site.layout import NODE_NAME
from promalloc_exporter.tls import server_context
from tests.site.test_init import contents, init, promalloc
from tests.support.allocator import COMMAND
from tests.support.waiting import wait_until

ADDRESS = "192.0.2.1"


@pytest.fixture
def site(tmp_path):
    init(tmp_path, "--listen", f"{ADDRESS}:8000", "--name", "Head.Example.org.", "--name", "[2001:DB8::1]")
    return tmp_path


def is_trusted(pem, name, ca_file):
    """Makes a real handshake in memory, with the strict checks that Python 3.13 turns on."""
    trust = ssl.create_default_context(cafile=ca_file)
    trust.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = trust.wrap_bio(back, there, server_hostname=name)
    server = server_context(pem, pem).wrap_bio(there, back, server_side=True)
    for side in (client, server):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    try:
        client.do_handshake()
    except ssl.SSLCertVerificationError:
        return False
    return True


@pytest.mark.parametrize("ca_file", ["ca.pem", "secrets/node.pem"])
def test_only_the_allocators_key_passes_for_the_allocator(site, ca_file):
    allocator, node = site / "secrets/allocator.pem", site / "secrets/node.pem"
    for name in (ADDRESS, socket.gethostname(), "localhost", "127.0.0.1", "head.example.org", "2001:db8::1"):
        assert is_trusted(allocator, name, site / ca_file), name
        assert not is_trusted(node, name, site / ca_file), name
    assert is_trusted(node, NODE_NAME, site / ca_file)
    assert not is_trusted(allocator, "other.example.org", site / ca_file)
    assert Validity.read(allocator).expires > datetime.now(UTC) + timedelta(days=9 * 365)


def test_each_file_has_its_own_key_and_the_users_file_has_none(site):
    keys = {
        name: re.findall(rb"BEGIN PRIVATE KEY-+([^-]*)", content) for name, content in contents(site).items()
    }
    assert sorted(name for name, found in keys.items() if found) == [
        "secrets/allocator.pem",
        "secrets/ca.key",
        "secrets/node.pem",
    ]
    assert len({key for found in keys.values() for key in found}) == sum(map(len, keys.values())) == 3


def test_a_certificate_is_renewed_under_the_same_ca(site):
    pem, before = site / "secrets/allocator.pem", contents(site)
    assert "does not name new.example.org. To get a new one, delete" in init(
        site, "--name", "new.example.org"
    )
    assert contents(site) == before
    pem.unlink()
    assert "does not name" not in init(site, "--name", "new.example.org")
    assert [name for name, content in contents(site).items() if content != before[name]] == [
        "secrets/allocator.pem"
    ]
    assert all(is_trusted(pem, name, site / "secrets/node.pem") for name in (ADDRESS, "new.example.org"))


def test_a_missing_ca_key_is_never_replaced_in_silence(site):
    (site / "secrets/ca.key").unlink()
    init(site)
    (site / "secrets/node.pem").unlink()
    before = contents(site)
    done = promalloc("init", site)
    assert done.exit_code == 1 and "needs the CA's key" in done.output and contents(site) == before


def test_init_and_the_allocator_warn_before_a_certificate_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(certificates, "SERVER_LIFETIME", timedelta(days=20))
    output = init(tmp_path, "--listen", f"{ADDRESS}:8000")
    assert re.findall(r"(\w+)\.pem expires on", output) == ["allocator", "node"]
    pem = str(tmp_path / "secrets/allocator.pem")
    flags = [
        "--scrape",
        "--listen=127.0.0.1:0",
        f"--db={tmp_path}/db",
        f"--tls-cert={pem}",
        f"--tls-key={pem}",
    ]
    log = tmp_path / "log"
    with log.open("wb") as errors, subprocess.Popen([*COMMAND, "serve", *flags], stderr=errors) as allocator:
        try:
            wait_until(lambda: "allocator.pem expires on" in log.read_text(), 60)
        finally:
            allocator.kill()
