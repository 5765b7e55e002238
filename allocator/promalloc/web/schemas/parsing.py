"""Parses a request's body, query string and Idempotency-Key, and names each bad field in a 400."""

import json
import re
from difflib import get_close_matches
from typing import Any, TypeVar
from wsgiref.types import WSGIEnvironment

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from werkzeug.datastructures import MultiDict
from werkzeug.wsgi import get_content_length

from promalloc.model.units import format_size, quoted
from promalloc.web.errors import FieldError, HttpProblem, invalid_fields
from promalloc.web.schemas.fields import Body, FieldConflict

MAX_BODY_BYTES = 64 * 1024
MAX_RULES_BODY_BYTES = 2 * 1024 * 1024
MAX_KEY_LENGTH = 255
_MAX_ERRORS = 20
_JSON_TYPE = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)

M = TypeVar("M", bound=BaseModel)


def read_body(environ: WSGIEnvironment, model: type[M], optional: bool) -> M:
    if (length := get_content_length(environ) or 0) > body_limit(environ):
        raise body_too_large(environ)
    content = environ["wsgi.input"].read(length)
    if optional and not content:
        return model()
    if not _JSON_TYPE.match(environ.get("CONTENT_TYPE", "")):
        raise HttpProblem("json_required", "Send JSON, with the header Content-Type: application/json.")
    try:
        document = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
    except json.JSONDecodeError as error:
        raise _bad_field(
            "body", f"is not JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from None
    except RecursionError:
        raise _bad_field("body", "is nested too deeply: a request has at most five levels") from None
    except UnicodeDecodeError:
        raise _bad_field("body", "is not UTF-8 text") from None
    except ValueError:
        raise _bad_field("body", "has a number with too many digits") from None
    if not isinstance(document, dict):
        raise _bad_field("body", 'must be a JSON object, such as {"gpus": 1}')
    return validated(model, document)


def body_limit(environ: WSGIEnvironment) -> int:
    """Returns how many bytes a request's body may have. One that holds a rules file may be larger."""
    return MAX_RULES_BODY_BYTES if environ["PATH_INFO"] in ("/rules/check", "/rules/diff") else MAX_BODY_BYTES


def body_too_large(environ: WSGIEnvironment) -> HttpProblem:
    return HttpProblem(
        "too_large", f"A body may have at most {format_size(body_limit(environ))}: send a smaller one."
    )


def read_query(parameters: MultiDict[str, str], model: type[M]) -> M:
    return validated(model, _reject_duplicate_keys(list(parameters.items(multi=True))))


def reject_query(parameters: MultiDict[str, str], has_body: bool) -> None:
    """Raises a problem if there is any parameter."""
    if (name := next(iter(parameters), None)) is not None:
        remedy = "put the fields in the body" if has_body else "leave it out"
        raise _bad_field(name, f"is not known, because this route takes no query string: {remedy}")


def read_idempotency_key(environ: WSGIEnvironment) -> str | None:
    key: str | None = environ.get("HTTP_IDEMPOTENCY_KEY")
    if key is not None and not (0 < len(key) <= MAX_KEY_LENGTH and key.isascii() and key.isprintable()):
        raise _bad_field("Idempotency-Key", f"must be 1 to {MAX_KEY_LENGTH} printable ASCII characters")
    return key


def validated(model: type[M], document: dict[str, Any]) -> M:
    """Returns the model for a document, or raises a problem that names each bad field."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        details = error.errors(include_url=False)[:_MAX_ERRORS]
        raise invalid_fields(*(_field_error(model, each) for each in details)) from None


def _field_error(model: type[BaseModel], details: ErrorDetails) -> FieldError:
    """Rewords one of pydantic's errors for the caller."""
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
        if len(details["loc"]) > 1 and issubclass(model, Body):
            model = model.nested[str(details["loc"][0])]
        fields = model.model_fields
        close = get_close_matches(str(details["loc"][-1])[:60].lower(), fields, n=1)
        known = ", ".join(fields) or "none"
        message = "is not known: " + (f"did you mean {close[0]}?" if close else f"the fields are {known}")
    return FieldError(field=_printable(field or "body"), message=message)


def _bad_field(field: str, message: str) -> HttpProblem:
    return invalid_fields(FieldError(field=_printable(field), message=message))


def _printable(field: str) -> str:
    return field if field.isprintable() and len(field) <= 60 else quoted(field)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = {}
    for key, value in pairs:
        if key in document:
            raise _bad_field(key, "is given twice: keep one")
        document[key] = value
    return document
