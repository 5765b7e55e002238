"""Makes the ids of leases and bookings. They have no letters that are easily mixed up."""

import secrets

_LETTERS = (b"23456789abcdefghjkmnpqrstvwxyz" * 9)[:256]  # one for each value of a byte


def new_id() -> str:
    return secrets.token_bytes(10).translate(_LETTERS).decode()
