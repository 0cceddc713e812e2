"""What production must have before the change is deployed."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.plan.notes import Need
from pytest_windtunnel.plan.outline import Phrases, PlanItem
from pytest_windtunnel.plan.sides import Pairing

_KINDS = ("Variable", "Connection", "pool", "queue", "package")
_PROVIDERS = "airflow.providers."
# Airflow cannot be installed without it.
_WITH_AIRFLOW = "airflow.providers.standard."


def need_items(pairing: Pairing, phrases: Phrases) -> Iterator[PlanItem]:
    old = [need for usage in pairing.base.usages.values() for need in usage.needs]
    known = {(need.kind, need.name) for need in old}
    new = []
    for name, usage in pairing.head.usages.items():
        for need in usage.needs:
            # A file that does not import at the base still shows its imports there, but not all of its keys.
            is_comparable = need.kind == "module" or name not in pairing.base.doubts
            if need.is_certain and is_comparable and (need.kind, need.name) not in known:
                new.append(need)
    new = list(_with_packages(new))
    if any(need.kind == "package" for need in new):
        old = list(_with_packages(old))
    for kind in _KINDS:
        used_before = {need.name for need in old if need.kind == kind}
        first_uses = {need.name: need for need in reversed(new) if need.kind == kind}
        for name in sorted(first_uses.keys() - used_before):
            yield _need_item(first_uses[name], used_before, phrases)


def _need_item(need: Need, used_before: set[str], phrases: Phrases) -> PlanItem:
    sentence = f"Production must have the {need.kind} {need.name!r} first ({phrases.place(need.location)})"
    nearest = wording.nearest(need.name, used_before)
    if nearest:
        sentence += f"; the nearest in use before is {nearest!r}"
    return PlanItem(sentence)


def _with_packages(needs: Iterable[Need]) -> Iterator[Need]:
    """The needs, with the package that holds each module in its place."""
    for need in needs:
        if need.kind != "module":
            yield need
        elif not _comes_with_airflow(need.name):
            yield replace(need, kind="package", name=_package_of(need.name))


def _comes_with_airflow(module: str) -> bool:
    if module.startswith(_PROVIDERS):
        return module.startswith(_WITH_AIRFLOW)
    return module.partition(".")[0] == "airflow"


@functools.cache
def _package_of(module: str) -> str:
    """The name that it is installed by. A module that is not installed here goes by its own."""
    parts = module.split(".")
    candidates = sorted(set(_packages_by_top_module().get(parts[0], ())))
    if len(candidates) == 1 and parts[0] != "airflow":
        return candidates[0]
    # Packages share a namespace such as `google.cloud`, so the deepest module that only one of them has decides.
    for depth in range(len(parts), 0, -1):
        owners = [name for name in candidates if ".".join(parts[:depth]) in _modules_in(name)]
        if len(owners) == 1:
            return owners[0]
        if owners:
            return ".".join(parts[: depth + 1])
    return parts[0]


@functools.cache
def _packages_by_top_module() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions())


@functools.cache
def _modules_in(package: str) -> set[str]:
    """The dotted names of its modules, and of the folders that they lie in."""
    modules: set[str] = set()
    for line in (importlib.metadata.distribution(package).read_text("RECORD") or "").splitlines():
        parts = line.partition(".")[0].split("/")
        modules.update(".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    return modules
