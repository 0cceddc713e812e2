"""What the running test's markers and the ini keys let its tasks do."""

from __future__ import annotations

import os
from dataclasses import dataclass

import pytest

from pytest_windtunnel.sandbox.lifecycle import lifecycle_of

__tracebackhide__ = True

_EXAMPLES = {
    "allow_network": '"db:5432", "*.example.com"',
    "allow_programs": '"bash", "python*"',
    "allow_writes": '"out", "dags/data/*.csv"',
}


@dataclass(frozen=True)
class Allowances:
    """Globs, for each of the guard's doors."""

    hosts: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()


def allowances_of(test: pytest.Item | None) -> Allowances:
    if test is None:
        return Allowances()
    settings = lifecycle_of(test.config).settings
    hosts = [*settings.allowed_hosts, *_marked(test, "allow_network")]
    if settings.db_url:
        hosts.append(_database_server(settings.db_url))
    return Allowances(
        hosts=tuple(host.lower() for host in hosts),
        programs=(*settings.allowed_programs, *_marked(test, "allow_programs")),
        writes=(*settings.allowed_writes, *_marked(test, "allow_writes")),
    )


def _marked(test: pytest.Item, marker: str) -> list[str]:
    """The globs of all such markers on the test. One without arguments allows everything."""
    globs: list[str] = []
    for mark in test.iter_markers(marker):
        are_globs = all(isinstance(glob, str | os.PathLike) for glob in mark.args)
        if mark.kwargs or not are_globs:
            raise TypeError(f"{marker} takes globs, as in {marker}({_EXAMPLES[marker]}).")
        globs.extend(map(os.fspath, mark.args or ["*"]))
    return globs


def _database_server(db_url: str) -> str:
    from sqlalchemy.engine import make_url

    url = make_url(db_url)
    host = url.host or url.query.get("host")
    return f"{host}:{url.port or 5432}"
