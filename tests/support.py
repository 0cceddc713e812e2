"""The one project builder: write files, run a real pytest on them, and read what it said."""

import io
import os
import subprocess
import sys
import textwrap
import zipfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_windtunnel.compat.version import AIRFLOW

airflow3 = pytest.mark.skipif(AIRFLOW < (3, 0), reason="needs Airflow 3")

# On Airflow 3.0, `airflow.DAG` is a subclass of the one that the Dag files here use.
IMPORT_DAG = "from airflow.sdk import DAG" if AIRFLOW >= (3, 0) else "from airflow import DAG"
# One line, so that line numbers are the same on every Airflow.
IMPORTS = "from datetime import datetime, timedelta; " + (
    "from airflow.sdk import DAG, BaseOperator, Variable, dag, task, task_group; "
    "from airflow.providers.standard.operators.bash import BashOperator; "
    "from airflow.providers.standard.operators.empty import EmptyOperator; "
    "from airflow.providers.standard.operators.python import PythonOperator"
    if AIRFLOW >= (3, 0)
    else "from airflow import DAG; from airflow.decorators import dag, task, task_group; "
    "from airflow.models import BaseOperator, Variable; from airflow.operators.bash import BashOperator; "
    "from airflow.operators.empty import EmptyOperator; from airflow.operators.python import PythonOperator"
)
# Each of these costs start-up time or reorders tests, so only the tests about them load them.
OTHER_PLUGINS = ("randomly", "hypothesispytest", "pytest_cov", "timeout", "asyncio", "anyio", "time_machine")


def source(body):
    """A Dag file whose line 1 holds the usual imports, so the body starts on line 2."""
    return IMPORTS + "\n" + textwrap.dedent(body).lstrip("\n")


def healthy(dag_id, before="", arguments="schedule=None"):
    """A one-task Dag file. `before` runs first, from line 2."""
    before = textwrap.dedent(before).strip("\n")
    return source(f"{before}\nwith DAG({dag_id!r}, {arguments}):\n    EmptyOperator(task_id='start')\n")


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@dataclass
class Run:
    status: int
    output: str
    # Both by test name: "passed", "failed", "error" or "skipped", and the text of each that did not pass.
    outcomes: dict
    failures: dict

    def __repr__(self):
        return f"<exit {self.status}>\n{self.output}"

    def expect(self, status):
        assert self.status == status, self.output
        return self


class Project:
    def __init__(self, base):
        self.path = base / "project"
        self.temp = base / "temp"
        self._base = base
        self.temp.mkdir()
        self.write({"pytest.ini": "[pytest]\n"})

    def write(self, files):
        """Text is dedented; bytes are written as they are."""
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                content = textwrap.dedent(content).lstrip("\n").encode()
            path.write_bytes(content)
        return self

    def ini(self, **keys):
        lines = {key: value if isinstance(value, list) else [value] for key, value in keys.items()}
        text = "".join(f"{key} = " + "\n  ".join(map(str, value)) + "\n" for key, value in lines.items())
        return self.write({"pytest.ini": "[pytest]\n" + text})

    def read(self, name):
        return (self.path / name).read_text()

    def environment(self, extra=None):
        ours = ("AIRFLOW", "_AIRFLOW", "PYTEST_", "GITHUB_", "COV_CORE", "PYTHONHASHSEED", "CI")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        # A run that imports Airflow outside the sandbox would use ~/airflow.
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        user = {"HOME": str(self._base), "XDG_CACHE_HOME": cache}
        return {**inherited, **user, "COLUMNS": "200", "TMPDIR": str(self.temp), **(extra or {})}

    def command(self, *args, plugins=()):
        blocked = [f"-pno:{name}" for name in OTHER_PLUGINS if name not in plugins]
        return [sys.executable, "-m", "pytest", *blocked, *map(str, args)]

    def start(self, *args, env=None, **popen):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **popen}
        return subprocess.Popen(self.command(*args), cwd=self.path, env=self.environment(env), **options)

    def run(self, *args, env=None, cwd=".", plugins=()):
        junit = self._base / "junit.xml"
        junit.unlink(missing_ok=True)
        done = subprocess.run(
            self.command(f"--junitxml={junit}", *args, plugins=plugins),
            cwd=self.path / cwd,
            env=self.environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=300,
        )
        return Run(done.returncode, done.stdout.decode(errors="replace"), *_read_junit(junit))

    def smoke(self, *args, **options):
        return self.run("--airflow-smoke", "--dag-folder=dags", *args, **options)


def _read_junit(path: Path):
    outcomes, failures = {}, {}
    for case in ElementTree.parse(path).iter("testcase") if path.exists() else ():
        name = case.get("name", "")
        if name.startswith("dag-"):
            name = f"{case.get('classname')}::{name}"
        problem = next((node for node in case if node.tag in ("failure", "error", "skipped")), None)
        outcomes[name] = "passed" if problem is None else problem.tag.replace("failure", "failed")
        if problem is not None:
            failures[name] = problem.text or ""
    return outcomes, failures
