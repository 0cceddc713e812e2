import shutil
import socket

import pytest
from parsing.cache.cache_kit import LOGGED, parsed

from pytest_windtunnel.compat.version import AIRFLOW
from support import healthy, source

READERS = {
    "plain": "",
    "helper": "import common.names",
    "optional_helper": "try:\n    import overrides\nexcept ImportError:\n    pass",
    "data": "open(os.path.dirname(__file__) + '/data.yaml').read()",
    "through_home": "open(os.environ['AIRFLOW_HOME'] + '/include/shared.txt').read()",
    "listing": "os.listdir(os.path.dirname(__file__) + '/tables')",
    "probe": "import pathlib; pathlib.Path(__file__).with_name('flag').exists()",
    "variable": "os.environ.get('STAGE')",
    "secret": "Variable.get('token', 'none')",
    "prefix": "[name for name in os.environ if name.startswith('TEAM_')]",
}
NEVER_CACHED = {
    "program": "import subprocess; subprocess.run(['true'])",
    "network": "import socket; socket.create_connection(('127.0.0.1', int(os.environ['PORT']))).close()",
    "clock": "datetime.now()",
    "dies": "os._exit(1)",
    "counter": "open('count', 'a').write('1'); open('count').read()",
    "full_disk": "raise OSError(28, 'No space left on device')",
    "no_library": "import ctypes; ctypes.CDLL('libnowhere.so.1')",
    "no_memory": "try:\n    raise MemoryError\nexcept MemoryError:\n    raise ValueError",
}
KEPT = {
    "plain": "",
    "value_as_id": "named = DAG(Variable.get('name'), schedule=None)",
    "value_as_path": "os.path.exists('/nowhere/' + Variable.get('name'))",
    "missing_file": "open('nowhere')",
}


@pytest.fixture
def readers(project):
    project.write({f"dags/{name}.py": healthy(name, LOGGED + code) for name, code in READERS.items()})
    return project.write(
        {"dags/common/names.py": "", "dags/data.yaml": "a: 1", "dags/tables/a": "", "include/shared.txt": "a"}
    )


def test_with_every_file_a_hit_airflow_is_not_imported(readers):
    readers.write({"config/airflow_local_settings.py": "print(file=open('started', 'w'))"})
    assert parsed(readers)[0] == set(READERS)
    (readers.path / "started").unlink()
    files, run = parsed(readers, UNRELATED="changed")
    assert not files
    assert not (readers.path / "started").exists()
    assert f"({len(READERS)} reused from the cache)" in run.output


def test_only_the_files_that_read_a_changed_input_are_parsed_again(readers):
    parsed(readers)
    readers.write({"dags/common/names.py": "x = 1", "dags/tables/b": "", "include/shared.txt": "b"})
    assert parsed(readers, STAGE="a")[0] == {"helper", "listing", "through_home", "variable"}
    readers.write(
        {
            "dags/overrides.py": "",
            "dags/data.yaml": "a: 2",
            "dags/flag": "",
            "dags/new.py": healthy("new", LOGGED),
        }
    )
    files, _ = parsed(readers, STAGE="a", AIRFLOW_VAR_TOKEN="hunter2hunter2")
    assert files == {"optional_helper", "data", "probe", "secret", "new"}
    assert not any(
        b"hunter2" in path.read_bytes() for path in (readers.path / ".pytest_cache/d/windtunnel").iterdir()
    )


def test_an_edit_to_a_package_that_airflow_loads_for_itself_empties_the_cache(project):
    project.write(
        {"dags/a.py": healthy("a", LOGGED), "site-packages/naming/__init__.py": "def host(): return 'a'"}
    )
    env = {"PYTHONPATH": str(project.path / "site-packages")}
    policies = "[airflow.policy]\nnaming = naming"
    project.write({"site-packages/naming-1.dist-info/entry_points.txt": policies})
    project.write({"site-packages/naming-1.dist-info/METADATA": "Name: naming\nVersion: 1"})
    assert [parsed(project, **env)[0] for _ in range(2)] == [{"a"}, set()]
    project.write({"site-packages/naming/__init__.py": "def host(): return 'bb'"})
    assert parsed(project, **env)[0] == {"a"}


