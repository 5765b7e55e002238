"""Writes the allocator's suggested request as the command line that the user would have typed."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

import click
from click.core import ParameterSource

from promalloc.cli.request.fields import FIELDS, flag_for
from promalloc.client.errors import Json
from promalloc.model.units import format_duration

SENT_REQUEST = "promalloc.request"  # the key in the click context's `meta` for the fields that were sent
# These options are not part of the request, and are repeated as the user gave them.
_KEPT_OPTIONS = (
    *("launcher", "head_command", "clean_env", "ssh", "always_ssh", "signal", "grace", "link_timeout"),
    *("pty", "forward", "array", "param", "each_line", "max_running", "after", "retries"),
    *("wait_timeout", "idempotency_key", "url"),
)
_CREDENTIALS = re.compile(r"(^|,|://)[^,/]*@")


def suggestion_lines(suggested: Json, context: click.Context) -> list[str]:
    """Returns the line to paste, then notes on the secrets that were left out of it."""
    given, options = context.meta.get(SENT_REQUEST, {}), context.params
    implied = {field.name for field in FIELDS.values() if field.implied} - given.keys()
    request = {name: value for name, value in suggested.items() if name not in implied}
    request |= {name: True for name in ("wait", "dry_run") if given.get(name)}
    words = ["promalloc", context.command.name or "allocate", *_request_flags(request)]
    words += _other_flags(context, has_head="head" in request)
    variables = dict(options.get("env", ()))
    words += [word for name in variables for word in ("--env", name)]
    words += ["--", *options["command"]] if "command" in options else []
    lines = [f"This fits now: {' '.join(map(_quote, words))}"]
    if hidden := [name for name, value in variables.items() if value not in (None, os.environ.get(name))]:
        lines.append(
            f"The values of --env are not shown. Export {', '.join(hidden)} first, or use --env NAME=VALUE."
        )
    if options.get("notify"):
        lines.append("--notify is not shown. Add it again.")
    if _CREDENTIALS.search(options.get("url") or ""):
        lines.append("The user and password in --url are not shown. Add them again.")
    return lines


def _other_flags(context: click.Context, has_head: bool) -> Iterator[str]:
    """Yields the options that the user typed and that are not request fields, without any password."""
    for name in _KEPT_OPTIONS:
        if context.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
            continue
        if name == "head_command" and not has_head:
            continue
        value = context.params[name]
        for each in value if isinstance(value, tuple) else [value]:
            yield flag_for(name)
            if each is not True:
                yield _as_typed(name, each)


def _as_typed(name: str, value: Any) -> str:
    if name == "url":
        return _CREDENTIALS.sub(r"\1", value)
    if name == "ssh":
        return shlex.join(value)
    if name == "forward":
        return "{}:{}".format(*value)
    return format_duration(value) if name in ("grace", "link_timeout", "wait_timeout") else str(value)


def _request_flags(request: Json) -> Iterator[str]:
    for field, value in request.items():
        if value is True or (field == "head" and not value):
            yield flag_for(field)
        else:
            flag = "--head-with" if field == "head" else flag_for(field)
            yield from (word for each in _flag_values(field, value) for word in (flag, each))


def _flag_values(field: str, value: Json) -> list[str]:
    """Returns one text for each time that the field's flag has to be given."""
    if field == "select":
        return [f"{key}={each}" for key, wanted in value.items() for each in wanted]
    if field == "near" and isinstance(value, dict):
        return [f"{value['latitude']:f},{value['longitude']:f}"]
    items = value if isinstance(value, list) else [value]
    return [_format_object(each) if isinstance(each, dict) else _text(each) for each in items]


def _format_object(fields: Json) -> str:
    pairs = [
        f"select.{each}" if name == "select" else f"{name}={each}"
        for name, value in fields.items()
        for each in _flag_values(name, value)
    ]
    return ",".join(pair.replace(",", "\\,") for pair in pairs)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _quote(word: str) -> str:
    """Quotes a word for a shell. A newline or control character is escaped, so the line stays one line."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        each
        if each.isprintable() and each not in "\\'"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(each))
        for each in word
    )
    return f"$'{''.join(escaped)}'"
