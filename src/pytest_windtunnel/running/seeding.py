"""`airflow_variables` and `airflow_connections`. No message here quotes a value."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.run_protocols import Arguments
from pytest_windtunnel.sandbox import database, secret_lookups
from pytest_windtunnel.sandbox.secret_lookups import LookupLog
from pytest_windtunnel.sandbox.seeds import variable_for

_FIELD_TYPES: dict[str, type] = {
    "conn_type": str,
    "host": str,
    "login": str,
    "password": str,
    "schema": str,
    "description": str,
    "extra": str,
    "port": int,
}
_LONGEST_ID = 250


def checked_variables(values: object) -> dict[str, str]:
    """The Variables that a test gives, as text by key. A value that is not text becomes JSON."""
    __tracebackhide__ = True
    checked = {}
    for key, value in _by_checked_id(values, "Variable").items():
        if not isinstance(value, str):
            value = _as_json(value, f"Variable {key!r}")
        checked[key] = value
    return checked


def checked_connections(values: Any) -> dict[str, Arguments]:
    """The fields of the Connections that a test gives, by id. It may give a dict, a `Connection` or a list of them."""
    __tracebackhide__ = True
    listed = values
    if not isinstance(values, list | tuple):
        listed = [values]
    if all(hasattr(connection, "conn_id") for connection in listed):
        values = {connection.conn_id: connection for connection in listed}
    checked = {}
    for conn_id, given in _by_checked_id(values, "Connection").items():
        checked[conn_id] = _checked_fields(conn_id, given)
    return checked


def _checked_fields(conn_id: str, given: object) -> Arguments:
    __tracebackhide__ = True
    fields: Arguments = {"conn_type": "generic"}
    for name, value in _fields_of(conn_id, given).items():
        if name == "extra" and isinstance(value, Mapping):
            value = _as_json(dict(value), f"Connection {conn_id!r}: extra")
        _check_field(conn_id, name, value)
        if value is not None:
            fields[name] = value
    return fields


def _as_json(value: object, subject: str) -> str:
    __tracebackhide__ = True
    try:
        return json.dumps(value)
    except (TypeError, ValueError):
        raise TypeError(f"{subject} must be text or a value that JSON can hold.") from None


def _parsed(conn_id: str, text: str) -> object:
    __tracebackhide__ = True
    is_json_or_uri = text.lstrip().startswith("{") or "//" in text
    if is_json_or_uri:
        with suppress(Exception):  # Airflow's own message may quote the password.
            return secret_lookups.parse_connection(conn_id, text)
    raise ValueError(f"Connection {conn_id!r} is neither a valid URI nor JSON.") from None


def _fields_of(conn_id: str, given: object) -> Mapping[str, object]:
    __tracebackhide__ = True
    if isinstance(given, str):
        given = _parsed(conn_id, given)
    if hasattr(given, "conn_id"):
        return {name: getattr(given, name, None) or None for name in _FIELD_TYPES}
    if not isinstance(given, Mapping):
        raise TypeError(
            f"Connection {conn_id!r} must be a URI, a Connection or a dict of fields, such as host."
        )
    return given


def _by_checked_id(values: object, kind: str) -> Mapping[str, object]:
    __tracebackhide__ = True
    if not isinstance(values, Mapping):
        raise TypeError(f"Pass {kind}s as a dict by id, not {type(values).__name__}.")
    for name in values:
        if not isinstance(name, str):
            raise TypeError(f"A {kind}'s id must be a string, not {name!r}.")
        if not name.strip() or len(name) > _LONGEST_ID:
            raise ValueError(f"A {kind}'s id must have 1 to {_LONGEST_ID} characters: {name!r}.")
    return values


def _check_field(conn_id: str, name: str, value: object) -> None:
    __tracebackhide__ = True
    if name not in _FIELD_TYPES:
        known = ", ".join(_FIELD_TYPES)
        raise ValueError(f"Connection {conn_id!r} has the unknown field {name!r}; use {known}.")
    if value is None:
        return
    kind = _FIELD_TYPES[name]
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(
            f"Connection {conn_id!r}: {name} must be {kind.__name__}, not {type(value).__name__}."
        )
    if name == "extra" and not _is_json_object(str(value)):
        raise ValueError(f"Connection {conn_id!r}: extra must be a dict, or the text of a JSON object.")


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _check_free(ids: Iterable[str], kind: str, id_column: object) -> None:
    """Raise for an id that the database has already, or that an environment variable would hide."""
    __tracebackhide__ = True
    taken = set(database.session().scalars(select(id_column)))
    for name in ids:
        if name in taken:
            raise ValueError(f"{kind} {name!r} is already in the database.")
        variable = variable_for(kind.lower(), name)
        if variable in os.environ:
            raise ValueError(
                f"{variable} is set and would hide {kind} {name!r}: remove it with monkeypatch.delenv()."
            )


class AirflowVariables:
    def __init__(self, lookups: LookupLog) -> None:
        self._lookups = lookups

    def __call__(self, variables: Mapping[str, object]) -> None:
        """Commit these Variables for the length of the test."""
        __tracebackhide__ = True
        checked = checked_variables(variables)
        self._lookups.note_all("variable", checked)
        _check_free(checked, "Variable", names.VariableModel.key)
        store_variables(checked, database.session())


class AirflowConnections:
    def __init__(self, lookups: LookupLog) -> None:
        self._lookups = lookups

    def __call__(self, connections: object) -> None:
        """Commit these Connections for the length of the test."""
        __tracebackhide__ = True
        checked = checked_connections(connections)
        self._lookups.note_all("connection", checked)
        _check_free(checked, "Connection", names.ConnectionModel.conn_id)
        store_connections(checked, database.session())


def store_variables(values: Mapping[str, str], session: Session) -> None:
    """Commit the Variables, in place of any with the same keys."""
    __tracebackhide__ = True
    model = names.VariableModel
    session.execute(delete(model).where(model.key.in_(list(values))))
    for key, value in values.items():
        session.add(model(key=key, val=value))
    session.commit()


def store_connections(values: Mapping[str, Arguments], session: Session) -> None:
    """Commit the Connections, in place of any with the same ids."""
    __tracebackhide__ = True
    model = names.ConnectionModel
    session.execute(delete(model).where(model.conn_id.in_(list(values))))
    for conn_id, fields in values.items():
        session.add(model(conn_id=conn_id, **fields))
    session.commit()
