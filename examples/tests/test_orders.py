from unittest import mock

from pytest_windtunnel.matchers import skipped, succeeded


def test_orders_are_summed(dag_bag, run_dag):
    with mock.patch("orders.fetch_orders", return_value=[{"amount": 3}, {"amount": 4}]):
        result = run_dag(dag_bag.dags["orders"])

    assert result == {
        "extract": succeeded(),
        "any_orders": succeeded(),
        "total": succeeded(7),
        "alert": skipped(),
    }


def test_every_task_retries(dag_corpus):
    assert all(task.retries for dag in dag_corpus.dags.values() for task in dag.tasks)
