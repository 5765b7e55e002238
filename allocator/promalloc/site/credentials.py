"""Creates the tokens, password and certificates that a site's programs use. Users' tokens are not stored."""

import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import yaml

from promalloc.model.token import Role
from promalloc.site import layout
from promalloc.site.certificates import CertificateAuthority, Validity
from promalloc.site.files import FileStatus, add_file, add_private_folder
from promalloc.site.layout import WEB_USER, Site, SiteError, own_names
from promalloc.web.auth.token_file import TokenFileError, editing, new_token

_BCRYPT_ROUNDS = 4  # bcrypt's minimum, since a password of 192 random bits needs no slow hash
_TOKEN_OWNERS = {
    layout.PROMETHEUS_TOKEN: (Role.VIEWER, "prometheus"),
    layout.NODE_TOKEN: (Role.NODE, "nodes"),
}
_CERTIFICATES = (layout.CA_CERTIFICATE, layout.ALLOCATOR_PEM, layout.NODE_PEM)


def add_credentials(site: Site) -> Iterator[tuple[str, FileStatus]]:
    """Creates the missing tokens, password and certificates, and yields each file's name and status."""
    add_private_folder(site.directory / layout.SECRETS)
    yield from _add_tokens(site)
    yield from _add_web_password(site) if site.has_web_password else ()
    yield from _add_certificates(site)


def certificate_warnings(site: Site) -> Iterator[str]:
    """Yields what is wrong with the existing certificates, and how to replace them."""
    for name, wanted, then in (
        (layout.ALLOCATOR_PEM, (site.public_host, *site.names), "restart the allocator"),
        (layout.NODE_PEM, (layout.NODE_NAME,), "copy it to every node and restart the exporters"),
    ):
        path = site.directory / name
        try:
            validity = Validity.read(path)
        except (OSError, ValueError):
            problem: str | None = f"{path} holds no certificate that can be read"
        else:
            missing = ", ".join(each for each in dict.fromkeys(wanted) if each not in validity.names)
            problem = f"The certificate in {path} does not name {missing}" if missing else validity.warning()
        if problem:
            yield f"{problem}. To get a new one, delete that file, run this again, and {then}."


def _add_tokens(site: Site) -> Iterator[tuple[str, FileStatus]]:
    for name, owner in _TOKEN_OWNERS.items():
        if _exists(site, name):
            yield name, FileStatus.SAME
            continue
        token, secret = new_token(*owner)
        try:
            with editing(site.directory / layout.TOKENS) as tokens:
                tokens.append(token)
        except TokenFileError as error:
            raise SiteError(str(error)) from None
        yield _add_secret(site, name, f"{secret}\n")


def _add_web_password(site: Site) -> Iterator[tuple[str, FileStatus]]:
    """Creates the password for Prometheus and Alertmanager, and the file that gives them its hash."""
    pair = (layout.WEB_PASSWORD, layout.WEB_CONFIG)
    if missing := [name for name in pair if not _exists(site, name)]:
        if len(missing) == 1:
            raise SiteError(
                f"{missing[0]} is missing: put it back, or delete both {' and '.join(pair)} "
                "to get a new password. Then run this again"
            )
        password = new_secret()
        config = web_config(password)
        yield _add_secret(site, layout.WEB_PASSWORD, f"{password}\n")
        yield _add_secret(site, layout.WEB_CONFIG, config)
    else:
        yield from ((name, FileStatus.SAME) for name in pair)


def _add_certificates(site: Site) -> Iterator[tuple[str, FileStatus]]:
    """Creates the CA and the certificates that are missing.

    The CA's key is needed only to make a missing file, so an operator may keep it elsewhere.
    """
    present = [name for name in _CERTIFICATES if _exists(site, name)]
    yield from ((name, FileStatus.SAME) for name in present)
    if len(present) == len(_CERTIFICATES):
        return
    if present or _exists(site, layout.CA_KEY):
        authority = _load_authority(site.directory / layout.CA_KEY)
    else:
        authority = CertificateAuthority.create()
        yield _add_secret(site, layout.CA_KEY, authority.private_pem)
    if layout.CA_CERTIFICATE not in present:
        yield layout.CA_CERTIFICATE, add_file(site.directory / layout.CA_CERTIFICATE, authority.public_pem)
    if layout.ALLOCATOR_PEM not in present:
        names = dict.fromkeys((site.public_host, *site.names, *own_names()))
        yield _add_secret(site, layout.ALLOCATOR_PEM, authority.issue("promalloc allocator", names))
    if layout.NODE_PEM not in present:
        # With the CA's certificate in it, this one file also lets the node verify the allocator.
        pem = authority.issue("promalloc node", [layout.NODE_NAME]) + authority.public_pem
        yield _add_secret(site, layout.NODE_PEM, pem)


def _load_authority(path: Path) -> CertificateAuthority:
    try:
        return CertificateAuthority.load(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not the file that `init` wrote"
        raise SiteError(
            f"a new certificate needs the CA's key, {path}: {cause}. Put it back and run this again. "
            f"Or, to start over with a new CA, delete {', '.join((layout.CA_KEY, *_CERTIFICATES))}: "
            "every node and user then needs the new files"
        ) from None


def _exists(site: Site, name: str) -> bool:
    return os.path.lexists(site.directory / name)


def _add_secret(site: Site, name: str, text: str) -> tuple[str, FileStatus]:
    return name, add_file(site.directory / name, text, secret=True)


def new_secret() -> str:
    """Returns a random string that is safe to use as a password or a bearer token."""
    return secrets.token_hex(24)


def web_config(password: str) -> str:
    """Returns a `--web.config.file` that requires basic auth as WEB_USER with this password."""
    import bcrypt  # imported late, because an allocator without tokens never needs it

    hashed = bcrypt.hashpw(password.encode(), bcrypt.gensalt(_BCRYPT_ROUNDS)).decode()
    return yaml.safe_dump({"basic_auth_users": {WEB_USER: hashed}})
