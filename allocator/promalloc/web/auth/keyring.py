"""Holds the tokens that a running allocator accepts, and reloads them when their file changes."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from promalloc.web.auth.token_file import TokenFileError, parse_token_file, read_content
from promalloc.web.auth.tokens import Role, Token, digest, new_token

log = logging.getLogger(__name__)
RECHECK_SECONDS = 0.25


class Keyring:
    """Finds a token by its secret.

    The constructor raises TokenFileError if the file is unusable. If it becomes unusable later, none of its
    tokens is accepted, because the last good copy could hold one that has since been revoked.
    """

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.path = path
        self.problem: str | None = None
        self.warning: str | None = None  # about damaged lines in a file that is otherwise in use
        self._clock = clock
        self._lock = threading.Lock()
        self._temporary: dict[str, Token] = {}
        self._content: bytes | None = None
        self._tokens: dict[str, Token] = {}
        self._load()
        self._recheck_at = clock() + RECHECK_SECONDS

    def __len__(self) -> int:
        return len(self._tokens)

    def find(self, secret: str) -> Token | None:
        # Looking up the hash, not the secret, leaks nothing through timing.
        hashed = digest(secret)
        if self._clock() < self._recheck_at and (token := self._tokens.get(hashed)):
            return token
        self.reload()  # on a miss too, so that a new token works at once
        return self._tokens.get(hashed) or self._temporary.get(hashed)

    def add_temporary(self, role: Role, user: str) -> str:
        """Makes a token that lasts only as long as this process, and returns its secret."""
        token, secret = new_token(role, user)
        self._temporary[token.sha256] = token
        return secret

    def reload(self) -> None:
        """Reads the file again, and sets `problem` if it is unusable."""
        with self._lock:
            started = self._clock()
            try:
                if self._load():
                    log.info("Tokens reloaded from %s", self.path)
                self.problem = None
            except TokenFileError as error:
                if str(error) != self.problem:
                    log.error("No token is accepted until this is fixed: %s", error)
                self.problem, self._tokens, self._content = str(error), {}, None
            self._recheck_at = started + RECHECK_SECONDS

    def _load(self) -> bool:
        """Loads the file, and returns whether it had changed."""
        content = read_content(self.path)
        if content == self._content:
            return False
        file = parse_token_file(self.path, content)
        self._tokens = {token.sha256: token for token in file.tokens}
        self._content, self.warning = content, file.warning
        if self.warning:
            log.warning("%s", self.warning)
        return True
