"""Helpers for the guard's tests. 127.0.0.2 stands for another machine, and only the test's own server is there."""

import contextlib
import socket
import sys

import pytest
from running.kit import new_dag, step

Refused = pytest.fail.Exception
only_on_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="127.0.0.2 is a loopback address only on Linux"
)
# Python warns of a fork in a process with threads, and pytest of a thread that a refusal has ended.
with_threads_and_forks = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnhandledThreadExceptionWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore:.*fork:DeprecationWarning",
)


def was_reached(server):
    with contextlib.suppress(BlockingIOError), server.accept()[0]:
        return True
    return False


def connect(address):
    with socket.socket() as client:
        client.connect(address)


def task_doing(body, *args, dag_file=None):
    """The task 'work', which calls `body`. With `dag_file`, its Dag seems to have been loaded from there."""
    with new_dag() as dag:
        step("work", lambda: body(*args) and None)
    if dag_file:
        dag.fileloc = str(dag_file)
    return dag.get_task("work")


def swallowing(body):
    def swallow(*args):
        with contextlib.suppress(BaseException):
            body(*args)

    return swallow
