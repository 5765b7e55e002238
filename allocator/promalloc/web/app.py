import logging
from functools import partial

from flask import Flask, Response, request
from werkzeug.exceptions import MethodNotAllowed

from promalloc.service.service import Service
from promalloc.web.discovery_routes import discovery_routes
from promalloc.web.failures import as_problem
from promalloc.web.gate import Gate
from promalloc.web.health_routes import health_routes
from promalloc.web.launch_routes import launch_routes
from promalloc.web.lease_routes import lease_routes
from promalloc.web.metrics import Metrics
from promalloc.web.node_routes import node_routes
from promalloc.web.page.routes import page_routes
from promalloc.web.parsing import MAX_BODY_BYTES
from promalloc.web.usage_routes import usage_routes

log = logging.getLogger(__name__)


def create_app(service: Service, gate: Gate | None = None) -> Flask:
    gate = gate or Gate()
    app = Flask("promalloc", static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.url_map.merge_slashes = False
    app.before_request(partial(gate.admit, service))
    metrics = Metrics(service)
    app.register_blueprint(lease_routes(service, metrics))
    app.register_blueprint(launch_routes(service))
    app.register_blueprint(node_routes(service))
    app.register_blueprint(usage_routes(service))
    app.register_blueprint(discovery_routes(service))
    app.register_blueprint(health_routes(service, metrics, gate.keyring))
    app.register_blueprint(page_routes(service))
    app.register_error_handler(Exception, _answer_failure)
    return app


def _answer_failure(error: Exception) -> Response:
    problem = as_problem(error)
    if problem.body["code"] == "internal_error":
        log.error("%s %r failed", request.method, request.path, exc_info=error)
    response = problem.response()
    if isinstance(error, MethodNotAllowed):
        response.allow.update(error.valid_methods or ())
    return response
