from flask import Blueprint
from typing_extensions import TypedDict

from promalloc.service.service import Service
from promalloc.web.inputs import Query


class UsageQuery(Query):
    pass


class UsageReply(TypedDict):
    pass


def usage_routes(service: Service) -> Blueprint:
    return Blueprint("usage", __name__)
