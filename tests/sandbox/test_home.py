import hashlib
import json
import sqlite3

import pytest

from support import healthy, source

POLICY = """
    from airflow.exceptions import AirflowClusterPolicySkipDag, AirflowClusterPolicyViolation

    def dag_policy(dag):
        if dag.dag_id == "skipped":
            raise AirflowClusterPolicySkipDag("not here")
        if dag.dag_id == "forbidden":
            raise AirflowClusterPolicyViolation("{} says no")
"""
CONFIG = """
    [core]
    default_task_retries = {retries}
    unit_test_mode = True
    [database]
    sql_alchemy_conn = postgresql://user:hunter2hunter2@127.0.0.1:1/real
    [logging]
    remote_logging = True
"""
PROBE = """
    import os, sys
    from pathlib import Path

    def test_probe(dag_corpus):
        print("RETRIES", dag_corpus.dags["good"].tasks[0].retries, "DAGS", *dag_corpus.dags)
        home = Path(os.environ["AIRFLOW_HOME"])
        assert "airflow" not in sys.modules
        assert not list(home.glob("*.db"))
        assert "hunter2" not in (home / "airflow.cfg").read_text()
"""
CHECKS_ITS_SETTINGS = """
    import os, from_config, from_plugins
    from airflow.configuration import conf
    assert not conf.getboolean("core", "unit_test_mode") and not conf.getboolean("logging", "remote_logging")
    assert open(os.environ["AIRFLOW_HOME"] + "/include/data.txt").read() == "data"
"""


def standard_home(project):
    return project.write(
        {
            "airflow.cfg": "\ufeff" + CONFIG.format(retries=7).strip().replace("\n    ", "\r\n"),
            "config/airflow_local_settings.py": POLICY.format("config"),
            "config/from_config.py": "",
            "plugins/from_plugins.py": "",
            "include/data.txt": "data",
            "dags/good.py": healthy("good", CHECKS_ITS_SETTINGS),
            "dags/skipped.py": healthy("skipped"),
            "dags/forbidden.py": healthy("forbidden"),
            "test_probe.py": PROBE,
        }
    )


@pytest.fixture(scope="module")
def found(new_project):
    project = standard_home(new_project())
    return project, project.smoke("-s", env={"PYTHONDONTWRITEBYTECODE": ""})


def test_the_header_says_what_was_found_beside_the_dag_folder(found):
    assert "Dags: dags, plugins: plugins, config: config, settings: airflow.cfg" in found[1].output


def test_the_teams_settings_are_honoured_without_airflow_or_a_database_in_pytest(found):
    assert "RETRIES 7 DAGS good\n" in found[1].output
    assert found[1].outcomes["test_probe"] == "passed"


def test_a_cluster_policy_refuses_a_dag_at_its_line(found):
    failure = found[1].failures["test_dag_bag_integrity"]
    assert (
        "dags/forbidden.py:2: Dag 'forbidden' is refused: AirflowClusterPolicyViolation: config says no"
        in failure
    )
    assert "skipped" not in failure


def test_a_failed_run_leaves_nothing_behind(found):
    project, run = found
    run.expect(1)
    assert not list(project.temp.iterdir())
    assert not list(project.path.glob("*/**/__pycache__"))


def test_named_settings_override_those_beside_the_dag_folder(project):
    standard_home(project).ini(
        airflow_plugins_folder="other", airflow_local_settings="team.policies", pythonpath="lib"
    ).write(
        {
            "lib/team/policies.py": POLICY.format("team"),
            "other/from_plugins.py": "",
            "plugins/from_plugins.py": "raise RuntimeError('the wrong plugins')",
            "other.cfg": CONFIG.format(retries=8),
        }
    )
    run = project.smoke("-s", env={"AIRFLOW_CONFIG": "other.cfg"})
    assert "RETRIES 8 DAGS good\n" in run.output
    assert "team says no" in run.failures["test_dag_bag_integrity"]
    run = project.smoke("-s", "-o", "airflow_config=core.default_task_retries = 9", "-k", "probe")
    assert "RETRIES 9" in run.output


def test_the_real_home_and_secrets_backend_are_never_touched_whatever_points_at_them(project):
    home = project.path / "real"
    project.write({"real/variables.json": json.dumps({"stage": "from_real_backend"})})
    sqlite3.connect(home / "airflow.db").execute("create table variable (key, val)").connection.close()
    backend = "airflow.secrets.local_filesystem.LocalFilesystemBackend"
    real = {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home}/airflow.db",
        "AIRFLOW__LOGGING__BASE_LOG_FOLDER": str(home / "logs"),
        "AIRFLOW__SECRETS__BACKEND": backend,
        "AIRFLOW__SECRETS__BACKEND_KWARGS": json.dumps({"variables_file_path": str(home / "variables.json")}),
        "AIRFLOW__WORKERS__SECRETS_BACKEND": backend,
    }
    project.write(
        {
            "conftest.py": f"import os\nos.environ.update({real!r})",
            "dags/orders.py": healthy("orders", "print('stage is', Variable.get('stage', 'unset'))"),
            "test_own.py": source(
                """
                def test_own(dag_maker):
                    with dag_maker():
                        PythonOperator(task_id="t", python_callable=lambda: Variable.get("stage", "unset"))
                    assert dag_maker.run().xcoms == {"t": "unset"}
                """
            ),
        }
    )

    def contents():
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in home.rglob("*")}

    before = contents()
    run = project.smoke("-s", env=real)
    assert "stage is unset" in run.output
    assert run.outcomes["test_own"] == "passed"
    assert contents() == before


@pytest.mark.parametrize("option", [False, True], ids=["fixture", "option"])
@pytest.mark.parametrize("where", ["AIRFLOW_HOME", "airflow.cfg", "default home"])
def test_a_teams_own_dagbag_test_still_sees_their_dags_in_the_sandbox(project, where, option):
    test = """
        from airflow.models.dagbag import DagBag
        def test_own():
            assert DagBag().dag_ids == ["orders"]
        def test_ours(dag_bag, dag_corpus):
            assert dag_bag.dag_ids == list(dag_corpus.dags) == ["orders"]
    """
    folder = "../airflow/dags" if where == "default home" else "dags"
    project.write({f"{folder}/orders.py": healthy("orders"), "test_own.py": test})
    project.write({"home/airflow.cfg": "[core]\ndags_folder = $AIRFLOW_HOME/../dags"})
    homes = {"AIRFLOW_HOME": project.path, "airflow.cfg": project.path / "home"}
    env = {"AIRFLOW_HOME": str(homes[where])} if where in homes else {}
    project.run(*["--airflow-home-retention=none", "-k", "not ours"] * option, env=env).expect(0)


def test_a_test_module_can_import_a_dag_file_before_airflow(project):
    test = "from team import orders\ndef test_own():\n    assert orders.helper"
    files = {"dags/team/orders.py": healthy("orders", "import helper"), "plugins/helper.py": ""}
    project.write({**files, "test_own.py": test}).run("--dag-folder=dags").expect(0)
