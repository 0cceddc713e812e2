"""Database drivers that connect from C, out of sight of Python's socket module."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from pytest_windtunnel.compat.onimport import ImportWatch
from pytest_windtunnel.compat.patching import wrapped

# By module: the attributes that connect. `psycopg.connect` is bound at import, so it is listed as well.
_ENTRANCES = {
    "psycopg2": ("_connect",),
    "psycopg": ("Connection.connect", "connect"),
    "MySQLdb.connections": ("Connection.__init__",),
    "pymssql": ("connect",),
    "pyodbc": ("connect",),
}
_SETTING = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^'])*)'|\{([^}]*)\}|([^\s;]*))")
_URI = re.compile(r"\w+://(?:.*@)?([^/:?@]+)(?::(\d+))?")


def listen(patches: ExitStack, note: Callable[[object, object], None]) -> None:
    def connect(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        host, port = address(next((each for each in args if isinstance(each, str)), ""), kwargs)
        if not host.startswith("/"):
            note(host, port)
        return real(*args, **kwargs)

    def patch(module: str) -> None:
        for path in _ENTRANCES[module]:
            parent, _, name = path.rpartition(".")
            owner = attrgetter(parent)(sys.modules[module]) if parent else sys.modules[module]
            if hasattr(owner, name):
                patches.enter_context(wrapped(owner, name, connect))

    for module in _ENTRANCES:
        if sys.modules.get(module):
            patch(module)
        else:
            patches.callback(ImportWatch(module, after=functools.partial(patch, module)).cancel)


def address(text: str, options: dict[str, Any]) -> tuple[str, str]:
    """The host and port in a connection string or in keyword arguments, and nothing else from them."""
    text = text or str(options.get("conninfo") or options.get("dsn") or "")
    if uri := _URI.match(text):
        settings = {"host": uri[1], "port": uri[2]}
    else:
        settings = {name.lower(): "".join(value) for name, *value in _SETTING.findall(text)}
    settings |= options
    host = next(filter(None, map(settings.get, ("host", "hostaddr", "server"))), None)
    return str(host or (text if re.fullmatch(r"[\w.-]+", text) else "localhost")), str(
        settings.get("port") or ""
    )
