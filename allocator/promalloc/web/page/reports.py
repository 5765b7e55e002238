"""Renders the list of trouble and waste, and the figures for the charts of usage."""

from promalloc.cluster.usage.waste import Waste
from promalloc.model.lease import Lease
from promalloc.service.service import Service
from promalloc.service.views.overview import Overview
from promalloc.service.views.trouble import Trouble
from promalloc.web.page.lease_lists import ROWS_PER_PAGE, lease_row
from promalloc.web.page.paging import Json, one_page
from promalloc.web.schemas.cluster import trouble_view
from promalloc.web.schemas.usage import UsageQuery, usage_view, waste_case_view

_MAX_BARS = 20


def problems(overview: Overview, page: int) -> Json:
    found: list[Trouble | Waste] = [*overview.trouble, *overview.waste]
    shown, place = one_page(found, page, ROWS_PER_PAGE)
    return place | {"problems": list(map(_problem, shown))}


def problems_of(overview: Overview, lease: Lease) -> list[Json]:
    if not (lease.live and lease.id in overview.problems_by_lease):
        return []
    found: list[Trouble | Waste] = [*overview.trouble, *overview.waste]
    return [_problem(each) for each in found if each.lease and each.lease.id == lease.id][:ROWS_PER_PAGE]


def usage(service: Service, days: int) -> Json:
    """Returns the fleet's hours, and those of the teams and users who had the most."""
    report, found = service.status_page.usage(days), Json(days=days)
    for group in ("team", "user"):
        reply = usage_view(UsageQuery.model_validate({"by": group}), service.state.policy, *report)
        rows = sorted(
            reply["usage"], key=lambda row: -row["granted_gpu_hours"] - row["hand_started_gpu_hours"]
        )
        found |= {"total": reply["total"], group: {"rows": rows[:_MAX_BARS], "more": len(rows[_MAX_BARS:])}}
    return found


def _problem(found: Trouble | Waste) -> Json:
    view = (
        trouble_view(found)
        if isinstance(found, Trouble)
        else {**waste_case_view(found), "node": found.nodes[0], "nodes": None}
    )
    return {**view, "lease": found.lease and lease_row(found.lease)}
