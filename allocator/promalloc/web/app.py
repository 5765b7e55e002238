from functools import partial

from flask import Flask, request

from promalloc.service.service import Service
from promalloc.web.auth.access_control import AccessControl
from promalloc.web.discovery_routes import discovery_routes
from promalloc.web.failures import failure_response
from promalloc.web.health_routes import health_routes
from promalloc.web.launch_routes import launch_routes
from promalloc.web.lease_routes import lease_routes
from promalloc.web.metrics import Metrics
from promalloc.web.node_routes import node_routes
from promalloc.web.page.routes import page_routes
from promalloc.web.usage_routes import usage_routes


def create_app(service: Service, gate: AccessControl | None = None) -> Flask:
    gate = gate or AccessControl()
    app = Flask("promalloc", static_folder=None)
    app.url_map.merge_slashes = False
    app.before_request(partial(gate.before_request, service))
    metrics = Metrics(service)
    app.register_blueprint(lease_routes(service, metrics))
    app.register_blueprint(launch_routes(service))
    app.register_blueprint(node_routes(service))
    app.register_blueprint(usage_routes(service))
    app.register_blueprint(discovery_routes(service))
    app.register_blueprint(health_routes(service, metrics, gate.keyring))
    app.register_blueprint(page_routes(service))
    app.register_error_handler(Exception, lambda error: failure_response(error, request.environ))
    return app
