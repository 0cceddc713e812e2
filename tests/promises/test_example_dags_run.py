"""Airflow's own example Dags end as they do under `airflow dags test`."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

from running.kit import AIRFLOW

EXAMPLES = {
    "example_nested_branch_dag": "example_nested_branch_dag.py",
    "example_branch_labels": "example_branch_labels.py",
    "example_dynamic_task_mapping": "example_dynamic_task_mapping.py",
    "example_setup_teardown_taskflow": "example_setup_teardown_taskflow.py",
    "example_time_delta_sensor_async": "example_time_delta_sensor_async.py",
}

# Airflow's CLI runs in the same process, since starting it once for each Dag would take a minute.
COMPARISON = """
    import json
    from datetime import datetime, timezone

    import pytest
    from airflow.cli.cli_parser import get_parser
    from airflow.models import TaskInstance
    from sqlalchemy import select

    from pytest_windtunnel.results import task_key

    @pytest.mark.parametrize("dag_id", {ids})
    def test_states(dag_id, dag_bag, run_dag, session):
        arguments = get_parser().parse_args(["dags", "test", dag_id, "2024-01-01"])
        arguments.func(arguments)
        theirs = {{task_key(ti.task_id, ti.map_index): ti.state for ti in session.scalars(select(TaskInstance))}}
        date = datetime(2024, 1, 2, tzinfo=timezone.utc)
        ours = run_dag(dag_bag.dags[dag_id], logical_date=date, run_triggerer=True)
        with open(dag_id + ".json", "w") as file:
            json.dump([ours.states, theirs], file)
"""


def example(name):
    packages = ("airflow", "airflow.providers.standard") if AIRFLOW >= (3, 0) else ("airflow",)
    paths = (Path(find_spec(package).origin).parent / "example_dags" / name for package in packages)
    return next(path for path in paths if path.exists())


def test_examples_end_as_under_airflow_dags_test(project):
    (project.path / "dags").mkdir()
    for name in EXAMPLES.values():
        shutil.copy(example(name), project.path / "dags")
    project.write({"test_states.py": COMPARISON.format(ids=list(EXAMPLES))})
    project.run("--dag-folder=dags", "test_states.py").expect(0)
    seen = set()
    for dag_id in EXAMPLES:
        ours, theirs = json.loads(project.read(f"{dag_id}.json"))
        assert ours == theirs
        seen |= set(ours.values())
    assert seen == {"success", "skipped"}
