import json
import re
import shutil

import pytest

from support import healthy, source

AWKWARD = """
    import functools
    def work(regions=None, key=None, path=None): ...
    with DAG("awkward", schedule=None, tags=["c", "b", "a", "é"], on_failure_callback=lambda context: None,
             default_args={"on_failure_callback": lambda context: None}, template_searchpath=[__file__[:-11]]):
        for name in {"north", "south", "east", "west"}:
            PythonOperator(task_id=name, python_callable=work, on_success_callback=functools.partial(work))
        PythonOperator(task_id="set", python_callable=work, op_kwargs={"regions": {"a", "b", "c", "d"}})
        PythonOperator(task_id="lambda", python_callable=work, op_kwargs={"key": lambda row: row, "path": __file__})
        import os
        BashOperator(task_id="home", bash_command=f"ls {os.environ['AIRFLOW_HOME']}/{{b,a}}")
        task(work).expand(key=[1, 2])
"""
ITEM = "test_dag_serialization_snapshot"


def check(project, *flags, **env):
    return project.smoke("-k", "snapshot", *flags, env=env)


def snapshots(project):
    return {path.name: path.read_bytes() for path in (project.path / "snapshots").iterdir()}


@pytest.fixture
def project(project):
    return project.ini(airflow_dag_snapshot_dir="snapshots").write({"dags/orders.py": healthy("orders")})


def test_a_snapshot_is_byte_identical_across_hash_seeds_and_checkouts(project, new_project):
    project.write({"dags/awkward.py": source(AWKWARD)})
    check(project, "--airflow-smoke-update", PYTHONHASHSEED="1").expect(0)
    elsewhere = new_project()
    shutil.copytree(project.path, elsewhere.path, dirs_exist_ok=True)
    check(elsewhere, "--airflow-smoke-update", PYTHONHASHSEED="2").expect(0)
    assert snapshots(elsewhere) == snapshots(project)
    text = project.read("snapshots/awkward.json")
    assert text == json.dumps(json.loads(text), indent=2, sort_keys=True) + "\n"
    assert not {"fileloc", "relative_fileloc", "_processor_dags_folder"} & json.loads(text).keys()
    assert "{b,a}" in text


def test_missing_changed_damaged_and_orphaned_snapshots_fail_and_a_resaved_one_passes(project):
    project.write({f"dags/{name}.py": healthy(name) for name in ("changed", "damaged", "gone")})
    check(project, "--airflow-smoke-update").expect(0)
    (project.path / "dags/gone.py").unlink()
    project.write(
        {
            "dags/changed.py": healthy("changed").replace("'start'", "'begin'"),
            "dags/new.py": healthy("new"),
            "snapshots/damaged.json": "{\n<<<<<<< HEAD",
            "snapshots/orders.json": b"\xef\xbb\xbf"
            + snapshots(project)["orders.json"].replace(b"\n", b"\r\n"),
        }
    )
    failure = check(project, "-v").expect(1).failures[ITEM]
    assert "dags/new.py:2: Dag 'new' has no snapshot snapshots/new.json" in failure
    assert "--- changed.json (committed)" in failure
    assert "+++ changed.json (current)" in failure
    assert "snapshots/damaged.json:2: the snapshot is not valid JSON" in failure
    assert "snapshots/gone.json: Dag 'gone'" in failure
    assert "orders" not in failure


def test_an_update_drops_only_snapshots_whose_dag_is_surely_gone(project):
    project.write({"dags/other.py": healthy("other"), "snapshots/notes.json": "{}", "snapshots/README": "x"})
    check(project, "--airflow-smoke-update").expect(0)
    before = snapshots(project)
    check(project.write({"dags/other.py": healthy("other", "1 / 0")}), "--airflow-smoke-update")
    assert snapshots(project) == before
    (project.path / "dags/other.py").unlink()
    check(project, "--airflow-smoke-update").expect(0)
    assert snapshots(project).keys() == {"orders.json", "notes.json", "README"}


def test_a_dag_that_cannot_be_serialized_fails_the_item(project):
    timetable = "from airflow.timetables.simple import OnceTimetable\nclass Own(OnceTimetable): pass"
    project.write(
        {"dags/orders.py": healthy("orders", timetable, "schedule=Own(), start_date=datetime(2024, 1, 1)")}
    )
    assert "cannot be serialized" in check(project, "--airflow-smoke-update").expect(1).failures[ITEM]


def test_updating_a_sample_is_refused_and_the_flag_enables_nothing(project):
    run = check(project, "--airflow-smoke-update", "-oairflow_serialization_sample_size=1").expect(4)
    assert "airflow_serialization_sample_size" in run.output
    project.run("--airflow-smoke-update", "--dag-folder=dags").expect(5)
    assert not (project.path / "snapshots").exists()


def test_a_run_of_one_subfolder_neither_misses_nor_drops_the_snapshots_of_the_others(project):
    paths = "older", "sales/refunds", "sales/gone", "sales/older_gone"
    project.write({f"dags/{path}.py": healthy(path.removeprefix("sales/")) for path in paths})
    check(project, "--airflow-smoke-update").expect(0)
    # As 0.1.0 wrote them, without their Dag's file.
    for name in "older.json", "older_gone.json":
        older = json.loads(snapshots(project)[name])
        del older["windtunnel_source"]
        project.write({f"snapshots/{name}": json.dumps(older)})
    check(project, "--dag-folder=dags/sales").expect(0)
    for name in "gone.py", "older_gone.py":
        (project.path / "dags/sales" / name).unlink()
    check(project, "--dag-folder=dags/sales", "--airflow-smoke-update").expect(0)
    assert snapshots(project).keys() == {"orders.json", "older.json", "refunds.json", "older_gone.json"}
    check(project, "--airflow-smoke-update").expect(0)
    assert snapshots(project).keys() == {"orders.json", "older.json", "refunds.json"}


def test_a_value_or_a_placeholder_hides_no_change_beside_it_and_is_no_change_itself(project):
    def write(**commands):
        for name, command in commands.items():
            task = f"BashOperator(task_id='t', bash_command={command})"
            lookups = "import os; B, E = Variable.get('bucket'), Variable.get('envs', deserialize_json=True)"
            project.write(
                {f"dags/{name}.py": source(f"{lookups}\nwith DAG({name!r}, schedule=None): {task}")}
            )

    seeds = {"AIRFLOW_VAR_BUCKET": "fake-bucket", "AIRFLOW_VAR_ENVS": '["staging", "live"]'}
    write(verb="f'ls {B}'", member="E[0]", word="'drop staging'", same="f'ls {B} {E[1]}'")
    write(environ="os.environ.get('AIRFLOW_CONN_DB', '')")
    connection = {"AIRFLOW_CONN_DB": "pg://u:fake-password@h"}
    check(project, "--airflow-smoke-update", **seeds, **connection).expect(0)
    assert not any(b"fake-" in content for content in snapshots(project).values())
    check(project, **connection).expect(0)
    write(verb="f'rm {B}'", member="E[1]", word="'drop live'")
    failure = check(project, "-v", **seeds, **connection).expect(1).failures[ITEM]
    assert re.findall(r"Dag '(\w+)' differs", failure) == ["member", "verb", "word"]
    assert "Dag 'verb' differs" in check(project, **connection).expect(1).failures[ITEM]
