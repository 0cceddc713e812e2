import os
import random
import re
import shutil
import socket

import pytest

from pytest_windtunnel.parsing.cache import Store
from pytest_windtunnel.parsing.input_tracing import Fingerprints
from pytest_windtunnel.parsing.records import ServerStart
from support import healthy, source

LOGGED = "import os; print(os.path.basename(__file__)[:-3], file=open('parses', 'a'))\n"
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
}
NEVER_CACHED = {
    "program": "import subprocess; subprocess.run(['true'])",
    "network": "import socket; socket.create_connection(('127.0.0.1', int(os.environ['PORT']))).close()",
    "value_as_id": "named = DAG(Variable.get('name'), schedule=None)",
    "clock": "datetime.now()",
    "dies": "os._exit(1)",
}


def parsed(project, *args, **env):
    """The files that a cached run had to parse."""
    (project.path / "parses").write_text("")
    run = project.smoke("--airflow-cache", "-k", "integrity or roundtrip", *args, env=env)
    assert run.status in (0, 1), run
    return set(project.read("parses").split()), run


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


def test_a_change_to_what_all_files_share_empties_the_cache(project):
    project.write(
        {"dags/a.py": healthy("a", LOGGED), "plugins/p.py": "", "site-packages/x-1.dist-info/RECORD": ""}
    )
    project.write({"conftest.py": "import os\nos.environ.get('PATCH')"})
    env = {"PYTHONPATH": "site-packages"}
    parsed(project, **env)
    for files, variables in [
        ({"plugins/p.py": "x = 1"}, {}),
        ({"site-packages/x-2.dist-info/RECORD": ""}, {}),
        ({"conftest.py": "import os\nos.environ.get('PATCH')\n\n"}, {}),
        ({}, {"PATCH": "yes"}),
        ({"airflow.cfg": "[core]\ndefault_task_retries = 2"}, {}),
    ]:
        env |= variables
        assert parsed(project.write(files), **env)[0] == {"a"}, (files, variables)
    assert not parsed(project, **env)[0]


def test_a_parse_that_used_a_program_the_network_or_the_clock_or_died_is_never_cached(project):
    project.write(
        {
            f"dags/{name}.py": healthy(name, LOGGED + code)
            for name, code in {**NEVER_CACHED, "plain": ""}.items()
        }
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        parsed(project, PORT=port, AIRFLOW_VAR_NAME="hunter2")
        assert parsed(project, PORT=port, AIRFLOW_VAR_NAME="hunter2")[0] == set(NEVER_CACHED)


def test_a_damaged_entry_is_a_miss_and_cache_clear_works(project):
    project.write({"dags/a.py": healthy("a", LOGGED)})
    parsed(project)
    for entry in (project.path / ".pytest_cache/d/windtunnel").iterdir():
        entry.write_bytes(entry.read_bytes().replace(b'"start"', b'"other"'))
    assert parsed(project)[0] == {"a"}
    assert not parsed(project)[0]
    assert parsed(project, "--cache-clear")[0] == {"a"}


def test_the_entries_used_longest_ago_go_when_the_cache_is_full(tmp_path):
    store = Store(tmp_path, Fingerprints({"AIRFLOW_HOME": "/home"}))
    for name in "abc":
        store.put(name, "key", ServerStart(), {})
    for entry in tmp_path.iterdir():
        os.utime(entry, (0, 0))
    store.get("b", "key", ServerStart)
    store.prune(limit=entry.stat().st_size)
    assert [name for name in "abc" if store.get(name, "key", ServerStart)] == ["b"]


FACTORY = """
    import glob, os, yaml
    from common import POOL
    for path in sorted(glob.glob(os.path.dirname(__file__) + "/specs/*.yaml")):
        with DAG(f"{name}_{{yaml.safe_load(open(path))['id']}}", schedule=None):
            BashOperator(task_id="t", bash_command="sql/query.sh", pool=os.environ.get("POOL_{name}", POOL))
"""
CONTENTS = {
    "dags/common.py": ["POOL = 'default_pool'", "POOL = 'other'", "POOL = 1 / 0"],
    "dags/specs/one.yaml": ["id: x", "id: y", "id: ["],
    "dags/specs/two.yaml": ["id: x", "id: z"],
    "dags/sql/query.sh": ["echo {{ ds }}", "echo {{ ds", "echo {{ nowhere }}"],
    "dags/.airflowignore": ["b.py", "c.py"],
    **{
        f"dags/{name}.py": [source(FACTORY.format(name=name)), healthy("same"), healthy(name, "import gone")]
        for name in "abc"
    },
}


def test_after_any_edits_a_cached_run_finds_what_a_cold_run_finds(project):
    chance, env = random.Random(8), {}
    project.write({name: texts[0] for name, texts in CONTENTS.items()}).write(
        {"dags/steady.py": healthy("steady")}
    )
    reused, verdicts = 0, set()
    for _ in range(7):
        cached, cold = (project.smoke("-v", *flags, env=env) for flags in (["--airflow-cache"], []))
        assert (cached.outcomes, cached.failures) == (cold.outcomes, cold.failures)
        reused += int(re.search(r"(\d+) reused", cached.output)[1])
        verdicts.add(str(cold.failures))
        for name in chance.sample(sorted(CONTENTS), 2):
            path, action = (
                project.path / name,
                chance.choice(["write", "write", "write", "delete", "rename", "set"]),
            )
            if action == "set":
                env[f"POOL_{chance.choice('abc')}"] = chance.choice(["default_pool", "odd"])
            elif action == "write" or not path.exists():
                project.write({name: chance.choice(CONTENTS[name][1:])})
            elif action == "delete":
                path.unlink()
            else:
                shutil.move(path, path.with_stem(f"{path.stem}_moved"))
    assert reused >= 6
    assert len(verdicts) >= 4
