"""The catalog on Airflow's own example Dags, where every finding must be a true one."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_windtunnel.compat.version import AIRFLOW

pytestmark = pytest.mark.skipif(
    AIRFLOW != (3, 3), reason="the findings were read against Airflow 3.3's examples"
)
PACKAGE = Path(find_spec("airflow").origin).parent
# What `load_examples` registers, under the module names by which the Dags import it.
PLUGIN = """
    import importlib, pkgutil
    from airflow.example_dags import plugins

    for module in pkgutil.iter_modules(plugins.__path__):
        globals().update(
            (name, member)
            for name, member in vars(importlib.import_module(f"{plugins.__name__}.{module.name}")).items()
            if name.endswith("Plugin")
        )
"""


def blamed(project, folder):
    project.write({"plugins/examples.py": PLUGIN}).ini(airflow_plugins_folder="plugins")
    run = project.run("--airflow-smoke", f"--dag-folder={PACKAGE / folder}", "-v")
    assert int(re.search(r"Dag folder: \d+ files, (\d+) Dags", run.output)[1]) > 20
    return {item: set(re.findall(r"(?m)^\S*?(\w+)\.py:\d+:", text)) for item, text in run.failures.items()}


def test_airflows_examples(project):
    assert blamed(project, "example_dags") == {
        # It runs every minute, and reads a param that only `airflow tasks test` passes.
        "test_templates_render": {"example_passing_params_via_test_command"},
        # It gives a name to s3://output/1.txt, which other examples use without one.
        "test_cross_dag_references": {"example_outlet_event_extra"},
        # Its params default to date.today().
        "test_no_runtime_varying_dag_args": {"example_params_ui_tutorial"},
        "test_dag_version_is_stable": {"example_params_ui_tutorial"},
    }


def test_the_standard_providers_examples(project):
    found = blamed(project, "providers/standard/example_dags")
    # A newer provider ships an example that raises unless Airflow is newer too.
    assert found.pop("test_dag_bag_integrity", set()) <= {"example_asset_sensor"}
    assert found == {
        # Its time sensors wait for datetime.now() plus some seconds.
        "test_no_runtime_varying_dag_args": {"example_sensors"},
        # It waits for a task group that the parent Dag does not have.
        "test_cross_dag_references": {"example_external_task_marker_dag"},
    }
