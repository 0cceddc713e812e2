"""Notice each attempt to open a connection or to resolve a name, through Python's sockets or a C driver."""

from __future__ import annotations

import functools
import os
import re
import socket
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import Any, NamedTuple

from pytest_windtunnel.compat.onimport import ImportWatch
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.lookups.placeholder_values import MARK

_INTERNET = (socket.AF_INET, socket.AF_INET6)
LOCAL_HOSTS = ("", "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::")
# These give up on a placeholder, which is no URL, where a real value would have them connect.
_HTTP = {
    "httpx": ("Client.request",),
    "requests": ("Session.request",),
    "urllib.request": ("OpenerDirector.open",),
}
# Database drivers written in C. `psycopg.connect` is bound at import, so it is listed as well.
_DRIVERS = {
    "psycopg2": ("_connect",),
    "psycopg": ("Connection.connect", "AsyncConnection.connect", "connect"),
    "mysql.connector.connection_cext": ("CMySQLConnection.__init__",),
    "MySQLdb.connections": ("Connection.__init__",),
    "pymssql": ("connect",),
    "pyodbc": ("connect",),
}
# A gRPC channel connects at its first call.
_GRPC = {
    "grpc._channel": tuple(
        f"_{kind}MultiCallable.{method}"
        for kind in ("UnaryUnary", "StreamUnary", "UnaryStream", "StreamStream")
        for method in ("__call__", *(("with_call", "future") if kind.endswith("Unary") else ()))
    )
}
_LIBRARIES = _HTTP | _DRIVERS | _GRPC
_SETTING = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^'])*)'|\{([^}]*)\}|([^\s;]*))")
_URI = re.compile(r"\w+://(?:.*@)?([^/:?@]+)(?::(\d+))?")


class Attempt(NamedTuple):
    # "connect", "resolve", or "other" for a datagram or a Unix socket, which has no host.
    kind: str
    host: str = ""
    port: str = ""
    # The host and port of a datagram.
    receiver: tuple[str, str] | None = None


@contextmanager
def watch_network(note: Callable[[Attempt], object]) -> Iterator[None]:
    """`note` is called before each attempt, which goes ahead unless it raises."""
    # A name is more telling than the addresses that it resolves to, and stays the same.
    resolved: dict[str, str] = {}

    def tell(kind: str, host: object, port: object) -> None:
        __tracebackhide__ = True
        name = host.decode(errors="replace") if isinstance(host, bytes) else str(host)
        address = resolved.get(name, name), str(port or "")
        note(Attempt(kind, receiver=address) if kind == "other" else Attempt(kind, *address))

    def connect(real: Callable[..., Any], sock: socket.socket, address: Any) -> Any:
        __tracebackhide__ = True
        # Connecting a datagram socket sends nothing; it is a common way to learn one's own address.
        tell_address("connect" if sock.type == socket.SOCK_STREAM else "other", sock, address)
        return real(sock, address)

    def send_datagram(real: Callable[..., Any], sock: socket.socket, *args: Any) -> Any:
        __tracebackhide__ = True
        tell_address("other", sock, args[-1])
        return real(sock, *args)

    def tell_address(kind: str, sock: socket.socket, address: Any) -> None:
        __tracebackhide__ = True
        if sock.family in _INTERNET and isinstance(address, tuple) and address[1:]:
            tell(kind, address[0], address[1])
        else:
            note(Attempt("other"))

    def resolve(real: Callable[..., Any], host: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        port = args[0] if args else kwargs.get("port")
        if host and host not in (*LOCAL_HOSTS, socket.gethostname()) and not _is_numeric(host):
            # Without a network the attempt ends here, and production would go on to connect.
            tell("connect" if port else "resolve", host, port)
        answer = real(host, *args, **kwargs)
        # This machine's own name may resolve to 127.0.0.1, which must stay local.
        if isinstance(answer, list) and isinstance(host, str) and host != socket.gethostname():
            resolved.update((entry[4][0], host) for entry in answer)
        return answer

    def connect_driver(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        text = next((arg for arg in args if isinstance(arg, str)), "")
        host, port = driver_address(text, kwargs, os.environ.get("PGHOST") or "localhost")
        note(Attempt("other") if host.startswith("/") else Attempt("connect", host, port))
        return real(*args, **kwargs)

    def call_grpc(real: Callable[..., Any], method: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        target = method._target.decode()
        host, _, port = re.sub(r"^(dns|ipv4|ipv6):/*", "", target).rpartition(":")
        note(
            Attempt("other")
            if target.startswith("unix")
            else Attempt("connect", host.strip("[]") or port, host and port)
        )
        return real(method, *args, **kwargs)

    def request(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if any(isinstance(arg, str) and arg.startswith(MARK) for arg in (*args, kwargs.get("url"))):
            tell("connect", MARK, "")
        return real(*args, **kwargs)

    def patch_library(name: str) -> None:
        spy: Any = request if name in _HTTP else call_grpc if name in _GRPC else connect_driver
        for path in _LIBRARIES[name]:
            parent, _, attribute = path.rpartition(".")
            # A conftest may have put a stub in the library's place.
            with suppress(AttributeError):
                owner = attrgetter(parent)(sys.modules[name]) if parent else sys.modules[name]
                patches.enter_context(wrapped(owner, attribute, spy))

    with ExitStack() as patches:
        for name, spy in (("connect", connect), ("connect_ex", connect), ("sendto", send_datagram)):
            patches.enter_context(wrapped(socket.socket, name, spy))
        for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
            patches.enter_context(wrapped(socket, name, resolve))
        for name in _LIBRARIES:
            if name in sys.modules:
                patch_library(name)
            else:
                patches.callback(ImportWatch(name, after=functools.partial(patch_library, name)).cancel)
        yield


def _is_numeric(host: Any) -> bool:
    return isinstance(host, str) and (":" in host or host.replace(".", "").isdigit())


def driver_address(text: str, options: dict[str, Any], default_host: str = "localhost") -> tuple[str, str]:
    """The host and port in a connection string or in keyword arguments, and nothing else from them."""
    text = text or str(options.get("conninfo") or options.get("dsn") or "")
    if uri := _URI.match(text):
        settings = {"host": uri[1], "port": uri[2]}
    else:
        settings = {name.lower(): "".join(value) for name, *value in _SETTING.findall(text)}
    settings |= options
    host = next(filter(None, map(settings.get, ("host", "hostaddr", "server"))), None)
    host = host or (text if re.fullmatch(r"[\w.-]+", text) else default_host)
    # SQL Server's way to write an address.
    if address := re.fullmatch(r"(?:tcp:)?([^,]+),(\d+)", str(host)):
        return address[1], address[2]
    return str(host), str(settings.get("port") or "")


def open_sockets() -> set[tuple[int, int]]:
    """By number and inode. A library written in C that no spy hears still leaves its socket open."""
    sockets = set()
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(number)).st_mode):
                sockets.add((number, status.st_ino))
    return sockets


def connections_of(sockets: set[tuple[int, int]]) -> Iterator[Attempt]:
    for number, _ in sorted(sockets):
        with suppress(OSError), socket.socket(fileno=os.dup(number)) as copy:
            if copy.family in _INTERNET and copy.type == socket.SOCK_STREAM:
                host, port = copy.getpeername()[:2]
                yield Attempt("connect", host, str(port))
