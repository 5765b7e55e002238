"""The inputs and replies of the routes that try a rules file."""

from typing import Annotated

from pydantic import Field, PlainValidator
from typing_extensions import TypedDict

from promalloc.model.periods import DAY
from promalloc.service.rules_review import RulesDiff
from promalloc.web.schemas.fields import Body, DurationField, string_schema


def _content(value: object) -> bytes:
    if not isinstance(value, str):
        raise ValueError("must be the text of a rules file")
    return value.encode(errors="surrogatepass")  # the loader then says where half a character is


class RulesBody(Body):
    rules: Annotated[bytes, PlainValidator(_content), string_schema("version: 1")] = Field(
        description="The text of the rules file"
    )


class DiffBody(RulesBody):
    since: DurationField | None = Field(None, description="How far back to take the requests; 7d by default")

    @property
    def seconds(self) -> float:
        return self.since or 7 * DAY


class RulesWarning(TypedDict):
    line: int
    message: str


class CheckReply(TypedDict):
    warnings: list[RulesWarning]


class NodeChangeReply(TypedDict):
    change: str
    job: str
    who: list[str]
    nodes: list[str]
    gpus: list[str]
    reasons: list[str]


class RequestChangeReply(TypedDict):
    change: str
    detail: str
    count: int
    users: dict[str, int]
    leases: list[str]


class DiffReply(TypedDict):
    sections: list[str]
    nodes: list[NodeChangeReply]
    requests: list[RequestChangeReply]
    stored_requests: int
    examined_requests: int
    affected_requests: int


def diff_view(diff: RulesDiff) -> DiffReply:
    return {
        "sections": diff.sections,
        "nodes": [
            {
                "change": each.change,
                "job": each.job,
                "who": each.who,
                "nodes": each.nodes,
                "gpus": each.gpus,
                "reasons": each.reasons,
            }
            for each in diff.nodes
        ],
        "requests": [
            {
                "change": each.change,
                "detail": each.detail,
                "count": each.count,
                "users": dict(each.users.most_common()),
                "leases": each.leases,
            }
            for each in diff.requests
        ],
        "stored_requests": diff.stored,
        "examined_requests": diff.examined,
        "affected_requests": diff.affected,
    }
