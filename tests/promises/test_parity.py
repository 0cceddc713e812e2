"""The truth is what the installed Dag processor records for the same folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.engine import make_url
from sqlalchemy.pool import NullPool

from pytest_windtunnel.compat.version import AIRFLOW
from support import healthy, source, zipped

TIMETABLE = """
    from airflow.plugins_manager import AirflowPlugin
    from airflow.timetables.simple import OnceTimetable

    class Known(OnceTimetable): pass
    class Unknown(OnceTimetable): pass
    class Plugin(AirflowPlugin):
        name, timetables = "times", [Known]
"""
POLICY = """
    from airflow.exceptions import AirflowClusterPolicySkipDag, AirflowClusterPolicyViolation

    def dag_policy(dag):
        if dag.dag_id in ("skipped", "forbidden"):
            raise (AirflowClusterPolicySkipDag if dag.dag_id == "skipped" else AirflowClusterPolicyViolation)("no")
"""
START = "start_date=datetime(2024, 1, 1), catchup=False"
FILES = {
    "good.py": healthy("good", "import helper"),
    "helper.py": "",
    "team/nested.py": healthy("nested", "from helper import __name__"),
    "decorated.py": source(
        "@dag(schedule=None)\ndef decorated():\n    EmptyOperator(task_id='a')\ndecorated()"
    ),
    "bom.py": ("\ufeff" + healthy("bom")).encode(),
    "default.py": healthy("default", "Variable.get('stage', 'dev')"),
    "registered.py": healthy("registered", "from times import Known", f"schedule=Known(), {START}"),
    "unregistered.py": healthy("unregistered", "from times import Unknown", f"schedule=Unknown(), {START}"),
    "missing_module.py": healthy("missing_module", "import no_such_module"),
    "from_root.py": healthy("from_root", "import dags.helper"),
    "syntax.py": healthy("syntax", "def ("),
    "bad_cron.py": healthy("bad_cron", "", f"schedule='61 * * * *', {START}"),
    "half.py": healthy("half")
    + "with DAG('cycle', schedule=None):\n    a = EmptyOperator(task_id='a')\n    a >> EmptyOperator(task_id='b') >> a",
    "executor.py": source(
        "with DAG('executor', schedule=None):\n    EmptyOperator(task_id='a', executor='Nowhere')"
    ),
    "skipped.py": healthy("skipped"),
    "forbidden.py": healthy("forbidden"),
    "bundle.zip": zipped({"in_zip.py": healthy("in_zip")}),
    "script.py": "1 / 0",
    "drafts/old.py": healthy("old", "1 / 0"),
    ".airflowignore": "drafts",
}
PROBE = """
    import json

    def test_probe(dag_corpus):
        unstored = {dag.dag_id: dag.fileloc for dag in dag_corpus.dags.values() if dag.serialized is None}
        found = sorted(dag_corpus.dags.keys() - unstored), [*dag_corpus.import_errors, *unstored.values()]
        json.dump(found, open("ours.json", "w"))
"""


@pytest.fixture
def database_url(project):
    if AIRFLOW >= (3, 0):
        yield f"sqlite:///{project.temp}/airflow.db"
        return
    if not (given := os.environ.get("WINDTUNNEL_TEST_POSTGRES_URL")):
        pytest.skip("Airflow 2's dag-processor refuses SQLite; set WINDTUNNEL_TEST_POSTGRES_URL")
    url, name = make_url(given), f"parity_{os.getpid()}"
    with create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as server:
        server.execute(text(f"CREATE DATABASE {name}"))
        yield url.set(database=name).render_as_string(hide_password=False)
        server.execute(text(f"DROP DATABASE {name} WITH (FORCE)"))


def test_dag_ids_and_failing_files_equal_those_of_the_dag_processor(project, database_url):
    project.write({f"dags/{name}": content for name, content in FILES.items()})
    project.write(
        {"plugins/times.py": TIMETABLE, "config/airflow_local_settings.py": POLICY, "test_probe.py": PROBE}
    )
    project.run("--dag-folder=dags").expect(0)
    dag_ids, failing = json.loads(project.read("ours.json"))

    environment = project.environment(
        {
            "AIRFLOW_HOME": str(project.path),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__SCHEDULER__STANDALONE_DAG_PROCESSOR": "True",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database_url,
        }
    )
    for command in (["db", "migrate"], ["dag-processor", "-n", "1"]):
        airflow = [Path(sys.executable).with_name("airflow"), *command]
        done = subprocess.run(
            airflow, env=environment, cwd=project.temp, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
    with create_engine(database_url, poolclass=NullPool).connect() as database:
        stored = sorted(database.scalars(text("select dag_id from serialized_dag")))
        refused = {Path(name).name for name in database.scalars(text("select filename from import_error"))}

    assert {"good", "registered", "in_zip"} <= set(stored)
    assert {"syntax.py", "forbidden.py", "unregistered.py"} <= refused
    assert dag_ids == stored
    assert {Path(path).name for path in failing} == refused


def test_a_file_finds_the_certificates_that_it_loads_and_hears_of_a_damaged_file(project):
    context = "import certifi, ssl; context = ssl.create_default_context(cafile={})"
    project.write(
        {
            "dags/good.py": healthy(
                "good", context.format("certifi.where()") + "\nassert context.get_ca_certs()"
            )
        }
    )
    project.write({"dags/bad.py": healthy("bad", context.format("__file__"))})
    failure = project.smoke("-k", "integrity").expect(1).failures["test_dag_bag_integrity"]
    assert "dags/bad.py:2: SSLError" in failure
    assert "good" not in failure
