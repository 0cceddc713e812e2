"""Two different Dags of one file with the same id. Airflow keeps one of them and says nothing."""

from collections.abc import Iterator

from pytest_windtunnel.compat.parsing.describe import outline
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.records import Observation


def inspect(scene: Scene) -> Iterator[Observation]:
    for dag in scene.dags if len(scene.made) > len(scene.dags) else ():
        # One without tasks is a stand-in, and a copy made by calling a factory twice loses nothing.
        twins = [
            each for each in scene.made if getattr(each, "task_dict", None) and each.dag_id == dag.dag_id
        ]
        if len(twins) > 1 and len(set(map(outline, twins))) > 1:
            yield Observation(
                "twins", "twins", scene.origin(twins[-1]), dag.dag_id, data={"count": len(twins)}
            )


OBSERVER = Observer(inspect=inspect)
