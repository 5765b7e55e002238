"""Makes and hashes the secrets of tokens. Only a secret's hash is ever stored."""

import hashlib
import re
import secrets

_PREFIX = "pma_"  # lets secret scanners recognise a token
_SECRET = re.compile(rf"{_PREFIX}([0-9a-f]{{10}})_")


def new_secret() -> tuple[str, str]:
    """Generates the id and the secret of a new token.

    The id is part of the secret, so whoever finds a leaked secret can tell which token to revoke.
    """
    token_id = secrets.token_hex(5)
    return token_id, f"{_PREFIX}{token_id}_{secrets.token_hex(24)}"


def id_in(text: str) -> str | None:
    """Returns the id of the token whose secret is in the text, or None if none is."""
    return found[1] if (found := _SECRET.search(text)) else None


def without_secrets(text: str) -> str:
    """Returns the text with only the id left of each secret in it, or of each that was cut short."""
    return re.sub(rf"({_SECRET.pattern})[0-9a-f]+", r"\1...", text)


def digest(secret: str) -> str:
    """Hashes a secret. It has 192 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()
