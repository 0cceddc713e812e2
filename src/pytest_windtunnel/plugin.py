"""The pytest hooks."""

from __future__ import annotations

import pytest

from pytest_windtunnel import fixtures, settings
from pytest_windtunnel.sandbox import lifecycle

pytest_plugins = fixtures.MODULES


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    lifecycle.begin(early_config, settings.read_settings(early_config))
