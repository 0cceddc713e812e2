"""Every address here is of a server that the test has started. 127.0.0.2 stands for another machine."""

import _socket
import asyncio
import contextlib
import inspect
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from running.guard.guard_kit import Refused, connect, only_on_linux, was_reached
from running.kit import BaseOperator, Deferring, Scripted, boom, new_dag, step, task

from pytest_windtunnel.taskinstance import run_trigger

pytestmark = only_on_linux


def by_thread(address):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(connect, address).exception()


def by_datagram(address):
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendto(b"1", address)


def by_message(address):
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendmsg([b"1"], [], 0, address)


def by_requests(address):
    with pytest.importorskip("requests").Session() as session:
        session.trust_env = False
        session.get("http://{}:{}/".format(*address), timeout=1)


def by_postgres_driver(address):
    pytest.importorskip("psycopg2").connect(host=address[0], port=address[1], connect_timeout=1)


def by_grpc(address):
    with pytest.importorskip("grpc").insecure_channel("{}:{}".format(*address)) as channel:
        channel.unary_unary("/test/Call")(b"", timeout=1)


def by_asyncio(address):
    asyncio.run(asyncio.open_connection(*address))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "client",
    [connect, by_thread, by_datagram, by_message, by_requests, by_postgres_driver, by_grpc, by_asyncio],
)
def test_a_connection_is_stopped_and_fails_the_test_although_the_task_swallows_it(
    run_task, server, address, client
):
    def post():
        with contextlib.suppress(BaseException):
            client(address)

    with pytest.raises(
        Refused, match=rf"(test_hosts|guard_kit).py:\d+: Task 'post' tried to reach 127.0.0.2:{address[1]}"
    ):
        run_task(task(post)())
    assert not was_reached(server)


def test_a_name_is_not_looked_up(run_task, monkeypatch):
    looked_up = []
    monkeypatch.setattr(_socket, "getaddrinfo", lambda host, *args: looked_up.append(host) or [])
    with pytest.raises(Refused, match=r"hooks\.invalid:443"):
        run_task(task(task_id="post")(lambda: socket.create_connection(("hooks.invalid", 443)))())
    # Airflow looks up this machine's own name, once in a process.
    assert set(looked_up) <= {socket.gethostname()}


def test_the_line_is_the_one_that_connects_or_else_the_one_that_names_the_task(run_dag, address):
    library = {}
    exec(compile("def execute(self, context): client.connect(address)", socket.__file__, "exec"), library)
    with socket.socket() as client:
        library.update(client=client, address=address)
        with new_dag() as dag:
            type("Notify", (BaseOperator,), {"execute": library["execute"]})(task_id="notify")
            line = inspect.currentframe().f_lineno - 1
        with pytest.raises(Refused, match=f"hosts.py:{line}: Task 'notify'"):
            run_dag(dag)
    with pytest.raises(Refused, match=f"guard_kit.py:{connect.__code__.co_firstlineno + 2}: Task 'notify'"):
        run_dag(dag, stub={"notify": lambda context: connect(address)})


def test_callbacks_and_triggers_are_guarded(run_dag, server, address, monkeypatch):
    async def run(self):
        yield connect(address)

    monkeypatch.setattr(Scripted, "run", run)
    with new_dag("a") as task_callback:
        step("work", boom, on_failure_callback=lambda context: connect(address))
    with new_dag("b", on_success_callback=lambda context: connect(address)) as dag_callback:
        step("work")
    with new_dag("c") as trigger:
        Deferring(task_id="wait")
    for dag, subject in (
        (task_callback, "Task 'work'"),
        (dag_callback, "of Dag 'b'"),
        (trigger, "of task 'wait'"),
    ):
        with pytest.raises(Refused, match=f"{subject} tried to reach"):
            run_dag(dag, run_triggerer=True)
    with pytest.raises(Refused, match="Scripted tried to reach"):
        run_trigger(Scripted("event"))
    assert not was_reached(server)


def test_a_socket_that_an_unknown_driver_leaves_open_fails_the_test(run_task, address):
    with contextlib.ExitStack() as stack:

        def unheard():
            stack.enter_context(contextlib.closing(_socket.socket())).connect(address)

        with pytest.raises(Refused, match=r"tried to reach 127\.0\.0\.2"):
            run_task(task(unheard)())


def test_localhost_and_unix_sockets_are_open_and_so_is_all_to_the_test_itself(
    run_task, server, address, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as local, socket.create_server("s", family=socket.AF_UNIX):
        port = local.getsockname()[1]

        def reach():
            socket.create_connection(("localhost", port)).close()
            connect(("127.0.0.1", port))
            with socket.socket(socket.AF_UNIX) as client:
                client.connect("s")

        assert run_task(task(reach)())
        monkeypatch.setenv("HTTPS_PROXY", f"http://localhost:{port}")
        with pytest.raises(Refused, match=f"localhost:{port}"):
            run_task(task(reach)())
    connect(address)
    assert was_reached(server)


@pytest.mark.parametrize(
    ("globs", "is_allowed"),
    [
        (["127.0.0.2:{port}"], True),
        (["other:1", "127.0.0.?:*"], True),
        (["127.0.0.2"], True),
        ([], True),
        (["127.0.0.2:1"], False),
        (["127.0.0.3:*"], False),
    ],
)
def test_the_marker_takes_globs(run_task, server, address, request, globs, is_allowed):
    request.applymarker(pytest.mark.allow_network(*(glob.format(port=address[1]) for glob in globs)))
    with contextlib.nullcontext() if is_allowed else pytest.raises(Refused):
        run_task(task(task_id="post")(lambda: connect(address))())
    assert was_reached(server) == is_allowed


def test_a_local_proxy_is_known_by_its_port_under_any_name(run_task, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        port = proxy.getsockname()[1]
        monkeypatch.setenv("HTTPS_PROXY", f"http://localhost:{port}/")
        with pytest.raises(Refused, match=f"127.0.0.1:{port}"):
            run_task(task(task_id="post")(lambda: connect(("127.0.0.1", port)))())
