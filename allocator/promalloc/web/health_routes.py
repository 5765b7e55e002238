from flask import Blueprint, Response
from prometheus_client import generate_latest

from promalloc.service.service import Service
from promalloc.store.errors import StoreError
from promalloc.web.auth.access_control import token_file_unusable
from promalloc.web.auth.keyring import Keyring
from promalloc.web.caller import may_read
from promalloc.web.failures import RETRY_AFTER
from promalloc.web.metrics import Metrics
from promalloc.web.openapi import openapi_document
from promalloc.web.problems import Problem, json_response
from promalloc.web.shapes import Health, Readiness
from promalloc_exporter import __version__

_WITHHELD = "a token that may read shows why"


def health_routes(service: Service, metrics: Metrics, keyring: Keyring | None) -> Blueprint:
    routes = Blueprint("health", __name__)

    @routes.get("/-/healthy")
    def healthy() -> Response:
        return json_response(Health(status="healthy", version=__version__))

    @routes.get("/-/ready")
    def ready() -> Response:
        if keyring is not None:
            keyring.follow()
            if keyring.problem:
                raise token_file_unusable()
        if problem := service.status.store_problem():
            raise StoreError(problem if may_read(keyring) else _WITHHELD)
        if problem := service.status.telemetry_problem():
            cause = problem if may_read(keyring) else _WITHHELD
            raise Problem("telemetry_stale", f"No node has a fresh reading: {cause}", RETRY_AFTER)
        if not may_read(keyring):
            return json_response(Readiness(status="ready", telemetry="", warnings=[]))
        source = service.refresher.source.description
        warnings = service.status.warnings()
        warnings += [f"token file: {keyring.warning}"] if keyring and keyring.warning else []
        return json_response(Readiness(status="ready", telemetry=source, warnings=warnings))

    @routes.get("/metrics")
    def exposition() -> Response:
        return Response(
            generate_latest(metrics.registry), content_type="text/plain; version=0.0.4; charset=utf-8"
        )

    @routes.get("/openapi.json")
    def openapi() -> Response:
        return json_response(openapi_document())

    return routes
