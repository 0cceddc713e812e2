"""What counts as a file's own time."""

import os
from types import SimpleNamespace

import pytest

from pytest_windtunnel.parsing import stopwatch
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from support import healthy


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A clock and a kernel's statistics that move only when told to."""
    state = SimpleNamespace(now=100.0, pid=f"..{tmp_path}", statistics=tmp_path / "schedstat")
    state.statistics.write_text("1 7000000000 1\n")
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: state.now))
    return state


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="only Linux keeps the statistics")
def test_the_wait_for_a_core_is_left_out_also_once_the_process_has_ended(machine):
    watch = Stopwatch(machine.pid)
    machine.now += 10
    machine.statistics.write_text("2 15000000000 2\n")
    assert watch.seconds == 2
    machine.statistics.unlink()
    assert watch.seconds == 2


def test_without_statistics_it_is_the_wall_clock(machine):
    machine.statistics.unlink()
    watch = Stopwatch(machine.pid)
    machine.now += 10
    assert watch.seconds == 10


def test_excused_work_ends_no_parse_and_a_files_own_sleep_does(project):
    excused = """
        import time; from pytest_windtunnel.parsing.stopwatch import Stopwatch
        with Stopwatch.excusing(): time.sleep(2.5)
    """
    project.write(
        {"dags/a.py": healthy("a", excused), "dags/b.py": healthy("b", "import time; time.sleep(600)")}
    )
    run = project.ini(airflow_dag_parse_timeout=1).smoke("-k", "integrity").expect(1)
    assert "dags/b.py:2: timed out" in run.output
    assert "dags/a.py" not in run.output
