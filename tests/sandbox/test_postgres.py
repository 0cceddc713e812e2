import os
import socket

import pytest
from sqlalchemy import create_engine, inspect, text
from sqlalchemy.engine import make_url
from sqlalchemy.pool import NullPool

from pytest_windtunnel.sandbox import postgres
from support import IMPORTS

URL = os.environ.get("WINDTUNNEL_TEST_POSTGRES_URL")
needs_server = pytest.mark.skipif(not URL, reason="WINDTUNNEL_TEST_POSTGRES_URL is not set")
pytestmark = pytest.mark.postgres

TESTS = f"""
    {IMPORTS}
    import pytest
    from airflow.models import Variable as StoredVariable
    from sqlalchemy import text

    @pytest.fixture(scope="module")
    def seeded():
        StoredVariable.set("kept", 'a "quoted", (odd) \\\\\\\\ value')

    @pytest.mark.parametrize("number", range(6))
    def test_run(seeded, number, dag_maker, session, airflow_variables):
        assert session.scalar(text("SELECT count(*) FROM dag_run")) == 0
        airflow_variables({{"number": str(number)}})
        with dag_maker("same"):
            values = task(task_id="read", pool="small")(lambda: [Variable.get("number"), Variable.get("kept")])()
            task(task_id="echo")(lambda x: x).expand(x=values)
        assert dag_maker.run().xcoms["echo"] == [str(number), 'a "quoted", (odd) \\\\\\\\ value']
        with open("databases.txt", "a") as seen:
            print(session.scalar(text("SELECT current_database()")), file=seen)
"""


@needs_server
def test_each_worker_gets_a_database_that_is_dropped_and_the_named_one_is_untouched(project):
    project.write({"test_run.py": TESTS}).ini(airflow_pools="small = 1")
    project.run("-n2", f"--airflow-db-url={URL}").expect(0)
    used = set(project.read("databases.txt").split())
    assert len(used) == 2
    with create_engine(postgres._server_url(URL), poolclass=NullPool).connect() as server:
        assert not used & set(server.scalars(text("SELECT datname FROM pg_database")))
        assert inspect(server).get_table_names() == []


def assert_one_error_without(password, run):
    assert list(run.outcomes.values()) == ["error"], run
    assert "airflow_db_url: cannot create a test database on the Postgres server at" in run.output
    assert password not in run.output
    assert "Traceback" not in run.output


TWO_TESTS = {"test_two.py": "def test_one(session): pass\ndef test_two(session): pass"}


@needs_server
def test_an_unreachable_server_is_one_error_without_the_password(project):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        project.write(TWO_TESTS).ini(
            airflow_db_url=f"postgresql://me:hunter2@127.0.0.1:{unused.getsockname()[1]}/x"
        )
        assert_one_error_without("hunter2", project.run("--showlocals"))


@needs_server
def test_a_wrong_password_is_not_repeated(project):
    wrong = make_url(URL).set(password="hunter2").render_as_string(hide_password=False)
    assert_one_error_without("hunter2", project.write(TWO_TESTS).run(f"--airflow-db-url={wrong}"))


@needs_server
def test_a_database_named_in_the_query_is_not_the_one_used(tmp_path):
    own = make_url(postgres.own_url("postgres://me:p%40ss@host/real?dbname=real&sslmode=require", tmp_path))
    assert (own.database[:11], own.password, dict(own.query)) == (
        "windtunnel_",
        "p@ss",
        {"sslmode": "require"},
    )


@pytest.mark.parametrize(
    "url", ["mysql://me:hunter2@host/db", "me:hunter2@host", "postgresql://me:hunter2/db"]
)
def test_a_url_that_is_not_postgres_is_refused_without_being_quoted(url, tmp_path):
    with pytest.raises(pytest.UsageError, match="expected postgresql://") as raised:
        postgres.own_url(url, tmp_path)
    assert "hunter2" not in str(raised.value)
