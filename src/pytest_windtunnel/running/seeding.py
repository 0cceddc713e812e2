"""`airflow_variables` and `airflow_connections`. No message here quotes a value."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sqlalchemy import delete, select

from pytest_windtunnel.compat import names
from pytest_windtunnel.sandbox import database, secret_lookups
from pytest_windtunnel.sandbox.secret_lookups import LookupLog
from pytest_windtunnel.sandbox.seeds import variable_for

_TEXT_FIELDS = ("conn_type", "host", "login", "password", "schema", "description", "extra")
_LONGEST_ID = 250


def checked_variables(values: Mapping[str, Any]) -> dict[str, str]:
    """Text stays as it is, and any other value becomes JSON."""
    __tracebackhide__ = True
    return {
        key: values[key] if isinstance(values[key], str) else _as_json(values[key], f"Variable {key!r}")
        for key in _checked_ids(values, "Variable")
    }


def checked_connections(values: Any) -> dict[str, dict[str, Any]]:
    """From a dict by id, or from one `Connection` or a list of them."""
    __tracebackhide__ = True
    listed = values if isinstance(values, list | tuple) else [values]
    if all(hasattr(connection, "conn_id") for connection in listed):
        values = {connection.conn_id: connection for connection in listed}
    checked = {}
    for conn_id in _checked_ids(values, "Connection"):
        checked[conn_id] = {"conn_type": "generic"}
        for name, value in _fields_of(conn_id, values[conn_id]).items():
            if name == "extra" and isinstance(value, Mapping):
                value = _as_json(dict(value), f"Connection {conn_id!r}: extra")
            _check_field(conn_id, name, value)
            if value is not None:
                checked[conn_id][name] = value
    return checked


def _as_json(value: Any, subject: str) -> str:
    __tracebackhide__ = True
    try:
        return json.dumps(value)
    except (TypeError, ValueError):
        raise TypeError(f"{subject} must be text or a value that JSON can hold.") from None


def _fields_of(conn_id: str, given: Any) -> Mapping[str, Any]:
    __tracebackhide__ = True
    if isinstance(given, str):
        try:
            if not given.lstrip().startswith("{") and "//" not in given:
                raise ValueError
            given = secret_lookups.parse_connection(conn_id, given)
        except Exception:  # Airflow's own message may quote the password.
            raise ValueError(f"Connection {conn_id!r} is neither a valid URI nor JSON.") from None
    if hasattr(given, "conn_id"):
        return {name: getattr(given, name, None) or None for name in (*_TEXT_FIELDS, "port")}
    if not isinstance(given, Mapping):
        raise TypeError(
            f"Connection {conn_id!r} must be a URI, a Connection or a dict of fields, such as host."
        )
    return given


def _checked_ids(values: Any, kind: str) -> Iterable[str]:
    __tracebackhide__ = True
    if not isinstance(values, Mapping):
        raise TypeError(f"Pass {kind}s as a dict by id, not {type(values).__name__}.")
    for name in values:
        if not isinstance(name, str):
            raise TypeError(f"A {kind}'s id must be a string, not {name!r}.")
        if not name.strip() or len(name) > _LONGEST_ID:
            raise ValueError(f"A {kind}'s id must have 1 to {_LONGEST_ID} characters: {name!r}.")
    return values


def _check_field(conn_id: str, name: str, value: Any) -> None:
    __tracebackhide__ = True
    if name != "port" and name not in _TEXT_FIELDS:
        known = ", ".join((*_TEXT_FIELDS, "port"))
        raise ValueError(f"Connection {conn_id!r} has the unknown field {name!r}; use {known}.")
    kind = int if name == "port" else str
    if value is not None and (not isinstance(value, kind) or isinstance(value, bool)):
        raise TypeError(
            f"Connection {conn_id!r}: {name} must be {kind.__name__}, not {type(value).__name__}."
        )
    if name == "extra" and value is not None and not _is_json_object(str(value)):
        raise ValueError(f"Connection {conn_id!r}: extra must be a dict, or the text of a JSON object.")


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _check_free(ids: Iterable[str], kind: str, stored: Callable[[Any], set[str]]) -> None:
    __tracebackhide__ = True
    taken = stored(database.session())
    for name in ids:
        if name in taken:
            raise ValueError(f"{kind} {name!r} is already in the database.")
        if (variable := variable_for(kind.lower(), name)) in os.environ:
            raise ValueError(
                f"{variable} is set and would hide {kind} {name!r}: remove it with monkeypatch.delenv()."
            )


class AirflowVariables:
    def __init__(self, lookups: LookupLog) -> None:
        self._lookups = lookups

    def __call__(self, variables: Mapping[str, Any]) -> None:
        """Commit these Variables for the length of the test."""
        __tracebackhide__ = True
        checked = checked_variables(variables)
        self._lookups.note_all("variable", checked)
        _check_free(checked, "Variable", _stored_variables)
        store_variables(checked, database.session())


class AirflowConnections:
    def __init__(self, lookups: LookupLog) -> None:
        self._lookups = lookups

    def __call__(self, connections: Any) -> None:
        """Commit these Connections for the length of the test."""
        __tracebackhide__ = True
        checked = checked_connections(connections)
        self._lookups.note_all("connection", checked)
        _check_free(checked, "Connection", _stored_connections)
        store_connections(checked, database.session())


def _stored_variables(session: Any) -> set[str]:
    return set(session.scalars(select(names.VariableModel.key)))


def _stored_connections(session: Any) -> set[str]:
    return set(session.scalars(select(names.ConnectionModel.conn_id)))


def store_variables(values: Mapping[str, str], session: Any) -> None:
    __tracebackhide__ = True
    session.execute(delete(names.VariableModel).where(names.VariableModel.key.in_(list(values))))
    session.add_all(names.VariableModel(key=key, val=value) for key, value in values.items())
    session.commit()


def store_connections(values: Mapping[str, Mapping[str, Any]], session: Any) -> None:
    __tracebackhide__ = True
    session.execute(delete(names.ConnectionModel).where(names.ConnectionModel.conn_id.in_(list(values))))
    session.add_all(names.ConnectionModel(conn_id=conn_id, **fields) for conn_id, fields in values.items())
    session.commit()
