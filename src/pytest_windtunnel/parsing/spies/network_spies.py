"""Notice each attempt to open a connection or to resolve a name, through Python's sockets or a C driver."""

from __future__ import annotations

import os
import re
import socket
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from pytest_windtunnel.compat.library_patches import LibraryWrappers, libraries_wrapped
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.lookups.placeholder_values import MARK

__tracebackhide__ = True

LOCAL_HOSTS = ("", "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::")
_INTERNET = (socket.AF_INET, socket.AF_INET6)
# A gRPC channel connects at its first call.
_GRPC_CALLS = (
    "_UnaryUnaryMultiCallable.__call__",
    "_UnaryUnaryMultiCallable.with_call",
    "_UnaryUnaryMultiCallable.future",
    "_StreamUnaryMultiCallable.__call__",
    "_StreamUnaryMultiCallable.with_call",
    "_StreamUnaryMultiCallable.future",
    "_UnaryStreamMultiCallable.__call__",
    "_SingleThreadedUnaryStreamMultiCallable.__call__",
    "_StreamStreamMultiCallable.__call__",
)
_SETTING = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^'])*)'|\{([^}]*)\}|([^\s;]*))")
_URI = re.compile(r"\w+://(?:.*@)?(?P<host>[^/:?@]+)(?::(?P<port>\d+))?")
_SQL_SERVER_ADDRESS = re.compile(r"(?:tcp:)?(?P<host>[^,]+),(?P<port>\d+)")


class HostAndPort(NamedTuple):
    host: str
    # Empty where it is not known.
    port: str


class Attempt(NamedTuple):
    """One use of the network, noticed before it happens."""

    # "connect", "resolve", or "other" for a datagram or a Unix socket, which has no host.
    kind: str
    host: str = ""
    port: str = ""
    # The host and port of a datagram.
    receiver: tuple[str, str] | None = None


class OpenSocket(NamedTuple):
    descriptor: int
    # Tells the socket from a later one that is given the same descriptor.
    inode: int


@contextmanager
def watch_network(note: Callable[[Attempt], object]) -> Iterator[NetworkSpy]:
    """`note` is called before each attempt, which goes ahead unless it raises."""
    spy = NetworkSpy(note)
    with ExitStack() as patches:
        for name in ("connect", "connect_ex"):
            patches.enter_context(wrapped(socket.socket, name, spy.on_connect))
        patches.enter_context(wrapped(socket.socket, "sendto", spy.on_sendto))
        patches.enter_context(wrapped(socket.socket, "sendmsg", spy.on_sendmsg))
        for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
            patches.enter_context(wrapped(socket, name, spy.on_resolve))
        patches.enter_context(libraries_wrapped(_library_wrappers(spy)))
        yield spy


def _library_wrappers(spy: NetworkSpy) -> LibraryWrappers:
    driver = spy.on_driver_connect
    return {
        "httpx": {"Client.request": spy.on_http_request},
        "requests": {"Session.request": spy.on_http_request},
        "urllib.request": {"OpenerDirector.open": spy.on_http_request},
        "psycopg2": {"_connect": driver},
        # `psycopg.connect` is bound at import, so it is listed as well.
        "psycopg": {"Connection.connect": driver, "AsyncConnection.connect": driver, "connect": driver},
        "mysql.connector.connection_cext": {"CMySQLConnection.__init__": driver},
        "MySQLdb.connections": {"Connection.__init__": driver},
        "pymssql": {"connect": driver},
        "pyodbc": {"connect": driver},
        "grpc._channel": dict.fromkeys(_GRPC_CALLS, spy.on_grpc_call),
    }


