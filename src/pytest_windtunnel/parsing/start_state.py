"""Take the state of pytest's process that every parse is to start from."""

from __future__ import annotations

import ast
import os
import sys
from pathlib import Path

import pytest

from pytest_windtunnel.parsing.jobs import StartState
from pytest_windtunnel.parsing.processes.conftest_replay import describe_call
from pytest_windtunnel.parsing.user_code import parse_source, read_source
from pytest_windtunnel.sandbox.home import Sandbox
from pytest_windtunnel.sandbox.layout import bundle_root
from pytest_windtunnel.sandbox.seeds import Seeds


def take_start_state(config: pytest.Config, sandbox: Sandbox, dag_folder: Path) -> StartState:
    settings = sandbox.settings
    sandbox.guard()
    conftests = _conftest_files(config)
    wrap_hooks = [hook.function for hook in config.hook.pytest_airflow_wrap_parse.get_hookimpls()]
    hook_files = [hook.__code__.co_filename for hook in wrap_hooks]
    roots = [str(bundle_root(folder)) for folder in (dag_folder, settings.collect_folder) if folder]

    environ = dict(os.environ) | sandbox.parsing_options()
    environ.pop("PYTEST_CURRENT_TEST", None)
    seeds = sandbox.seeds
    if settings.parse_secrets == "off":
        seeds = Seeds()
    scratch = None
    if settings.retention == "none" and not hasattr(config, "workerinput"):
        scratch = str(sandbox.run_root)

    return StartState(
        settings=settings,
        path=tuple(sandbox.import_path(_production_path(config, conftests))),
        environ=environ,
        cwd=os.getcwd(),
        folders=(*roots, *sandbox.project_paths()),
        seeds=seeds,
        scratch=scratch,
        conftests=tuple(dict.fromkeys([*conftests, *hook_files])),
        wrap_hooks=tuple(reversed(wrap_hooks)),
        pytest_call=describe_call(config, conftests),
    )


def _conftest_files(config: pytest.Config) -> list[str]:
    files = []
    for _, plugin in config.pluginmanager.list_name_plugin():
        file = str(getattr(plugin, "__file__", ""))
        if os.path.basename(file) == "conftest.py":
            files.append(file)
    return files


def _production_path(config: pytest.Config, conftests: list[str]) -> list[str]:
    """`sys.path` without what pytest and `python -m` put there unasked, which production will not have."""
    if any(map(_uses_sys_path, conftests)):
        return list(sys.path)
    unasked = {str(config.invocation_params.dir), *map(_import_root, conftests)}
    for asked in (*config.getini("pythonpath"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        if asked:
            unasked.discard(os.path.abspath(asked))

    # Whatever follows the standard library was appended, by an editable install for one.
    standard_library = os.path.dirname(os.__file__)
    if standard_library not in sys.path:
        return list(sys.path)
    split = sys.path.index(standard_library)
    before = [path for path in sys.path[:split] if os.path.abspath(path) not in unasked]
    return before + sys.path[split:]


def _uses_sys_path(conftest: str) -> bool:
    """Running it would not tell: a conftest often adds a folder only if pytest has not done so already."""
    for node in ast.walk(parse_source(read_source(conftest))):
        match node:
            case ast.Attribute(value=ast.Name(id="sys") | ast.Attribute(attr="sys"), attr="path"):
                return True
    return False


def _import_root(conftest: str) -> str:
    """The folder that pytest puts on `sys.path` for a conftest: the nearest one that is no package."""
    folder = Path(conftest).parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return str(folder)
