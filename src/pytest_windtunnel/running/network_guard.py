"""Stopping the connections that a task, trigger or callback makes to other machines."""

from __future__ import annotations

import linecache
import os
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

import pytest
from sqlalchemy.engine import make_url

from pytest_windtunnel.parsing.spies.network_spies import (
    LOCAL_HOSTS,
    Attempt,
    connections_of,
    open_sockets,
    watch_network,
)
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.sandbox import lifecycle

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_user_code = UserCode(())


@contextmanager
def network_guarded(subject: str, task: Any = None) -> Iterator[None]:
    """Fails the test when the block ends, since the code in it may swallow the error. `subject` starts a sentence."""
    __tracebackhide__ = True
    patterns, refusals, has_reached_out = _allowed_patterns(), dict[str, None](), False

    def judge(attempt: Attempt) -> None:
        __tracebackhide__ = True
        nonlocal has_reached_out
        attempt = Attempt("connect", *attempt.receiver) if attempt.receiver else attempt
        if _is_local(attempt):
            return
        if not _matches(attempt, patterns):
            refusals[_refusal(subject, _line_of_code() or _line_of_task(task), attempt)] = None
            # Not an Exception, which a client would retry with waits between.
            pytest.fail("\n".join(refusals), pytrace=False)
        has_reached_out = True

    sockets = open_sockets()
    try:
        with watch_network(judge):
            yield
        # A socket knows only its address, which cannot be told from that of an allowed name.
        for left_open in () if has_reached_out else connections_of(open_sockets() - sockets):
            judge(left_open)
    except (Exception, pytest.fail.Exception):
        if not refusals:
            raise
    if refusals:
        pytest.fail("\n".join(refusals), pytrace=False)


def _allowed_patterns() -> list[str]:
    __tracebackhide__ = True
    if (test := lifecycle.running_test) is None:
        return []
    settings = lifecycle.lifecycle_of(test.config).settings
    patterns = list(settings.allowed_hosts)
    for mark in test.iter_markers("allow_network"):
        if mark.kwargs or not all(isinstance(pattern, str) for pattern in mark.args):
            raise TypeError('allow_network takes globs, as in allow_network("db:5432", "*.example.com").')
        patterns += mark.args or ["*"]
    if settings.db_url:
        url = make_url(settings.db_url)
        patterns.append(f"{url.host or url.query.get('host')}:{url.port or 5432}")
    return [pattern.lower() for pattern in patterns]


def _is_local(attempt: Attempt) -> bool:
    host = attempt.host.lower()
    if attempt.kind == "resolve":
        # Airflow asks for this machine's own name.
        return host in LOCAL_HOSTS or host.partition(".")[0] == socket.gethostname().lower().partition(".")[0]
    # A proxy on this machine leads to every other.
    proxies = filter(None, map(os.environ.get, _PROXY_VARIABLES))
    return host in LOCAL_HOSTS and not any(
        urlsplit(url if "//" in url else f"//{url}").netloc.endswith(f"{host}:{attempt.port}")
        for url in proxies
    )


def _matches(attempt: Attempt, patterns: list[str]) -> bool:
    """A pattern without a port allows each, and so does any pattern when the attempt leaves the port open."""
    host = attempt.host.lower()
    return any(
        fnmatchcase(f"{host}:{attempt.port}", pattern)
        or fnmatchcase(host, pattern)
        or (not attempt.port and fnmatchcase(host, pattern.rpartition(":")[0]))
        for pattern in patterns
    )


def _refusal(subject: str, place: str, attempt: Attempt) -> str:
    address = f"{attempt.host}:{attempt.port}" if attempt.port else attempt.host
    return (
        f"{place}{': ' if place else ''}{subject} tried to reach {address}. Stub the task or mock its client, "
        f'or allow it with @pytest.mark.allow_network("{address}") or the ini key airflow_allowed_hosts.'
    )


def _line_of_code() -> str:
    """The user's innermost line within the attempt. A pool's thread acts for the line that the test's thread is on."""
    for start in (sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)):
        frames = (frame for frame, _ in traceback.walk_stack(start) if frame.f_globals is not globals())
        for frame in takewhile(lambda frame: frame.f_globals.get("__package__") != __package__, frames):
            if frame.f_code.co_filename in _user_code:
                return f"{os.path.relpath(frame.f_code.co_filename, _root())}:{frame.f_lineno}"
    return ""


def _line_of_task(task: Any) -> str:
    """For a library's operator: the first line of the Dag file, or of the test, that quotes the task's id."""
    if task is None:
        return ""
    test, name = lifecycle.running_test, task.task_id.rpartition(".")[2]
    # The test's file comes last, and is searched from the test's first line.
    starts = {str(task.dag.fileloc): 0} | ({str(test.path): test.location[1] or 0} if test else {})
    for path, first in starts.items():
        for number, line in enumerate(linecache.getlines(path)[first:], first + 1):
            if path in _user_code and f'"{name}"' in line.replace("'", '"'):
                return f"{os.path.relpath(path, _root())}:{number}"
    return os.path.relpath(task.dag.fileloc, _root())


def _root() -> str:
    return str(lifecycle.running_test.config.rootpath) if lifecycle.running_test else os.curdir
