"""The password that keeps a machine's other users out of our Prometheus and Alertmanager."""

import secrets

import yaml

WEB_USER = "promalloc"
_ROUNDS = 4  # the least that bcrypt allows: 192 random bits need no slow hash


def new_secret() -> str:
    """Returns a random text that is safe as a password and as a bearer token."""
    return secrets.token_hex(24)


def web_config(password: str) -> str:
    """Returns the text of a `--web.config.file` that lets in only WEB_USER with this password."""
    import bcrypt  # only now, as an allocator with no tokens has no use for it

    hashed = bcrypt.hashpw(password.encode(), bcrypt.gensalt(_ROUNDS)).decode()
    return yaml.safe_dump({"basic_auth_users": {WEB_USER: hashed}})
