"""Reads and edits the token file, which has one JSON object a line, and comments after a #."""

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from promalloc.model.token import Role, Token
from promalloc.model.units import counted
from promalloc.store.private_files import private, replace_private_file
from promalloc.token_secrets import digest, new_secret

MAX_BYTES = 16 * 1024 * 1024
_JSON = json.JSONDecoder()


class TokenFileError(Exception):
    """The token file cannot be used. The message never quotes it, as it may hold a pasted secret."""


class TokenLine(NamedTuple):
    raw: bytes  # as it was saved, with its line ending
    token: Token | None = None
    damaged: bool = False  # it is not a token, a comment or empty


class TokenFile(NamedTuple):
    """Holds a token file's lines, and offers the tokens on those that are not damaged.

    Skipping a damaged line is safe, because a line can only give rights and never take any.
    """

    path: Path
    lines: list[TokenLine]

    @property
    def tokens(self) -> list[Token]:
        return [line.token for line in self.lines if line.token]

    @property
    def damage(self) -> str | None:
        """Says which lines are damaged, if any are."""
        numbers = [number for number, line in enumerate(self.lines, 1) if line.damaged]
        if not numbers:
            return None
        more = f" (and {counted(len(numbers) - 1, 'later line')} like it)" if numbers[1:] else ""
        return f"{self.path}:{numbers[0]}: this is not a line that `promalloc tokens create` wrote{more}"

    @property
    def warning(self) -> str | None:
        if not (damage := self.damage):
            return None
        return f"{damage}. It is ignored: delete it, restore it, or start it with # if it is a comment"


def new_token(
    role: Role, user: str, *teams: str | None, expires_at: datetime | None = None
) -> tuple[Token, str]:
    """Returns a new token and its secret. The first team is that of a request which names none."""
    (token_id, secret), now = new_secret(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    team, *others = [each for each in teams if each] or [""]
    return Token(token_id, role, user, team or None, now, digest(secret), tuple(others), expires_at), secret


def read_token_file(path: Path) -> TokenFile:
    return parse_token_file(path, read_content(path))


def read_tokens(path: Path) -> list[Token]:
    return read_token_file(path).tokens


def read_content(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe cannot be read again, nor a device replaced
            raise TokenFileError(f"{path} is not a token file: name a regular file")
        with path.open("rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
    except FileNotFoundError:
        raise TokenFileError(f"there is no token file {path}: `promalloc tokens create` makes one") from None
    except OSError as error:
        raise TokenFileError(f"cannot read the token file {path}: {error.strerror}") from None


def parse_token_file(path: Path, content: bytes) -> TokenFile:
    """Parses the file. One with damaged lines and no token is probably the wrong file, and is rejected."""
    if len(content) > MAX_BYTES:
        raise TokenFileError(f"{path} is not a token file: it is larger than {MAX_BYTES >> 20}MiB")
    file = TokenFile(path, [_parse_line(raw) for raw in content.splitlines(keepends=True)])
    if not file.tokens and file.damage:
        raise TokenFileError(
            f"{file.damage}, and the file has no token. Check that this is the token file and that it was "
            "saved as UTF-8. Then delete the line, or start it with # if it is a comment"
        )
    return file


def _parse_line(raw: bytes) -> TokenLine:
    # A comment may be in any encoding, and a file that was joined from several may have a BOM on any line.
    text = raw.decode("utf-8-sig", errors="surrogateescape").strip()
    if _is_comment(text):
        return TokenLine(raw)
    try:
        fields, end = _JSON.raw_decode(text)
        token = msgspec.convert(fields, Token)
        msgspec.json.encode(token)  # fails on a name that is not UTF-8
    except (ValueError, RecursionError):
        return TokenLine(raw, damaged=True)
    return TokenLine(raw, token) if _is_comment(text[end:].lstrip()) else TokenLine(raw, damaged=True)


def _is_comment(text: str) -> bool:
    return not text or text.startswith("#")


@contextmanager
def editing(path: Path) -> Iterator[list[Token]]:
    """Yields the file's tokens as a list to change, and saves that list when the `with` block ends.

    Comments and damaged lines stay as they are. Other editors wait, and readers never see half a file.
    """
    path = Path(os.path.realpath(path))  # replace the target of a symlink, not the link
    try:
        if path.exists():
            read_tokens(path)  # fail before leaving a lock file beside the wrong file
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The file itself cannot carry the lock, since each save replaces it.
        with open(f"{path}.lock", "ab", opener=private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            file = read_token_file(path) if path.exists() else TokenFile(path, [])
            tokens = file.tokens
            yield tokens
            replace_private_file(path, _content_with(file, tokens))
    except OSError as error:
        raise TokenFileError(f"cannot write the token file {path}: {error.strerror}") from None


def _content_with(file: TokenFile, tokens: list[Token]) -> bytes:
    before, after = set(file.tokens), set(tokens)
    ending = b"\r\n" if file.lines and file.lines[0].raw.endswith(b"\r\n") else b"\n"
    kept = [line.raw for line in file.lines if line.token is None or line.token in after]
    if kept and not kept[-1].endswith((b"\n", b"\r")):
        kept.append(ending)
    return b"".join([*kept, *(msgspec.json.encode(each) + ending for each in tokens if each not in before)])
