"""The hooks for pytest-xdist. They are registered only when it is there and an option is set."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.sandbox.lifecycle import lifecycle_of

_KEY = "windtunnel"


class ControllerPlugin:
    def pytest_xdist_setupnodes(self, config: pytest.Config) -> None:
        lifecycle_of(config).hand_over()

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_KEY] = {
            "root": str(lifecycle_of(node.config).run_root),
            "mode": node.config.getoption("dist"),
        }


class WorkerPlugin:
    def __init__(self, config: pytest.Config, workerinput: dict[str, Any]) -> None:
        self._mode = workerinput[_KEY]["mode"] if workerinput["workercount"] > 1 else "alone"
        lifecycle_of(config).join(Path(workerinput[_KEY]["root"]))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        yield
        # After the yield, so that only surviving items count.
        if lifecycle_of(config).settings.dag_folder:
            from pytest_windtunnel.collect.colocation import colocate

            colocate(config, items, self._mode)


def register(config: pytest.Config) -> None:
    if _KEY in (workerinput := getattr(config, "workerinput", {})):
        config.pluginmanager.register(WorkerPlugin(config, workerinput))
    elif hasattr(config.hook, "pytest_configure_node"):
        config.pluginmanager.register(ControllerPlugin())
