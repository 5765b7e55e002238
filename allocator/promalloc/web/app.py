"""Builds the Flask app from the declared routes."""

from functools import partial

from flask import Flask, g, request

from promalloc.service.service import Service
from promalloc.web.auth.access_control import AccessControl, Permission, check_lease_owner
from promalloc.web.errors import error_response
from promalloc.web.metrics import Metrics
from promalloc.web.page import routes as page
from promalloc.web.route import RouteContext
from promalloc.web.routes import cluster, leases, nodes, reports, reservations, rules, tokens

ROUTES = tuple(
    route
    for each in (leases, reservations, nodes, reports, rules, tokens, cluster, page)
    for route in each.routes
)
_PERMISSIONS = {route.name: route.allow for route in ROUTES}
_NOBODY = Permission(roles=())


def create_app(service: Service, access: AccessControl | None = None) -> Flask:
    """Returns the WSGI app. Without `access`, it needs no tokens and limits no rates."""
    access = access or AccessControl()
    if access.keyring is not None:
        access.keyring.connect(service.tokens)
        service.review.file_tokens = access.keyring.in_file
    context = RouteContext(service, access.keyring, Metrics(service), ROUTES)
    app = Flask("promalloc", static_folder=None)
    app.url_map.merge_slashes = False
    for route in ROUTES:
        app.add_url_rule(route.path, route.name, partial(route.respond, context), methods=[route.method])
    app.before_request(lambda: _check_access(service, access))
    app.register_error_handler(Exception, lambda error: error_response(error, request.environ))
    return app


def _check_access(service: Service, access: AccessControl) -> None:
    """Runs before every request, even one that matches no route, and stores the caller's token."""
    endpoint = request.endpoint
    permission = None if endpoint is None else _PERMISSIONS.get(endpoint, _NOBODY)
    g.token = token = access.admit(request.environ, permission)
    lease_id = (request.view_args or {}).get("lease_id")
    if token and permission and lease_id and (permission.own_lease_only or access.has_expired(token)):
        check_lease_owner(service, token, lease_id)
