import asyncio
import decimal
import logging
import os
import signal
import socket
import sys
import time
import warnings

from running.kit import new_dag, step


def settings():
    mask = os.umask(0)
    os.umask(mask)
    logger = logging.getLogger("the_teams_logger")
    return [
        time.strftime("%z", time.localtime(0)),
        mask,
        socket.getdefaulttimeout(),
        decimal.getcontext().prec,
        sys.getrecursionlimit(),
        repr(signal.getsignal(signal.SIGUSR1)),
        [entry[0] for entry in warnings.filters if entry[2] is BytesWarning],
        [logging.root.manager.disable, logging.root.level, len(logging.root.handlers)],
        [logger.level, len(logger.handlers)],
    ]


def change():
    os.environ["TZ"] = "XXX-9"
    time.tzset()
    os.umask(0o77)
    socket.setdefaulttimeout(3)
    decimal.getcontext().prec = 3
    sys.setrecursionlimit(5000)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    warnings.simplefilter("error", BytesWarning)
    logging.root.addHandler(logging.NullHandler())
    logging.getLogger("the_teams_logger").addHandler(logging.NullHandler())
    logging.getLogger("the_teams_logger").setLevel(logging.ERROR)
    logging.disable(logging.CRITICAL)


def test_the_settings_of_the_process_reach_neither_the_next_task_nor_the_test(run_dag):
    with new_dag() as dag:
        step("before", settings) >> step("change", change) >> step("after", settings)
    run_dag(dag, only=["before"])
    own = settings()

    result = run_dag(dag)

    assert result
    assert result["after"].xcom == result["before"].xcom
    assert settings() == own


def test_each_task_starts_with_no_event_loop(run_dag):
    def use_loop():
        if sys.version_info >= (3, 12):
            asyncio.set_event_loop(asyncio.new_event_loop())
        return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, "done"))

    with new_dag() as dag:
        (
            step("run", lambda: asyncio.run(asyncio.sleep(0)))
            >> step("first", use_loop)
            >> step("second", use_loop)
        )

    assert run_dag(dag).xcoms == {"first": "done", "second": "done"}
