"""One guard for each attempt: whose threads and forked children it answers for, and how it fails the test."""

from __future__ import annotations

import _thread
import functools
import gc
import mmap
import os
import signal
import tempfile
import threading
from _thread import get_ident, start_new_thread
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from os import getpid, kill  # Bound here, out of reach of a test's mocks.
from typing import NoReturn
from weakref import WeakKeyDictionary

import pytest

from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.running.guard import blame
from pytest_windtunnel.running.guard.allowances import allowances_of
from pytest_windtunnel.running.guard.project_folders import ProjectFolders
from pytest_windtunnel.sandbox import lifecycle

__tracebackhide__ = True

# A process ignores this signal by default, so a stray one does no harm.
_WAKE_UP = signal.SIGURG
# How long a task may go on after one of its threads or children was stopped. It may be waiting for that one.
_GRACE_SECONDS = 1.0
_MAILBOX_BYTES = 8192

# Innermost last.
_open_guards: list[Guard] = []
# Those that may get a refusal after their attempt has ended.
_lingering_guards: set[Guard] = set()
_guards_by_thread: WeakKeyDictionary[threading.Thread, Guard] = WeakKeyDictionary()
# While a pool's thread does one job, `guard` is that of the code that gave it the job.
_job = threading.local()
# While a thread forks under a guard, `undo` puts back what was changed for the fork.
_fork = threading.local()


class ProcessEnded(BaseException):
    """Unwinds a task's code in place of ending the process. Not an Exception, which the task might handle."""


class Guard:
    """Watches over one attempt, trigger or callback.

    It is open while that runs, and then judges every thread. Once closed, it still judges the threads and forked
    children that were started under it, and what it refuses them fails the test that is running by then.
    """

    def __init__(self, subject: str, task: Operator | None) -> None:
        """`subject` names the guarded code at the start of a sentence. `task` is None for a trigger on its own."""
        self.subject = subject
        self.task = task
        self.test = lifecycle.running_test
        self.allowed = allowances_of(self.test)
        self.is_open = False
        self.thread_id = get_ident()
        # Whether the code has connected to another machine, with permission.
        self.has_reached_out = False
        # How the code tried to end its process, until that has become the attempt's error.
        self.ending: str | None = None
        # Whether the user's code is running, which may be interrupted. Airflow's bookkeeping may not.
        self.is_in_task_code = False
        self._pid = getpid()
        self._temporary_folder = tempfile.gettempdir()
        self._refusals: deque[str] = deque()
        # Memory shared with forked children, which holds the first refusal of any of them.
        self._mailbox: mmap.mmap | None = None
        self._is_counting_down = False
        self._is_overdue = False

    @functools.cached_property
    def folders(self) -> ProjectFolders | None:
        """None outside pytest, where there is no project."""
        if self.test is None:
            return None
        return ProjectFolders(self.test, self._temporary_folder)

    @property
    def is_in_forked_child(self) -> bool:
        return getpid() != self._pid

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.is_open = True
        _open_guards.append(self)
        try:
            yield
        finally:
            _open_guards.remove(self)
            self.is_open = False

    def refuse(self, act: str, remedy: str) -> NoReturn:
        """Stop an act, such as "start bash", and see to it that the test fails."""
        message = f"{self._place()}{self._actor()} tried to {act}. {remedy}"
        if self.is_in_forked_child:
            self._tell_parent(message)
            # A pool hands an Exception to the parent. Anything else would kill the worker and lose its job.
            raise RuntimeError(message)
        self._refusals.append(message)
        if not self.is_open:
            _lingering_guards.add(self)
        elif get_ident() != self.thread_id:
            self.interrupt_soon()
        # Not an Exception, which a client would retry with waits between.
        pytest.fail(message, pytrace=False)

    def take_refusals(self) -> list[str]:
        """The refusals that no test has failed for yet."""
        self._read_mailbox()
        taken = []
        while self._refusals:
            taken.append(self._refusals.popleft())
        return taken

    def _actor(self) -> str:
        if self.is_open or self.test is None:
            return self.subject
        return f"{self.subject}, in a thread that it left running in {self.test.nodeid},"

    def _place(self) -> str:
        line = blame.running_line()
        if line is None and self.is_open:
            # A pool's thread acts for the line that the task is waiting on.
            line = blame.running_line(self.thread_id)
        if line is None and self.task is not None:
            line = blame.defining_line(self.task, self.test)
        if line is None:
            return ""
        path = line.path
        if self.test:
            path = os.path.relpath(path, self.test.config.rootpath)
        if line.number is None:
            return f"{path}: "
        return f"{path}:{line.number}: "

    def prepare_for_fork(self) -> None:
        if self._mailbox is None:
            self._mailbox = mmap.mmap(-1, _MAILBOX_BYTES)
            _lingering_guards.add(self)

    def _tell_parent(self, message: str) -> None:
        if self._mailbox is not None and not self._mailbox[0]:
            text = message.encode(errors="backslashreplace")[:_MAILBOX_BYTES]
            self._mailbox[: len(text)] = text
        with suppress(ProcessLookupError):
            kill(self._pid, _WAKE_UP)

    def _read_mailbox(self) -> None:
        if self._mailbox is not None and self._mailbox[0]:
            text = self._mailbox[:].rstrip(b"\0")
            self._mailbox[:] = bytes(_MAILBOX_BYTES)
            self._refusals.append(text.decode(errors="replace"))

    def interrupt_soon(self) -> None:
        """Interrupt the task unless it ends by itself, since it may wait for ever for what was stopped."""
        if not self._is_counting_down:
            self._is_counting_down = True
            start_new_thread(self._count_down, ())

    def _count_down(self) -> None:
        pause = threading.Event()
        while self.is_open:
            pause.wait(_GRACE_SECONDS)
            if self.is_open:
                self._is_overdue = True
                signal.pthread_kill(self.thread_id, _WAKE_UP)

    def wake_up(self) -> None:
        """Answer the signal, which comes from a forked child that was refused or from the countdown."""
        if self.is_in_forked_child:
            return
        self._read_mailbox()
        if self._refusals:
            self.interrupt_soon()
        if not self._is_overdue or not self.is_in_task_code or get_ident() != self.thread_id:
            return
        self._is_overdue = False
        if self._refusals:
            pytest.fail(self._refusals[0], pytrace=False)
        if self.ending:
            raise ProcessEnded(self.ending)


