"""Seeded secrets in what pytest prints and stores of unit tests."""

import json

import pytest

from support import healthy, source

# Every secret holds the mark at both ends, so that a piece of one is noticed too. None is in the source.
MARK = "zqzq"
SECRETS = {
    name: f"{MARK}-{name}/a b&c-{'long' * 20}-{MARK}"
    for name in ("exported", "password", "extra", "parsed", "shell", "fixture", "argument", "patched")
}
DAG = """
    from airflow.hooks.base import BaseHook
    print("parsed with", Variable.get("parsed"))

    with DAG("orders", schedule=None):
        @task
        def load():
            uri = BaseHook.get_connection("warehouse").get_uri()
            print("connecting to", uri)
            raise RuntimeError(f"cannot connect to {uri}")

        @task
        def token():
            return Variable.get("exported")

        load(), token()
        BashOperator(task_id="echo", bash_command="echo 'echoed {{ var.value.exported }}'")
"""
TESTS = """
    import json, logging, os, pathlib, warnings
    from unittest import mock
    import pytest
    from pytest_windtunnel.matchers import succeeded

    def secret(name):
        return json.loads(pathlib.Path("secrets.json").read_text())[name]

    def reveal(key):
        value = Variable.get(key)
        print("printed", value)
        logging.getLogger("team").warning("logged %s", value)
        return value

    def test_table(dag_bag, run_dag):
        assert run_dag(dag_bag.dags["orders"]) == {"load": succeeded(), "token": succeeded(1)}

    def test_true_values(run_task, capsys, caplog):
        assert run_task(task(reveal)("exported")).xcom == secret("exported")
        assert secret("exported") in caplog.text
        print(Variable.get("exported"))
        assert secret("exported") in capsys.readouterr().out

    def test_exception(dag_maker, airflow_variables):
        airflow_variables({"fixture": secret("fixture")})
        with dag_maker():
            task(task_id="t")(lambda: int(reveal("fixture")))()
        dag_maker.run_ti("t")

    def test_argument(run_task):
        assert run_task(task(reveal)("argument"), variables={"argument": secret("argument")}).xcom is None

    def test_comparison():
        assert Variable.get("exported") + " tail" == secret("exported") + " end"

    def test_environment(record_property):
        record_property("shell", os.environ["AIRFLOW_VAR_SHELL"])
        warnings.warn("warned of " + os.environ["AIRFLOW_VAR_SHELL"])
        with mock.patch.dict(os.environ, AIRFLOW_VAR_PATCHED=secret("patched")):
            pytest.skip("skipped for " + reveal("patched"))

    def test_source(run_task):
        result = run_task(task(reveal)("region"), variables={"region": "eu-west"})
        assert result == succeeded("us-east")

    def test_paths(dag_bag):
        pytest.fail(f"{Variable.get('folder')} holds {dag_bag.dags['orders'].fileloc}")
"""


@pytest.fixture(scope="module")
def seeded(new_project):
    variables = {name: SECRETS[name] for name in ("exported", "parsed")} | {"folder": "pipelines"}
    warehouse = {"conn_type": "ftp", "password": SECRETS["password"], "extra": {"a": SECRETS["extra"]}}
    files = {"secrets": SECRETS, "variables": variables, "connections": {"warehouse": warehouse}}
    project = new_project().write({f"{name}.json": json.dumps(data) for name, data in files.items()})
    project.write({"pipelines/orders.py": source(DAG), "test_a.py": source(TESTS)})
    return project.ini(
        airflow_allowed_programs="bash",
        airflow_dags_folder="pipelines",
        airflow_variables_files="variables.json",
        airflow_connections_files="connections.json",
        junit_logging="all",
        junit_family="xunit1",
        log_file="pytest.log",
    )


@pytest.mark.parametrize(
    "args",
    [("-rA", "--showlocals"), ("-s", "-rs", "--log-cli-level=INFO", "--tb=native"), ("-rA", "-n1", "-vv")],
    ids=["captured", "uncaptured", "xdist"],
)
def test_no_secret_is_printed_or_stored_and_tests_see_true_values(seeded, args):
    run = seeded.run(*args, env={"AIRFLOW_VAR_SHELL": SECRETS["shell"]}).expect(1)
    everything = run.output + seeded.read("../junit.xml") + seeded.read("pytest.log")
    assert [line for line in everything.splitlines() if MARK in line] == []
    assert run.outcomes["test_true_values"] == "passed", run
    for text in ("parsed with", "printed", "logged", "echoed", "warned of", "skipped for"):
        assert f"{text} <" in run.output
    assert "cannot connect to ftp://:<Connection" in run.failures["test_table"]
    assert 'raise RuntimeError(f"cannot connect to {uri}")' in run.failures["test_table"]
    assert "xcom='eu-west'" in run.failures["test_source"]
    assert f"> holds {seeded.path}/pipelines/orders.py" in run.failures["test_paths"]


def test_a_test_module_that_fails_to_import_shows_no_secret(seeded):
    seeded.write(
        {"at_import.py": healthy("a", "print(Variable.get('parsed'))\nint(Variable.get('exported'))")}
    )
    output = seeded.run("at_import.py").expect(2).output
    assert "invalid literal" in output
    assert MARK not in output


def test_ids_and_the_names_of_tests_stay_whole(project):
    first = "def test_first():\n    assert Variable.get('table')"
    second = """
        def test_orders_load(dag_maker):
            with dag_maker("orders_daily"):
                EmptyOperator(task_id="load_orders")
            pytest.fail(f"{Variable.get('table')} in orders_daily.load_orders of test_orders_load")
    """
    project.write({"test_a.py": source(first), "test_b.py": source("        import pytest" + second)})
    run = project.run("--dag-folder=.", env={"AIRFLOW_VAR_TABLE": "orders"})
    assert "Failed: <Variable table> in orders_daily.load_orders of test_orders_load" in run.output
