"""The door to other machines: a task connects only to this one, and to the hosts that the test allows."""

from __future__ import annotations

import os
import socket
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from pytest_windtunnel.parsing.spies.network_spies import LOCAL_HOSTS, Attempt, OpenSocket, connections_of
from pytest_windtunnel.running.guard.guards import Guard, current_guard

__tracebackhide__ = True

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")


def judge_connection(attempt: Attempt) -> None:
    guard = current_guard()
    if guard is None:
        return
    if attempt.receiver:
        attempt = Attempt("connect", *attempt.receiver)
    if is_local(attempt):
        return
    if is_allowed(attempt, guard):
        guard.has_reached_out = True
        return
    address = attempt.host
    if attempt.port:
        address += f":{attempt.port}"
    guard.refuse(
        f"reach {address}",
        "Stub the task or mock its client, or allow it with "
        f'@pytest.mark.allow_network("{address}") or the ini key airflow_allowed_hosts.',
    )


def judge_sockets_left_open(guard: Guard, sockets: set[OpenSocket]) -> None:
    """Fail for what a library written in C has connected unseen."""
    # A socket knows only its address, which cannot be told from that of an allowed name.
    if guard.has_reached_out:
        return
    for connection in connections_of(sockets):
        judge_connection(connection)


def is_allowed(attempt: Attempt, guard: Guard) -> bool:
    """Whether a marker or the ini key names the host."""
    return any(_matches(attempt, glob) for glob in guard.allowed.hosts)


def is_local(attempt: Attempt) -> bool:
    """Whether the attempt stays on this machine."""
    host = attempt.host.lower()
    if attempt.kind == "resolve":
        # Airflow asks for this machine's own name.
        return host in LOCAL_HOSTS or _first_label(host) == _first_label(socket.gethostname())
    # A proxy on this machine leads to every other.
    return host in LOCAL_HOSTS and attempt.port not in _local_proxy_ports()


def _first_label(host: str) -> str:
    return host.lower().partition(".")[0]


def _local_proxy_ports() -> set[str]:
    ports = set()
    for variable in _PROXY_VARIABLES:
        url = os.environ.get(variable, "")
        if "//" not in url:
            url = f"//{url}"
        proxy = urlsplit(url)
        if proxy.hostname in LOCAL_HOSTS:
            ports.add(proxy.netloc.rpartition(":")[2])
    return ports


def _matches(attempt: Attempt, glob: str) -> bool:
    """A glob without a port allows every port. An attempt without a port is allowed by a glob with any."""
    host = attempt.host.lower()
    if fnmatchcase(f"{host}:{attempt.port}", glob) or fnmatchcase(host, glob):
        return True
    host_glob, _, _ = glob.rpartition(":")
    return not attempt.port and fnmatchcase(host, host_glob)
