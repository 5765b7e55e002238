"""The status page's routes. Only `/` is a stable address: the others may change with the page's script.

None of them changes anything. The page's actions are calls of the public API, with its permissions.
"""

from importlib.resources import files

from flask import Response, abort, request
from pydantic import Field

from promalloc.service.views.page_search import PageFilter
from promalloc.service.views.status_page import SharedView
from promalloc.web.auth.access_control import PUBLIC, READERS
from promalloc.web.page import lease_lists, node_map, reports, summary, timeline
from promalloc.web.page.paging import Json
from promalloc.web.route import JsonReply, RouteContext, RouteList
from promalloc.web.routes.leases import current_view, find_lease
from promalloc.web.schemas.fields import Query

routes = RouteList()
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_ASSETS = {
    folder + each.name: each
    for folder in ("", "views/", "libraries/")
    for each in (files(__package__) / "assets" / folder).iterdir()
    if each.name.rpartition(".")[2] in _MEDIA_TYPES
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


class _PageQuery(Query):
    """Holds the status page's search, filters, order and page number, named as in the page's URL."""

    q: str = Field("", max_length=200)
    gpu_states: str = Field("", alias="card", max_length=500)
    node_states: str = Field("", alias="node", max_length=500)
    page: int = Field(1, ge=1)
    sort: str = Field("", max_length=20)
    days: int | None = Field(None, ge=1, le=366)

    def to_filter(self) -> PageFilter:
        return PageFilter.parse(self.q, f"{self.gpu_states},{self.node_states}".split(","))


@routes.add("GET /", allow=PUBLIC, in_openapi=False)
def page_index(context: RouteContext) -> Response:
    return page_asset(context, "index.html")


@routes.add("GET /page/assets/<path:name>", allow=PUBLIC, in_openapi=False)
def page_asset(context: RouteContext, name: str) -> Response:
    if name not in _ASSETS:
        abort(404)
    media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
    response = Response(_ASSETS[name].read_bytes(), headers=_SECURITY_HEADERS, mimetype=media_type)
    response.cache_control.no_cache = True  # after an upgrade, an old script must not be given new JSON
    response.add_etag()
    response.make_conditional(request)
    return response


@routes.add("GET /page/map", allow=READERS, in_openapi=False)
def page_map(context: RouteContext, query: _PageQuery) -> JsonReply:
    view = context.service.status_page.view()
    found = node_map.render(view, query.to_filter(), query.page)
    return _reply(context, view, found | {"available": summary.available(view.overview, context.token)})


@routes.add("GET /page/queue", allow=READERS, in_openapi=False)
def page_queue(context: RouteContext, query: _PageQuery) -> JsonReply:
    view, queue = context.service.status_page.view(), context.service.queue
    return _reply(context, view, lease_lists.waiting(view, queue, query.to_filter(), query.sort, query.page))


@routes.add("GET /page/leases", allow=READERS, in_openapi=False)
def page_leases(context: RouteContext, query: _PageQuery) -> JsonReply:
    view = context.service.status_page.view()
    return _reply(context, view, lease_lists.running(view, query.to_filter(), query.sort, query.page))


@routes.add("GET /page/leases/<lease_id>", allow=READERS, in_openapi=False)
def page_lease(context: RouteContext, lease_id: str, query: _PageQuery) -> JsonReply:
    service, lease = context.service, find_lease(context.service, lease_id)
    view, reply = service.status_page.view(), current_view(service, lease, recheck=True)
    found = lease_lists.one(lease, reply, service.events, query.page)
    return _reply(context, view, found | {"problems": reports.problems_of(view.overview, lease)})


@routes.add("GET /page/timeline", allow=READERS, in_openapi=False)
def page_timeline(context: RouteContext, query: _PageQuery) -> JsonReply:
    view = context.service.status_page.view()
    return _reply(context, view, timeline.render(view, query.to_filter(), query.days or 3, query.page))


@routes.add("GET /page/trouble", allow=READERS, in_openapi=False)
def page_trouble(context: RouteContext, query: _PageQuery) -> JsonReply:
    view = context.service.status_page.view()
    return _reply(context, view, reports.problems(view.overview, query.page))


@routes.add("GET /page/usage", allow=READERS, in_openapi=False)
def page_usage(context: RouteContext, query: _PageQuery) -> JsonReply:
    service = context.service
    return _reply(context, service.status_page.view(), reports.usage(service, query.days or 7))


def _reply(context: RouteContext, view: SharedView, content: Json) -> JsonReply:
    body = content | {"summary": summary.render(context, view.overview)}
    return JsonReply(body, headers=_SECURITY_HEADERS | {"Cache-Control": "no-store"})
