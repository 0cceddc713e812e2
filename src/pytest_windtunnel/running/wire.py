"""What becomes of a value on its way from an Airflow 3 task or trigger to the database."""

from __future__ import annotations

import json
from decimal import Decimal
from typing import Any

import msgspec

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.run_protocols import AirflowObject


def as_received(message: AirflowObject) -> AirflowObject:
    """A message to the supervisor, or a trigger's event, as it arrives. It raises where Airflow's encoder does."""
    body = msgspec.msgpack.decode(_encoded(message))
    if type(message).__name__ == "SetXCom":
        return message.model_copy(update={"value": _as_stored(body["value"])})
    if isinstance(message, names.TriggerEvent) and "payload" in body:
        return message.model_copy(update={"payload": body["payload"]})
    return message


def as_answered(reply: AirflowObject) -> AirflowObject:
    """The supervisor's reply, as it arrives. It raises for a stored XCom that the encoder cannot send back."""
    if type(reply).__name__.startswith("XCom"):
        _encoded(reply)
    return reply


def _encoded(message: AirflowObject) -> bytes:
    return msgspec.msgpack.encode(message.model_dump(), enc_hook=_encodable)


def _encodable(value: object) -> object:
    if not _is_frozen(value):
        value = names.msgpack_hook(value)
    if _is_frozen(value):
        return _thawed(value)
    return value


def _is_frozen(value: object) -> bool:
    return type(value).__module__ == "freezegun.api"


def _thawed(value: Any) -> object:
    """One of freezegun's dates as the real class, which is what a worker's clock gives."""
    real: Any = next(base for base in type(value).__mro__ if base.__module__ == "datetime")
    return real.fromisoformat(value.isoformat())


def _as_stored(value: object) -> object:
    """An XCom's value after the API, which takes strict JSON, and Postgres, which keeps it as `jsonb`."""
    text = json.dumps(value, allow_nan=False)
    return _as_jsonb(json.loads(text))


def _as_jsonb(value: object) -> object:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("An XCom cannot hold the character NUL: Postgres refuses it.")
    if isinstance(value, float) and "e+" in repr(value):
        return int(Decimal(repr(value)))  # Postgres writes all its digits, and no point.
    if isinstance(value, list):
        return [_as_jsonb(item) for item in value]
    if isinstance(value, dict):
        keys = sorted(value, key=_jsonb_order)
        return {_as_jsonb(key): _as_jsonb(value[key]) for key in keys}
    return value


def _jsonb_order(key: str) -> tuple[int, bytes]:
    """Postgres puts shorter keys first, and those of one length in the order of their bytes."""
    encoded = key.encode()
    return len(encoded), encoded
