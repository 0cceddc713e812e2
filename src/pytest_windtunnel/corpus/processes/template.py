"""The process that imports Airflow once, so that each file costs only a fork."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import signal
from multiprocessing.connection import Connection
from pathlib import Path

from pytest_windtunnel.corpus.jobs import SERIALIZE, Setup
from pytest_windtunnel.corpus.processes import pristine
from pytest_windtunnel.corpus.records import Listing
from pytest_windtunnel.corpus.usercode import UserCode


def serve(setup: Setup, channel: int) -> None:
    """Idles until the first message. Then it answers "list" with a Listing, and each "parse" with an Outcome."""
    control = Connection(channel)
    with contextlib.suppress(EOFError, BrokenPipeError):
        patience = control.recv()
        user_code = UserCode(setup.folders)
        # Plugins and local settings run here, and one that hangs must say where.
        faulthandler.dump_traceback_later(patience, exit=True, file=2)
        plugin_errors = pristine.start_airflow(setup, user_code)
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _work(control, setup, user_code, plugin_errors)


def _work(control: Connection, setup: Setup, user_code: UserCode, plugin_errors: dict[str, str]) -> None:
    from pytest_windtunnel.compat.parsing import processor
    from pytest_windtunnel.corpus.processes.child import save_coverage
    from pytest_windtunnel.corpus.processes.supervisor import Supervisor

    save_coverage()
    control.send(processor.parsing_processes())
    supervisor = Supervisor(setup, user_code, control.fileno())
    warmed: set[str] = set()
    while True:
        while control.poll():
            request, argument = control.recv()
            if request == "list":
                control.send(_list(argument, plugin_errors))
            elif request == "width":
                supervisor.width = argument
            else:
                if not warmed >= (wants := {"", *argument.wants}):
                    _warm(argument.wants)
                    warmed |= wants
                supervisor.queue.append(argument)
        for outcome in supervisor.step():
            control.send(outcome)


def _list(folder: Path, plugin_errors: dict[str, str]) -> Listing | str:
    from pytest_windtunnel.compat.parsing import processor

    try:
        files, skipped = processor.list_files(folder)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return Listing(tuple(files), tuple(skipped), plugin_errors)


def _warm(wants: frozenset[str]) -> None:
    from pytest_windtunnel.compat.parsing import serialization
    from pytest_windtunnel.corpus.observers import observers

    observers(wants)
    # The user's settings may reject the samples, which costs only speed.
    with contextlib.suppress(Exception):
        for dag in serialization.sample_dags():
            if SERIALIZE in wants:
                serialization.first_run(serialization.deserialize(serialization.serialize(dag)))
    # A collection in a child would otherwise copy every page that holds an object.
    gc.freeze()
