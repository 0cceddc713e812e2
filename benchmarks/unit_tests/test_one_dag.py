"""One test that makes and runs a two-task Dag. It uses nothing that the peer lacks."""

from airflow.sdk import task


def test_a_two_task_dag(dag_maker):
    with dag_maker():

        @task
        def produce():
            return 21

        @task
        def double(value):
            return value * 2

        double(produce())

    result = dag_maker.run()

    assert result.success
    assert result.xcoms == {"produce": 21, "double": 42}
