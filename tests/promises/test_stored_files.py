"""What users stored with a release opens whole in every later one."""

import shutil
from pathlib import Path

import pytest

from pytest_windtunnel.compat.version import AIRFLOW

pytestmark = pytest.mark.skipif(AIRFLOW != (3, 3), reason="the snapshots are in the format of Airflow 3.3")


@pytest.fixture
def stored(project):
    shutil.copytree(Path(__file__).parents[1] / "stored_by_0_1_0", project.path, dirs_exist_ok=True)
    return project


def test_a_baseline_and_snapshots_of_0_1_0_give_green_unchanged(stored):
    run = stored.run().expect(0)
    assert "12 findings accepted by airflow-baseline.txt: 8 breaks, 4 habits" in run.output
    assert "no longer match" not in run.output


def test_accepting_rewrites_the_baseline_in_version_2_and_adds_nothing(stored):
    assert "(0 added, 0 pruned)" in stored.run("--airflow-smoke-accept").expect(0).output
    text = stored.read("airflow-baseline.txt")
    assert "version: 2\n" in text
    assert "[version 1]" not in text
    assert [line.partition(":")[0] for line in text.splitlines() if ": region  #" in line] == [
        "dags/common/__init__.py"
    ]
    assert "12 findings accepted" in stored.run().expect(0).output


def test_they_still_tell_a_new_fault_and_a_change_beside_a_masked_value(stored):
    changed = stored.read("dags/export.py").replace("--region {REGION}", "--region {REGION} --force")
    stored.write({"dags/export.py": changed.replace('Variable.get("api_token")', '"written-out"')})
    stored.write({"dags/leap.py": stored.read("dags/leap.py").replace('"load")', '"{{ params.nothing }}")')})
    failures = stored.run("-v").expect(1).failures
    assert "--region <Variable region> --force" in failures["test_dag_serialization_snapshot"]
    assert 'env.TOKEN "***" to "written-out"' in failures["test_dag_serialization_snapshot"]
    assert "'nothing'" in failures["test_templates_render"]


@pytest.fixture
def stored_by_0_2_0(project):
    shutil.copytree(Path(__file__).parents[1] / "stored_by_0_2_0", project.path, dirs_exist_ok=True)
    return project


def test_a_baseline_and_snapshots_of_0_2_0_give_green_unchanged(stored_by_0_2_0):
    assert "no longer match" not in stored_by_0_2_0.run().expect(0).output


def test_a_baseline_of_0_2_0_with_entries_of_most_checks_still_matches(stored_by_0_2_0):
    options = (
        "--dag-folder=more",
        "-oairflow_dag_snapshot_dir=",
        "-oairflow_smoke_baseline=more-baseline.txt",
    )
    assert "accepted by more-baseline.txt" in stored_by_0_2_0.run(*options).expect(0).output


def test_those_of_0_2_0_still_tell_a_new_fault_and_a_changed_task(stored_by_0_2_0):
    changed = stored_by_0_2_0.read("dags/leap.py").replace('"load")', '"{{ params.nothing }}", retries=9)')
    failures = stored_by_0_2_0.write({"dags/leap.py": changed}).run("-v").expect(1).failures
    assert "retries" in failures["test_dag_serialization_snapshot"]
    assert "'nothing'" in failures["test_templates_render"]
