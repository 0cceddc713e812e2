import random
import socket
from importlib.util import find_spec

import pytest
from checks.spellings import Spelling, Verdicts, each, fine

from pytest_windtunnel.parsing.spies.network_spies import driver_address

ITEM = "test_no_top_level_network"
EMPTY = "EmptyOperator(task_id='t')"
PORT = "import os, socket; PORT = int(os.environ['PORT'])\n"
LOOPBACK = "connects to 127.0.0.1 on every parse"
HOOK = {
    "dags/shared/client.py": """
        import http.client

        def ping(port):
            http.client.HTTPConnection("localhost", port).connect()
    """
}
CONNECTING = {
    "through_a_helper": Spelling(
        None,
        EMPTY,
        before=PORT + "from shared.client import ping; ping(PORT)",
    ),
    "in_a_constructor": Spelling(
        LOOPBACK,
        "Eager(task_id='t')",
        before=PORT
        + "class Eager(EmptyOperator):\n    def __init__(self, **kwargs):\n        super().__init__(**kwargs)\n"
        "        socket.socket().connect_ex(('127.0.0.1', PORT))",
    ),
    "in_a_thread": Spelling(
        LOOPBACK,
        "ThreadPoolExecutor().submit(socket.create_connection, ('127.0.0.1', PORT)).result()",
        before=PORT + "from concurrent.futures import ThreadPoolExecutor",
    ),
    "with_asyncio": Spelling(
        LOOPBACK,
        EMPTY,
        before=PORT + "import asyncio; asyncio.run(asyncio.open_connection('127.0.0.1', PORT))",
    ),
    "from_c_and_left_open": Spelling(
        LOOPBACK,
        EMPTY,
        before=PORT + "import _socket; kept = _socket.socket(); kept.connect(('127.0.0.1', PORT))",
    ),
    "with_a_postgres_pool": Spelling(
        LOOPBACK,
        """
        with contextlib.suppress(psycopg2.Error):
            psycopg2.pool.SimpleConnectionPool(1, 2, host='127.0.0.1', port=closed, password='hunter2-secret')
        """,
        before=PORT
        + "import contextlib, psycopg2.pool; idle = socket.socket(); idle.bind(('127.0.0.1', 0))\n"
        "closed = idle.getsockname()[1]",
        applies=bool(find_spec("psycopg2")),
    ),
    "to_a_url_that_nobody_seeded": Spelling(
        "connects to a host from a Variable or Connection",
        "url = Variable.get('url')\nwith contextlib.suppress(ValueError): urllib.request.urlopen(url)",
        before="import contextlib, urllib.request",
    ),
    "to_a_host_in_a_variable": Spelling(
        "connects to a host from a Variable or Connection",
        EMPTY,
        before=PORT + "socket.create_connection((Variable.get('host'), PORT))",
    ),
}
CONNECTING |= {
    # The template imports a library ahead once several files have asked for it.
    f"with_another_postgres_pool_{number}": CONNECTING["with_a_postgres_pool"]
    for number in range(5)
}
QUIET = {
    "only_in_a_task": fine(
        "task(lambda: socket.create_connection(('127.0.0.1', PORT)), task_id='t')()", before=PORT
    ),
    "own_name": fine(EMPTY, before=PORT + "socket.gethostname(); socket.getaddrinfo('localhost', 80)"),
    "own_address": fine(
        EMPTY, before=PORT + "socket.socket(type=socket.SOCK_DGRAM).connect(('127.0.0.1', PORT))"
    ),
    "a_pair_of_sockets": fine(EMPTY, before=PORT + "import asyncio; loop = asyncio.new_event_loop()"),
}


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener:
        yield listener


@pytest.fixture(scope="module")
def verdicts(new_project, server):
    env = {"PORT": str(server.getsockname()[1]), "AIRFLOW_VAR_HOST": "127.1"}
    return Verdicts(new_project(), ITEM, CONNECTING, QUIET, files=HOOK, env=env)


@each({name: spelling for name, spelling in CONNECTING.items() if spelling.says})
def test_a_connection_at_import_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(QUIET)
def test_a_socket_that_reaches_no_one_at_import_passes(verdicts, name):
    verdicts.assert_silent(name)


def test_one_in_a_helper_has_its_line_the_address_and_the_dag_files_line(verdicts, server):
    assert [line.strip() for line in verdicts.failed("shared/client").splitlines()[:3]] == [
        "dags/shared/client.py:4: the import connects to localhost on every parse (reached from 1 Dag file)",
        f"address: localhost:{server.getsockname()[1]}",
        "From dags/through_a_helper.py:3",
    ]


def test_the_connection_goes_ahead(verdicts, server):
    server.settimeout(1)
    with server.accept()[0] as peer:
        assert peer.getpeername()[0] == "127.0.0.1"


def test_no_part_of_a_password_is_taken_for_the_address():
    dice = random.Random(7)
    for _ in range(500):
        password = "".join(dice.choices(["@", "/", ":", "x", "9", "?", "host=h", " ", "port=1"], k=6))
        texts = (
            f"postgresql://me:{password}@db:5432/main",
            f"password='{password}' host=db port=5432",
            f"PWD={{{password}}};Server=db;Port=5432",
        )
        assert {driver_address(text, {}) for text in texts} == {("db", "5432")}, password
