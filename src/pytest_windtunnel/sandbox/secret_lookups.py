"""Answering lookups of Variables and Connections from the export files, and keeping a log of all lookups."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW

CONNECTION_FIELDS = ("conn_type", "host", "schema", "login", "password", "port", "extra")


class Secret(NamedTuple):
    """A Variable or a Connection that was seeded or looked up."""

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
        if isinstance(value, Mapping):
            text = json.dumps(dict(value), default=str)
        else:
            text = str(value)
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

    def get_variable(
        stored: Callable[..., Any], backend: object, key: str, *args: object, **kwargs: object
    ) -> str | None:
        __tracebackhide__ = True
        if has_rows():
            value = stored(backend, key, *args, **kwargs)
            if value is not None:
                return value
        return variables.get(key)

    def get_connection(
        stored: Callable[..., Any], backend: object, conn_id: str, *args: object, **kwargs: object
    ) -> Any:
        __tracebackhide__ = True
        if has_rows():
            found = stored(backend, conn_id, *args, **kwargs)
            if found is not None:
                return found
        if conn_id not in connections:
            return None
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
def noting_lookups(note: Callable[[str, str, Any], None], backends: Sequence[object] = ()) -> Iterator[None]:
    """Call `note(kind, key, value)` with each backend's answers, and with None when the metastore has none.

    The backends are those given, or else all that Airflow has.
    """

    def get_variable(
        real: Callable[..., Any], backend: object, key: str, *args: object, **kwargs: object
    ) -> Any:
        __tracebackhide__ = True
        value = real(backend, key, *args, **kwargs)
        if value is not None or isinstance(backend, names.MetastoreBackend):
            note("variable", key, value)
        return value

    def get_connection(
        real: Callable[..., Any], backend: object, conn_id: str, *args: object, **kwargs: object
    ) -> Any:
        __tracebackhide__ = True
        found = real(backend, conn_id, *args, **kwargs)
        if found is not None:
            note("connection", conn_id, {"password": found.password, "extra": found.extra})
        elif isinstance(backend, names.MetastoreBackend):
            note("connection", conn_id, None)
        return found

    with ExitStack() as stack:
        for backend in dict.fromkeys(map(type, backends or names.configuration.secrets_backend_list)):
            stack.enter_context(wrapped(backend, "get_variable", get_variable))
            stack.enter_context(wrapped(backend, "get_connection", get_connection))
        yield


def _answering_outside_tasks() -> AbstractContextManager[None]:
    """Gives Airflow 3's SDK a backend that asks the sandbox. With no supervisor it would stop at the environment."""

    class SandboxBackend:
        def get_variable(self, key: str, **_: object) -> str | None:
            return variable(key)

        def get_connection(self, conn_id: str, **_: object) -> Any:
            fields = connection(conn_id)
            if not fields:
                return None
            return names.SdkConnection(conn_id=conn_id, **fields)

    def with_sandbox(configured: Callable[[], list[Any]]) -> list[Any]:
        runner = names.if_loaded("task_runner")
        if getattr(runner, "SUPERVISOR_COMMS", None) is not None:
            return configured()
        return [*configured(), SandboxBackend()]

    return wrapped(names.supervisor, "ensure_secrets_backend_loaded", with_sandbox)


def variable(key: str) -> str | None:
    return names.MetastoreBackend().get_variable(key)


def connection(conn_id: str) -> dict[str, Any] | None:
    found = names.MetastoreBackend().get_connection(conn_id)
    if not found:
        return None
    return {name: getattr(found, name) for name in CONNECTION_FIELDS}


def type_as_written(connections: Mapping[str, str], conn_id: str) -> str | None:
    """The type that an export file's JSON gives a Connection.

    `airflow connections import` keeps a type such as `postgresql`, which Airflow respells in the environment.
    """
    # By its keys, since the mapping itself also answers for an entry that is named like an environment variable.
    if conn_id not in connections.keys():  # noqa: SIM118
        return None
    text = connections[conn_id]
    if not text.startswith("{"):
        return None
    return json.loads(text)["conn_type"]


def parse_connection(conn_id: str, text: str) -> Any:
    """Airflow's Connection, from a URI or JSON as in `AIRFLOW_CONN_*`."""
    if text.lstrip().startswith("{"):
        return names.ConnectionModel.from_json(text, conn_id=conn_id)
    return names.ConnectionModel(conn_id=conn_id, uri=text)
