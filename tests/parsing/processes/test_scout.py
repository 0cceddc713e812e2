"""The scout imports each file once more, and nobody can tell."""

import socket

import pytest

from pytest_windtunnel.parsing.processes.pool import usable_cores
from support import healthy

LIBRARY = "print(__name__, file=open('imports', 'a')); import time; time.sleep(0.1)"
# The import comes last, so that the scout learns of it only if it carries on past the others.
HELPER = """
    import logging, os, pathlib
    os.makedirs(f"made/{os.getpid()}")
    logging.getLogger("team").addHandler(logging.FileHandler("team.log"))
    pathlib.Path(f"made/{os.getpid()}.txt").write_text("")
    import ssl, zoneinfo
    zoneinfo.ZoneInfo("Asia/Tokyo"), ssl.create_default_context(), os.listdir(), open(__file__).read()
    import heavy
"""
CONFTEST = "import logging; logging.getLogger('ours').addHandler(logging.FileHandler('ours.log'))"
ACTS = {
    "writes": "print('once', file=open('written', 'a'))",
    "writes_by_descriptor": "import os; os.close(os.open('created', os.O_CREAT | os.O_EXCL))",
    "makes_a_pipe": "import os; os.mkfifo('pipe')",
    "removes": "import os; os.remove('victim')",
    "runs": "import subprocess; subprocess.run('echo once >> ran', shell=True)",
    "connects": "import os, socket; socket.create_connection(('127.0.0.1', int(os.environ['PORT']))).close()",
    "writes_natively": (
        "import ctypes, os; libc = ctypes.CDLL(None); open(__file__).close()\n"
        "libc.write(libc.open(b'native', os.O_WRONLY | os.O_APPEND), b'once\\n', 5)"
    ),
    "connects_natively": (
        "import _socket, os; _socket.socket().connect(('127.0.0.1', int(os.environ['PORT'])))"
    ),
    "uses_the_conftests_log": "import logging; logging.getLogger('ours').error('once')",
    "is_slow": "import time; began = time.monotonic()\nwhile time.monotonic() < began + 0.5: pass",
}


@pytest.fixture(scope="module")
def scouted(new_project):
    project = new_project().write({"site-packages/heavy.py": LIBRARY, "dags/helper.py": HELPER, "victim": ""})
    project.write({"native": "", "conftest.py": CONFTEST})
    project.write({f"dags/{name}.py": healthy(name, f"import helper\n{act}") for name, act in ACTS.items()})
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"PYTHONPATH": "site-packages", "PORT": str(server.getsockname()[1])}
        yield project, project.smoke("-k", "integrity", env=env), server


def test_it_learns_of_a_library_behind_a_helper_that_writes(scouted):
    project, _, _ = scouted
    assert project.read("imports").split() == ["heavy"] * 2


def test_each_file_acts_once(scouted):
    project, run, _ = scouted
    assert f"{len(ACTS)} Dags" in run.expect(0).output
    assert [project.read(name) for name in ("written", "ran", "native", "ours.log")] == ["once\n"] * 4
    assert len(list((project.path / "made").iterdir())) == 2 * len(ACTS)


def test_each_file_connects_once(scouted):
    _, _, server = scouted
    server.setblocking(False)
    for _ in ("connects", "connects_natively"):
        server.accept()[0].close()
    with pytest.raises(BlockingIOError):
        server.accept()


@pytest.mark.skipif(usable_cores() < 2, reason="the branch needs an idle core")
def test_a_slow_library_gets_its_branch_while_the_scout_still_loads_it(project):
    # The first process to get here waits for a second.
    meeting = """
        import os, time
        os.mkdir(f"loads/{os.getpid()}")
        time.sleep(0.2)
        import slow_part
        deadline = time.monotonic() + 25
        while len(os.listdir("loads")) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        print("met", file=open("meetings", "a"))
    """
    project.write({"site-packages/slow.py": meeting, "site-packages/slow_part.py": ""})
    (project.path / "loads").mkdir()
    project.write({f"dags/f{n}.py": healthy(f"f{n}", "import slow") for n in range(6)})
    project.smoke("-k", "integrity", env={"PYTHONPATH": "site-packages"}).expect(0)
    assert project.read("meetings").split() == ["met"] * 2


def test_a_file_that_ends_the_scout_costs_only_itself(project):
    project.write({f"dags/f{n}.py": healthy(f"f{n}", "import heavy") for n in range(6)})
    project.write(
        {"site-packages/heavy.py": LIBRARY, "dags/ends.py": healthy("the_largest", "import os; os._exit(3)")}
    )
    run = project.smoke("-k", "integrity", env={"PYTHONPATH": "site-packages"}).expect(1)
    assert run.failures["test_dag_bag_integrity"].startswith("dags/ends.py:2: ended the process")
    assert "6 Dags" in run.output
    assert project.read("imports").split() == ["heavy"] * 2
