"""Stores and revokes the tokens that all allocators on a database honour."""

from collections.abc import Iterable, Mapping, Sequence

from promalloc.model.event import Event, EventKind
from promalloc.model.token import StoredToken, Token
from promalloc.service.errors import ApiError
from promalloc.service.event_log import EventLog
from promalloc.service.ledger import Ledger
from promalloc.service.writer import Write

MAX_TOKENS = 100_000


class TokenKeeper:
    def __init__(self, ledger: Ledger, log: EventLog) -> None:
        self._ledger, self._log = ledger, log

    def stored(self, latest: bool = False) -> Mapping[str, StoredToken]:
        """Returns the tokens by hash. `latest` asks for what other allocators have just written too."""
        return (self._ledger.latest_state() if latest else self._ledger.state).tokens

    def now(self) -> float:
        """Returns the allocator's own time, by which a short jump of the system clock expires no token."""
        return self._ledger.clock()

    def add(self, token: Token, actor: str) -> Token:
        """Stores a token, and returns it. Adding the same one again changes nothing."""

        def command(write: Write) -> Token:
            known = write.state.tokens
            if (same := known.get(token.sha256)) and same.token.id == token.id and not same.is_revoked:
                return same.token
            if same or any(each.token.id == token.id for each in known.values()):
                raise ApiError("invalid_request", "That id or hash has been used before: make a new secret.")
            if len(known) >= MAX_TOKENS:
                raise ApiError(
                    "invalid_request", f"The database has {MAX_TOKENS} tokens, which is the limit."
                )
            write.put_token(StoredToken(token))
            write.record(_event(token, "created", write.clock(), actor))
            return token

        return self._ledger.write(command)

    def revoke(self, tokens: Sequence[Token], actor: str) -> None:
        """Revokes tokens on all allocators, also those that are in a token file."""

        def command(write: Write) -> None:
            for token in tokens:
                if not ((known := write.state.tokens.get(token.sha256)) and known.is_revoked):
                    write.put_token(StoredToken(token, is_revoked=True))
                    write.record(_event(token, "revoked", write.clock(), actor))

        self._ledger.write(command, urgent=True)

    def note_file_change(self, added: Iterable[Token], removed: Iterable[Token]) -> None:
        """Records the tokens that have appeared in the token file, or gone from it."""
        for action, tokens, where in (("created", added, "in"), ("revoked", removed, "no longer in")):
            for token in (each for each in tokens if each.sha256 not in self.stored()):
                self._log.observe(
                    _event(token, action, self._ledger.clock(), None, f"; it is {where} the token file")
                )


def _event(token: Token, action: str, now: float, actor: str | None, note: str = "") -> Event:
    before, after = (None, "valid") if action == "created" else ("valid", "revoked")
    reason = f"role {token.role}{note}"
    return Event(
        now,
        EventKind.TOKEN,
        action,
        token.id,
        before,
        after,
        reason,
        actor,
        user_name=token.user,
        team=token.team,
    )
