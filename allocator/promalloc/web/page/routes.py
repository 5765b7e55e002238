"""The status page. Only `/` is public: the other routes serve its script, and may change with it."""

from importlib.resources import files

from flask import Blueprint, Response, request
from pydantic import Field

from promalloc.service.service import Service
from promalloc.service.views.status_page import PageFilter, StatusPage
from promalloc.web.inputs import Query
from promalloc.web.node_views import cluster_view
from promalloc.web.page.views import board_view
from promalloc.web.parsing import read_query
from promalloc.web.problems import json_response

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_ASSETS = ("page.css", "page.js", "elements.js", "words.js", "summary.js", "tile.js", "token.js", "icon.svg")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_MAX_EVENTS = 8
_MAX_WARNINGS = 5


class _BoardQuery(Query):
    q: str = Field("", max_length=200)
    card: str = ""
    node: str = ""
    page: int = Field(1, ge=1)


def page_routes(service: Service) -> Blueprint:
    routes, board = Blueprint("page", __name__), StatusPage(service.ledger)

    @routes.get("/")
    def index() -> Response:
        return _asset("index.html")

    @routes.get(f"/page/<any({', '.join(map(repr, _ASSETS))}):name>")
    def asset(name: str) -> Response:
        return _asset(name)

    @routes.get("/page/board")
    def board_json() -> Response:
        query, status = read_query(_BoardQuery), service.status
        view = board.view(PageFilter(query.q, _names(query.card), _names(query.node)), query.page)
        around = {
            "now": view.now,
            "cluster": cluster_view(status.totals()),
            "telemetry_problem": status.telemetry_problem(),
            "store_problem": status.store_problem(),
            "warnings": status.warnings()[:_MAX_WARNINGS],
            "events": service.events.newest(_MAX_EVENTS),
        }
        return json_response(board_view(view) | around, headers={"Cache-Control": "no-store"})

    @routes.after_request
    def confine(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = _POLICY
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Referrer-Policy"] = "no-referrer"
        return response

    return routes


def _names(text: str) -> set[str]:
    return set(text.split(",")) - {""}


def _asset(name: str) -> Response:
    content = files(__package__).joinpath("assets", name).read_bytes()
    response = Response(content, mimetype=_MEDIA_TYPES[name.rpartition(".")[2]])
    response.cache_control.no_cache = True  # after an upgrade, an old script must not meet new JSON
    response.add_etag()
    response.make_conditional(request)
    return response
