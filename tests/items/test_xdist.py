import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from support import healthy

COUNTED = "print('parsed', file=open('parses', 'a'))"
NOTE_WORKERS = """
    import os

    def pytest_runtest_call(item):
        groups = [mark.args[0] for mark in item.iter_markers("xdist_group")]
        print(item.name, os.environ["PYTEST_XDIST_WORKER"], *groups, file=open("workers", "a"))
"""
USERS = """
    import pytest

    @pytest.mark.parametrize("number", range(4))
    def test_corpus(dag_corpus, number):
        print(dag_corpus.producer_pid, dag_corpus.producer_worker, file=open("producers", "a"))

    @pytest.mark.xdist_group("mine")
    def test_grouped(dag_corpus): ...
"""


def placement(project):
    return {line.split()[0]: line.split()[1:] for line in project.read("workers").splitlines()}


@pytest.fixture
def project(project):
    return project.write({"dags/a.py": healthy("a", COUNTED), "conftest.py": NOTE_WORKERS})


@pytest.mark.parametrize("mode", ["load", "loadscope", "loadfile", "worksteal", "each"])
def test_the_folder_is_parsed_once_in_every_mode(project, mode):
    run = project.write({"test_users.py": USERS}).smoke("-n2", f"--dist={mode}").expect(0)
    assert project.read("parses") == "parsed\n"
    (producer,) = set(project.read("producers").splitlines())
    assert re.fullmatch(r"\d+ gw\d", producer)
    assert ("SmokeColocationWarning" in run.output) == (mode != "each")
    assert "Dag folder: 1 file, 1 Dag, 1 task" in run.output
    assert not list(project.temp.glob("windtunnel-*"))


def test_loadgroup_keeps_the_catalog_with_corpus_users_and_leaves_their_own_group_alone(project):
    run = project.write({"test_users.py": USERS}).smoke("-n2", "--dist=loadgroup").expect(0)
    places = placement(project)
    assert places.pop("test_grouped")[1:] == ["mine"]
    (place,) = set(map(tuple, places.values()))
    assert place[1:] == ("pytest-windtunnel::dag-corpus",)
    assert "SmokeColocationWarning" not in run.output


def test_loadgroup_otherwise_pairs_the_catalog_with_one_bag_user_or_with_itself(project):
    project.write(
        {"test_users.py": USERS + "\n    def test_bag(dag_bag): ...\n    def test_bag_too(dag_bag): ..."}
    )
    project.smoke("-n2", "--dist=loadgroup", "-k", "smoke or test_bag").expect(0)
    places = placement(project)
    assert (
        places["test_bag"]
        == places["test_dag_bag_integrity"]
        == [places["test_bag"][0], "pytest-windtunnel::dag-bag"]
    )
    assert places["test_bag_too"][1:] == []
    project.smoke("-n2", "--dist=loadgroup", "-m", "smoke").expect(0)
    assert placement(project)["test_schedule_sanity"][1:] == ["pytest-windtunnel::smoke-catalog-fallback"]


def test_when_the_producer_is_killed_another_worker_builds(project):
    killer = """
        import os, signal, time
        if not os.path.exists("killed"):
            open("killed", "w")
            os.kill(int(os.environ["WORKER_PID"]), signal.SIGKILL)
            time.sleep(99)
    """
    project.write(
        {
            "dags/a.py": healthy("a", killer),
            "conftest.py": "import os\nos.environ['WORKER_PID'] = str(os.getpid())",
        }
    )
    run = project.smoke("-n2").expect(1)
    assert "crashed" in run.output
    assert len(run.failures) == 1
    assert "Dag folder: 1 file, 1 Dag" in run.output
    assert not list(project.temp.glob("windtunnel-*"))


def test_node_ids_work_with_deselect_and_last_failed_under_loadgroup(project):
    project.write({"dags/b.py": healthy("b", "1 / 0")})
    flags = ("-n2", "--dist=loadgroup", "--collect-dag-folder=dags")
    run = project.smoke(*flags, "--deselect", "::smoke::test_schedule_sanity").expect(1)
    assert not any("schedule" in name for name in run.outcomes)
    names = {name.partition("@")[0] for name in project.smoke(*flags, "--lf").outcomes}
    assert names == {"test_dag_bag_integrity", "dags.b::dag-import"}


def test_a_file_name_that_is_not_utf_8_or_holds_a_newline_is_only_a_finding(project):
    project.write({f"dags/{name}.py": healthy("odd", "1 / 0") for name in ("caf\udce9", "two\nlines")})
    run = project.write({"conftest.py": ""}).smoke("-n1", "--collect-dag-folder=dags").expect(1)
    assert list(run.outcomes.values()).count("failed") == 3
    assert "dags/two\\nlines.py:2: ZeroDivisionError" in run.output


def test_the_plugin_works_without_xdist(project):
    project.write({"conftest.py": ""}).smoke("-pno:xdist", "--collect-dag-folder=dags").expect(0)


def test_socket_workers_that_cannot_see_the_run_root_make_their_own_sandbox(project):
    # As on another machine: the directory that the controller names is not there.
    hide = """
    def pytest_configure_node(node):
        node.workerinput["windtunnel"]["root"] = "/nowhere"

    pytest_configure_node = __import__("pytest").hookimpl(trylast=True)(pytest_configure_node)
    """
    home = "import os; print(os.environ['AIRFLOW_HOME'], file=open('homes', 'a'))"
    project.write({f"dags/{name}.py": healthy(name, home) for name in "abcdef"}).write(
        {"conftest.py": NOTE_WORKERS + hide}
    )
    with ExitStack() as servers:
        flags = []
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
            server = subprocess.Popen(
                command, cwd=project.path, env=project.environment(), stdout=subprocess.PIPE
            )
            servers.enter_context(server)
            servers.callback(server.kill)
            next(line for line in server.stdout if b"Entering Accept loop" in line)
            flags += ["--tx", f"socket={address}//chdir={project.path}"]
        run = project.smoke("--dist=load", "--collect-dag-folder=dags", "-k", "import or integrity", *flags)
    assert list(run.expect(0).outcomes.values()) == ["passed"] * 7
    assert {line.split()[1] for line in project.read("workers").splitlines() if "dag-import" in line} == {
        "gw0",
        "gw1",
    }
    assert len(set(project.read("homes").split())) == 2
