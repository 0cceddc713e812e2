import logging

import pytest
from running.kit import BaseHook, BaseOperator


class Talking(BaseOperator):
    def execute(self, context):
        self.log.info("loaded %s rows", 3)
        self.log.debug("a detail")
        logging.getLogger("team.orders").warning("%d were late", 1)


class Careless(BaseOperator):
    def execute(self, context):
        self.log.info("logging in with %s", BaseHook.get_connection("db").password)


@pytest.fixture(params=["dag_maker", "run_task"])
def run(request, dag_maker, run_task):
    def run(kind):
        with dag_maker():
            operator = kind(task_id="work")
        return dag_maker.run() if request.param == "dag_maker" else run_task(operator)

    return run


def test_a_tasks_logs_are_in_both_captures_once(run, caplog, cap_structlog):
    run(Talking)
    for text in ("loaded 3 rows", "1 were late"):
        assert caplog.messages.count(text) == cap_structlog.text.splitlines().count(text) == 1
    assert ("team.orders", logging.WARNING, "1 were late") in caplog.record_tuples
    assert {"event": "loaded 3 rows", "log_level": "info"} in cap_structlog
    assert {"event": "loaded 3 rows", "log_level": "error"} not in cap_structlog
    assert "loaded" not in cap_structlog
    assert "a detail" not in caplog.messages


def test_caplog_can_lower_a_tasks_level(run, caplog):
    caplog.set_level(logging.DEBUG, logger="airflow.task")
    run(Talking)
    assert "a detail" in caplog.messages


def test_a_password_is_masked_in_every_capture(run, airflow_connections, caplog, cap_structlog, capfd):
    airflow_connections({"db": {"password": "hunter2-hunter2"}})
    run(Careless)
    assert "logging in with ***" in caplog.text
    assert "hunter2" not in caplog.text + repr(cap_structlog.entries) + "".join(capfd.readouterr())
