"""What becomes of a value on its way from an Airflow 3 task or trigger to the database."""

from __future__ import annotations

import json
from decimal import Decimal
from typing import Any

import msgspec

from pytest_windtunnel.compat import names


def as_received(message: Any) -> Any:
    """A message to the supervisor, or a trigger's event. It raises where Airflow's encoder does."""
    body = msgspec.msgpack.decode(msgspec.msgpack.encode(message.model_dump(), enc_hook=_encodable))
    if type(message).__name__ == "SetXCom":
        return message.model_copy(update={"value": _as_stored(body["value"])})
    if isinstance(message, names.TriggerEvent) and "payload" in body:
        return message.model_copy(update={"payload": body["payload"]})
    return message


def as_answered(reply: Any) -> Any:
    """The supervisor's reply. A stored XCom may be more than the encoder can send back."""
    if type(reply).__name__.startswith("XCom"):
        msgspec.msgpack.encode(reply.model_dump(), enc_hook=_encodable)
    return reply


def _encodable(value: Any) -> Any:
    value = value if type(value).__module__ == "freezegun.api" else names.msgpack_hook(value)
    if type(value).__module__ != "freezegun.api":
        return value
    # A worker's clock gives the real classes.
    real: Any = next(base for base in type(value).__mro__ if base.__module__ == "datetime")
    return real.fromisoformat(value.isoformat())


def _as_stored(value: Any) -> Any:
    """The API takes strict JSON, and Postgres keeps it as `jsonb`."""
    return _as_jsonb(json.loads(json.dumps(value, allow_nan=False)))


def _as_jsonb(value: Any) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("An XCom cannot hold the character NUL: Postgres refuses it.")
    if isinstance(value, float) and "e+" in repr(value):
        return int(Decimal(repr(value)))  # Postgres writes all its digits, and no point.
    if isinstance(value, list):
        return [_as_jsonb(item) for item in value]
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: (len(key.encode()), key.encode()))
        return {_as_jsonb(key): _as_jsonb(value[key]) for key in keys}
    return value
