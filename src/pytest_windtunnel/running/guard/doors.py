"""Putting the guard in place, and running code under it."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytest

from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.library_patches import libraries_wrapped
from pytest_windtunnel.parsing.spies.network_spies import NetworkSpy, open_sockets, watch_network
from pytest_windtunnel.running.guard import (
    exits,
    guards,
    hosts,
    mail,
    native_clients,
    native_writers,
    programs,
    writes,
)
from pytest_windtunnel.running.guard.guards import Guard, ProcessEnded

__tracebackhide__ = True

_PLUGIN_NAME = "windtunnel-late-refusals"
# Closed only when Python exits: a thread that a task left running may outlive pytest's session.
_patches = ExitStack()


@functools.cache
def install() -> NetworkSpy:
    """Wrap the functions that lead outside. They act as ever until a guard is there to ask.

    Call it before a test's fixtures, so that the test's mocks come on top and are taken off again cleanly.
    """
    atexit.register(_patches.close)
    guards.follow_threads_and_forks(_patches)
    spy = _patches.enter_context(watch_network(hosts.judge_connection))
    tables = (
        native_clients.client_wrappers(spy),
        native_writers.WRAPPERS,
        programs.WRAPPERS,
        writes.WRAPPERS,
        exits.WRAPPERS,
        mail.WRAPPERS,
    )
    for table in tables:
        _patches.enter_context(libraries_wrapped(table))
    # Libraries ask this set whether they may pass `dir_fd`.
    os.supports_dir_fd.add(os.open)
    return spy


@functools.cache
def _listen_to_audit_events() -> None:
    """Not part of `install`, since a hook slows the import of Airflow, which comes between the two."""
    # The hook is still called while Python shuts down and empties this module, so it reads no global.
    handlers = programs.AUDIT_EVENTS | writes.AUDIT_EVENTS | exits.AUDIT_EVENTS
    is_finalizing = sys.is_finalizing

    def on_event(event: str, arguments: tuple[object, ...]) -> None:
        if event in handlers and not is_finalizing():
            handlers[event](*arguments)

    sys.addaudithook(on_event)


@contextmanager
def guarded(subject: str, task: Operator | None = None) -> Iterator[None]:
    """Run a block under a new guard. `subject` names the code in it at the start of a sentence.

    A refusal fails the test when the block ends, since the code in it may have swallowed the error.
    """
    install().names_by_address.clear()
    _listen_to_audit_events()
    guard = Guard(subject, task)
    if guard.test and not guard.test.config.pluginmanager.has_plugin(_PLUGIN_NAME):
        guard.test.config.pluginmanager.register(LateRefusals(), _PLUGIN_NAME)
    sockets_before = open_sockets()
    try:
        with guard.opened(), exits.forked_children_ended():
            yield
            hosts.judge_sockets_left_open(guard, open_sockets() - sockets_before)
    except (Exception, pytest.fail.Exception, ProcessEnded):
        refusals = guard.take_refusals()
        if not refusals:
            raise
    else:
        refusals = guard.take_refusals()
    _fail_for(refusals)


class LateRefusals:
    """Fails a test for what a thread or a forked child was refused after its attempt had ended."""

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        _fail_for(guards.take_late_refusals())

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        _fail_for(guards.take_late_refusals())


def _fail_for(refusals: list[str]) -> None:
    if refusals:
        pytest.fail("\n".join(dict.fromkeys(refusals)), pytrace=False)
