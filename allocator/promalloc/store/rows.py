"""Converts leases, bookings, tokens and nodes to database rows, and back."""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import Row, select

from promalloc.model.booking import Booking
from promalloc.model.hardware import NodeSpec
from promalloc.model.lease import (
    Lease,
    LeaseState,
    Member,
    Notice,
    ReclaimWarning,
    Returned,
    UsageSummary,
    Waiting,
)
from promalloc.model.request import Request
from promalloc.model.token import StoredToken
from promalloc.store import tables
from promalloc.store.errors import StoreError

LEASES = select(*(tables.leases.c[name] for name in Lease.__struct_fields__))
_STATES = {state.value: state for state in LeaseState}
_REQUEST = msgspec.json.Decoder(Request)
_MEMBERS = msgspec.json.Decoder(tuple[Member, ...])
_RETURNED = msgspec.json.Decoder(tuple[Returned, ...])
_WAITING = msgspec.json.Decoder(Waiting)
_USAGE_SUMMARY = msgspec.json.Decoder(UsageSummary)
_NOTICE = msgspec.json.Decoder(Notice)
_BOOKING: msgspec.json.Decoder[Booking] = msgspec.json.Decoder(Booking)
_WARNING = msgspec.json.Decoder(ReclaimWarning)
_TOKEN = msgspec.json.Decoder(StoredToken)
_NO_USAGE = UsageSummary()
_SPEC = msgspec.json.Decoder(NodeSpec)


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def changing_columns(lease: Lease) -> dict[str, object]:
    return {
        "state": lease.state.value,
        "request": as_json(lease.request),
        "expires_at": lease.expires_at,
        "ended_at": lease.ended_at,
        "stopped": lease.stopped,
        "members": as_json(lease.members),
        "returned": as_json(lease.returned) if lease.returned else None,
        "idle_since": lease.idle_since,
        "idle_seen_at": lease.idle_seen_at,
        "end_reason": lease.end_reason,
        "granted_at": lease.granted_at,
        "waiting": as_json(lease.waiting) if lease.waiting else None,
        "exit_code": lease.exit_code,
        "usage_summary": None if lease.usage_summary == _NO_USAGE else as_json(lease.usage_summary),
        "notice": as_json(lease.notice) if lease.notice else None,
        "outlasted_hold": lease.outlasted_hold,
        "warning": as_json(lease.warning) if lease.warning else None,
    }


def all_columns(lease: Lease) -> dict[str, object]:
    return changing_columns(lease) | {
        "id": lease.id,
        "user_name": lease.request.user,
        "team": lease.request.team,
        "job": lease.request.job,
    }


def lease_from(row: Sequence[Any]) -> Lease:
    """Returns the lease in a row that starts with the columns of LEASES."""
    name, state, request, members, granted_at, expires_at, ended_at, stopped, returned = row[:9]
    idle_since, idle_seen_at, end_reason, waiting, exit_code, usage_summary = row[9:15]
    notice, outlasted_hold, warning = row[15:18]
    try:
        return Lease(
            name,
            _STATES[state],
            _REQUEST.decode(request),
            _MEMBERS.decode(members),
            granted_at,
            expires_at,
            ended_at,
            bool(stopped),
            _RETURNED.decode(returned) if returned else (),
            idle_since,
            idle_seen_at,
            end_reason,
            _WAITING.decode(waiting) if waiting else None,
            exit_code,
            _USAGE_SUMMARY.decode(usage_summary) if usage_summary else _NO_USAGE,
            _NOTICE.decode(notice) if notice else None,
            bool(outlasted_hold),
            _WARNING.decode(warning) if warning else None,
        )
    except (msgspec.DecodeError, KeyError) as error:
        raise _damaged(f"lease {name}", error) from None


def booking_from(name: str, content: str) -> Booking:
    try:
        return _BOOKING.decode(content)
    except msgspec.DecodeError as error:
        raise _damaged(f"booking {name}", error) from None


def token_from(name: str, content: str) -> StoredToken:
    try:
        return _TOKEN.decode(content)
    except msgspec.DecodeError as error:
        raise _damaged(f"token {name}", error) from None


def request_from(name: str, content: str) -> Request:
    try:
        return _REQUEST.decode(content)
    except msgspec.DecodeError as error:
        raise _damaged(f"lease {name}", error) from None


def spec_from(row: Row[Any]) -> NodeSpec:
    try:
        return _SPEC.decode(row.spec)
    except msgspec.DecodeError as error:
        raise _damaged(f"node {row.name}", error) from None


def _damaged(what: str, error: Exception) -> StoreError:
    return StoreError(f"the database's row for {what} is damaged ({error}): restore a backup")
