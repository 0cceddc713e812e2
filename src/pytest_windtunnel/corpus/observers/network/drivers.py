"""Attempts to connect that never reach Python's socket module."""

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
from pytest_windtunnel.corpus.placeholders import MARK
from pytest_windtunnel.corpus.preload.stash import Stash

# These give up on a placeholder, which is no URL, where a real value would have them connect.
_HTTP = {
    "httpx": ("Client.request",),
    "requests": ("Session.request",),
    "urllib.request": ("OpenerDirector.open",),
}
# Database drivers written in C. `psycopg.connect` is bound at import, so it is listed as well.
_DRIVERS = {
    "psycopg2": ("_connect",),
    "psycopg": ("Connection.connect", "connect"),
    "MySQLdb.connections": ("Connection.__init__",),
    "pymssql": ("connect",),
    "pyodbc": ("connect",),
}
_ENTRANCES = _HTTP | _DRIVERS
_SETTING = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^'])*)'|\{([^}]*)\}|([^\s;]*))")
_URI = re.compile(r"\w+://(?:.*@)?([^/:?@]+)(?::(\d+))?")


def listen(patches: ExitStack, note: Callable[[object, object], None]) -> None:
    def connect(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        host, port = address(next((each for each in args if isinstance(each, str)), ""), kwargs)
        if not host.startswith("/"):
            note(host, port)
        return real(*args, **kwargs)

    def request(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if any(isinstance(each, str) and each.startswith(MARK) for each in (*args, kwargs.get("url"))):
            note(MARK, "")
        return real(*args, **kwargs)

    def patch(name: str) -> None:
        module = _loaded(name)
        for path in _ENTRANCES[name]:
            parent, _, attribute = path.rpartition(".")
            owner = attrgetter(parent)(module) if parent else module
            if hasattr(owner, attribute):
                patches.enter_context(wrapped(owner, attribute, request if name in _HTTP else connect))

    for name in _ENTRANCES:
        if _loaded(name):
            patch(name)
        else:
            patches.callback(ImportWatch(name, after=functools.partial(patch, name)).cancel)


def _loaded(name: str) -> Any:
    stashed = (finder.peek(name) for finder in sys.meta_path if isinstance(finder, Stash))
    return sys.modules.get(name) or next(stashed, None)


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
