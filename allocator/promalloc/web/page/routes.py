from flask import Blueprint

from promalloc.service.service import Service


def page_routes(service: Service) -> Blueprint:
    return Blueprint("page", __name__)
