"""Most of this check is tested with the whole catalog, in `test_catalog.py`, and with the parsing processes."""

import pytest

from pytest_windtunnel.compat.version import AIRFLOW
from support import source


@pytest.mark.skipif(AIRFLOW >= (3, 0), reason="only Airflow 2 has SubDags")
def test_a_subdag_is_not_its_own_duplicate(project):
    dags = """
        from airflow.operators.subdag import SubDagOperator
        child = DAG("parent.child", schedule=None)
        with DAG("parent", schedule=None):
            SubDagOperator(task_id="child", subdag=child)
    """
    assert "2 Dags" in project.write({"dags/a.py": source(dags)}).smoke().expect(0).output
