from pytest_windtunnel.matchers import skipped, succeeded


def test_orders_are_summed(run_dag):
    result = run_dag("orders", stub={"extract": [{"amount": 3}, {"amount": 4}]})

    assert result == {
        "extract": succeeded(),
        "any_orders": succeeded(),
        "total": succeeded(7),
        "alert": skipped(),
    }


def test_every_task_retries(dag_corpus):
    assert all(task.retries for dag in dag_corpus.dags.values() for task in dag.tasks)
