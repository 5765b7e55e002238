"""The token file: one JSON object a line."""

import fcntl
import os
import stat
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from promalloc.access.tokens import Token

MAX_BYTES = 16 * 1024 * 1024


class TokenFileError(Exception):
    """Its text never quotes the file, where someone may have pasted a secret."""


def read_tokens(path: Path) -> list[Token]:
    return parse_tokens(path, read_content(path))


def read_content(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe cannot be read again, nor a device replaced
            raise TokenFileError(f"{path} is no token file: name a plain file")
        with path.open("rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
    except FileNotFoundError:
        raise TokenFileError(f"there is no token file {path}: `promalloc tokens create` makes one") from None
    except OSError as error:
        raise TokenFileError(f"cannot read the token file {path}: {error.strerror}") from None


def parse_tokens(path: Path, content: bytes) -> list[Token]:
    if len(content) > MAX_BYTES:
        raise TokenFileError(f"{path} is no token file: it is larger than {MAX_BYTES >> 20}MiB")
    tokens = []
    for number, line in enumerate(content.removeprefix(BOM_UTF8).splitlines(), 1):
        try:
            if line.strip():
                tokens.append(msgspec.json.decode(line, type=Token))
        except ValueError:
            raise TokenFileError(
                f"{path}:{number}: this is not a line that `promalloc tokens create` wrote. "
                "Check that this is the token file, and delete the line or restore the file"
            ) from None
    return tokens


@contextmanager
def editing(path: Path) -> Iterator[list[Token]]:
    """Saves the list as the block leaves it. Other editors wait, and readers never see half a file."""
    path = Path(os.path.realpath(path))  # a link stays a link
    try:
        if path.exists():
            read_tokens(path)  # no lock is left beside a file of another kind
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The file itself cannot carry the lock, since each save replaces it.
        with open(f"{path}.lock", "ab", opener=private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            tokens = read_tokens(path) if path.exists() else []
            yield tokens
            _replace(path, msgspec.json.Encoder().encode_lines(tokens))
    except OSError as error:
        raise TokenFileError(f"cannot write the token file {path}: {error.strerror}") from None


def private(path: str, flags: int) -> int:
    """An `opener` that makes files for their owner alone."""
    return os.open(path, flags, 0o600)


def _replace(path: Path, content: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if os.geteuid() == 0 and path.exists():  # after sudo, the allocator must still be able to read it
                os.fchown(descriptor, path.stat().st_uid, path.stat().st_gid)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)  # or a power cut could bring a revoked token back
    finally:
        os.close(directory)
