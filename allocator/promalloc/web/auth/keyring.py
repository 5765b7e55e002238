"""The tokens that a running allocator accepts, kept equal to their file."""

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
    """Finds a token by its secret. Raises TokenFileError if the file cannot be used from the start.

    If that happens later, no token is accepted: the last good ones could include a revoked one.
    """

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.path = path
        self.problem: str | None = None
        self.warning: str | None = None  # about damaged lines in a file that is otherwise in use
        self._clock = clock
        self._lock = threading.Lock()
        self._own: dict[str, Token] = {}
        self._content: bytes | None = None
        self._tokens: dict[str, Token] = {}
        self._load()
        self._trusted_until = clock() + RECHECK_SECONDS

    def __len__(self) -> int:
        return len(self._tokens)

    def find(self, secret: str) -> Token | None:
        # The time of a look-up depends on the hash alone, which tells nothing of any secret.
        hashed = digest(secret)
        if self._clock() < self._trusted_until and (token := self._tokens.get(hashed)):
            return token
        self.follow()  # on a miss too, so that a new token works at once
        return self._tokens.get(hashed) or self._own.get(hashed)

    def lend(self, role: Role, user: str) -> str:
        """A secret that is in no token file, and ends with this process."""
        token, secret = new_token(role, user)
        self._own[token.sha256] = token
        return secret

    def follow(self) -> None:
        with self._lock:
            started = self._clock()
            try:
                if self._load():
                    log.info("Tokens reloaded from %s", self.path)
                self.problem = None
            except TokenFileError as error:
                if str(error) != self.problem:
                    log.error("No token is accepted until this is mended: %s", error)
                self.problem, self._tokens, self._content = str(error), {}, None
            self._trusted_until = started + RECHECK_SECONDS

    def _load(self) -> bool:
        content = read_content(self.path)
        if content == self._content:
            return False
        file = parse_token_file(self.path, content)
        self._tokens = {token.sha256: token for token in file.tokens}
        self._content, self.warning = content, file.warning
        if self.warning:
            log.warning("%s", self.warning)
        return True