class NetworkSpy:
    """Turns calls into attempts. Each `on_` method wraps a function, and gets the real one as its first argument."""

    def __init__(self, note: Callable[[Attempt], object]) -> None:
        self._note = note
        # A name is more telling than the addresses that it resolves to, and stays the same.
        self.names_by_address: dict[str, str] = {}

    def note_connection(self, host: object, port: object) -> None:
        address = self._named(host, port)
        self._note(Attempt("connect", address.host, address.port))

    def note_grpc_target(self, target: str) -> None:
        if target.startswith("unix"):
            self._note(Attempt("other"))
            return
        address = grpc_address(target)
        self._note(Attempt("connect", address.host, address.port))

    def on_connect(self, real: Callable[..., object], sock: socket.socket, address: Any) -> object:
        if sock.type == socket.SOCK_STREAM and _is_internet(sock, address):
            host, port, *_ = address
            self.note_connection(host, port)
        else:
            self._note_other(sock, address)
        return real(sock, address)

    def on_sendto(self, real: Callable[..., object], sock: socket.socket, *args: object) -> object:
        self._note_other(sock, args[-1])
        return real(sock, *args)

    def on_sendmsg(self, real: Callable[..., object], sock: socket.socket, *args: object) -> object:
        # The address is the last argument, and is left out for a connected socket.
        if len(args) > 3 and _is_internet(sock, args[-1]):
            self._note_other(sock, args[-1])
        return real(sock, *args)

    def on_resolve(self, real: Callable[..., object], host: Any, *args: object, **kwargs: object) -> object:
        if _needs_name_server(host):
            port = next(iter(args), kwargs.get("port"))
            self._note_lookup(host, port)
        answer = real(host, *args, **kwargs)
        # This machine's own name may resolve to 127.0.0.1, which must stay local.
        if isinstance(answer, list) and isinstance(host, str) and host != socket.gethostname():
            for *_, (address, *_) in answer:
                self.names_by_address[address] = host
        return answer

    def on_driver_connect(self, real: Callable[..., object], *args: object, **kwargs: object) -> object:
        """For database drivers that are written in C, and so use no socket of Python's."""
        text = next((arg for arg in args if isinstance(arg, str)), "")
        default_host = os.environ.get("PGHOST") or "localhost"
        address = driver_address(text, kwargs, default_host)
        if address.host.startswith("/"):
            self._note(Attempt("other"))
        else:
            self._note(Attempt("connect", address.host, address.port))
        return real(*args, **kwargs)

    def on_grpc_call(
        self, real: Callable[..., object], method: Any, *args: object, **kwargs: object
    ) -> object:
        self.note_grpc_target(method._target.decode())
        return real(method, *args, **kwargs)

    def on_http_request(self, real: Callable[..., object], *args: object, **kwargs: object) -> object:
        """An HTTP client gives up on a placeholder, which is no URL, where a real value would have it connect."""
        arguments = (*args, kwargs.get("url"))
        if any(map(_is_placeholder, arguments)):
            self.note_connection(MARK, "")
        return real(*args, **kwargs)

    def _note_lookup(self, host: object, port: object) -> None:
        if port:
            # Without a network the attempt ends here, and production would go on to connect.
            self.note_connection(host, port)
        else:
            self._note(Attempt("resolve", self._named(host, port).host))

    def _note_other(self, sock: socket.socket, address: Any) -> None:
        if _is_internet(sock, address):
            host, port, *_ = address
            self._note(Attempt("other", receiver=self._named(host, port)))
        else:
            self._note(Attempt("other"))

    def _named(self, host: object, port: object) -> HostAndPort:
        if isinstance(host, bytes):
            host = host.decode(errors="replace")
        name = self.names_by_address.get(str(host), str(host))
        return HostAndPort(name, str(port or ""))


def _is_internet(sock: socket.socket, address: object) -> bool:
    return sock.family in _INTERNET and isinstance(address, tuple) and len(address) > 1


def _is_placeholder(value: object) -> bool:
    return isinstance(value, str) and value.startswith(MARK)


def _needs_name_server(host: object) -> bool:
    if not host or host in LOCAL_HOSTS or host == socket.gethostname():
        return False
    return not _is_numeric(host)


def _is_numeric(host: object) -> bool:
    if not isinstance(host, str):
        return False
    return ":" in host or host.replace(".", "").isdigit()


def grpc_address(target: str) -> HostAndPort:
    """The host and port in a gRPC target, such as "dns:///example.com:443"."""
    address = re.sub(r"^(dns|ipv4|ipv6):/*", "", target)
    host, _, port = address.rpartition(":")
    if not host:
        return HostAndPort(port, "")
    return HostAndPort(host.strip("[]"), port)


def driver_address(text: str, options: Mapping[str, object], default_host: str = "localhost") -> HostAndPort:
    """The host and port in a connection string or in keyword arguments, and nothing else from them."""
    if not text:
        text = str(options.get("conninfo") or options.get("dsn") or "")
    settings = _settings_in(text)
    settings.update(options)
    host = settings.get("host") or settings.get("hostaddr") or settings.get("server")
    if not host and re.fullmatch(r"[\w.-]+", text):
        host = text
    host = str(host or default_host)
    sql_server = _SQL_SERVER_ADDRESS.fullmatch(host)
    if sql_server:
        return HostAndPort(sql_server["host"], sql_server["port"])
    return HostAndPort(host, str(settings.get("port") or ""))


def _settings_in(connection_string: str) -> dict[str, object]:
    uri = _URI.match(connection_string)
    if uri:
        return dict(uri.groupdict())
    settings: dict[str, object] = {}
    for name, quoted, braced, bare in _SETTING.findall(connection_string):
        settings[name.lower()] = quoted or braced or bare
    return settings


def open_sockets() -> set[OpenSocket]:
    """This process's sockets. A library written in C that no spy hears still leaves its socket open."""
    sockets = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                sockets.add(OpenSocket(descriptor, status.st_ino))
    return sockets


def connections_of(sockets: set[OpenSocket]) -> Iterator[Attempt]:
    """Where each of the sockets is connected to, for those that are TCP connections."""
    for found in sorted(sockets):
        with suppress(OSError), socket.socket(fileno=os.dup(found.descriptor)) as copy:
            if copy.family in _INTERNET and copy.type == socket.SOCK_STREAM:
                host, port, *_ = copy.getpeername()
                yield Attempt("connect", host, str(port))
