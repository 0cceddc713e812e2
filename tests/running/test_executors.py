import os
import socket
import subprocess
import time
from datetime import timedelta

import psutil
import pytest
from running.kit import MAILS_FAILURES, boom, new_dag, step, task, variable_or

from pytest_windtunnel.errors import TaskExitError
from pytest_windtunnel.matchers import failed, succeeded
from support import source


def test_each_task_has_a_process_of_its_own_and_the_result_is_whole(run_dag, airflow_variables):
    airflow_variables({"region": "eu"})
    with new_dag() as dag:
        read = step("read", lambda: [os.getpid(), variable_or("region", None)])
        task(task_id="again")(lambda earlier, day: [os.getpid(), *earlier])(read, "{{ ds }}")
        step("load", boom, retries=1, retry_delay=timedelta(hours=1), email="oncall@example.com")
        step("exit", lambda: os._exit(0))
    children = psutil.Process().children(recursive=True)

    result = run_dag(dag, executor="LocalExecutor")

    assert result == {
        "read": succeeded(),
        "again": succeeded(),
        "load": failed(ValueError, match="boom"),
        "exit": failed(TaskExitError),
    }
    second, first, region = result["again"].xcom
    assert len({os.getpid(), first, second}) == 3
    assert region == "eu"
    assert result["again"].rendered["op_args"][1] == f"{result.dag_run.logical_date:%Y-%m-%d}"
    assert "in boom" in str(result["load"].error.__cause__)
    assert (result["load"].tries, len(result.emails)) == (2, 2 * MAILS_FAILURES)
    assert psutil.Process().children(recursive=True) == children


def test_the_guard_holds_in_the_worker(run_dag):
    def reach_out():
        try:
            socket.create_connection(("127.0.0.2", 9))
        except Exception:
            return "swallowed"

    with new_dag() as dag:
        step("call", reach_out)

    with pytest.raises(pytest.fail.Exception, match=r"Task 'call' tried to reach 127\.0\.0\.2:9"):
        run_dag(dag, executor="LocalExecutor")


def test_a_program_that_a_task_leaves_running_is_ended(run_dag):
    def leave():
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.Popen(["sleep", "600"], start_new_session=True, **quiet).pid

    with new_dag() as dag:
        step("leave", leave)

    pid = run_dag(dag, executor="LocalExecutor")["leave"].xcom

    for _ in range(100):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.1)
    pytest.fail("The program is still running.")


@pytest.mark.parametrize("arguments", [{"stub": {"load": None}}, {"only": []}])
def test_stubs_are_refused(run_dag, arguments):
    with new_dag() as dag:
        step("load")

    with pytest.raises(ValueError, match="neither stub nor only"):
        run_dag(dag, executor="LocalExecutor", **arguments)


DAGS = """
    import os, time

    IMPORTED_IN = os.getpid()

    with DAG("parsed", schedule=None):
        @task
        def show():
            print("The token is", Variable.get("api_token"))
            return IMPORTED_IN

        show()

    with DAG("slow", schedule=None):
        task(task_id="wait")(lambda: time.sleep(600))()
"""
TESTS = """
    import os, psutil, pytest
    from pytest_windtunnel.errors import DagRunDriveError

    def test_parsed(run_dag):
        assert run_dag("parsed", executor="LocalExecutor")["show"].xcom not in (None, os.getpid())

    def test_slow(run_dag):
        with pytest.raises(DagRunDriveError, match="'wait' was still running after 2 s.*airflow_executor_timeout"):
            run_dag("slow", executor="LocalExecutor")
        assert not [child for child in psutil.Process().children(recursive=True) if "airflow" in child.name()]
"""


@pytest.fixture(scope="module")
def team(new_project):
    files = {
        "dags/team/both.py": source(DAGS),
        "test_team.py": TESTS,
        "variables.json": '{"api_token": "s3cr3t-t0k3n"}',
    }
    return (
        new_project().write(files).ini(airflow_dags_folder="dags", airflow_variables_files="variables.json")
    )


def test_a_worker_imports_the_dags_file_itself_and_its_secrets_are_masked(team):
    run = team.run("-rA", "-k", "parsed").expect(0)
    assert "s3cr3t-t0k3n" not in run.output


def test_a_worker_is_killed_at_the_timeout(team):
    team.run("-k", "slow", "--airflow-executor-timeout=2").expect(0)
