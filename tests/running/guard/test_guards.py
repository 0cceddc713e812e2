"""Threads and forked children act under the guard of the task that started them."""

import _thread
import gc
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from unittest import mock

import pytest
from running.guard.guard_kit import (
    Refused,
    connect,
    only_on_linux,
    swallowing,
    task_doing,
    was_reached,
    with_threads_and_forks,
)

from pytest_windtunnel.running.guard.guards import take_late_refusals

pytestmark = [only_on_linux, with_threads_and_forks]
forking = multiprocessing.get_context("fork")


def in_a_pool(address):
    with forking.Pool(2) as pool:
        pool.map(connect, [address] * 4)


def in_a_pools_initializer(address):
    with forking.Pool(1, connect, (address,)) as pool:
        pool.map(abs, [1])


def in_an_executor(address):
    with ProcessPoolExecutor(1, forking) as pool:
        pool.submit(connect, address).exception()


def in_a_child_that_swallows_it(address):
    child = forking.Process(target=swallowing(connect), args=(address,))
    child.start()
    child.join()


def in_a_child_that_is_waited_for(address):
    results = forking.SimpleQueue()
    forking.Process(target=lambda: results.put(connect(address))).start()
    results.get()


def in_a_pool_of_threads(address):
    with ThreadPool(1) as pool:
        pool.map(connect, [address])


@pytest.mark.parametrize(
    "work",
    [
        in_a_pool,
        in_a_pools_initializer,
        in_an_executor,
        in_a_child_that_swallows_it,
        in_a_child_that_is_waited_for,
        in_a_pool_of_threads,
    ],
)
def test_a_worker_that_is_stopped_fails_the_test_and_hangs_nothing(run_task, server, address, work):
    with pytest.raises(Refused, match=r"guard_kit.py:\d+: Task 'work' tried to reach 127.0.0.2"):
        run_task(task_doing(work, address))
    assert not was_reached(server)


@pytest.mark.allow_network("127.0.0.2")
def test_a_forked_worker_has_the_tests_allowances(run_task, server, address):
    assert run_task(task_doing(in_a_pool, address))
    assert was_reached(server)


@pytest.mark.parametrize("way", ["thread", "bare thread", "earlier pool", "thread of a thread"])
def test_a_thread_that_outlives_its_task_is_still_stopped(run_task, server, address, way):
    go, done = threading.Event(), threading.Event()

    def later():
        go.wait()
        swallowing(connect)(address)
        done.set()

    def start_later():
        go.wait()
        threading.Thread(target=later).start()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        ways = {
            "thread": threading.Thread(target=later).start,
            "bare thread": lambda: _thread.start_new_thread(later, ()),
            "earlier pool": lambda: pool.submit(later),
            "thread of a thread": threading.Thread(target=start_later).start,
        }
        result = run_task(task_doing(ways[way]))
        go.set()
        done.wait()
    assert result
    assert not was_reached(server)
    [refusal] = take_late_refusals()
    assert "Task 'work', in a thread that it left running in" in refusal


def test_a_forked_worker_can_be_terminated(run_task):
    def work():
        child = forking.Process(target=threading.Event().wait)
        child.start()
        child.terminate()
        child.join()

    assert run_task(task_doing(work))


def test_a_forked_worker_leaves_the_garbage_of_earlier_tests_alone(run_task, tmp_path):
    class Client:
        """Such as a channel of grpc.aio, whose finalizer waits for ever for a thread that a fork does not have."""

        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    def collect():
        assert gc.isenabled()
        gc.collect()

    def work():
        client = Client()
        client.cycle = client
        del client
        child = forking.Process(target=collect)
        child.start()
        child.join()
        assert child.exitcode == 0
        collect()

    assert run_task(task_doing(work))
    assert os.listdir(tmp_path) == [str(os.getpid())]


def test_a_pool_that_a_task_has_used_is_free_for_the_test(run_task, server, address):
    with ThreadPoolExecutor(1) as pool:
        assert run_task(task_doing(lambda: pool.submit(int).result()))
        pool.submit(connect, address).result()
    assert was_reached(server)


def test_a_mock_of_the_process_id_is_no_fork(run_task):
    with mock.patch("os.getpid", side_effect=lambda real=os.getpid: real()) as getpid:
        assert run_task(task_doing(lambda: setattr(getpid, "side_effect", os.getppid)))
