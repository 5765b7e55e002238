"""The routes that try a rules file. They change nothing: only an edit to the allocator's own file does."""

from promalloc.web.auth.access_control import ADMINS
from promalloc.web.route import RouteContext, RouteList
from promalloc.web.schemas.rules import CheckReply, DiffBody, DiffReply, RulesBody, diff_view

routes = RouteList()


@routes.add("POST /rules/check", allow=ADMINS)
def check_rules(context: RouteContext, body: RulesBody) -> CheckReply:
    """Warn of names in a rules file that match nothing, rules that cannot apply, and failing signals."""
    return {
        "warnings": [
            {"line": line, "message": text} for line, text in context.service.review.check(body.rules)
        ]
    }


@routes.add("POST /rules/diff", allow=ADMINS)
def diff_rules(context: RouteContext, body: DiffBody) -> DiffReply:
    """Show what a rules file would change, for the nodes now and for past requests."""
    return diff_view(context.service.review.diff(body.rules, body.seconds))
