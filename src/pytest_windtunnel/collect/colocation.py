"""Keep the items that share a parse on one xdist worker."""

from __future__ import annotations

import pytest

from pytest_windtunnel.collect.catalog import CatalogItem
from pytest_windtunnel.collect.scope import fixture_users


def colocate(config: pytest.Config, items: list[pytest.Item], mode: str) -> None:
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
        catalog[
            0
        ].colocation_advice = f"--dist {mode} may {waste}. --dist loadgroup keeps them on one worker."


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
