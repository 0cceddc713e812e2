"""A fault here ends pytest, so `test_doors` also reads the status of a whole run."""

import os
import signal
import sys
import threading

import pytest
from running.guard.guard_kit import swallowing, task_doing, with_threads_and_forks
from running.kit import Deferring, Scripted, new_dag, step

from pytest_windtunnel.errors import CallbackErrorWarning, TaskExitError

pytestmark = with_threads_and_forks


def from_a_watchdog():
    threading.Thread(target=os._exit, args=(3,)).start()
    threading.Event().wait()


ENDINGS = {
    "exit": (lambda: os._exit(1), r"with os._exit(1)"),
    "swallowed": (swallowing(lambda: os._exit(2)), "with os._exit(2)"),
    "thread": (from_a_watchdog, "with os._exit(3)"),
    "abort": (lambda: os.abort(), "with os.abort()"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "with signal 9"),
    "raise": (lambda: signal.raise_signal(signal.SIGUSR2), f"with signal {signal.SIGUSR2:d}"),
    "exec": (lambda: os.execlp("sh", "sh", "-c", "exit 4"), "sh, which exited with status 4"),
}


@pytest.mark.parametrize("way", ENDINGS)
def test_ending_the_process_fails_the_attempt(run_task, way):
    end, how = ENDINGS[way]
    result = run_task(task_doing(end))
    assert result.state == "failed"
    assert isinstance(result.error, TaskExitError)
    assert how in str(result.error)


def test_the_task_is_tried_again_and_the_run_goes_on(run_dag):
    with new_dag() as dag:
        step("work", lambda: os._exit(1), retries=1) >> step("tidy", trigger_rule="all_done")
    result = run_dag(dag)
    assert (result["work"].state, result["work"].tries) == ("failed", 2)
    assert result["tidy"].state == "success"


def test_a_callback_or_a_trigger_ends_only_itself(run_dag, monkeypatch):
    async def run(self):
        yield os._exit(1)

    monkeypatch.setattr(Scripted, "run", run)
    with new_dag(on_failure_callback=lambda context: os._exit(1)) as dag:
        step("work", on_success_callback=lambda context: os._exit(1))
        Deferring(task_id="wait")
    with pytest.warns(CallbackErrorWarning):
        result = run_dag(dag, run_triggerer=True)
    assert (result["work"].state, result["wait"].state) == ("success", "failed")
    assert [type(error) for error in result.callback_errors] == [TaskExitError] * 2


@pytest.mark.parametrize(
    ("in_child", "status"),
    [
        (lambda: "the child's", 0),
        (lambda: 1 / 0, 1),
        (lambda: sys.exit(5), 5),
        (lambda: os._exit(6), 6),
        (lambda: os.execlp("sh", "sh", "-c", "exit 7"), 7),
    ],
)
def test_a_forked_child_ends_with_the_tasks_code(run_dag, in_child, status):
    def fork():
        pid = os.fork()
        if pid == 0:
            return in_child()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    with new_dag() as dag:
        step("work", fork)
    assert run_dag(dag).xcoms == {"work": status}


def test_a_signal_that_the_task_handles_reaches_it(run_task):
    heard = []

    def work():
        signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
        os.kill(os.getpid(), 0)
        os.kill(os.getpid(), signal.SIGTERM)

    assert run_task(task_doing(work))
    assert heard == [signal.SIGTERM]
