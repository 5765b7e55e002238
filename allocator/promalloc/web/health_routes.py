from flask import Blueprint, Response
from prometheus_client import generate_latest

from promalloc.service.service import Service
from promalloc.store.errors import StoreError
from promalloc.web.failures import RETRY_AFTER
from promalloc.web.metrics import Metrics
from promalloc.web.openapi import openapi_document
from promalloc.web.problems import Problem, json_response
from promalloc.web.shapes import Health, Readiness
from promalloc_exporter import __version__


def health_routes(service: Service, metrics: Metrics) -> Blueprint:
    routes = Blueprint("health", __name__)

    @routes.get("/-/healthy")
    def healthy() -> Response:
        return json_response(Health(status="healthy", version=__version__))

    @routes.get("/-/ready")
    def ready() -> Response:
        if problem := service.status.store_problem():
            raise StoreError(problem)
        if problem := service.status.telemetry_problem():
            raise Problem("telemetry_stale", f"No node has a fresh reading: {problem}", RETRY_AFTER)
        source = service.refresher.source.description
        return json_response(Readiness(status="ready", telemetry=source, warnings=service.status.warnings()))

    @routes.get("/metrics")
    def exposition() -> Response:
        return Response(
            generate_latest(metrics.registry), content_type="text/plain; version=0.0.4; charset=utf-8"
        )

    @routes.get("/openapi.json")
    def openapi() -> Response:
        return json_response(openapi_document())

    return routes
