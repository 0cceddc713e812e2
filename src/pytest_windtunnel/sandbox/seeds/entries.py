"""Turn one entry of an export file into what Airflow's backends give. No message here quotes a value."""

from __future__ import annotations

import json
import re
from urllib.parse import urlsplit

from pytest_windtunnel.compat.version import AIRFLOW

_FIELDS = ("conn_type", "description", "host", "login", "password", "schema", "port", "extra")
_ALSO_KNOWN = ("conn_id", "uri", "extra_dejson", "team_name")
_NO_LIMIT = -1


class Invalid(Exception):
    """An entry is wrong. The message continues a sentence that names the entry."""


def variable(value: object) -> str:
    if isinstance(value, dict) and "value" in value and _is_unwrapped(value["value"]):
        value = value["value"]
    if isinstance(value, str):
        return value
    return _json(value, indent=2)


def _is_unwrapped(value: object) -> bool:
    """Whether `airflow variables import` takes this member of an object for the Variable."""
    if value:
        return AIRFLOW >= (3, 0)
    return AIRFLOW >= (3, 3)


def connection(value: object) -> str:
    """A URI or JSON text, as in `AIRFLOW_CONN_*`."""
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
    fields = _fields_of(value)
    if not value.get("uri"):
        return _json_of_fields(fields)
    if any(fields[name] for name in fields if name != "description"):
        raise Invalid("has both a uri and fields that the uri would set")
    return _uri(_text(value["uri"]))


def _fields_of(entry: dict[str, object]) -> dict[str, str]:
    """Those of a Connection's own fields that the entry gives, each as text."""
    if not set(entry) <= {*_FIELDS, *_ALSO_KNOWN}:
        # A mistyped line can turn a password into the name of a field.
        raise Invalid(f"has a field that is none of {', '.join(_FIELDS)}, uri and extra_dejson")
    given = {name: member for name, member in entry.items() if member is not None}
    if "extra_dejson" in given:
        if "extra" in given:
            raise Invalid("has both extra and extra_dejson")
        given["extra"] = given["extra_dejson"]
    return {name: _text(given[name]) for name in _FIELDS if name in given}


def _json_of_fields(fields: dict[str, str]) -> str:
    stored: dict[str, object] = dict(fields)
    stored.pop("port", None)
    if fields.get("port"):
        stored["port"] = _whole_number(fields["port"], "has a port that is not a whole number")
    if AIRFLOW >= (3, 0) and fields.get("extra") and not _is_json_object(fields["extra"]):
        raise Invalid("has an extra that is not a JSON object, which Airflow 3 requires")
    stored["conn_type"] = fields.get("conn_type") or "generic"
    return json.dumps(stored)


def pool(value: object) -> int:
    """Its number of slots."""
    if isinstance(value, dict):
        value = value.get("slots")
    reason = "needs `slots`: a whole number, or -1 for no limit"
    slots = _whole_number(_text(value), reason)
    if slots < _NO_LIMIT:
        raise Invalid(reason)
    return slots


def _uri(text: str) -> str:
    text = text.strip()
    if not re.match(r"[\w+.-]+:|//", text):
        raise Invalid("is neither a URI, such as postgres://host/db, nor JSON")
    if not _has_sound_address(text):
        # Airflow's own complaint about the port quotes the password.
        raise Invalid("has a URI with a bad host or port; percent-encode any / ? # in its password")
    return text


def _has_sound_address(uri: str) -> bool:
    # Airflow lets a second scheme follow the first.
    *schemes, address = re.split("^//|://", uri.partition("?")[0])
    if not schemes:
        return True
    try:
        _ = urlsplit(f"//{address}").port
    except ValueError:
        return False
    return True


def _whole_number(text: str, reason: str) -> int:
    if not re.fullmatch(r"\s*-?[0-9]{1,18}\s*", text):
        raise Invalid(reason)
    return int(text)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    return _json(value)


def _json(value: object, indent: int | None = None) -> str:
    try:
        return json.dumps(value, indent=indent)
    except (TypeError, ValueError):
        raise Invalid("holds something that JSON cannot") from None


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
