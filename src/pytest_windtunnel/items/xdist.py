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
            _colocate(config, items, self._mode)


def register(config: pytest.Config) -> None:
    if _KEY in (workerinput := getattr(config, "workerinput", {})):
        config.pluginmanager.register(WorkerPlugin(config, workerinput))
    elif hasattr(config.hook, "pytest_configure_node"):
        config.pluginmanager.register(ControllerPlugin())


def _colocate(config: pytest.Config, items: list[pytest.Item], mode: str) -> None:
    """Keeps the items that share a parse on one worker."""
    from pytest_windtunnel.items.scope import fixture_users
    from pytest_windtunnel.items.smoke import CatalogItem

    catalog = [item for item in items if isinstance(item, CatalogItem)]
    corpus_users, bag_users = (
        [item for item in fixture_users(items, name) if not item.get_closest_marker("xdist_group")]
        for name in ("dag_corpus", "dag_bag")
    )
    if config.getoption("loadgroup", False):
        if corpus_users:
            _group(config, [*corpus_users, *catalog], "dag-corpus")
        elif bag_users and catalog:
            _group(config, [bag_users[0], *catalog], "dag-bag")
        else:
            _group(config, [*catalog], "smoke-catalog-fallback")
    elif catalog and (corpus_users or bag_users) and mode not in ("alone", "each"):
        waste = (
            "decode the corpus once in each worker" if corpus_users else "parse the folder again for dag_bag"
        )
        advice = f"--dist {mode} may {waste}. --dist loadgroup keeps them on one worker."
        catalog[0].colocation_advice = advice


def _group(config: pytest.Config, items: list[pytest.Item], name: str) -> None:
    name = f"pytest-windtunnel::{name}"
    # Older xdist reads the group from a suffix of the id, which it has added to the other items by now.
    by_suffix = any(
        type(hook.plugin).__name__ == "WorkerInteractor"
        for hook in config.hook.pytest_collection_modifyitems.get_hookimpls()
    )
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(name))
            if by_suffix:
                item._nodeid = f"{item.nodeid}@{name.replace('::', '.')}"  # type: ignore[attr-defined]
