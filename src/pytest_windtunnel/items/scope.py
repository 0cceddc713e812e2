"""What pytest's arguments say about the part of the project that a run covers."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

import pytest
from _pytest.mark.expression import Expression


def positional_paths(config: pytest.Config) -> list[Path]:
    """Only those typed by the user; `testpaths` does not count."""
    typed = config.args if config.args_source == pytest.Config.ArgsSource.ARGS else []
    return [config.invocation_params.dir / arg.partition("::")[0] for arg in typed]


def names_files(config: pytest.Config) -> bool:
    """Whether the run is of certain files or tests, and of no whole directory."""
    paths = positional_paths(config)
    return bool(paths) and not any(path.is_dir() for path in paths)


def markers_ask_for(config: pytest.Config, marker: str, markers: Collection[str]) -> bool:
    """Whether -m mentions `marker` and selects an item that has `markers`."""
    expression = config.option.markexpr
    if marker not in re.findall(r"[\w:+.\-]+", expression):
        return False
    try:
        return Expression.compile(expression).evaluate(
            lambda name, /, **kwargs: name in markers and not kwargs
        )
    except Exception:
        # pytest reports a malformed expression itself. The exception's class differs between its versions.
        return False


def is_controller(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("dsession")


def fixture_users(items: list[pytest.Item], fixture: str) -> list[pytest.Item]:
    return [item for item in items if fixture in getattr(item, "fixturenames", ())]
