"""Clients that connect from C or Rust, past Python's sockets. Each is stopped at the last call that we can see."""

from __future__ import annotations

import functools
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from pytest_windtunnel.compat.library_patches import LibraryWrappers
from pytest_windtunnel.parsing.spies.network_spies import NetworkSpy
from pytest_windtunnel.running.guard.guards import current_guard
from pytest_windtunnel.running.guard.object_stores import store_wrappers

__tracebackhide__ = True

_DEFAULT_PORTS = {"http": 80, "https": 443, "ftp": 21, "sftp": 22}


def client_wrappers(spy: NetworkSpy) -> LibraryWrappers:
    clients = _NativeClients(spy)
    return {
        "grpc.aio._channel": {"Channel.__init__": clients.on_async_grpc_channel},
        "grpc._channel": {"Channel.subscribe": clients.on_grpc_subscribe},
        "uvloop": {
            "Loop.create_connection": clients.on_uvloop_connection,
            "Loop.create_datagram_endpoint": clients.on_uvloop_endpoint,
            "Loop.getaddrinfo": _on_uvloop_lookup,
            "loop.UDPTransport.sendto": clients.on_uvloop_datagram,
        },
        "pycurl": {
            "Curl.perform": clients.on_curl_perform,
            "Curl.perform_rb": clients.on_curl_perform,
            "Curl.perform_rs": clients.on_curl_perform,
            "CurlMulti.add_handle": clients.on_curl_add_handle,
        },
        "confluent_kafka.cimpl": {
            "Producer.__init__": clients.on_kafka_client,
            "Consumer.__init__": clients.on_kafka_client,
            "ShareConsumer.__init__": clients.on_kafka_client,
            "_AdminClientImpl.__init__": clients.on_kafka_client,
        },
        **store_wrappers(clients.note_url),
    }


class _NativeClients:
    """Each `on_` method wraps a library's function, and tells the spy where the call would connect."""

    def __init__(self, spy: NetworkSpy) -> None:
        self._spy = spy

    def on_async_grpc_channel(
        self, real: Callable[..., None], channel: object, target: str, *args: object, **kwargs: object
    ) -> None:
        self._spy.note_grpc_target(target)
        real(channel, target, *args, **kwargs)

    def on_grpc_subscribe(
        self, real: Callable[..., None], channel: Any, callback: object, try_to_connect: bool | None = None
    ) -> None:
        if try_to_connect:
            self._spy.note_grpc_target(channel._channel.target().decode())
        real(channel, callback, try_to_connect)

    def on_uvloop_connection(
        self,
        real: Callable[..., object],
        loop: object,
        protocol_factory: object,
        host: str | None = None,
        port: int | None = None,
        **options: object,
    ) -> object:
        if host:
            self._spy.note_connection(host, port)
        return real(loop, protocol_factory, host, port, **options)

    def on_uvloop_endpoint(
        self,
        real: Callable[..., object],
        loop: object,
        protocol_factory: object,
        local_addr: object = None,
        remote_addr: object = None,
        **options: object,
    ) -> object:
        self._note_address(remote_addr)
        return real(loop, protocol_factory, local_addr, remote_addr, **options)

    def on_uvloop_datagram(
        self, real: Callable[..., None], transport: object, data: bytes, addr: object = None
    ) -> None:
        self._note_address(addr)
        real(transport, data, addr)

    def on_curl_perform(self, real: Callable[..., object], curl: Any) -> object:
        self._note_curl(curl)
        return real(curl)

    def on_curl_add_handle(self, real: Callable[..., object], multi: object, curl: Any) -> object:
        self._note_curl(curl)
        return real(multi, curl)

    def on_kafka_client(
        self, real: Callable[..., None], client: object, *args: object, **kwargs: object
    ) -> None:
        """A Kafka client connects as soon as it is made."""
        config: dict[str, object] = {}
        for given in (*args, kwargs):
            if isinstance(given, Mapping):
                config.update(given)
        brokers = config.get("bootstrap.servers") or config.get("metadata.broker.list") or ""
        for broker in str(brokers).replace(",", " ").split():
            self.note_url(broker.rpartition("://")[2], default_port=9092)
        real(client, *args, **kwargs)

    def _note_curl(self, curl: Any) -> None:
        self.note_url(curl.getinfo(sys.modules["pycurl"].EFFECTIVE_URL) or "")

    def _note_address(self, address: object) -> None:
        if isinstance(address, tuple):
            host, port, *_ = address
            self._spy.note_connection(host, port)

    def note_url(self, url: str, default_port: int | None = None) -> None:
        if current_guard() is None:
            return
        if "://" not in url:
            url = f"//{url}"
        parts = urlsplit(url)
        if parts.hostname:
            port = parts.port or _DEFAULT_PORTS.get(parts.scheme, default_port)
            self._spy.note_connection(parts.hostname, port)


def _on_uvloop_lookup(real: Callable[..., object], loop: Any, *args: Any, **kwargs: Any) -> object:
    """Resolve as asyncio's own loop does, so that the spy sees the name and learns its addresses."""
    if current_guard() is None:
        return real(loop, *args, **kwargs)
    return loop.run_in_executor(None, functools.partial(socket.getaddrinfo, *args, **kwargs))
