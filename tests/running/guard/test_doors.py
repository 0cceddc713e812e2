"""The guard in whole runs of pytest, on a project that lies in the temporary folder."""

import pytest
from running.guard.guard_kit import only_on_linux

from support import source

pytestmark = only_on_linux

DAGS = """
    import os
    import shutil
    from pathlib import Path
    from airflow.configuration import conf
    from factory import make

    with DAG("listed"):
        task(task_id="work")(lambda: Path("out.txt").write_text(str(os.system("true"))))()

    with DAG("by_program"):
        BashOperator(task_id="work", bash_command="rm {{ dag.folder }}/data/a.csv")

    with DAG("by_setting"):
        task(task_id="work")(lambda: shutil.rmtree(Path(conf.get("core", "dags_folder"), "data")))()

    with DAG("by_exit"):
        task(task_id="work")(lambda: os._exit(0))()

    with DAG("by_fork"):
        task(task_id="work")(lambda: os.fork() and os.wait()[1])()

    made = make()
"""
FACTORY = """
    def make():
        with DAG("made") as made:
            BashOperator(task_id="work", bash_command="true")
        return made
"""
TESTS = """
    import contextlib, os, socket, threading, time
    import pytest
    from factory import make, task

    @pytest.mark.parametrize("dag_id", ["listed", "by_program", "by_setting", "by_exit", "by_fork"])
    def test_run(run_dag, dag_id):
        assert run_dag(dag_id)

    def test_one_task(run_task, dag_bag):
        run_task(dag_bag.dags["by_program"].get_task("work"))

    def test_imported(run_dag):
        import team
        run_dag(team.made)

    def test_own(run_dag):
        assert run_dag(make())

    def test_late(run_task):
        go = threading.Event()
        def later():
            go.wait()
            with contextlib.suppress(BaseException):
                socket.create_connection(server.getsockname())
        with socket.create_server(("127.0.0.2", 0)) as server:
            thread = threading.Thread(target=later)
            assert run_task(task(task_id="work")(lambda: thread.start())())
            go.set()
            thread.join()

    def test_last():
        with open("last.txt", "a") as file:
            file.write("once")
"""


@pytest.fixture(scope="module", params=[[], ["-n1"]], ids=["alone", "xdist"])
def ran(request, new_project):
    project = new_project()
    project.ini(
        airflow_dags_folder="../dags",
        airflow_allowed_programs=["git", "sh"],
        airflow_allowed_writes="*.txt",
        pythonpath=".",
    )
    project.write(
        {
            "../dags/team.py": source(DAGS),
            "../dags/data/a.csv": "id\n",
            "factory.py": source(FACTORY),
            "test_team.py": TESTS,
        }
    )
    environment = {"TMPDIR": str(project.path.parent), "PYTHONPATH": str(project.path)}
    return project, project.run(*request.param, env=environment).expect(1)


def test_the_ini_keys_allow_a_program_and_a_file(ran):
    project, run = ran
    assert run.outcomes["test_run[listed]"] == "passed", run
    assert project.read("out.txt") == "0"


def test_a_program_is_refused_at_the_line_of_its_task(ran):
    _, run = ran
    for test in ("test_run[by_program]", "test_one_task"):
        assert "dags/team.py:12: Task 'work' tried to start the program bash" in run.failures[test]


def test_a_factorys_dag_is_the_teams_only_if_a_dag_file_holds_it(ran):
    _, run = ran
    assert "tried to start the program bash" in run.failures["test_imported"]
    assert run.outcomes["test_own"] == "passed"


def test_a_dag_folder_outside_the_root_is_protected(ran):
    project, run = ran
    assert "dags/team.py:15: Task 'work' tried to delete" in run.failures["test_run[by_setting]"]
    assert project.read("../dags/data/a.csv") == "id\n"


def test_pytest_goes_on_once_after_an_exit_and_a_fork(ran):
    project, run = ran
    assert "ended its process with os._exit(0)" in run.failures["test_run[by_exit]"]
    assert run.outcomes["test_run[by_fork]"] == "passed"
    assert project.read("last.txt") == "once"


def test_a_thread_that_is_refused_after_its_task_fails_the_test(ran):
    _, run = ran
    assert run.outcomes["test_late"] == "failed"
    assert "left running in test_team.py::test_late, tried to reach 127.0.0.2" in run.failures["test_late"]


def test_a_time_limit_can_still_end_pytest_from_its_thread(project):
    pytest.importorskip("pytest_timeout")
    test = """
        import pytest, threading

        @pytest.mark.timeout(600, method="thread")
        def test_hangs(run_task):
            def hang():
                # The limit passes now.
                timer.finished.is_set = lambda: False
                timer.finished.set()
                threading.Event().wait()

            [timer] = [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]
            run_task(task(hang)())
    """
    run = project.write({"test_hang.py": source(test)}).run(plugins=["timeout"])
    assert "Timeout" in run.expect(1).output
    assert not run.outcomes
