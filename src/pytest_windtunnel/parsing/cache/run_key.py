"""Everything that all parses of a run share. A change to any of it starts the cache afresh."""

from __future__ import annotations

import ast
import contextlib
import os
import pwd
import re
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import pytest

from pytest_windtunnel.parsing.jobs import StartState
from pytest_windtunnel.parsing.spies.fingerprints import HOME, Fingerprints, digest
from pytest_windtunnel.parsing.user_code import UserCode, parse_source, read_source
from pytest_windtunnel.settings import OPTIONS, Settings

# Read by C code or by the interpreter itself, where no spy hears it.
_SYSTEM_VARIABLES = ("TZ", "LANG", "LC_", "PYTHON", "LD_", "DYLD_", "OPENSSL_")
_AIRFLOW_VARIABLES = ("AIRFLOW__", "_AIRFLOW")
# The options that no child reads, by the start of their names.
_NOT_FOR_CHILDREN = (
    "accept",
    "baseline",
    "collect_folder",
    "dag_folder",
    "disabled",
    "external_",
    "fanout",
    "home_parent",
    "plan",
    "pools",
    "render_folder",
    "report",
    "retention",
    "sample_",
    "skip_",
    "slowpoke_ratio",
    "smoke",
    "strict",
)
# The options that may hold a password.
_SECRET_OPTIONS = ("airflow_config", "db_url", "secrets_backend_kwargs")

_QUOTED_WORD = re.compile(r"""["']([\w.-]+)(?=["'])""")
_OPTION_ATTRIBUTE = re.compile(r"\b(?:option|known_args_namespace)\.(\w+)")
_READS_OPTIONS = re.compile(r"\b(?:addoption|addini|getoption|getini|getvalue|option|known_args_namespace)\b")
_READS_ARGUMENTS = re.compile(r"\b(?:argv|invocation_params)\b")
_CLOCKS = ("now", "utcnow", "today", "time", "localtime", "gmtime")


def run_key(config: pytest.Config, state: StartState, conftest_inputs: Mapping[str, str]) -> dict[str, str]:
    """A digest for each part, by a name that can end in "changed". All that may be secret is in the last part."""
    prints = Fingerprints(state.environ)
    settings = state.settings
    sources = _loaded_sources(state)
    parts = {
        "Python": (sys.version, sys.executable, tuple(sys.flags)),
        "the machine": _machine(),
        "the project's place": _place(state),
        "the import path": [path.replace(prints.home, HOME) for path in state.path],
        "installed packages": [_distributions(path) for path in (*state.path, *state.folders)],
        "an option": _options_for_children(settings),
        "a setting, a seed, a conftest or its input": (
            _variables(prints, _SYSTEM_VARIABLES + _AIRFLOW_VARIABLES),
            Path(prints.home, "airflow.cfg").read_bytes(),
            [getattr(settings, name) for name in _SECRET_OPTIONS],
            sorted(state.seeds.variables.items()),
            sorted(state.seeds.connections.items()),
            sources,
            sorted(conftest_inputs.items()),
            list(_unseen_conftest_inputs(config, state, sources, prints)),
        ),
    }
    return {name: digest(repr(part)) for name, part in parts.items()}


def _machine() -> list[object]:
    """What any code may rest on without asking, and is the same for each job of a CI pipeline."""
    system = os.uname()
    mask = os.umask(0o077)
    os.umask(mask)
    facts: list[object] = [system.sysname, system.machine, time.tzname, time.timezone, time.altzone]
    facts += [os.geteuid(), os.getegid(), os.getgroups(), mask]
    with contextlib.suppress(KeyError):
        facts.append(tuple(pwd.getpwuid(os.geteuid())))
    return facts


def _place(state: StartState) -> list[object]:
    settings = state.settings
    place: list[object] = [state.cwd, settings.root, settings.configured_dag_folder]
    if settings.snapshot_dir:
        # A snapshot spells paths from there.
        place.append(settings.dag_folder)
    return place


def _options_for_children(settings: Settings) -> list[object]:
    names = [name for name in OPTIONS if not name.startswith(_NOT_FOR_CHILDREN + _SECRET_OPTIONS)]
    return [getattr(settings, name) for name in names]


def _variables(prints: Fingerprints, prefixes: tuple[str, ...]) -> list[tuple[str, str]]:
    return sorted((name, value) for name, value in prints.environ.items() if name.startswith(prefixes))


def _distributions(folder: str) -> list[tuple[str, str]]:
    if not os.path.isdir(folder):
        return []
    names = [name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info", ".pth"))]
    return [(name, _installed_files(os.path.join(folder, name))) for name in sorted(names)]


def _installed_files(path: str) -> str:
    """A digest that a new build of the same version changes too, since RECORD holds the hash of every file."""
    if os.path.isfile(path):
        return digest(read_source(path))
    if os.path.isfile(f"{path}/RECORD"):
        return digest(read_source(f"{path}/RECORD"))
    # An egg has none.
    return digest(read_source(f"{path}/PKG-INFO") + read_source(f"{path}/entry_points.txt"))


def _loaded_sources(state: StartState) -> dict[str, str]:
    """The text of conftest files, local pytest plugins and all of the user's that they have imported, by path."""
    loaded = UserCode(state.folders).modules(list(sys.modules))
    paths = sorted({*loaded.values(), *state.conftests})
    return {path: read_source(path).decode(errors="surrogateescape") for path in paths}


def _unseen_conftest_inputs(
    config: pytest.Config, state: StartState, sources: Mapping[str, str], prints: Fingerprints
) -> Iterator[object]:
    """What may decide a conftest's patches where no spy listens. Whatever its source names is taken to count."""
    plugins = {getattr(plugin, "__file__", None) for plugin in config.pluginmanager.get_plugins()}
    loaded_early = UserCode(state.folders).modules(state.pytest_modules & sys.modules.keys())
    for path, source in sources.items():
        if _READS_OPTIONS.search(source):
            yield from _options_named_in(source, config)
        if path in plugins and _READS_ARGUMENTS.search(source):
            yield config.invocation_params.args
        if path in plugins and _reads_clock(source):
            yield prints.of("day:")
        if path in loaded_early.values():
            # A plugin that `-p` names is imported before the trace begins.
            yield from _inputs_named_in(source, [os.path.dirname(path), state.cwd], prints)


def _options_named_in(source: str, config: pytest.Config) -> Iterator[object]:
    for word in sorted({*_QUOTED_WORD.findall(source), *_OPTION_ATTRIBUTE.findall(source)}):
        with contextlib.suppress(ValueError):
            yield word, config.getoption(word)
        with contextlib.suppress(ValueError):
            yield word, config.getini(word)


def _inputs_named_in(source: str, folders: list[str], prints: Fingerprints) -> Iterator[str]:
    for text in re.findall(r"""["']([\w./-]+)(?=["'])""", source):
        yield prints.of(f"env:{text}")
        for folder in folders:
            path = os.path.join(folder, text)
            if os.path.isfile(path):
                yield digest(read_source(path))


def _reads_clock(source: str) -> bool:
    """Whether code other than a fixture may. A spy on the clock would get in the way of a conftest's freezegun."""
    if not any(f"{name}(" in source for name in _CLOCKS):
        return False
    for statement in parse_source(source.encode(errors="surrogateescape")).body:
        if not _is_fixture(statement) and any(map(_is_clock_call, ast.walk(statement))):
            return True
    return False


def _is_fixture(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    return any("fixture" in ast.unparse(decorator) for decorator in statement.decorator_list)


def _is_clock_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _CLOCKS
