"""Run a function in a new Python interpreter, for the times when a fork is not safe."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import pytest_windtunnel
from pytest_windtunnel.parsing.jobs import StartState

_PROGRAM = """\
import pickle, sys
with open(int(sys.argv[1]), "rb") as orders:
    sys.path[:] = pickle.load(orders)
    main = pickle.load(orders)
main()
"""


def forks_are_safe() -> bool:
    """On macOS a fork can crash or hang once its parent has used threads or a system framework."""
    return sys.platform != "darwin"


def start(
    main: Callable[[], object], state: StartState, fds: Sequence[int], output: int
) -> subprocess.Popen[bytes]:
    """Starts a process that calls `main`, which must be picklable. It inherits `fds`, and prints to `output`."""
    with _orders(main, state) as orders:
        return subprocess.Popen(
            _command(orders),
            env=state.environ,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=(orders, *fds),
            # Ctrl-C is for pytest alone.
            start_new_session=True,
        )


def become(main: Callable[[], object], state: StartState, fds: Sequence[int]) -> NoReturn:
    """Replaces this process with one that calls `main`."""
    with _orders(main, state) as orders:
        for fd in (orders, *fds):
            os.set_inheritable(fd, True)
        os.execve(sys.executable, _command(orders), state.environ)


def _command(orders: int) -> list[str]:
    return [sys.executable, "-c", _PROGRAM, str(orders)]


@contextmanager
def _orders(main: Callable[[], object], state: StartState) -> Iterator[int]:
    """The descriptor of a file that holds `main`. The file has no name, since the arguments hold secrets."""
    own_folder = os.path.dirname(pytest_windtunnel.__path__[0])
    with tempfile.TemporaryFile() as file:
        pickle.dump([*state.path, own_folder], file)
        pickle.dump(main, file)
        file.seek(0)
        yield file.fileno()
