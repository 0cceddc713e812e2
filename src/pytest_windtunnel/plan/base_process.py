"""pytest's end of the process that parses Dag files in the copy of the base commit.

It is a pytest of its own, so that the base gets its own plugins, policies, conftest files and `airflow.cfg`. It starts
with the run, and imports Airflow while the catalog is at work.
"""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing.corpus import provider_of
from pytest_windtunnel.parsing.jobs import PytestCall
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.plan.base_tree import BaseTree
from pytest_windtunnel.plan.notes import Viewpoint

# These variables would make the base repeat this run's work, share its directory, or measure coverage.
_OF_THIS_RUN = ("PYTEST_ADDOPTS", "PYTEST_CURRENT_TEST", "PYTEST_WINDTUNNEL_", "COV_CORE_")
# These variables stay as they are, even if they lead into the checkout.
_NEVER_MOVED = ("HOME", "PATH", "TMPDIR")
# The base may lack the paths that these options name, and has no use for them.
_UNSET_KEYS = ("airflow_smoke_skip_files", "airflow_collect_dags_folder", "airflow_home_retention_policy")
_LAST_LINES = 5
_SECONDS_TO_END = 5


@dataclass(frozen=True)
class BaseStart:
    """The first message to the process."""

    call: PytestCall
    tree: BaseTree
    viewpoint: Viewpoint


@dataclass(frozen=True)
class BaseRequest:
    """Files to parse, by their paths in the Dag folder. Those that the base does not list are passed over."""

    names: tuple[str, ...]
    # With the working tree's listing, it is the last request: the files that only the base lists are parsed too.
    listing: frozenset[str] | None = None


@dataclass(frozen=True)
class BaseAnswer:
    """The process's only message. Files are known by their paths in the Dag folder."""

    listing: frozenset[str]
    records: dict[str, FileRecord]
    error: str = ""


class BaseProcess:
    """It is sent requests, and answers once, after the last."""

    def __init__(self, config: pytest.Config, tree: BaseTree, dag_folder: Path, viewpoint: Viewpoint) -> None:
        """`dag_folder` is the base's, in the copy."""
        self._line, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._has_answered = False
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _program(), str(theirs.fileno())],
                cwd=tree.path_of(config.invocation_params.dir),
                env=_environment(config, tree),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for pytest alone.
                start_new_session=True,
            )
        self.send(BaseStart(_call_for(config, tree, dag_folder), tree, viewpoint))

    def send(self, message: BaseStart | BaseRequest) -> None:
        # `answer` says why it is gone.
        with suppress(OSError):
            self._line.send(message)

    def answer(self) -> BaseAnswer:
        try:
            answer: BaseAnswer = self._line.recv()
        except (EOFError, OSError):
            raise WindtunnelError(f"pytest does not start at the base: {self._end_of_output()}") from None
        self._has_answered = True
        if answer.error:
            raise WindtunnelError(f"at the base, {answer.error}")
        return answer

    def close(self) -> None:
        self._line.close()
        if not self._has_answered:
            self._process.terminate()
        try:
            self._process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._output.close()

    def _end_of_output(self) -> str:
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return "\n".join(lines[-_LAST_LINES:]) or "it printed nothing"


def _program() -> str:
    """Nothing is imported from the working directory, and this package is the one that is running here."""
    own_folder = str(Path(__file__).parents[2])
    return (
        f"import sys; sys.path[:] = [*filter(None, sys.path), {own_folder!r}]; "
        "from pytest_windtunnel.plan.base_run import main; main(int(sys.argv[1]))"
    )


def _environment(config: pytest.Config, tree: BaseTree) -> dict[str, str]:
    """The environment as it was before the sandbox, with paths that lead into the copy."""
    environ = {}
    for name, value in {**os.environ, **provider_of(config).sandbox.replaced}.items():
        if value is None or name.startswith(_OF_THIS_RUN):
            continue
        environ[name] = value
        if name not in _NEVER_MOVED:
            environ[name] = tree.moved(value)
    return environ


def _call_for(config: pytest.Config, tree: BaseTree, dag_folder: Path) -> PytestCall:
    provider = provider_of(config)
    settings = provider.settings
    call = provider.pool.state.pytest_call
    arguments = []
    for argument in call.arguments:
        moved = tree.moved(argument)
        is_lost_conftest = argument in provider.pool.state.conftests and not os.path.exists(moved)
        if not argument.startswith("-pno:pytest_windtunnel") and not is_lost_conftest:
            arguments.append(moved)
    arguments += [f"--override-ini={key}=" for key in _UNSET_KEYS]
    if settings.plugins_folder and not tree.path_of(settings.plugins_folder).is_dir():
        arguments.append("--override-ini=airflow_plugins_folder=")
    if settings.home_parent:
        arguments.append(f"--airflow-home={settings.home_parent}")
    if settings.allow_network_home:
        arguments.append("--allow-network-airflow-home")
    arguments += [
        "--override-ini=airflow_cache=false",
        f"--rootdir={tree.path_of(settings.root)}",
        f"--dag-folder={dag_folder}",
        f"--airflow-parse-secrets={settings.parse_secrets}",
    ]
    # `python -m pytest` puts it there, and a conftest may import from it.
    working_directory = [folder for folder in call.path if folder == str(config.invocation_params.dir)]
    return PytestCall(tuple(arguments), call.options, tuple(working_directory))
