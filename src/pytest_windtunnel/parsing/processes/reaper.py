"""Run a function in a process tree that cannot outlive this process."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36


def fork(main: Callable[[], object]) -> int:
    """The new process ends with `main`, and never returns into the caller's stack or exit handlers."""
    with warnings.catch_warnings():
        # Python 3.12 warns of xdist's idle receiver thread.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if not pid:
        _run_and_exit(main)
    return pid


def _run_and_exit(main: Callable[[], object]) -> NoReturn:
    try:
        main()
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
        os._exit(1)
    os._exit(0)


class Reaper:
    """A process that starts `main` below itself and only waits. When pytest is done or gone, it kills them all."""

    def __init__(
        self,
        main: Callable[[], object],
        *,
        output: int,
        ours: int,
        theirs: int,
        scratch: str | None,
    ) -> None:
        """`ours` is this process's end of the channel, and `theirs` is `main`'s; the reaper holds neither."""
        stop, self._stop = os.pipe()
        owner = os.getpid()

        def wait_and_kill() -> None:
            # A session of its own keeps Ctrl-C, and the terminal, away from Dag files.
            os.setsid()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            _close(self._stop, ours)
            fork(main)
            _close(theirs)
            _adopt_orphans()
            while not select.select([stop], [], [], 0.2)[0] and os.getppid() == owner:
                _reap()
            abandoned = not (select.select([stop], [], [], 0)[0] and os.read(stop, 1))
            _kill_descendants()
            if scratch and abandoned:
                shutil.rmtree(scratch, ignore_errors=True)

        self._pid = fork(wait_and_kill)
        _close(stop, theirs)

    def close(self) -> None:
        # A byte, not just the close: other forks of pytest hold this end too.
        with contextlib.suppress(OSError):
            os.write(self._stop, b".")
        os.close(self._stop)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)


def _adopt_orphans() -> None:
    """So that a daemon which a Dag file detaches is still a descendant."""
    import psutil  # noqa: F401  (loaded now, while nobody is waiting for the reaper)

    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _kill_descendants() -> None:
    import psutil

    deadline = time.monotonic() + 1.5
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.002)
        _reap()
