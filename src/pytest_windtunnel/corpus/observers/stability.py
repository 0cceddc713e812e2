"""One of the further parses of a file that could vary: disturb it as told, and note every serialized value."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pytest_windtunnel.compat.parsing import serialization
from pytest_windtunnel.compat.probing import versions
from pytest_windtunnel.corpus.observers import SEPARATOR
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.records import Observation


@contextmanager
def watch(scene: Scene) -> Iterator[None]:
    if trial := scene.job.arguments.get("stability"):
        # A fixed seed for each trial gives the same verdict on every run.
        random.seed(trial["seed"])
    yield


def inspect(scene: Scene) -> Iterator[Observation]:
    for dag in scene.dags if "stability" in scene.job.arguments else ():
        # A Dag that cannot be serialized is the round trip's finding.
        with suppress(Exception):
            text = versions.without_own_addresses(serialization.serialize(dag))
            quotes = tuple(
                each
                for task_id, path, value in versions.leaves(text)
                for each in (SEPARATOR.join([task_id, *path]), value)
            )
            data = {"hash": versions.version_hash(text)}
            yield Observation("stability", "values", scene.origin(dag), dag.dag_id, data=data, quotes=quotes)


OBSERVER = Observer(watch=watch, inspect=inspect)
