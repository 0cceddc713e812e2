"""What users stored with a release opens whole in every later one."""

import shutil
from pathlib import Path

import pytest

from pytest_windtunnel.compat.version import AIRFLOW

pytestmark = pytest.mark.skipif(AIRFLOW != (3, 3), reason="the snapshots are in the format of Airflow 3.3")


@pytest.fixture
def stored(project):
    shutil.copytree(Path(__file__).with_name("stored_by_0_1_0"), project.path, dirs_exist_ok=True)
    return project


def test_a_baseline_and_snapshots_of_0_1_0_give_green_unchanged(stored):
    run = stored.run().expect(0)
    assert "13 findings accepted" in run.output
    assert "no longer match" not in run.output


def test_they_still_tell_a_new_fault_and_a_change_beside_a_masked_value(stored):
    changed = stored.read("dags/export.py").replace("--region {REGION}", "--region {REGION} --force")
    stored.write({"dags/export.py": changed.replace('Variable.get("api_token")', '"written-out"')})
    stored.write({"dags/leap.py": stored.read("dags/leap.py").replace('"load")', '"{{ params.nothing }}")')})
    failures = stored.run("-v").expect(1).failures
    assert "--region <Variable region> --force" in failures["test_dag_serialization_snapshot"]
    assert 'env.TOKEN "***" to "written-out"' in failures["test_dag_serialization_snapshot"]
    assert "'nothing'" in failures["test_templates_render"]
