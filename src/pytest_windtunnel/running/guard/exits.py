"""Keeping a task from ending pytest: what would end a worker's process ends only the attempt."""

from __future__ import annotations

import os
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import _exit, getpgrp, getpid  # Bound here, out of reach of a test's mocks.
from os.path import basename, isfile, realpath
from subprocess import Popen
from threading import get_ident
from typing import Any, NoReturn

from pytest_windtunnel.compat.library_patches import LibraryWrappers, Wrapper
from pytest_windtunnel.errors import TaskExitError
from pytest_windtunnel.running.guard import blame, guards
from pytest_windtunnel.running.guard.guards import Guard, ProcessEnded
from pytest_windtunnel.running.guard.programs import Program, judge_program

__tracebackhide__ = True

# By default, these do not end a process. 0 only asks whether it exists.
_HARMLESS_SIGNALS = {
    0,
    signal.SIGCHLD,
    signal.SIGCONT,
    signal.SIGSTOP,
    signal.SIGTSTP,
    signal.SIGTTIN,
    signal.SIGTTOU,
    signal.SIGURG,
    signal.SIGWINCH,
}


@contextmanager
def task_code() -> Iterator[None]:
    """Marks a call of the user's code, within a guard.

    If that code tries to end its process, the block raises TaskExitError. A child that it forks ends with the block.
    """
    guard = guards.innermost_open_guard()
    if guard is None:
        yield
        return
    was_in_task_code = guard.is_in_task_code
    guard.is_in_task_code = True
    try:
        with forked_children_ended():
            yield
    except (Exception, SystemExit, ProcessEnded):
        if not guard.ending:
            raise
    finally:
        guard.is_in_task_code = was_in_task_code
    # Also if the code has caught ProcessEnded, since nothing can catch a real exit.
    ending = guard.ending
    if ending:
        guard.ending = None
        raise TaskExitError(f"{guard.subject} ended its process {ending}, so it reported no result.")


def call_task_code(function: Callable[..., Any], *args: object, **kwargs: Any) -> Any:
    """`task_code` in the form that `wrapped` takes."""
    with task_code():
        return function(*args, **kwargs)


@contextmanager
def forked_children_ended() -> Iterator[None]:
    """A forked child that left the block would go on to run the rest of the tests as a second pytest."""
    pid = getpid()
    try:
        yield
    except BaseException as error:
        if getpid() != pid:
            _exit_for(error)
        raise
    if getpid() != pid:
        _exit(0)


def _exit_for(error: BaseException) -> NoReturn:
    status = 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        else:
            traceback.print_exception(error)
    finally:
        _exit(status)


def _guard_of_ending() -> Guard | None:
    """The guard that must keep the calling thread from ending the process, if any."""
    guard = guards.current_guard()
    if guard is None or guard.is_in_forked_child:
        return None
    if get_ident() == guard.thread_id or guards.guard_of_thread() or blame.running_line():
        return guard
    # Such as the thread with which pytest-timeout ends a run that hangs.
    return None


def _end_attempt(how: str) -> None:
    """Raise in place of ending the process, unless the caller is free to end it."""
    guard = _guard_of_ending()
    if guard is None:
        return
    guard.ending = how
    if get_ident() == guard.thread_id:
        raise ProcessEnded(how)
    guard.interrupt_soon()
    raise SystemExit


def _on_exit(real: Callable[[int], None], status: int) -> None:
    _end_attempt(f"with os._exit({status})")
    real(status)


def _on_abort(real: Callable[[], None]) -> None:
    _end_attempt("with os.abort()")
    real()


def _on_exec(
    program: Program | int, arguments: Sequence[Program], environment: Mapping[str, str] | None
) -> None:
    """Run the program as a child, where it would have taken the place of pytest."""
    if isinstance(program, int):
        program = realpath(f"/dev/fd/{program}")
    if not isfile(program) or not os.access(program, os.X_OK):
        # The call is about to fail. `execvp` tries each folder of the PATH this way.
        return
    judge_program(program)
    if _guard_of_ending() is None:
        return
    path = os.path.abspath(os.fsdecode(program))
    with Popen(arguments, executable=path, env=environment) as child:
        status = child.wait()
    _end_attempt(f"by handing it to {basename(path)}, which exited with status {status}")


def _on_own_signal(number: int) -> None:
    if number in _HARMLESS_SIGNALS:
        return
    # None stands for a handler that is written in C, such as faulthandler's, which ends the process too.
    if signal.getsignal(number) in (signal.SIG_DFL, None):
        _end_attempt(f"with signal {int(number)}")


def _on_raise_signal(real: Callable[[int], None], number: int) -> None:
    _on_own_signal(number)
    real(number)


def _on_kill(pid: int, number: int) -> None:
    if pid == getpid():
        _on_own_signal(number)
    elif pid <= 0:
        _on_kill_group(-pid, number)


def _on_kill_group(group: int, number: int) -> None:
    """A worker has a process group of its own. That of pytest may hold xdist's controller and the user's shell."""
    if group in (0, getpgrp()) and number not in _HARMLESS_SIGNALS:
        _end_attempt(f"with signal {int(number)}")


def _on_kill_thread(thread_id: int, number: int) -> None:
    _on_own_signal(number)


AUDIT_EVENTS: dict[str, Callable[..., None]] = {
    "os.exec": _on_exec,
    "os.kill": _on_kill,
    "os.killpg": _on_kill_group,
    "signal.pthread_kill": _on_kill_thread,
}
_OS_WRAPPERS: dict[str, Wrapper] = {"_exit": _on_exit, "abort": _on_abort}
WRAPPERS: LibraryWrappers = {
    "os": _OS_WRAPPERS,
    "signal": {"raise_signal": _on_raise_signal},
}
