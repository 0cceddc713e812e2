import os
import pty
import re
import subprocess

import pytest

from support import healthy

INTEGRITY = "::smoke::test_dag_bag_integrity"


@pytest.fixture
def project(project):
    return project.write({"dags/a.py": healthy("a"), "tests/test_own.py": "def test_own(): pass"})


def test_a_long_parse_shows_progress_on_a_terminal(project):
    # Three rounds even on four cores.
    project.write(
        {f"dags/slow_{n}.py": healthy(f"slow_{n}", "import time; time.sleep(0.7)") for n in range(10)}
    )
    ours, theirs = pty.openpty()
    run = project.start(
        "--airflow-smoke", "--dag-folder=dags", INTEGRITY, stdout=theirs, stderr=subprocess.DEVNULL
    )
    assert run.wait(120) == 0
    assert re.search(rb"parsing Dag files: \d+/11", os.read(ours, 1 << 16))
    os.close(ours)
    os.close(theirs)
