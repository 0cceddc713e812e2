"""What pytest's arguments say about the part of the project that a run covers, and this process's role in it."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

import pytest
from _pytest.mark.expression import Expression


def positional_paths(config: pytest.Config) -> list[Path]:
    """The files and folders that the user typed as arguments. Those of `testpaths` do not count."""
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        return []
    paths = []
    for argument in config.args:
        path, _, _ = argument.partition("::")
        paths.append(config.invocation_params.dir / path)
    return paths


def names_files(config: pytest.Config) -> bool:
    """Whether the run is of certain files or tests, and of no whole directory."""
    paths = positional_paths(config)
    return bool(paths) and not any(path.is_dir() for path in paths)


def markers_ask_for(config: pytest.Config, marker: str, markers: Collection[str]) -> bool:
    """Whether -m mentions `marker` and selects an item that has `markers`."""
    expression = config.option.markexpr
    if marker not in re.findall(r"[\w:+.\-]+", expression):
        return False

    def has_marker(name: str, /, **arguments: object) -> bool:
        return name in markers and not arguments

    try:
        return Expression.compile(expression).evaluate(has_marker)
    except Exception:
        # pytest reports a malformed expression itself. The exception's class differs between its versions.
        return False


def is_controller(config: pytest.Config) -> bool:
    """Whether this is the process of xdist's that hands tests out, and runs none."""
    return config.pluginmanager.has_plugin("dsession")


def is_worker(config: pytest.Config) -> bool:
    """Whether this is one of xdist's workers."""
    return hasattr(config, "workerinput")


def fixture_users(items: list[pytest.Item], fixture: str) -> list[pytest.Item]:
    """The items that use the fixture, directly or through another."""
    return [item for item in items if fixture in getattr(item, "fixturenames", ())]
