import socket

import pytest


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.2", 0)) as listening:
        listening.setblocking(False)
        yield listening


@pytest.fixture
def address(server):
    return server.getsockname()


@pytest.fixture
def dag_file(airflow_dags_folder):
    return airflow_dags_folder / "teams.py"


@pytest.fixture
def checkout(tmp_path, pytestconfig, monkeypatch):
    """A project's root that a failing test may spoil. It is the working directory, and holds data/a.csv."""
    root = tmp_path / "check[out]"
    (root / "data").mkdir(parents=True)
    (root / "empty").mkdir()
    (root / "data" / "a.csv").write_text("id\n")
    monkeypatch.setattr(pytestconfig, "_rootpath", root)
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def contents(checkout):
    """Call it to get all that can change about the checkout's files."""

    def read():
        found = {}
        for path in checkout.rglob("*"):
            status = path.lstat()
            found[path] = (status.st_mode, status.st_mtime_ns, status.st_size, status.st_nlink)
        return found

    return read
