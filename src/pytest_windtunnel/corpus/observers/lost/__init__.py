"""Dags that a file was meant to give, and did not."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_windtunnel.corpus.observers.lost import swallowed, uncalled
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.records import Location, Observation


def inspect(scene: Scene) -> Iterator[Observation]:
    if paths := sorted(set(scene.modules.values()) - {scene.job.path}):
        yield Observation("lost", "imports", Location(scene.job.path), data={"paths": paths})
    # A file that fails has lost all its Dags, and is reported for that.
    if not scene.failures:
        yield from uncalled.observe(scene)
        yield from swallowed.observe(scene)


OBSERVER = Observer(watch=swallowed.watch, inspect=inspect)
