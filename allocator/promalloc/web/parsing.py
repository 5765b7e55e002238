"""From the current HTTP request to a checked input, or to a problem that names each bad field."""

import json
import re
from difflib import get_close_matches
from typing import Any, TypeVar
from wsgiref.types import WSGIEnvironment

from flask import request
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.wsgi import get_content_length

from promalloc.model.units import quoted
from promalloc.web.field_types import Body, FieldConflict
from promalloc.web.inputs import Query
from promalloc.web.job_inputs import GroupBody, HeadBody, TotalBody
from promalloc.web.problems import Problem, invalid
from promalloc.web.shapes import FieldError

MAX_BODY_BYTES = 64 * 1024
MAX_KEY_LENGTH = 255
_MAX_ERRORS = 20
_JSON_TYPE = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_NESTED: dict[str, type[Body]] = {"groups": GroupBody, "head": HeadBody, "total": TotalBody}

B = TypeVar("B", bound=Body)
Q = TypeVar("Q", bound=Query)
M = TypeVar("M", bound=BaseModel)


def read_body(model: type[B], optional: bool = False) -> B:
    return body_of(request.environ, model, optional)


def body_of(environ: WSGIEnvironment, model: type[B], optional: bool = False) -> B:
    if (length := get_content_length(environ) or 0) > MAX_BODY_BYTES:
        raise RequestEntityTooLarge
    content = environ["wsgi.input"].read(length)
    if optional and not content:
        return model()
    if not _JSON_TYPE.match(environ.get("CONTENT_TYPE", "")):
        raise Problem("json_required", "Send JSON, with the header Content-Type: application/json.")
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise _bad("body", f"is not JSON: {error.msg} at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise _bad("body", "is nested too deeply: a request has at most five levels") from None
    except UnicodeDecodeError:
        raise _bad("body", "is not UTF-8 text") from None
    except ValueError:
        raise _bad("body", "has a number with too many digits") from None
    if not isinstance(document, dict):
        raise _bad("body", 'must be a JSON object, such as {"gpus": 1}')
    return _validated(model, document)


def read_query(model: type[Q]) -> Q:
    for name, values in request.args.lists():
        if len(values) > 1:
            raise _bad(name, "is given twice: keep one")
    return _validated(model, request.args.to_dict())


def idempotency_key_of(environ: WSGIEnvironment) -> str | None:
    key: str | None = environ.get("HTTP_IDEMPOTENCY_KEY")
    if key is not None and not (0 < len(key) <= MAX_KEY_LENGTH and key.isascii() and key.isprintable()):
        raise _bad("Idempotency-Key", f"must be 1 to {MAX_KEY_LENGTH} printable ASCII characters")
    return key


def _validated(model: type[M], document: dict[str, Any]) -> M:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        details = error.errors(include_url=False)[:_MAX_ERRORS]
        raise invalid([_field_error(model, each) for each in details]) from None


def _field_error(model: type[BaseModel], details: ErrorDetails) -> FieldError:
    field = ".".join(part for part in details["loc"] if isinstance(part, str) and part != "[key]")
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, FieldConflict):
        field = f"{field}.{cause.field}" if field else cause.field
    if cause is not None:
        message = str(cause)
    elif details["type"] == "missing":
        message = "is missing: add it"
    elif details["type"] == "model_type":
        message = "must be an object, in braces"
    elif details["type"] != "extra_forbidden":
        message = details["msg"].removeprefix("Input ").replace("should", "must")
    else:
        fields = (_NESTED[str(details["loc"][0])] if details["loc"][1:] else model).model_fields
        close = get_close_matches(str(details["loc"][-1])[:60].lower(), fields, n=1)
        known = ", ".join(fields) or "none"
        message = "is not known: " + (f"did you mean {close[0]}?" if close else f"the fields are {known}")
    return FieldError(field=_showable(field or "body"), message=message)


def _bad(field: str, message: str) -> Problem:
    return invalid([FieldError(field=_showable(field), message=message)])


def _showable(field: str) -> str:
    return field if field.isprintable() and len(field) <= 60 else quoted(field)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = {}
    for key, value in pairs:
        if key in document:
            raise _bad(key, "is given twice: keep one")
        document[key] = value
    return document
