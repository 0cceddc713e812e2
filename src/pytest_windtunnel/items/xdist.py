"""The hooks for pytest-xdist. They are registered only when it is there and an option is set."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.sandbox.lifecycle import lifecycle_of

_KEY = "windtunnel"


def register(config: pytest.Config) -> None:
    """Register the hooks for this process's role."""
    workerinput = getattr(config, "workerinput", {})
    if _KEY in workerinput:
        config.pluginmanager.register(WorkerPlugin(config, workerinput))
    elif hasattr(config.hook, "pytest_configure_node"):
        config.pluginmanager.register(ControllerPlugin())


class ControllerPlugin:
    """Tells each worker the run's directory, and how tests are distributed."""

    def pytest_xdist_setupnodes(self, config: pytest.Config) -> None:
        lifecycle_of(config).hand_over()

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_KEY] = {
            "root": str(lifecycle_of(node.config).run_root),
            "mode": node.config.getoption("dist"),
        }


class WorkerPlugin:
    """Joins the controller's directory, and keeps the items that share a parse on one worker where it can."""

    def __init__(self, config: pytest.Config, workerinput: dict[str, Any]) -> None:
        self._mode = workerinput[_KEY]["mode"]
        self._may_split_items = workerinput["workercount"] > 1 and self._mode != "each"
        lifecycle_of(config).join(Path(workerinput[_KEY]["root"]))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        yield
        # After the yield, so that only surviving items count.
        if lifecycle_of(config).settings.dag_folder:
            self._colocate(config, items)

    def _colocate(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        from pytest_windtunnel.items.catalog_items import CatalogItem

        catalog = [item for item in items if isinstance(item, CatalogItem)]
        corpus_users = _ungrouped_users(items, "dag_corpus")
        bag_users = _ungrouped_users(items, "dag_bag")
        if config.getoption("loadgroup", False):
            if corpus_users:
                _group(config, [*corpus_users, *catalog], "dag-corpus")
            elif bag_users and catalog:
                _group(config, [bag_users[0], *catalog], "dag-bag")
            else:
                _group(config, catalog, "smoke-catalog-fallback")
        elif catalog and self._may_split_items:
            if corpus_users:
                catalog[0].colocation_advice = self._advice("decode the corpus once in each worker")
            elif bag_users:
                catalog[0].colocation_advice = self._advice("parse the folder again for dag_bag")

    def _advice(self, waste: str) -> str:
        return f"--dist {self._mode} may {waste}. --dist loadgroup keeps them on one worker."


def _ungrouped_users(items: list[pytest.Item], fixture: str) -> list[pytest.Item]:
    """The items that use the fixture, and that the user has put in no group of their own."""
    from pytest_windtunnel.items.scope import fixture_users

    return [item for item in fixture_users(items, fixture) if not item.get_closest_marker("xdist_group")]


def _group(config: pytest.Config, items: Sequence[pytest.Item], name: str) -> None:
    name = f"pytest-windtunnel::{name}"
    needs_suffix = _reads_groups_from_ids(config)
    for item in items:
        if item.get_closest_marker("xdist_group"):
            continue
        item.add_marker(pytest.mark.xdist_group(name))
        if needs_suffix:
            item._nodeid = f"{item.nodeid}@{name.replace('::', '.')}"  # type: ignore[attr-defined]


def _reads_groups_from_ids(config: pytest.Config) -> bool:
    """Whether this is an older xdist, which has by now added each group's name to the ids of its items."""
    hooks = config.hook.pytest_collection_modifyitems.get_hookimpls()
    return any(type(hook.plugin).__name__ == "WorkerInteractor" for hook in hooks)
