"""The status page's routes. Only `/` is a stable address: the others may change with the page's script."""

from importlib.resources import files

from flask import Response, request
from pydantic import Field

from promalloc.service.views.status_page import PageFilter
from promalloc.web.auth.access_control import PUBLIC, READERS
from promalloc.web.page.views import page_view
from promalloc.web.route import JsonReply, RouteContext, RouteList
from promalloc.web.schemas.cluster import cluster_view
from promalloc.web.schemas.fields import Query

routes = RouteList()
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_ASSETS = ("page.css", "page.js", "elements.js", "format.js", "summary.js", "tile.js", "token.js", "icon.svg")
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_MAX_EVENTS = 8
_MAX_WARNINGS = 5


class _PageQuery(Query):
    """The filter, under the names that it has in the page's own URL, which people share."""

    q: str = Field("", max_length=200)
    gpu_states: str = Field("", alias="card")
    node_states: str = Field("", alias="node")
    page: int = Field(1, ge=1)


@routes.add("GET /", allow=PUBLIC, in_openapi=False)
def page_index(context: RouteContext) -> Response:
    return page_asset(context, "index.html")


@routes.add(f"GET /page/<any({', '.join(map(repr, _ASSETS))}):name>", allow=PUBLIC, in_openapi=False)
def page_asset(context: RouteContext, name: str) -> Response:
    content = files(__package__).joinpath("assets", name).read_bytes()
    response = Response(content, headers=_SECURITY_HEADERS, mimetype=_MEDIA_TYPES[name.rpartition(".")[2]])
    response.cache_control.no_cache = True  # after an upgrade, an old script must not be given new JSON
    response.add_etag()
    response.make_conditional(request)
    return response


@routes.add("GET /page/board", allow=READERS, in_openapi=False)
def page_data(context: RouteContext, query: _PageQuery) -> JsonReply:
    service = context.service
    wanted = PageFilter(query.q, _split_names(query.gpu_states), _split_names(query.node_states))
    view = service.status_page.view(wanted, query.page)
    summary = {
        "now": view.now,
        "cluster": cluster_view(service.status.totals()),
        "telemetry_problem": service.status.telemetry_problem(),
        "store_problem": service.ledger.store_problem,
        "warnings": service.status.warnings()[:_MAX_WARNINGS],
        "events": service.events.newest(_MAX_EVENTS),
    }
    return JsonReply(page_view(view) | summary, headers=_SECURITY_HEADERS | {"Cache-Control": "no-store"})


def _split_names(text: str) -> set[str]:
    return set(text.split(",")) - {""}
