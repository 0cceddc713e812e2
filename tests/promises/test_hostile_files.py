"""No Dag file can take the run down."""

import os
import signal
import time

import psutil
import pytest

from support import healthy

HOSTILE = {
    "loop": ("while True: pass", "timed out"),
    "c_call": ("import itertools; sum(itertools.repeat(0))", "timed out"),
    "regex": ("import re; re.match('(a+)+$', 'a' * 99 + 'b')", "timed out"),
    "deaf": (
        "import signal, time; signal.signal(signal.SIGALRM, signal.SIG_IGN); time.sleep(99)",
        "timed out",
    ),
    "sys_exit": ("import sys; sys.exit(0)", "SystemExit"),
    "os_exit": ("import os; os._exit(0)", "ended the process with exit status 0"),
    "segfault": ("import ctypes; ctypes.string_at(0)", "crashed the interpreter with SIGSEGV"),
    "prompt": ("input('Environment? ')", "EOFError"),
    "interrupt": ("raise KeyboardInterrupt", "KeyboardInterrupt"),
    "flood": ("import os; print('first', *['x' * 99] * 99_999, 'last', sep='\\n'); os._exit(3)", "ended the"),
}
HARMLESS = {
    "chatty": "print('x' * 20_000_000)",
    "thread": "import threading, time; threading.Thread(target=time.sleep, args=(99,)).start()",
    "forks": "import os; os.fork()",
    "closes_streams": "import sys; sys.stdout.close()",
    "changes_folder": "import os; os.chdir('/')",
    "daemon": """
        import subprocess
        open("daemon.pid", "w").write(str(subprocess.Popen(["sleep", "99"], start_new_session=True).pid))
    """,
    "fork_unsafe": """
        import os, signal, sys
        if "-c" not in sys.orig_argv:
            os.kill(os.getpid(), signal.SIGABRT)
    """,
}
SLEEPER = """
    import os, subprocess, time
    daemon = subprocess.Popen(["sleep", "99"], start_new_session=True)
    open("pids.tmp", "w").write(f"{os.getpid()} {os.getppid()} {daemon.pid}")
    os.rename("pids.tmp", "pids")
    time.sleep(99)
"""


@pytest.fixture(scope="module")
def hostile(new_project):
    project = new_project().ini(
        airflow_dag_parse_timeout=3,
        airflow_dag_bag_fanout=True,
        airflow_dag_bag_fanout_workers=4,
        airflow_dag_bag_fanout_min_files=1,
    )
    project.write({f"dags/{name}.py": healthy(name, code) for name, (code, _) in HOSTILE.items()})
    project.write({f"dags/ok_{name}.py": healthy(f"ok_{name}", code) for name, code in HARMLESS.items()})
    return project, project.smoke("-v", "-k", "integrity").expect(1)


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_file_is_a_finding_at_its_line(hostile, name):
    assert f"dags/{name}.py:2: {HOSTILE[name][1]}" in hostile[1].failures["test_dag_bag_integrity"]


def test_the_other_files_are_still_checked_and_not_blamed(hostile):
    assert "ok_" not in hostile[1].failures["test_dag_bag_integrity"]
    assert f"{len(HARMLESS)} Dags" in hostile[1].output


def test_a_flood_of_output_keeps_its_head_and_tail(hostile):
    failure = hostile[1].failures["test_dag_bag_integrity"]
    assert all(text in failure for text in ("first", "bytes left out", "last"))
    assert len(failure) < 20_000


def test_a_file_that_dies_only_when_forked_passes_without_a_word(hostile):
    assert "ok_fork_unsafe" not in hostile[1].output


def test_nothing_that_a_file_starts_outlives_the_run(hostile):
    assert not is_alive(hostile[0].read("daemon.pid"))


@pytest.mark.parametrize(("ending", "workers"), [(signal.SIGINT, 0), (signal.SIGINT, 2), (signal.SIGKILL, 0)])
def test_when_pytest_is_interrupted_or_killed_its_children_and_files_go_too(project, ending, workers):
    project.write({"dags/slow.py": healthy("slow", SLEEPER)}).ini(airflow_dag_parse_timeout=99)
    # A shell starts its background jobs deaf to SIGINT, and their children inherit that.
    listening = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with project.start(
        "--airflow-smoke", "--dag-folder=dags", f"-n{workers}", start_new_session=True, **listening
    ) as run:
        wait_until((project.path / "pids").exists)
        # A terminal sends Ctrl-C to the whole group; `kill` hits one process.
        (os.killpg if ending == signal.SIGINT else os.kill)(run.pid, ending)
        run.communicate(timeout=60)
    assert run.returncode != 0
    wait_until(lambda: not any(map(is_alive, project.read("pids").split())))
    wait_until(lambda: not list(project.temp.glob("windtunnel-*")))


def test_a_file_that_kills_its_fork_server_is_a_finding_and_the_rest_is_parsed_one_at_a_time(project):
    killer = "import os, signal, time; os.kill(os.getppid(), signal.SIGKILL); time.sleep(99)"
    # More files than the server forks children for at once, so that some are left when it dies.
    project.write({f"dags/f{n}.py": healthy(f"f{n}") for n in range(24)})
    project.write({"dags/killer.py": healthy("killer", killer)})
    run = project.smoke("-k", "integrity").expect(1)
    assert run.failures["test_dag_bag_integrity"].startswith("dags/killer.py: killed the process")
    assert "24 Dags" in run.output
    assert "one file at a time" in run.output


def test_local_settings_that_fail_are_one_error_with_their_line(project):
    project.write({"dags/a.py": healthy("a"), "config/airflow_local_settings.py": "\n\nx = 1\n1 / 0"})
    run = project.smoke().expect(1)
    (failure,) = (text for name, text in run.failures.items() if run.outcomes[name] == "failed")
    assert 'airflow_local_settings.py", line 2' in failure
    assert "ZeroDivisionError" in failure
    assert "site-packages" not in failure
