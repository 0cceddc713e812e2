"""Forty tests that each make and run a two-task Dag. They use nothing that the peer lacks."""

import pytest
from airflow.sdk import task


@pytest.mark.parametrize("number", range(1, 41))
def test_a_two_task_dag(dag_maker, number):
    with dag_maker():

        @task
        def produce():
            return number

        @task
        def double(value):
            return value * 2

        double(produce())

    result = dag_maker.run()

    assert result.success
    assert result.xcoms == {"produce": number, "double": number * 2}
