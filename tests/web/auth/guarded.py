"""An in-process cluster behind tokens. `cluster.http` stays open, for setting the scene."""

from types import SimpleNamespace

import trustme
from click.testing import CliRunner

from promalloc.cli.main import main
from promalloc.model.token import Role
from promalloc.web.app import create_app
from promalloc.web.auth.access_control import AccessControl
from promalloc.web.auth.keyring import Keyring
from promalloc.web.auth.token_file import editing, new_token

# The viewer and the node bear the owner's name, so that only their role can stop them.
HOLDERS = {
    "viewer": (Role.VIEWER, "ann", None),
    "node": (Role.NODE, "ann", None),
    "teammate": (Role.USER, "bob", "vision"),
    "owner": (Role.USER, "ann", "vision"),
    "admin": (Role.ADMIN, "ops", "infra"),
}


def promalloc(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"} if secret else {}


def write_tokens(path):
    made = {name: new_token(*holder) for name, holder in HOLDERS.items()}
    with editing(path) as tokens:
        tokens += [token for token, _ in made.values()]
    return {name: secret for name, (_, secret) in made.items()}


def write_certificates(directory):
    made = SimpleNamespace(ca=directory / "ca.pem", cert=directory / "cert.pem", key=directory / "key.pem")
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(made.ca)
    issued.cert_chain_pems[0].write_to_path(made.cert)
    issued.private_key_pem.write_to_path(made.key)
    made.flags = ["--tls-cert", str(made.cert), "--tls-key", str(made.key)]
    return made


class Guarded:
    def __init__(self, cluster, token_file, limiter=None):
        self.cluster, self.token_file = cluster, token_file
        self.secrets = {"nobody": None, "forger": new_token(Role.ADMIN, "ops")[1]} | write_tokens(token_file)
        self.app = create_app(
            cluster.service, AccessControl(Keyring(token_file, lambda: cluster.now), limiter)
        )

    def call(self, caller, route, body=None, headers=None, **options):
        method, path = route.split()
        headers = bearer(self.secrets[caller]) | (headers or {})
        return self.app.test_client().open(path, method=method, json=body, headers=headers, **options)
