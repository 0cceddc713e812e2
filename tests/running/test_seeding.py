import os

import pytest
from airflow.configuration import conf
from airflow.models import Connection as StoredConnection
from airflow.models import DagModel, DagRun
from running.kit import BaseHook, Connection, Variable, task

from pytest_windtunnel.config import airflow_config, env_var_name


def look_up():
    connection = BaseHook.get_connection("db")
    return [Variable.get("region"), connection.conn_type, connection.port, connection.extra_dejson]


def test_seeded_secrets_reach_tasks_and_the_tests_body(dag_maker, airflow_variables, airflow_connections):
    airflow_variables({"region": "eu"})
    airflow_connections({"db": {"port": 5432, "extra": '{"ssl": true}'}})
    with dag_maker():
        task(look_up)()
    assert dag_maker.run().xcoms["look_up"] == look_up() == ["eu", "generic", 5432, {"ssl": True}]


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"a": {1}}, TypeError),
        ({1: "a"}, TypeError),
        (["a"], TypeError),
        ({"": "a"}, ValueError),
        ({"a" * 251: "a"}, ValueError),
    ],
)
def test_a_wrong_variable_is_refused(airflow_variables, values, error):
    with pytest.raises(error, match="Variable"):
        airflow_variables(values)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ("postgres://u:s3cret@h:port", ValueError),
        ("s3cret", ValueError),
        (["s3cret"], TypeError),
        ({"uri": "postgres://u:s3cret@h"}, ValueError),
        ({"port": "s3cret"}, TypeError),
        ({"port": True}, TypeError),
        ({"extra": {"token": {"s3cret"}}}, TypeError),
        ({"extra": '["s3cret"]'}, ValueError),
    ],
)
def test_a_wrong_connection_is_refused_without_its_secret(airflow_connections, fields, error):
    with pytest.raises(error, match="Connection 'db'") as raised:
        airflow_connections({"db": fields})
    assert "s3cret" not in str(raised.value)


def test_a_seed_that_would_be_hidden_or_doubled_is_refused(
    airflow_variables, airflow_connections, monkeypatch
):
    monkeypatch.setenv("AIRFLOW_CONN_DB", "sqlite://")
    with pytest.raises(ValueError, match="AIRFLOW_CONN_DB is set"):
        airflow_connections({"db": {}})
    airflow_variables({"region": "eu"})
    with pytest.raises(ValueError, match="already in the database"):
        airflow_variables({"region": "us"})


def test_options_and_variables_last_for_the_block(monkeypatch):
    monkeypatch.setenv("STAGE", "prod")
    before = conf.get("core", "max_map_length")
    with airflow_config({("core", "max_map_length"): "2"}, env={"STAGE": None}):
        assert (conf.getint("core", "max_map_length"), os.environ.get("STAGE")) == (2, None)
    assert (conf.get("core", "max_map_length"), os.environ["STAGE"]) == (before, "prod")
    assert env_var_name("providers.odbc", "allow") == "AIRFLOW__PROVIDERS_ODBC__ALLOW"


def test_settings_can_be_recomputed(tmp_path):
    from airflow import settings

    before = settings.DAGS_FOLDER
    with airflow_config({("core", "dags_folder"): str(tmp_path)}, refresh_settings=True):
        assert str(tmp_path) == settings.DAGS_FOLDER
    assert before == settings.DAGS_FOLDER


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": {"AIRFLOW__CORE__X": "1"}}, "is an Airflow option"),
        ({"overrides": {("core", "x"): 1}}, "must be a string"),
        ({"overrides": {"core.x": "1"}}, r"\(section, key\)"),
        ({"overrides": {("database", "sql_alchemy_conn"): None}}, "sandbox owns"),
    ],
)
def test_a_wrong_option_is_refused(airflow_configure, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        airflow_configure(**arguments)


URI = "postgres://ada:s3cret@db.example.com:5433/orders?sslmode=require"


@pytest.mark.parametrize(
    "given",
    [
        lambda: {"db": URI},
        lambda: {"db": {"conn_type": "postgres", "port": 5433, "extra": {"sslmode": "require"}}},
        lambda: {"db": '{"conn_type": "postgres", "port": 5433, "extra": {"sslmode": "require"}}'},
        lambda: {"db": StoredConnection(uri=URI)},
        lambda: [StoredConnection("db", uri=URI)],
        lambda: Connection(conn_id="db", conn_type="postgres", port=5433, extra='{"sslmode": "require"}'),
    ],
    ids=["uri", "dict extra", "json", "model", "list", "one"],
)
def test_a_connection_can_be_given_as_people_have_it(given, run_task, airflow_variables, airflow_connections):
    expected = ["eu", "postgres", 5433, {"sslmode": "require"}]
    assert run_task(task(look_up)(), variables={"region": "eu"}, connections=given()).xcom == expected
    airflow_variables({"region": "eu"})
    airflow_connections(given())
    assert look_up() == expected


def test_a_variable_can_be_any_json_value(airflow_variables):
    values = {"object": {"a": [1]}, "number": 2.5, "flag": False, "nothing": None}
    airflow_variables(values)
    assert {key: Variable.get(key, deserialize_json=True) for key in values} == values


def test_a_connection_can_be_set_without_the_database(create_connection_without_db):
    create_connection_without_db(StoredConnection("db", uri=URI))
    assert BaseHook.get_connection("db").password == "s3cret"


def test_dags_and_runs_from_earlier_fixtures_can_be_cleaned_away(create_dummy_dag, session, request):
    create_dummy_dag()
    request.getfixturevalue("clean_dags_dagruns_and_dagbundles")
    assert [session.query(model).count() for model in (DagModel, DagRun)] == [0, 0]
