"""`promalloc tokens`, and how a running allocator follows the file."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from promalloc.model.token import Role
from promalloc.web.auth.keyring import Keyring
from promalloc.web.auth.token_file import editing, new_token, read_tokens
from tests.web.auth.guarded import promalloc


def status(guarded, caller):
    return guarded.call(caller, "GET /leases").status_code


def test_a_token_is_shown_once_works_at_once_and_is_kept_as_a_hash(guarded):
    file = guarded.token_file
    made = promalloc("tokens", "create", " Zoë ", "--team", "speech", "--role", "USER", "--tokens", file)
    guarded.secrets["new"] = secret = made.stdout.strip()
    assert status(guarded, "new") == 200
    listed = promalloc("tokens", "list", "--json", "--tokens", file).stdout
    token = json.loads(listed)["tokens"][-1]
    assert (token["user"], token["team"], token["role"]) == ("Zoë", "speech", "user")
    table = promalloc("tokens", "list", "--tokens", file).stdout
    assert token["id"] in table and token["id"] in secret
    assert secret[-48:] not in made.stderr + listed + table + file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("by", "refused"), [("id", 1), ("secret", 1), ("user", 2)])
def test_revoking_takes_less_than_a_second(guarded, by, refused):
    secret = guarded.secrets["owner"]
    name = {"id": secret.split("_")[1], "secret": secret, "user": "ann"}[by]
    assert status(guarded, "owner") == 200
    assert secret not in promalloc("tokens", "revoke", name, "--tokens", guarded.token_file).output
    guarded.cluster.wait(0.5)
    statuses = [status(guarded, each) for each in ("owner", "viewer", "teammate")]
    assert statuses == [401] * refused + [200] * (3 - refused)


@pytest.mark.parametrize(
    ("content", "expected"),
    [(None, 503), (b"", 401), (b"\n \n", 401), (b"{", 503), (b"\xff\0", 503), (b'{"x":' + b"[" * 9999, 503)],
    ids=["missing", "emptied", "blank", "cut short", "binary", "nested"],
)
def test_a_bad_file_lets_nobody_in_until_it_is_fixed(guarded, caplog, content, expected):
    good = guarded.token_file.read_bytes()
    guarded.token_file.unlink()
    if content is not None:
        guarded.token_file.write_bytes(content)
    guarded.cluster.wait(0.5)
    assert [status(guarded, each) for each in ("nobody", "forger", "admin")] == [401, expected, expected]
    assert guarded.call("nobody", "GET /-/ready").status_code == (503 if expected == 503 else 200)
    assert caplog.text.count("No token is accepted") == (expected == 503)
    guarded.token_file.write_bytes(b"\xef\xbb\xbf" + good.replace(b"\n", b" \r\n\r\n"))  # as an editor may
    assert status(guarded, "admin") == 200


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_comments_and_empty_lines_are_ignored_and_kept(guarded, caplog, ending):
    file = guarded.token_file
    viewer, node, teammate, owner, admin = file.read_bytes().splitlines()
    lines = [b"\xef\xbb\xbf# The lab", b"", b"  # Zo\xeb left", b"#" + viewer, node, teammate, b" \t", owner]
    lines += [admin + b"  # on the laptop", b"# no line ending"]
    file.write_bytes(ending.join(lines))
    guarded.cluster.wait(0.5)
    assert [status(guarded, each) for each in ("viewer", "owner", "admin")] == [401, 200, 200]

    made = promalloc("tokens", "create", "new", "--tokens", file)
    revoked = promalloc("tokens", "revoke", "bob", "--tokens", file)
    lines.remove(teammate)
    *kept, new, end = file.read_bytes().split(ending)
    assert (kept, json.loads(new)["user"], end) == (lines, "new", b"")
    assert "ignored" not in made.output + revoked.output + caplog.text


@pytest.mark.parametrize(
    "damage",
    [lambda line: line[:-9], lambda line: b"// " + line, lambda line: line[:-1] + b',"revoked":true}'],
    ids=["cut short", "another kind of comment", "unknown field"],
)
def test_a_damaged_line_costs_only_its_own_token(guarded, caplog, damage):
    file = guarded.token_file
    lines = file.read_bytes().splitlines()
    lines[3] = damage(lines[3])
    file.write_bytes(b"\n".join(lines))
    guarded.cluster.wait(0.5)
    assert [status(guarded, each) for each in ("admin", "teammate", "owner")] == [200, 200, 503]
    assert guarded.call("nobody", "GET /-/ready").status_code == 200
    assert caplog.text.count("tokens:4: this is not a line") == 1
    assert len(Keyring(file)) == 4, "an allocator still starts"

    assert "tokens:3: this is not a line" in promalloc("tokens", "revoke", "bob", "--tokens", file).stderr
    guarded.cluster.wait(0.5)
    assert status(guarded, "teammate") == 503 and lines[3] in file.read_bytes()


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer  ", "Basic {}", "{}", "Bearer {}x", "Bearer é"])
def test_only_a_whole_bearer_token_counts(guarded, header):
    def sending(text):
        headers = {"Authorization": text.format(guarded.secrets["admin"])}
        return guarded.call("nobody", "GET /leases", headers=headers).status_code

    assert (sending(header), sending("bearer  {} ")) == (401, 200)


def test_editors_at_once_lose_no_token_and_a_link_stays_a_link(tmp_path):
    link = tmp_path / "link"
    link.symlink_to(tmp_path / "new" / "tokens")

    def add(number):
        with editing(link) as tokens:
            tokens.append(new_token(Role.USER, f"user-{number}")[0])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(40)))
    assert len(read_tokens(link)) == 40 and link.is_symlink()
    assert sorted(each.name for each in (tmp_path / "new").iterdir()) == ["tokens", "tokens.lock"]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("create ann --tokens notes", "notes:1: this is not a line"),
        ("create ann --tokens pipe", "regular file"),
        ("create ann --tokens notes/below", "cannot write"),
        ("create anonymous --tokens new", "another name"),
        ("create ann --role root --tokens new", "'viewer', 'user'"),
        ("create ann --team \x1b --tokens new", "printable"),
        ("list --tokens new", "there is no token file"),
        ("revoke ann --tokens new", "there is no token file"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(tmp_path, monkeypatch, arguments, hint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("hunter2")
    os.mkfifo("pipe")
    result = promalloc("tokens", *arguments.split(" "))
    assert result.exit_code and hint in result.output and "hunter2" not in result.output
    assert sorted(each.name for each in tmp_path.iterdir()) == ["notes", "pipe"]
    assert (tmp_path / "notes").read_text() == "hunter2"


def test_revoking_an_unknown_token_fails_and_does_not_repeat_it(guarded):
    result = promalloc("tokens", "revoke", guarded.secrets["forger"], "--tokens", guarded.token_file)
    assert result.exit_code == 1 and guarded.secrets["forger"] not in result.output
