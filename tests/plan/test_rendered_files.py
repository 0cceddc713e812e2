from pytest_windtunnel.parsing.records import FileRecord, RenderedField, RenderedTask
from pytest_windtunnel.plan.rendered_files import write_rendered
from support import source


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".windtunnel")]
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def write(folder, *ids):
    fields = (RenderedField("sql", "sql", "\n    SELECT a\n    FROM t\n    "),)
    tasks = tuple(RenderedTask(dag_id, task_id, fields) for dag_id, task_id in ids)
    return write_rendered(folder, [FileRecord("a.py", rendered=tasks)])


def test_a_run_writes_each_command_masked(project):
    dag = """
        import base64
        header = base64.b64encode(f"me:{Variable.get('token')}".encode()).decode()
        with DAG("orders", schedule=None):
            BashOperator(task_id="load", bash_command="load {{ var.value.region }} " + Variable.get("token"))
            BashOperator(task_id="call", bash_command=f"curl -H 'Authorization: Basic {header}'")
            BashOperator(task_id="shout", bash_command="echo " + Variable.get("token").upper())
        """
    project.write({"dags/orders.py": source(dag)})
    env = {"AIRFLOW_VAR_TOKEN": "hunter2-and-more"}
    run = project.run("--airflow-render=out", "--dag-folder=dags", "-k", "pool_ref", env=env).expect(0)
    assert "Rendered: 3 files in out" in run.output
    assert files_in(project.path / "out") == {
        "orders/load/bash_command.sh": "load «var.value.region» <Variable token>\n",
        "orders/call/bash_command.sh": "curl -H 'Authorization: Basic base64(me:<Variable token>)'\n",
        "orders/shout/bash_command.sh": "echo upper(<Variable token>)\n",
    }


def test_no_id_leads_out_of_the_folder_or_takes_the_file_of_another(tmp_path):
    ids = [
        ("..", ".."),
        ("/etc", "a/b"),
        ("a", "a_b"),
        ("a", "a/b"),
        ("a", "A_B"),
        ("a", "x" * 250),
        ("", "."),
    ]
    assert write(tmp_path / "deep" / "out", *ids).written == len(ids)
    names = files_in(tmp_path)
    assert len({name.casefold() for name in names}) == len(ids)
    assert all(name.startswith("deep/out/") and name.count("/") == 4 for name in names)


def test_a_query_loses_the_indentation_of_the_python_around_it(tmp_path):
    write(tmp_path, ("a", "b"))
    assert files_in(tmp_path) == {"a/b/sql.sql": "SELECT a\nFROM t\n"}


def test_it_deletes_and_overwrites_only_what_it_wrote(tmp_path):
    out = tmp_path / "out"
    write(out, ("a", "stale"), ("a", "edited"), ("a", "kept"))
    (out / "a/edited/sql.sql").write_text("mine")
    (out / "a/kept/sql.sql").write_text("mine too")
    (out / "notes.sql").write_text("notes")
    (tmp_path / "elsewhere").mkdir()
    (out / "linked").symlink_to(tmp_path / "elsewhere")
    outcome = write(out, ("a", "kept"), ("linked", "task"))
    assert outcome.in_the_way == ["a/kept/sql.sql", "linked/task/sql.sql"]
    assert files_in(tmp_path) == {
        "out/a/edited/sql.sql": "mine",
        "out/a/kept/sql.sql": "mine too",
        "out/notes.sql": "notes",
    }
