"""The door to other programs. No guard can see into one, so a task of the team's starts only those allowed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from os.path import basename
from typing import Any

from pytest_windtunnel.compat.library_patches import LibraryWrappers
from pytest_windtunnel.running.guard import blame
from pytest_windtunnel.running.guard.guards import current_guard

__tracebackhide__ = True

Program = str | bytes | os.PathLike[str]

_SHELL = "/bin/sh"
# These modules of the standard library run programs for their own needs, and never a command of their caller's.
_SELF_SERVING = {
    "_aix_support",
    "_osx_support",
    "ctypes.util",
    "multiprocessing.resource_tracker",
    "platform",
    "uuid",
}


def judge_program(program: Program) -> None:
    guard = current_guard()
    if guard is None or guard.task is None or guard.folders is None:
        return
    path = os.fsdecode(program)
    name = basename(path)
    for glob in guard.allowed.programs:
        if fnmatchcase(name, glob) or fnmatchcase(path, glob):
            return
    if _is_for_a_library_itself() or not guard.folders.is_teams_dag(guard.task.dag):
        return
    guard.refuse(
        f"start the program {name}",
        "Stub the task, or allow it with "
        f'@pytest.mark.allow_programs("{name}") or the ini key airflow_allowed_programs.',
    )


def _is_for_a_library_itself() -> bool:
    """Whether the standard library wants the program for itself, or a library does while it is imported."""
    if blame.library_modules() & _SELF_SERVING:
        return True
    for frame in blame.library_frames():
        importer = frame.f_back
        if frame.f_code.co_name == "<module>" and importer and "importlib" in importer.f_code.co_filename:
            return True
    return False


def _on_start(program: Program, *_: object) -> None:
    judge_program(program)


def _on_shell_command(command: object) -> None:
    judge_program(_SHELL)


def _on_pty_spawn(arguments: Sequence[Program]) -> None:
    judge_program(arguments[0])


def _on_fork_exec(
    real: Callable[..., int], arguments: object, candidates: Sequence[bytes], *args: object
) -> int:
    """multiprocessing and joblib start their workers this way, which raises no audit event."""
    judge_program(candidates[0])
    return real(arguments, candidates, *args)


def _on_forkserver_worker(real: Callable[..., None], *args: object) -> None:
    """The worker is forked from a new Python, which has no guard and may be running already."""
    judge_program(sys.executable)
    real(*args)


def _on_uvloop_exec(
    real: Callable[..., Any],
    loop: object,
    protocol_factory: object,
    program: Program,
    *args: Any,
    **kwargs: Any,
) -> Any:
    judge_program(kwargs.get("executable") or program)
    return real(loop, protocol_factory, program, *args, **kwargs)


def _on_uvloop_shell(real: Callable[..., Any], *args: object, **kwargs: Any) -> Any:
    judge_program(kwargs.get("executable") or _SHELL)
    return real(*args, **kwargs)


# `os.spawn*` forks and then calls `exec`, which `exits` brings here.
AUDIT_EVENTS: dict[str, Callable[..., None]] = {
    "subprocess.Popen": _on_start,
    "os.posix_spawn": _on_start,
    "os.system": _on_shell_command,
    "pty.spawn": _on_pty_spawn,
}
WRAPPERS: LibraryWrappers = {
    "_posixsubprocess": {"fork_exec": _on_fork_exec},
    "multiprocessing.popen_forkserver": {"Popen.__init__": _on_forkserver_worker},
    "uvloop": {"Loop.subprocess_exec": _on_uvloop_exec, "Loop.subprocess_shell": _on_uvloop_shell},
}
