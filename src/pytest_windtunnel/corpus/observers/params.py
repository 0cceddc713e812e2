"""Try one of PYTEST_DAG_CASES on every Dag of the file."""

from collections.abc import Iterator

from pytest_windtunnel.compat.parsing.describe import param_problems
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.records import Observation


def inspect(scene: Scene) -> Iterator[Observation]:
    for dag in scene.dags:
        for problem in param_problems(dag, scene.job.arguments["params"]):
            yield Observation("params", "rejected", scene.origin(dag), dag.dag_id, quotes=(problem,))


OBSERVER = Observer(inspect=inspect)
