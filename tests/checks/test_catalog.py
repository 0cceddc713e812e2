"""Each item of the catalog, on one folder that breaks every rule once."""

import pkgutil

import pytest

from pytest_windtunnel import checks
from pytest_windtunnel.checks.catalog import CATALOG
from support import healthy, source

START = "start_date=datetime(2024, 1, 1)"
GOOD = f"""
    with DAG("team_good", schedule="@daily", {START}, catchup=False, tags=["team"], default_args={{"owner": "ann"}}):
        EmptyOperator(task_id="start", pool="declared")
        @task
        def each(value): ...
        first = task(lambda: [1], task_id="first")()
        each.expand(value=[1, first])
        each.override(task_id="limited", max_active_tis_per_dag=2).expand(value=first)
    with DAG("team_manual", schedule=None, {START}, catchup=True, tags=["team"]):
        pass
"""
SLOPPY = f"""
    with DAG("Sloppy", schedule="@daily", {START}, catchup=True, tags=["Team"]):
        @task
        def each(value): ...
        first = task(lambda: [1], task_id="first")()
        each.expand(value=first)
        @task_group
        def group(value):
            each.override(task_id="inner")(value)
        group.expand(value=first)
"""
LOOP = """
    for region in ("eu", "us"):
        with DAG("{dag_id}", schedule=None, tags=["team"], default_args={{"owner": "ann"}}):
            BashOperator(task_id="load", bash_command={command})
"""
FILES = {
    "good.py": source(GOOD),
    "sloppy.py": source(SLOPPY),
    "helper_fails.py": healthy("x", "from common import load\nload()"),
    "common.py": "import json\ndef load():\n    return json.loads('{')",
    "one.py": healthy("twin"),
    "two.py": healthy("twin"),
    "loop.py": source(LOOP.format(dag_id="loop", command="region")),
    "good_loop.py": source(LOOP.format(dag_id="again", command="'ls'")),
    "slow.py": healthy("slow", "import time; time.sleep(2.1)"),
    "schema.py": healthy("schema")
    + "    object.__setattr__(EmptyOperator(task_id='b').dag, 'max_active_runs', 'x')",
    "never.py": healthy("never", "", f"schedule='0 6 31 4 *', {START}, catchup=False"),
    "lookup.py": healthy(
        "lookup", "from config import region\nregion()\n__doc__ and Variable.get('unreached')"
    ),
    "config.py": "from airflow.models import Variable\ndef region():\n    return Variable.get('region', 'eu')",
    "io_call.py": healthy(
        "io", "import socket\nif socket.gethostname() == '?':\n    socket.create_connection(ADDRESS)"
    ),
    "now.py": healthy("now", "", "schedule=None, start_date=datetime.now()"),
    **{f"many/missing_{n}.py": healthy(f"m{n}", "import not_installed") for n in range(14)},
    **{
        f"many/pool_{n}.py": healthy(f"p{n}", "", "schedule=None, default_args={'pool': 'gone'}")
        for n in range(14)
    },
}
EXPECTED = {
    "test_dag_bag_integrity": [
        "dags/helper_fails.py:3: JSONDecodeError",
        "(through dags/common.py:3)",
        "dags/loop.py:3: Dag id 'loop' is used by 2 different Dags of this file",
        "dags/two.py:2: Dag id 'twin' is also used by dags/one.py",
    ],
    "test_dag_serialization_roundtrip": [
        "dags/schema.py:2: Dag 'schema' cannot be serialized",
        "max_active_runs",
    ],
    "test_schedule_sanity": ["dags/never.py:2: Dag 'never'", "0 6 31 4 *"],
    "test_pool_references_exist": [
        "dags/many/pool_0.py:3: task 'start' of Dag 'p0' uses the unknown pool 'gone'"
    ],
    "test_no_top_level_variable_access": [
        'dags/config.py:3: Variable.get("region") runs on every parse (reached from 1 Dag file)',
        "From dags/lookup.py:3",
        '"{{ var.value.region }}"',
        "dags/lookup.py:4: Variable.get('unreached') runs on every parse",
    ],
    "test_no_top_level_io": ["dags/io_call.py:4: socket.create_connection(...)"],
    "test_no_runtime_varying_dag_args": [
        "dags/now.py:2: start_date of Dag 'now' comes from datetime.datetime.now()"
    ],
    "test_forbid_catchup": ["dags/sloppy.py:2: Dag 'Sloppy' enables catchup"],
    "test_no_unbounded_expand": ["dags/sloppy.py:6: task 'each'", "dags/sloppy.py:9: task 'group.inner'"],
    "test_dag_id_pattern": ["dags/sloppy.py:2: Dag id 'Sloppy' does not match ^[a-z]"],
    "test_required_dag_tags": ["lacks the tag 'team'"],
    "test_forbid_default_owner": ["has the stock owner 'airflow'"],
}


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().ini(
        airflow_dag_parse_timeout=40,
        airflow_dag_parse_slowpoke_ratio=0.05,
        airflow_pools="declared = 2",
        airflow_forbid_catchup="true",
        airflow_forbid_unbounded_expand="true",
        airflow_forbid_default_owner="true",
        airflow_dag_id_pattern="^[a-z]",
        airflow_required_dag_tags="team",
    )
    project.write({f"dags/{name}": text for name, text in FILES.items()})
    return project.smoke("--log-cli-level=INFO").expect(1)


@pytest.mark.parametrize("item", EXPECTED)
def test_an_item_names_the_file_the_line_and_the_fault(run, item):
    assert [text for text in EXPECTED[item] if text not in run.failures[item]] == [], run.failures[item]


def test_no_item_blames_the_healthy_file_or_shows_a_librarys_frames(run):
    assert [
        item for item, text in run.failures.items() if "dags/good" in text or "site-packages" in text
    ] == []
    assert "decoder.py" not in run.failures["test_dag_bag_integrity"]


def test_one_shared_cause_is_one_finding_with_a_count(run):
    for item, cause in [
        ("test_dag_bag_integrity", "No module named"),
        ("test_pool_references_exist", "unknown pool"),
    ]:
        assert run.failures[item].count(cause) == 1
        assert "14 times in 14 files" in run.failures[item]


def test_a_slow_file_warns_and_heads_the_timing_log(run):
    assert "dags/slow.py:0: SlowDagParseWarning" in run.output
    assert run.output.partition("slowest first:\n")[2].splitlines()[0].endswith("slow.py")


def test_progress_streams_to_the_live_log_and_the_summary_is_one_line(run):
    assert f"[{len(FILES) - 2}/{len(FILES) - 2}] Parsed" in run.output
    assert "Serialized Dag team_good" in run.output
    assert f"\nDag folder: {len(FILES) - 2} files, 26 Dags, " in run.output


def test_a_long_list_is_shortened_on_the_terminal_and_whole_in_junit(project):
    dags = "for n in range(60):\n    with DAG(f'dag_{n}', schedule=None): pass"
    project.write({"dags/a.py": source(dags), "conftest.py": "import airflow"}).ini(
        airflow_dag_id_pattern="^x"
    )
    for workers in ("-n0", "-n1"):
        run = project.smoke("::smoke::test_dag_id_pattern", workers).expect(1)
        assert run.failures["test_dag_id_pattern"].count("does not match") == 60
        assert 5 < run.output.count("does not match") < 40
        assert "slowest first" not in run.output


def test_each_module_of_the_package_is_the_check_of_the_item_of_its_name():
    modules = {module.name for module in pkgutil.iter_modules(checks.__path__)}
    items = {check.name.removeprefix("test_") for check in CATALOG}
    assert modules == items | {"catalog", "dag_params", "shared"}
