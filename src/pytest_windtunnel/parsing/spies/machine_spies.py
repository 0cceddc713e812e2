"""Notice what running code learns from the machine: by a question, from a program, or over the network.

An answer that lasts, such as the host's name, becomes an input. After any other, the result cannot be kept.
What all parses rest on, such as the user and the time zone, is in the run's key and needs no spy.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from pytest_windtunnel.compat.audit_events import Listener, listening
from pytest_windtunnel.compat.library_patches import Wrapper, libraries_wrapped
from pytest_windtunnel.parsing.spies.callers import module_of, outer_caller
from pytest_windtunnel.parsing.spies.input_log import InputLog
from pytest_windtunnel.parsing.spies.native_spies import note_system_libraries
from pytest_windtunnel.parsing.spies.network_spies import watch_network

# By module and function: the `machine:` input that its answer rests on.
_LASTING_ANSWERS = {
    "os": {"cpu_count": "cores", "sched_getaffinity": "cores"},
    "platform": {"node": "name", "release": "release", "version": "release", "platform": "release"},
    "tempfile": {"gettempdir": "temporary folder"},
}
_PASSING_ANSWERS = {
    "os": ("getloadavg", "getlogin", "getxattr", "statvfs", "fstatvfs", "sysconf"),
    "grp": ("getgrall", "getgrgid", "getgrnam"),
    "pwd": ("getpwall", "getpwnam"),
    "resource": ("getrlimit", "getrusage"),
    "socket": ("if_nameindex",),
    "uuid": ("getnode",),
}
# The network spy passes over these where they concern this machine.
_ADDRESS_EVENTS = ("bind", "getaddrinfo", "gethostbyaddr", "gethostbyname", "getnameinfo")
_PROGRAM_EVENTS = (
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.spawn",
    "os.fork",
    "os.forkpty",
)
# The standard library's modules that run a program to learn what machine this is, as `platform` runs `file`.
_ASK_WHAT_MACHINE = ("platform", "uuid")


@contextmanager
def watch_machine(log: InputLog) -> Iterator[None]:
    spy = _MachineSpy(log)
    with ExitStack() as patches:
        patches.enter_context(listening(log.listeners(spy.handlers())))
        patches.enter_context(libraries_wrapped(spy.wrappers()))
        patches.enter_context(watch_network(partial(log.notice, spy.connected)))
        yield


class _MachineSpy:
    def __init__(self, log: InputLog) -> None:
        self._log = log
        self._callers = log.callers

    def handlers(self) -> dict[str, Listener]:
        handlers: dict[str, Listener] = {"socket.gethostname": partial(self._asked, "name")}
        for name in _ADDRESS_EVENTS:
            handlers[f"socket.{name}"] = self._asked_for_address
        for event in _PROGRAM_EVENTS:
            handlers[event] = self._ran_program
        return handlers

    def wrappers(self) -> dict[str, dict[str, Wrapper]]:
        table: dict[str, dict[str, Wrapper]] = {
            "os": {
                "uname": self._before(self._asked_for_uname),
                "fstat": self._before(self._asked_for_status),
            },
            "platform": {"uname": self._before(self._asked_for_uname)},
            # `multiprocessing` starts a program this way, which raises no audit event.
            "multiprocessing.util": {"spawnv_passfds": self._before(self._ran_program)},
        }
        for module, questions in _LASTING_ANSWERS.items():
            for function, question in questions.items():
                table.setdefault(module, {})[function] = self._before(partial(self._asked, question))
        for module, functions in _PASSING_ANSWERS.items():
            for function in functions:
                table.setdefault(module, {})[function] = self._before(self._asked_for_passing_answer)
        return table

    def _before(self, handler: Callable[[], None]) -> Wrapper:
        def wrapper(real: Callable[..., object], *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            self._log.notice(handler)
            return real(*args, **kwargs)

        return wrapper

    def _asked(self, question: str) -> None:
        if self._callers.is_asked_by_user() or not self._callers.is_for_airflow():
            self._log.note(f"machine:{question}")

    def _asked_for_uname(self) -> None:
        """Libraries mostly want the system's name, which is in the run's key."""
        frame = outer_caller().frame
        if module_of(frame) == "platform":
            return
        code = frame.f_code
        is_users = code.co_filename in self._log.user_code
        if is_users or "nodename" in code.co_names or "node" in code.co_names:
            self._asked("name")
        if is_users or "release" in code.co_names:
            self._asked("release")

    def _asked_for_status(self) -> None:
        """The status of an open file has time stamps, and no path by which to compare them."""
        if outer_caller().frame.f_code.co_filename in self._log.user_code:
            self._asked_for_passing_answer()

    def _asked_for_passing_answer(self) -> None:
        if self._callers.is_asked_by_user():
            self._log.give_up("asks about the state of the machine")

    def _asked_for_address(self, *arguments: object) -> None:
        if self._callers.is_asked_by_user():
            self._log.give_up("uses the network")

    def connected(self, attempt: object) -> None:
        self._log.give_up("uses the network")

    def _ran_program(self, *arguments: object) -> None:
        starter = self._starter_of_program()
        if starter == "ctypes.util":
            note_system_libraries(self._log)
        elif starter == "git.cmd" and self._callers.is_library_loading():
            # GitPython makes sure that there is a git.
            self._note_program("git")
        elif starter not in _ASK_WHAT_MACHINE:
            self._log.give_up("runs a program")

    def _starter_of_program(self) -> str:
        """The module that called `subprocess` or `os`. Empty if it is the user's."""
        for frame in self._callers.library_frames():
            if module_of(frame) not in ("subprocess", "os"):
                return module_of(frame)
        return ""

    def _note_program(self, name: str) -> None:
        self._log.note("env:PATH")
        for folder in os.get_exec_path():
            self._log.note_path("size", os.path.join(folder, name))
