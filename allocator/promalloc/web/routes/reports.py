"""The routes that tell who did, used and wasted what."""

from promalloc.web.auth.access_control import READERS
from promalloc.web.route import RouteContext, RouteList, next_page_url
from promalloc.web.schemas.events import EventList, EventsQuery, event_view
from promalloc.web.schemas.usage import UsageQuery, UsageReply, WasteList, WasteQuery, usage_view, waste_view

routes = RouteList()


@routes.add("GET /events", allow=READERS)
def list_events(context: RouteContext, query: EventsQuery) -> EventList:
    """List who changed what, when and why. Each page has its oldest event first."""
    page, has_more = context.service.events.page(query.to_filter())
    cursor = (page[0].id if query.newest else page[-1].id) if has_more else None
    return EventList(
        events=list(map(event_view, page)), next=next_page_url(cursor, "before" if query.newest else "after")
    )


@routes.add("GET /usage", allow=READERS)
def get_usage(context: RouteContext, query: UsageQuery) -> UsageReply:
    """Show the GPU-hours that were granted, used, taken by hand, idle and unavailable, and their cost."""
    report = context.service.meter.report(query.to_filter(), by_day=bool(query.period))
    return usage_view(query, context.service.state.policy, *report)


@routes.add("GET /waste", allow=READERS)
def get_waste(context: RouteContext, query: WasteQuery) -> WasteList:
    """List the GPU time that is being lost now, the costliest first."""
    return waste_view(query, context.service.waste.current())
