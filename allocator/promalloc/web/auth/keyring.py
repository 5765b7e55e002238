"""Holds the tokens that a running allocator accepts: those in its token file, and those in its database."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from promalloc.model.token import Role, Token
from promalloc.service.tokens import TokenKeeper
from promalloc.token_secrets import digest
from promalloc.web.auth.token_file import TokenFileError, new_token, parse_token_file, read_content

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
        self._keeper: TokenKeeper | None = None
        self._last_read: dict[str, Token] = {}  # unlike `_tokens`, this outlasts a problem with the file
        self._load()
        self._recheck_at = clock() + RECHECK_SECONDS

    def __len__(self) -> int:
        return len(self._tokens)

    def connect(self, keeper: TokenKeeper) -> None:
        """Adds the database's tokens, and has the changes to the file recorded as events."""
        self._keeper = keeper
        keeper.note_file_change(self._tokens.values(), ())

    def find(self, secret: str) -> Token | None:
        # Looking up the hash, not the secret, leaks nothing through timing.
        hashed = digest(secret)
        if self._clock() >= self._recheck_at:
            self.reload()
        if not (token := self._known(hashed, latest=False)):
            self.reload()  # so that a new token works at once
        return token or self._known(hashed, latest=True)

    def _known(self, hashed: str, latest: bool) -> Token | None:
        if self._keeper and (
            stored := self._keeper.stored(latest and hashed not in self._tokens).get(hashed)
        ):
            return None if stored.is_revoked else stored.token
        return self._tokens.get(hashed) or self._temporary.get(hashed)

    def in_file(self) -> list[Token]:
        self.reload()
        return list(self._tokens.values())

    def all(self) -> list[Token]:
        """Returns the tokens that are not revoked, oldest first."""
        stored = self._keeper.stored(latest=True) if self._keeper else {}
        tokens = [each for each in self.in_file() if each.sha256 not in stored]
        tokens += [each.token for each in stored.values() if not each.is_revoked]
        return sorted(tokens, key=lambda each: each.created_at)

    def now(self) -> float:
        return self._keeper.now() if self._keeper else time.time()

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
        if self._keeper:
            before, after = set(self._last_read.values()), set(file.tokens)
            kept = {each.id for each in after}
            self._keeper.note_file_change(after - before, (each for each in before if each.id not in kept))
        self._last_read = self._tokens
        if self.warning:
            log.warning("%s", self.warning)
        return True
