"""The size that Airflow's settings give the default pool, for the tasks that need more than one slot of it."""

from collections.abc import Iterator

from pytest_windtunnel.compat.probing import timetables
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.records import Location, Observation


def inspect(scene: Scene) -> Iterator[Observation]:
    if any(task.pool_slots != 1 for dag in scene.dags for task in dag.tasks):
        data = {"slots": timetables.default_pool_slots()}
        yield Observation("pools", "default_pool", Location(scene.job.path), data=data)


OBSERVER = Observer(inspect=inspect)