def innermost_open_guard() -> Guard | None:
    # In one step, since another thread may be closing it.
    return next(reversed(_open_guards), None)


def guard_of_thread() -> Guard | None:
    """The guard under which this thread was started, or was given its present job."""
    if hasattr(_job, "guard"):
        guard: Guard | None = _job.guard
        return guard
    return _guards_by_thread.get(threading.current_thread())


def current_guard() -> Guard | None:
    """The guard that judges the calling thread, or None if the thread is free."""
    own = guard_of_thread()
    innermost = innermost_open_guard()
    if own is None or own.is_open or innermost is None:
        return own or innermost
    # A library may keep one thread for all its callers, so only the user's code stays with an earlier task.
    if blame.running_line() is None:
        return innermost
    return own


def take_late_refusals() -> list[str]:
    """What was refused to threads and children after their attempt had ended."""
    refusals = []
    for guard in list(_lingering_guards):
        if not guard.is_open:
            refusals += guard.take_refusals()
    return refusals


def follow_threads_and_forks(patches: ExitStack) -> None:
    patches.enter_context(wrapped(threading.Thread, "start", _on_thread_start))
    patches.enter_context(wrapped(_thread, "start_new_thread", _on_bare_thread_start))
    patches.enter_context(wrapped(ThreadPoolExecutor, "submit", _on_submit))
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
    if threading.current_thread() is threading.main_thread():
        signal.signal(_WAKE_UP, _on_wake_up)


def _on_thread_start(real: Callable[..., None], thread: threading.Thread) -> None:
    guard = current_guard()
    if guard:
        _guards_by_thread[thread] = guard
    real(thread)


def _on_bare_thread_start(real: Callable[..., int], function: Callable[..., object], *args: object) -> int:
    return real(_as_job(function), *args)


def _on_submit(
    real: Callable[..., object],
    pool: object,
    function: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    return real(pool, _as_job(function), *args, **kwargs)


def _as_job(function: Callable[..., object]) -> Callable[..., object]:
    """The function, made to run under the caller's guard in whichever thread gets it."""
    return functools.partial(_do_job, current_guard(), function)


def _do_job(
    guard: Guard | None, function: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    _job.guard = guard
    try:
        return function(*args, **kwargs)
    finally:
        del _job.guard


def _before_fork() -> None:
    guard = current_guard()
    if guard is None:
        return
    guard.prepare_for_fork()
    _fork.undo = ExitStack()
    # Python forgets a signal that reaches a child before it has started up.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    _fork.undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
    # Other libraries' hooks run in the child before ours, and could set off a collection.
    if gc.isenabled():
        gc.disable()
        _fork.undo.callback(gc.enable)


def _after_fork() -> None:
    if hasattr(_fork, "undo"):
        _fork.undo.close()
        del _fork.undo


def _after_fork_in_child() -> None:
    if not hasattr(_fork, "undo"):
        return
    # The garbage of earlier tests is the parent's to collect. Its finalizers may wait for threads that are not here.
    gc.freeze()
    # Airflow 3's handler ignores SIGTERM in a child, so that closing a pool could wait for ever.
    handler_module = getattr(signal.getsignal(signal.SIGTERM), "__module__", "")
    if handler_module.startswith("airflow."):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


def _on_wake_up(number: int, frame: object) -> None:
    guard = innermost_open_guard()
    if guard:
        guard.wake_up()
