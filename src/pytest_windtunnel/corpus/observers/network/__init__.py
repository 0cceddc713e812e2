"""The connections that a file opens while it is imported. They are noted, and go ahead."""

from __future__ import annotations

import os
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.corpus.observers.network import drivers
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.placeholders import MARK
from pytest_windtunnel.corpus.records import Location, Observation

_INTERNET = (socket.AF_INET, socket.AF_INET6)
_LOCAL = ("", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


@contextmanager
def watch(scene: Scene) -> Iterator[None]:
    seen: dict[tuple[Location, str], Observation] = {}
    # A name is more telling than the addresses that it resolves to, and stays the same.
    names: dict[str, str] = {}

    def note(kind: str, host: object, port: object, place: Location | None = None) -> None:
        if place is None and not scene.locator.stack():
            return
        place = place or scene.locator.here(outermost=True)
        host = host.decode(errors="replace") if isinstance(host, bytes) else str(host)
        host = "" if MARK in host else names.get(host, host)
        quotes = (host, str(port or ""))
        seen.setdefault((place, host), Observation("network", kind, place, quotes=quotes))

    def connect(real: Callable[..., Any], self: socket.socket, address: Any) -> Any:
        __tracebackhide__ = True
        # Connecting a datagram socket sends nothing; it is a common way to learn one's own address.
        if (
            self.family in _INTERNET
            and self.type == socket.SOCK_STREAM
            and type(address) is tuple
            and address[1:]
        ):
            note("connect", address[0], address[1])
        return real(self, address)

    def resolve(real: Callable[..., Any], host: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        port = args[0] if args else kwargs.get("port")
        if host and host not in (*_LOCAL, socket.gethostname()) and not _is_numeric(host):
            # Without a network the attempt ends here, and production would go on to connect.
            note("connect" if port else "resolve", host, port)
        answer = real(host, *args, **kwargs)
        if isinstance(answer, list) and isinstance(host, str):
            names.update((entry[4][0], host) for entry in answer)
        return answer

    before = _descriptors()
    try:
        with ExitStack() as patches:
            for name in ("connect", "connect_ex"):
                patches.enter_context(wrapped(socket.socket, name, connect))
            for name in ("getaddrinfo", "gethostbyname"):
                patches.enter_context(wrapped(socket, name, resolve))
            drivers.listen(patches, lambda host, port: note("connect", host, port))
            yield
    finally:
        # A library written in C that no one listens to still leaves its socket open.
        for host, port in () if seen else _peers(_descriptors() - before):
            note("connect", host, port, Location(scene.job.path))
        scene.observations += seen.values()


def _is_numeric(host: Any) -> bool:
    return isinstance(host, str) and (":" in host or host.replace(".", "").isdigit())


def _descriptors() -> set[tuple[int, int]]:
    """The open sockets, by number and inode."""
    sockets = set()
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(number)).st_mode):
                sockets.add((number, status.st_ino))
    return sockets


def _peers(descriptors: set[tuple[int, int]]) -> Iterator[tuple[str, int]]:
    for number, _ in sorted(descriptors):
        with suppress(OSError), socket.socket(fileno=os.dup(number)) as copy:
            if copy.family in _INTERNET and copy.type == socket.SOCK_STREAM:
                yield copy.getpeername()[:2]


OBSERVER = Observer(watch=watch)