def test_nothing_is_cached_if_a_conftest_asks_a_program_as_it_loads(project):
    project.write(
        {"dags/a.py": healthy("a", LOGGED), "conftest.py": "import subprocess\nsubprocess.run(['true'])"}
    )
    parsed(project)
    files, run = parsed(project, "-v")
    assert files == {"a"}
    assert "dags/a.py - a conftest runs a program (at conftest.py:2)" in run.output


def test_a_parse_that_used_a_program_the_network_or_the_clock_or_died_is_never_cached(project):
    project.write(
        {f"dags/{name}.py": healthy(name, LOGGED + code) for name, code in (NEVER_CACHED | KEPT).items()}
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        parsed(project, PORT=port, AIRFLOW_VAR_NAME="hunter2")
        files, run = parsed(project, "-v", PORT=port, AIRFLOW_VAR_NAME="hunter2")
    assert files == set(NEVER_CACHED)
    assert "dags/program.py - runs a program (at dags/program.py:3)" in run.output
    assert "dags/network.py - uses the network (at dags/network.py:3)" in run.output
    assert "dags/full_disk.py - failed in a way that the machine may have caused" in run.output
    assert "hunter2" not in run.output
    assert not any(b"hunter2" in path.read_bytes() for path in project.path.glob(".pytest_cache/d/*/*"))


def test_a_draw_that_reached_no_dag_or_is_a_finding_keeps_the_entry(project):
    project.write(
        {
            "dags/idle.py": healthy("idle", "import uuid; datetime.now(), uuid.uuid4()"),
            "dags/found.py": healthy("found", arguments="schedule=None, description=str(datetime.now())"),
            "dags/fails.py": healthy("fails", "assert datetime.now().year < 2000"),
        }
    )
    first, second = (project.smoke("--airflow-cache", "-v") for _ in range(2))
    assert second.failures == first.failures
    assert "(2 reused from the cache)" in second.output
    assert "dags/fails.py - reads the clock (at dags/fails.py:2)" in second.output


def test_a_folder_counts_as_read_only_if_it_could_be_opened(project):
    folder = "import os, zipfile; here = os.path.dirname(__file__); "
    project.write(
        {
            "dags/tried.py": healthy("tried", LOGGED + folder + "zipfile.is_zipfile(here)"),
            "dags/opened.py": healthy("opened", LOGGED + folder + "os.open(here, os.O_RDONLY)"),
        }
    )
    parsed(project)
    assert parsed(project.write({"dags/notes.txt": ""}))[0] == {"opened"}


def test_a_fresh_checkout_hits_and_each_miss_gives_its_reason_and_line(readers):
    parsed(readers)
    old = (readers.path / "dags").rename(readers.temp / "old")
    shutil.copytree(old, readers.path / "dags", copy_function=shutil.copyfile)
    for path in (readers.path / "dags").rglob("*"):
        path.chmod(path.stat().st_mode | 0o020)
    readers.write({"dags/data.yaml": "a: 2", "dags/common/names.py": "x = 1"})
    files, run = parsed(readers, "-v", STAGE="prod", RUN_ID="2")
    assert files == {"data", "helper", "variable"}
    assert "Not reused: a file changed (2), a variable changed (1)\n" in run.output
    assert "dags/data.py - a file changed: dags/data.yaml (at dags/data.py:3)\n" in run.output
    assert "dags/variable.py - a variable changed: STAGE (at dags/variable.py:3)\n" in run.output


@pytest.mark.skipif(AIRFLOW >= (3, 0), reason="a parse has a database only on Airflow 2")
def test_a_query_of_airflows_own_database_keeps_the_entry(project):
    query = "from airflow.models import Pool; Pool.get_pools()"
    project.write({"dags/a.py": healthy("a", LOGGED + query)})
    assert parsed(project)[0] == {"a"}
    assert not parsed(project)[0]


def test_a_module_that_only_a_task_imports_is_an_input(project):
    late = "def load():\n    import shop.drivers"
    dag = source(
        f"{late}\nwith DAG('a', schedule=None):\n    PythonOperator(task_id='t', python_callable=load)"
    )
    project.write({"dags/a.py": dag, "dags/shop/__init__.py": "", "dags/shop/drivers.py": ""})
    project.smoke("--airflow-cache").expect(0)
    (project.path / "dags/shop/drivers.py").unlink()
    assert "drivers" in project.smoke("--airflow-cache").failures["test_callables_can_run"]
