"""Capture the state that every parse starts from."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import pytest

from pytest_windtunnel.corpus.jobs import Setup
from pytest_windtunnel.corpus.processes.pristine import WRAP_HOOK
from pytest_windtunnel.sandbox.home import Sandbox
from pytest_windtunnel.sandbox.layout import bundle_root
from pytest_windtunnel.sandbox.seeds import Seeds


def capture(config: pytest.Config, sandbox: Sandbox, *, caching: bool) -> Setup:
    settings = sandbox.settings
    sandbox.guard()
    hooks = getattr(config.hook, WRAP_HOOK).get_hookimpls()
    files = [str(getattr(plugin, "__file__", "")) for _, plugin in config.pluginmanager.list_name_plugin()]
    conftests = [file for file in files if os.path.basename(file) == "conftest.py"]
    keeps = settings.retention != "none"
    roots = [str(bundle_root(folder)) for folder in (sandbox.dag_folder, settings.collect_folder) if folder]
    return Setup(
        path=tuple(sandbox.import_path(_production_path(config, conftests))),
        environ={name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        | sandbox.parsing_options(),
        cwd=os.getcwd(),
        folders=(*roots, *sandbox.project_paths()),
        seeds=Seeds() if settings.parse_secrets == "off" else sandbox.seeds,
        own_timeout="parse_timeout" in settings.given,
        caching=caching,
        scratch=None if keeps or hasattr(config, "workerinput") else str(sandbox.run_root),
        conftests=tuple(dict.fromkeys([*conftests, *(hook.function.__code__.co_filename for hook in hooks)])),
        wrappers=tuple(hook.function for hook in reversed(hooks)),
    )


def _production_path(config: pytest.Config, conftests: list[str]) -> list[str]:
    """`sys.path` without what pytest and `python -m` put there unasked, which production will not have."""
    if any(b"sys.path" in Path(conftest).read_bytes() for conftest in conftests):
        return list(sys.path)
    unasked = {str(config.invocation_params.dir), *map(_import_root, conftests)}
    asked: Iterable[object] = (
        *config.getini("pythonpath"),
        *os.environ.get("PYTHONPATH", "").split(os.pathsep),
    )
    unasked -= {os.path.abspath(str(path)) for path in asked if path}
    # Whatever follows the standard library was appended, by an editable install for one.
    start = sys.path.index(stdlib) if (stdlib := os.path.dirname(os.__file__)) in sys.path else 0
    return [path for path in sys.path[:start] if os.path.abspath(path) not in unasked] + sys.path[start:]


def _import_root(conftest: str) -> str:
    return str(next(folder for folder in Path(conftest).parents if not (folder / "__init__.py").exists()))
