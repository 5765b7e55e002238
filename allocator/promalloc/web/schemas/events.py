"""The inputs and replies of the route that lists events."""

from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from promalloc.model.event import Event, EventKind
from promalloc.store.events import EventFilter
from promalloc.web.schemas.fields import (
    MomentField,
    PageSize,
    Query,
    ShortText,
    state_list,
    string_schema,
    timestamp,
)

_KINDS = {str(kind): (kind,) for kind in EventKind}
_Id = Annotated[int, Field(ge=0, lt=2**63)]


class EventsQuery(Query):
    kind: Annotated[
        tuple[EventKind, ...] | None, state_list(_KINDS, "kind"), string_schema("lease,drain")
    ] = Field(None, description="Comma-separated kinds")
    action: ShortText | None = None
    node: ShortText | None = None
    lease: ShortText | None = None
    reservation: ShortText | None = None
    actor: ShortText | None = Field(None, description="Who made the change")
    user: ShortText | None = Field(None, description="Whose lease, reservation or token it is")
    team: ShortText | None = None
    since: MomentField | None = None
    until: MomentField | None = None
    limit: PageSize = 1000
    after: _Id = Field(0, description="Only events with a higher id")
    before: _Id | None = Field(None, description="Only events with a lower id")
    newest: bool = Field(
        False, description="Begin with the page of the newest events, and go back from there"
    )

    def to_filter(self) -> EventFilter:
        columns = [(name, getattr(self, name)) for name in ("action", "node", "actor", "team")]
        columns += [("user_name", self.user), ("subject", self.lease), ("subject", self.reservation)]
        equal = tuple((name, value) for name, value in columns if value is not None)
        return EventFilter(
            self.kind or (), equal, self.since, self.until, self.after, self.before, self.limit, self.newest
        )


class EventReply(TypedDict):
    id: int
    time: str
    kind: str
    action: str
    actor: str | None
    subject: str
    lease: str | None
    node: str | None
    gpu: str | None
    user: str | None
    team: str | None
    before: str | None
    after: str | None
    reason: str | None


class EventList(TypedDict):
    events: list[EventReply]
    next: str | None


def event_view(event: Event) -> EventReply:
    return {
        "id": event.id,
        "time": timestamp(event.time),
        "kind": event.kind.value,
        "action": event.action,
        "actor": event.actor,
        "subject": event.subject,
        "lease": event.subject if event.kind is EventKind.LEASE else None,
        "node": event.node,
        "gpu": event.gpu,
        "user": event.user_name,
        "team": event.team,
        "before": event.before,
        "after": event.after,
        "reason": event.reason,
    }
