import pytest

from support import healthy


def pasted(run):

    lines = run.output.partition("pytest's section of ")[2].splitlines()[1:]
    return "".join(f"{line}\n" for line in lines if " = " in line and not line.startswith(("=", "FAILED")))


@pytest.mark.parametrize(
    ("name", "start"), [("pytest.ini", "[pytest]\n"), ("pyproject.toml", "[tool.pytest.ini_options]\n")]
)
def test_the_lines_to_paste_name_what_the_repository_has_and_cure_the_run(project, name, start):
    (project.path / "pytest.ini").unlink()
    project.write(
        {
            name: start,
            "etl/dags/team/a.py": healthy("a", "Variable.get('region')"),
            "env/pyvenv.cfg": "",
            "env/dags/example.py": healthy("example"),
            "conf/a_variables.json": '{"other": 1}',
            "conf/dev_variables.json": '{"region": "eu"}',
            "conf/connections.yaml": "- not an export",
            ".env": "TOKEN=1",
        }
    )
    lines = pasted(project.run("--airflow-smoke", "::smoke").expect(1))
    assert [line.split(" = ")[1].strip('["]') for line in lines.splitlines()] == [
        "etl/dags",
        "conf/dev_variables.json",
    ]
    run = (
        project.write({name: start + lines})
        .run("--airflow-smoke", "::smoke::test_dag_bag_integrity")
        .expect(0)
    )
    assert "placeholders" not in run.output


def test_a_run_on_placeholders_says_where_the_values_go(project):
    run = (
        project.write({"dags/a.py": healthy("a", "Variable.get('region')")})
        .smoke("-k", "integrity")
        .expect(0)
    )
    assert "Put the missing Variables in variables.json, a new file" in run.output
    assert pasted(run) == "airflow_dags_folder = dags\nairflow_variables_files = variables.json\n"


def test_an_unknown_pool_counts_once_and_the_lines_to_paste_cure_it(project):
    for name, pool in {"a": "lake", "b": "lake", "c": "ftp"}.items():
        project.write({f"dags/{name}.py": healthy(name, "", f"default_args={{'pool': {pool!r}}}")})
    project.ini(airflow_dags_folder="dags", airflow_pools="old = 2")
    run = project.smoke("-k", "pool").expect(1)
    assert "Findings: 2 breaks" in run.output
    assert pasted(run) == "airflow_pools = old = 2\n    ftp = 128\n    lake = 128\n"
    project.write({"pytest.ini": "[pytest]\n" + pasted(run)}).smoke("-k", "pool").expect(0)
