"""Turn one entry of an export file into what Airflow's backends give. No message here quotes a value."""

from __future__ import annotations

import json
import re
from typing import Any
from urllib.parse import urlsplit

from pytest_windtunnel.compat.version import AIRFLOW

_FIELDS = ("conn_type", "description", "host", "login", "password", "schema", "port", "extra")
_ALSO_KNOWN = ("conn_id", "uri", "extra_dejson", "team_name")


class Invalid(Exception):
    """The message continues a sentence that names the entry."""


def variable(value: Any) -> str:
    # As `airflow variables import` does. Before 3.3 it leaves the wrapper on a value that is empty or false.
    if isinstance(value, dict) and "value" in value and ((3, 0) if value["value"] else (3, 3)) <= AIRFLOW:
        value = value["value"]
    return value if isinstance(value, str) else _json(value, indent=2)


def connection(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except ValueError:
            raise Invalid("is not valid JSON") from None
    if isinstance(value, str):
        return _uri(value)
    if not isinstance(value, dict):
        raise Invalid("must be a URI, or a mapping of fields such as conn_type and host")
    if not set(value) <= {*_FIELDS, *_ALSO_KNOWN}:
        # A mistyped line can turn a password into the name of a field.
        raise Invalid(f"has a field that is none of {', '.join(_FIELDS)}, uri and extra_dejson")
    given = {name: member for name, member in value.items() if member is not None}
    if "extra_dejson" in given and "extra" in given:
        raise Invalid("has both extra and extra_dejson")
    if "extra_dejson" in given:
        given["extra"] = given["extra_dejson"]
    fields: dict[str, Any] = {name: _text(given[name]) for name in _FIELDS if name in given}
    if given.get("uri"):
        if any(fields[name] for name in fields if name != "description"):
            raise Invalid("has both a uri and fields that the uri would set")
        return _uri(_text(given["uri"]))
    if port := fields.pop("port", ""):
        fields["port"] = _whole_number(port, "has a port that is not a whole number")
    if AIRFLOW >= (3, 0) and fields.get("extra") and not _is_json_object(fields["extra"]):
        raise Invalid("has an extra that is not a JSON object, which Airflow 3 requires")
    return json.dumps({**fields, "conn_type": fields.get("conn_type") or "generic"})


def pool(value: Any) -> int:
    slots = value.get("slots") if isinstance(value, dict) else value
    reason = "needs `slots`: a whole number, or -1 for no limit"
    if (number := _whole_number(_text(slots), reason)) < -1:
        raise Invalid(reason)
    return number


def _uri(text: str) -> str:
    if not re.match(r"[\w+.-]+:|//", text := text.strip()):
        raise Invalid("is neither a URI, such as postgres://host/db, nor JSON")
    try:
        # Airflow lets a second scheme follow the first. Its own complaint about the port quotes the password.
        address = re.split("^//|://", text.partition("?")[0])
        _ = urlsplit(f"//{address[-1]}").port if address[1:] else None
    except ValueError:
        raise Invalid("has a URI with a bad host or port; percent-encode any / ? # in its password") from None
    return text


def _whole_number(text: str, reason: str) -> int:
    if not re.fullmatch(r"\s*-?[0-9]{1,18}\s*", text):
        raise Invalid(reason)
    return int(text)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: Any, indent: int | None = None) -> str:
    try:
        return json.dumps(value, indent=indent)
    except (TypeError, ValueError):
        raise Invalid("holds something that JSON cannot") from None


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
