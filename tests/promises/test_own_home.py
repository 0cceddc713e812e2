"""A team whose tests import Airflow with a migrated and seeded home of their own."""

import hashlib
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from pytest_windtunnel.compat.version import AIRFLOW
from support import healthy, source

XCOM = "airflow.sdk.bases.xcom" if AIRFLOW >= (3, 0) else "airflow.models.xcom"
SERVICES = """
    import logging, os
    from airflow.secrets.base_secrets import BaseSecretsBackend

    def touched(what):
        with open(os.path.dirname(__file__) + "/../touched.txt", "a") as file:
            print(what, file=file)

    class Vault(BaseSecretsBackend):
        def get_variable(self, key, **_):
            touched("vault")
            return "from the vault" if key == "stage" else None

        def get_conn_value(self, conn_id, **_):
            touched("vault")

    class Shipper(logging.Handler):
        def emit(self, record):
            touched("remote log")
"""
LOGGING = """
    from copy import deepcopy
    from airflow.config_templates.airflow_local_settings import DEFAULT_LOGGING_CONFIG

    CONFIG = deepcopy(DEFAULT_LOGGING_CONFIG)
    CONFIG["handlers"]["remote"] = {"class": "services.Shipper"}
    CONFIG["loggers"]["team"] = {"handlers": ["remote"]}
"""
STORE = f"""
    from {XCOM} import BaseXCom
    from services import touched

    class Store(BaseXCom):
        @staticmethod
        def serialize_value(value, **place):
            touched("xcom backend")
            return BaseXCom.serialize_value(value, **place)
"""
CONFIG = """
    [core]
    load_examples = False
    default_task_retries = 3
    xcom_backend = store.Store
    [secrets]
    backend = services.Vault
    [workers]
    secrets_backend = services.Vault
    [logging]
    logging_config_class = log_config.CONFIG
"""
OWN = """
    import os
    from pathlib import Path
    from airflow.models import Pool, Variable
    from airflow.hooks.base import BaseHook
    from airflow.models.dagbag import DagBag
    from airflow.settings import Session

    def test_variable():
        assert Variable.get("region") == "eu"

    def test_vault():
        assert Variable.get("stage", None) == "from the vault"

    def test_connection():
        assert BaseHook.get_connection("warehouse")

    def test_row():
        assert Session().query(Pool).filter_by(pool="reports").one().slots == 2

    def test_file():
        assert Path(os.environ["AIRFLOW_HOME"], "data", "regions.csv").read_text() == "eu"

    def test_dags():
        assert DagBag().dag_ids == ["orders"]

    def test_arithmetic():
        assert 1 == 2
"""
OURS = f"""
    import logging, os
    from unittest import mock
    import pytest
    from airflow import models, settings
    from airflow.configuration import conf
    from airflow.settings import Session, engine
    from {XCOM.replace("bases", "execution_time")} import XCom
    from sqlalchemy import text

    EARLY = Session()

    def work():
        logging.getLogger("team").warning("working")
        Variable.set("written", "by a task")
        return Variable.get("stage", "unset")

    def check(dag_maker, caplog):
        with dag_maker():
            task(work)()
        assert dag_maker.run().xcoms == {{"work": "unset"}}
        assert dag_maker.dag.tasks[0].retries == 3
        assert caplog.messages.count("working") == 1
        assert XCom.__name__ != "Store"
        assert conf.get("logging", "base_log_folder").startswith(os.environ["AIRFLOW_HOME"])

    def write_through_stale_references():
        for number, session in enumerate((Session(), EARLY)):
            session.add(models.Variable(key=f"stale{{number}}", val="x"))
            session.commit()
        with engine.begin() as connection:
            connection.execute(text("DELETE FROM slot_pool WHERE pool = 'reports'"))
        assert models.Variable.get("stale0") == models.Variable.get("stale1") == "x"

    def test_declared(dag_maker, run_task, caplog):
        check(dag_maker, caplog)
        assert run_task(task(work)()).xcom == "unset"
        write_through_stale_references()

    @pytest.fixture
    def own_environment():
        with mock.patch.dict(os.environ):
            yield

    def test_by_name(own_environment, request, caplog):
        check(request.getfixturevalue("dag_maker"), caplog)

    def test_after_by_name():
        assert models.Variable.get("stage", None) is None
        assert "windtunnel-" in os.environ["AIRFLOW_HOME"]
        write_through_stale_references()
"""


