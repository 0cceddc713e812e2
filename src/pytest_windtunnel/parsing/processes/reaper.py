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
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from pytest_windtunnel.parsing.jobs import StartState
from pytest_windtunnel.parsing.processes import new_interpreter

_PR_SET_CHILD_SUBREAPER = 36


def fork(main: Callable[[], object]) -> int:
    """Forks a process that ends with `main`, and never returns into the caller's stack or exit handlers."""
    with warnings.catch_warnings():
        # Python 3.12 warns of xdist's idle receiver thread.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if not pid:
        run_and_exit(main)
    return pid


def run_and_exit(main: Callable[[], object]) -> NoReturn:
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
        state: StartState,
        *,
        output: int,
        ours: int,
        theirs: int,
        in_new_interpreter: bool,
    ) -> None:
        """`ours` is this process's end of a channel, and `theirs` is the end for `main`. The reaper holds neither."""
        stop, self._stop = os.pipe()
        duty = _Duty(main, owner=os.getpid(), stop=stop, channel=theirs, scratch=state.scratch)
        self._wait: Callable[[], object]
        if in_new_interpreter:
            self._wait = new_interpreter.start(duty.perform, state, (stop, theirs), output).wait
        else:
            pid = fork(partial(self._be_reaper, duty, output, ours))
            self._wait = partial(os.waitpid, pid, 0)
        os.close(stop)
        os.close(theirs)

    def close(self) -> None:
        # A byte, not just the close: other forks of pytest hold this end too.
        with contextlib.suppress(OSError):
            os.write(self._stop, b".")
        os.close(self._stop)
        with contextlib.suppress(ChildProcessError):
            self._wait()

    def _be_reaper(self, duty: _Duty, output: int, ours: int) -> None:
        # A session of its own keeps Ctrl-C, and the terminal, away from Dag files.
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(self._stop)
        os.close(ours)
        duty.perform()


@dataclass(frozen=True)
class _Duty:
    """What the reaper's process does."""

    main: Callable[[], object]
    # The process id of pytest, and the pipe on which it says that it is done.
    owner: int
    stop: int
    channel: int
    # The directory to remove if pytest is killed before it can do so.
    scratch: str | None

    def perform(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        fork(self.main)
        os.close(self.channel)
        _adopt_orphans()
        has_ended_well = self._wait_for_pytest()
        _kill_descendants()
        if self.scratch and not has_ended_well:
            shutil.rmtree(self.scratch, ignore_errors=True)
        os._exit(0)

    def _wait_for_pytest(self) -> bool:
        """Returns whether pytest said that it is done, which it cannot if it is killed."""
        while os.getppid() == self.owner and not _is_readable(self.stop, within=0.2):
            _reap()
        return _is_readable(self.stop, within=0) and bool(os.read(self.stop, 1))


def _is_readable(fd: int, within: float) -> bool:
    readable, _, _ = select.select([fd], [], [], within)
    return bool(readable)


def _adopt_orphans() -> None:
    """Makes a daemon that a Dag file detaches stay a descendant of this process."""
    import psutil  # noqa: F401  (loaded now, while nobody is waiting for the reaper)

    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, _ = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return


def _kill_descendants() -> None:
    import psutil

    deadline = time.monotonic() + 1.5
    while time.monotonic() < deadline:
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.002)
        _reap()
