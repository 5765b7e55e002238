"""The tokens of a site's own programs. Those of people are never written down."""

from collections.abc import Iterator

from promalloc.access.token_file import TokenFileError, editing
from promalloc.access.tokens import Role, new_token
from promalloc.site import layout
from promalloc.site.layout import Site, SiteError
from promalloc.site.writing import Outcome, add_file

_HOLDERS = {layout.PROMETHEUS_TOKEN: (Role.VIEWER, "prometheus"), layout.NODE_TOKEN: (Role.NODE, "nodes")}


def add_tokens(site: Site) -> Iterator[tuple[str, Outcome]]:
    """Makes a token for each secret's file that is missing."""
    for name, holder in _HOLDERS.items():
        if (site.directory / name).exists():
            yield name, Outcome.SAME
            continue
        token, secret = new_token(*holder)
        try:
            with editing(site.directory / layout.TOKENS) as tokens:
                tokens.append(token)
        except TokenFileError as error:
            raise SiteError(str(error)) from None
        yield name, add_file(site.directory / name, f"{secret}\n", secret=True)
