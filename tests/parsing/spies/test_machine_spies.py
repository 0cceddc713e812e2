import runpy
import sys

import pytest

from pytest_windtunnel.parsing.spies.input_tracing import InputTrace
from pytest_windtunnel.parsing.user_code import UserCode


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """Runs code as the user's, beside a library `asking` whose import runs `library`."""

    def run(code, library=""):
        (tmp_path / "site-packages").mkdir()
        (tmp_path / "site-packages/asking.py").write_text(library)
        (tmp_path / "dag.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path / "site-packages")
        monkeypatch.chdir(tmp_path)
        trace = InputTrace(UserCode([]), {"AIRFLOW_HOME": "/sandbox"})
        with trace.watching():
            runpy.run_path(str(tmp_path / "dag.py"))
        return trace

    yield run
    sys.modules.pop("asking", None)


@pytest.mark.parametrize(
    ("code", "question"),
    [
        ("from socket import gethostname; gethostname()", "name"),
        ("import platform; platform.node()", "name"),
        ("import os; os.uname()[1]", "name"),
        ("import platform; platform.release()", "release"),
        ("import multiprocessing; multiprocessing.cpu_count()", "cores"),
        ("import tempfile; tempfile.gettempdir()", "temporary folder"),
    ],
)
def test_an_answer_that_lasts_is_an_input(traced, code, question):
    assert f"machine:{question}" in traced(code).checkable


def test_a_library_that_asks_only_for_the_system_does_not_tie_a_parse_to_the_host(traced):
    trace = traced("import asking", "import os, platform; platform.system(), os.uname().machine")
    assert not [name for name in trace.checkable if name.startswith("machine:")]


def test_a_library_that_asks_for_the_name_does(traced):
    assert "machine:name" in traced("import asking", "import os; HOST = os.uname().nodename").checkable


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import shutil; shutil.disk_usage('.')", "asks about the state of the machine"),
        ("import os; os.path.exists('/proc/version')", "asks about the state of the machine"),
        ("import pwd; pwd.getpwall()", "asks about the state of the machine"),
        ("import socket; socket.gethostbyname('127.0.0.1')", "uses the network"),
        ("import asking", "runs a program"),
        ("exec('import os; os.system(\"true\")')", "runs a program"),
        ("import sqlite3; sqlite3.connect(':memory:').close()", "opens a SQLite database"),
    ],
)
def test_after_any_other_the_parse_cannot_be_kept(traced, code, reason):
    trace = traced(code, "import subprocess; subprocess.run(['true'])")
    assert trace.unrepeatable.reason == reason
    assert trace.unrepeatable.location.line == 1
