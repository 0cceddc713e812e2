from pytest_windtunnel.compat.version import AIRFLOW
from support import IMPORTS


def test_the_database_appears_on_the_first_connection_and_not_before(project):
    project.write(
        {
            "test_plain.py": f"""
                {IMPORTS}
                import os
                from airflow.models import DagRun
                from airflow.utils.session import create_session

                def exists():
                    return os.path.exists(os.environ["AIRFLOW_HOME"] + "/airflow.db")

                def test_a_task_alone(run_task):
                    assert not exists()
                    assert run_task(task(task_id="t")(lambda: Variable.get("absent", 1))()).xcom == 1
                    assert exists() == {AIRFLOW < (3, 0)}

                def test_with_no_fixture():
                    with create_session() as session:
                        assert session.query(DagRun).count() == 0
                    assert exists()
            """
        }
    )
    assert set(project.run().expect(0).outcomes.values()) == {"passed"}


def test_dag_test_works_with_no_fixture(project):
    project.write(
        {
            "dags/plain.py": f"""
                {IMPORTS}
                with DAG("plain", schedule=None) as plain:
                    task(task_id="t")(lambda: 1)()
            """,
            "test_plain.py": """
                def test_it():
                    import airflow
                    from plain import plain
                    assert plain.test().state == "success"
            """,
        }
    )
    assert project.run("--dag-folder=dags").expect(0).outcomes == {"test_it": "passed"}
