"""Answering lookups of Variables and Connections from the export files, and keeping a log of all lookups."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW

CONNECTION_FIELDS = ("conn_type", "host", "schema", "login", "password", "port", "extra")


class Secret(NamedTuple):
    # "variable" or "connection".
    kind: str
    key: str
    # A Variable's text, or a Connection as a URI or JSON.
    value: str


class LookupLog:
    """What this process has asked for, so that a report can mask it or say that it was missing.

    Each collection grows until the part of the report that reads it empties it.
    """

    def __init__(self) -> None:
        # With the files whose code was running, which may spell the value out.
        self.found: dict[Secret, set[str]] = {}
        # Kinds and keys, in the order of asking.
        self.missing: dict[tuple[str, str], None] = {}
        self.statements: set[str] = set()

    def note(self, kind: str, key: str, value: str | Mapping[str, Any] | None) -> None:
        """`value` may be a Connection's fields."""
        if value is None:
            self.missing[kind, str(key)] = None
            return
        text = json.dumps(dict(value), default=str) if isinstance(value, Mapping) else str(value)
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
        self.found.setdefault(Secret(kind, str(key), text), set()).update(files)

    def note_all(self, kind: str, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            self.note(kind, key, value)


@contextmanager
def answering_from(
    variables: Mapping[str, str], connections: Mapping[str, str], has_rows: Callable[[], bool]
) -> Iterator[None]:
    """Make the metastore, the last place that Airflow looks, fall back on these values.

    `has_rows` saves creating a database only to find it empty.
    """

    def get_variable(stored: Any, self: Any, key: str, *args: Any, **kwargs: Any) -> str | None:
        __tracebackhide__ = True
        value = stored(self, key, *args, **kwargs) if has_rows() else None
        return variables.get(key) if value is None else value

    def get_connection(stored: Any, self: Any, conn_id: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        found = stored(self, conn_id, *args, **kwargs) if has_rows() else None
        if found is not None or conn_id not in connections:
            return found
        found = parse_connection(conn_id, connections[conn_id])
        found.conn_type = type_as_written(connections, conn_id) or found.conn_type
        return found

    with ExitStack() as stack:
        stack.enter_context(wrapped(names.MetastoreBackend, "get_variable", get_variable))
        stack.enter_context(wrapped(names.MetastoreBackend, "get_connection", get_connection))
        if AIRFLOW >= (3, 0):
            stack.enter_context(_answering_outside_tasks())
        yield


@contextmanager
def noting_lookups(note: Callable[[str, str, Any], None]) -> Iterator[None]:
    """Call `note(kind, key, value)` with each backend's answers, and with None when the last has none."""

    def get_variable(real: Any, self: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        value = real(self, key, *args, **kwargs)
        if value is not None or isinstance(self, names.MetastoreBackend):
            note("variable", key, value)
        return value

    def get_connection(real: Any, self: Any, conn_id: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        found = real(self, conn_id, *args, **kwargs)
        if found is not None or isinstance(self, names.MetastoreBackend):
            note("connection", conn_id, found and {"password": found.password, "extra": found.extra})
        return found

    with ExitStack() as stack:
        for backend in dict.fromkeys(map(type, names.configuration.secrets_backend_list)):
            stack.enter_context(wrapped(backend, "get_variable", get_variable))
            stack.enter_context(wrapped(backend, "get_connection", get_connection))
        yield


def _answering_outside_tasks() -> AbstractContextManager[None]:
    """With no supervisor to ask, Airflow 3's SDK would look no further than the environment."""

    class SandboxBackend:
        def get_variable(self, key: str, **_: Any) -> str | None:
            return variable(key)

        def get_connection(self, conn_id: str, **_: Any) -> Any:
            fields = connection(conn_id)
            return fields and names.SdkConnection(conn_id=conn_id, **fields)

    def with_sandbox(configured: Callable[[], list[Any]]) -> list[Any]:
        runner = names.if_loaded("task_runner")
        supervised = getattr(runner, "SUPERVISOR_COMMS", None) is not None
        return configured() if supervised else [*configured(), SandboxBackend()]

    return wrapped(names.supervisor, "ensure_secrets_backend_loaded", with_sandbox)


def variable(key: str) -> str | None:
    return names.MetastoreBackend().get_variable(key)


def connection(conn_id: str) -> dict[str, Any] | None:
    found = names.MetastoreBackend().get_connection(conn_id)
    return found and {name: getattr(found, name) for name in CONNECTION_FIELDS}


def type_as_written(connections: Mapping[str, str], conn_id: str) -> str | None:
    """`airflow connections import` keeps a type such as `postgresql`, which Airflow respells in the environment."""
    text = connections[conn_id] if conn_id in connections.keys() else ""  # noqa: SIM118
    return json.loads(text)["conn_type"] if text.startswith("{") else None


def parse_connection(conn_id: str, text: str) -> Any:
    """From a URI or JSON, as in `AIRFLOW_CONN_*`."""
    if text.lstrip().startswith("{"):
        return names.ConnectionModel.from_json(text, conn_id=conn_id)
    return names.ConnectionModel(conn_id=conn_id, uri=text)