class Team:
    def __init__(self, project):
        self.project, self.home = project, project.path / "home"
        files = {"services.py": SERVICES, "log_config.py": LOGGING, "store.py": STORE}
        project.write({f"home/config/{name}": text for name, text in files.items()})
        project.write({"home/dags/orders.py": healthy("orders"), "home/data/regions.csv": "eu"})
        project.write({"home/airflow.cfg": CONFIG, "test_own.py": OWN, "test_with_ours.py": source(OURS)})
        self.env = {"AIRFLOW_HOME": str(self.home), "PYTHONPATH": str(self.home / "config")}
        command = [sys.executable, "-m", "airflow", "db", "migrate"]
        subprocess.run(command, env=project.environment(self.env), check=True, capture_output=True)
        with closing(sqlite3.connect(self.home / "airflow.db")) as database, database:
            database.executescript(
                "INSERT INTO variable (key, val, is_encrypted) VALUES ('region', 'eu', 0);"
                "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES ('reports', 2, 0);"
            )

    def run(self, *args, **env):
        (self.home / "touched.txt").write_text("")
        return self.project.run(*args, env={**self.env, **env})

    def state(self):
        files = [path for path in self.home.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}

    def run_and_leave_alone(self, *args, **env):
        (self.home / "touched.txt").write_text("")
        before = self.state()
        run = self.run(*args, **env)
        assert (self.home / "touched.txt").read_text() == ""
        assert self.state() == before
        return run


@pytest.fixture(scope="module")
def team(new_project):
    return Team(new_project())


@pytest.fixture(scope="module")
def mixed(team):
    return team.run_and_leave_alone("test_own.py", "test_with_ours.py::test_declared")


def test_their_suite_ends_the_same_with_and_without_the_plugin(team):
    ours, plain = (team.run("test_own.py", *flags) for flags in ([], ["-pno:pytest_windtunnel"]))
    assert ours.outcomes == plain.outcomes
    assert set(ours.failures) == {"test_connection", "test_arithmetic"}
    assert "sandbox" not in ours.output
    assert "vault" in (team.home / "touched.txt").read_text()


def test_with_a_dag_maker_test_added_their_home_and_services_are_left_alone(mixed):
    assert mixed.outcomes["test_declared"] == mixed.outcomes["test_dags"] == "passed", mixed


@pytest.mark.parametrize(
    ("test", "advice"),
    [
        ("test_variable", "no Variable 'region'. Seed it with airflow_variables_files"),
        ("test_vault", "no Variable 'stage'"),
        ("test_connection", "no Connection 'warehouse'. Seed it with airflow_connections_files"),
        ("test_row", "table slot_pool, which has none of your rows. Seed pools with airflow_pools"),
        ("test_file", "copies of dags, plugins, config, include only"),
    ],
)
def test_a_failure_for_what_the_sandbox_lacks_says_so(mixed, test, advice):
    assert (
        "sandbox, not in your Airflow home, because test_with_ours.py::test_declared uses"
        in mixed.failures[test]
    )
    assert advice in mixed.failures[test]


def test_another_failure_does_not_blame_the_sandbox(mixed):
    assert "sandbox" not in mixed.failures["test_arithmetic"]


def test_a_module_that_fails_to_import_for_lack_of_a_variable_is_told_too(team):
    team.project.write({"at_import.py": "from airflow.models import Variable\nVariable.get('region')"})
    output = team.run("at_import.py", "--airflow-home-retention=none").expect(2).output
    assert "because airflow_home_retention_policy or --airflow-home-retention is set" in output
    assert "no Variable 'region'" in output


def test_a_fixture_that_is_asked_for_by_name_opens_the_sandbox_for_the_rest_of_the_run(team):
    env = {"AIRFLOW__SECRETS__BACKEND": "services.Vault"}
    team.run_and_leave_alone("test_with_ours.py", "-k", "by_name", **env).expect(0)


def test_a_worker_leaves_the_home_alone_whatever_its_schema(team):
    env = {"AIRFLOW__DATABASE__SQL_ALCHEMY_SCHEMA": "team"}
    team.run_and_leave_alone("test_with_ours.py::test_declared", "-n1", **env).expect(0)


def test_unit_test_mode_gives_way_to_the_teams_settings(project):
    test = """
        from airflow.configuration import conf

        def test_options(dag_maker):
            assert not conf.getboolean("core", "unit_test_mode")
            assert conf.getint("core", "max_map_length") == 7
            with dag_maker():
                EmptyOperator(task_id="t")
            assert dag_maker.run().success
    """
    project.write({"airflow.cfg": "[core]\nmax_map_length = 7", "test_a.py": source(test)})
    project.run(env={"AIRFLOW_HOME": str(project.path), "AIRFLOW__CORE__UNIT_TEST_MODE": "True"}).expect(0)
