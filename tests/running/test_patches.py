import importlib
import sys
from unittest import mock

import pytest
from running.kit import AIRFLOW

from support import source

if AIRFLOW >= (3, 2):
    from airflow.dag_processing.dagbag import DagBag
else:
    from airflow.models.dagbag import DagBag

ORDERS = """
    from smtplib import SMTP as Client

    import enum, types, uuid

    class Mode(enum.Enum):
        FULL = 1
        DELTA = 2

    MODE = Mode.FULL
    TOKEN = uuid.uuid4().hex
    CONFIG = {"load": {"size": 1}}
    api = types.SimpleNamespace(client=types.SimpleNamespace(get=lambda: "real get"))

    def constants(token=TOKEN):
        return [MODE is Mode.FULL, MODE is Mode.DELTA, token == TOKEN, CONFIG["load"]["size"], api.client.get()]

    LIMIT = 10
    CALLS = []

    def fetch():
        return "real fetch"

    def through_helper():
        return fetch()

    class Ledger:
        def total(self):
            return "real total"

    class Export(BaseOperator):
        def target(self):
            return "real target"

        def execute(self, context):
            return [self.target(), isinstance(self, Export), LIMIT]

    @dag(schedule=None)
    def orders():
        @task
        def load():
            CALLS.append("load")
            return [Client.__name__ if isinstance(Client, type) else Client().name, through_helper(), Ledger().total()]

        load()
        Export(task_id="export")

    with DAG("constants", schedule=None):
        PythonOperator(task_id="read", python_callable=lambda: constants())

    orders_dag = orders()
"""
REAL = {"load": ["SMTP", "real fetch", "real total"], "export": ["real target", True, 10]}


@pytest.fixture(params=["parsed first", "imported first"])
def dags(request, tmp_path, monkeypatch, session):
    path = tmp_path / "dags_root" / "team" / "orders.py"
    path.parent.mkdir(parents=True)
    path.write_text(source(ORDERS))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "dags_root")
    if request.param == "imported first":
        importlib.import_module("team.orders")
    bag = DagBag(dag_folder=str(path.parent), collect_dags=False)
    yield {dag.dag_id: dag for dag in bag.process_file(str(path))}
    for name in [name for name in sys.modules if name.partition(".")[0] in ("team", "dags_root")]:
        del sys.modules[name]


@pytest.fixture
def dag(dags):
    return dags["orders"]


def test_a_patch_changes_only_what_it_patches(dags, run_dag, monkeypatch):
    def read():
        return run_dag(dags["constants"]).xcoms["read"]

    with mock.patch("team.orders.fetch"):
        assert read() == [True, False, True, 1, "real get"]
    orders = sys.modules["team.orders"]
    with mock.patch.dict(orders.CONFIG["load"], size=2), mock.patch("team.orders.api.client.get", str):
        assert read() == [True, False, True, 2, ""]
    monkeypatch.setattr(orders, "MODE", orders.Mode.DELTA)
    assert read() == [False, True, True, 1, "real get"]


def test_every_kind_of_patch_by_dotted_path_reaches_the_run_and_then_ends(dag, run_dag, monkeypatch):
    with (
        mock.patch("team.orders.Client") as client,
        mock.patch("team.orders.fetch", lambda: "fake fetch"),  # noqa: PT008
        mock.patch("team.orders.Ledger.total", autospec=True, return_value="fake total"),
        mock.patch("team.orders.Export.target", lambda self: "fake target"),  # noqa: PT008
        mock.patch("team.orders.LIMIT", 2),
    ):
        client.return_value.name = "fake client"
        result = run_dag(dag)
    assert result.xcoms == {
        "load": ["fake client", "fake fetch", "fake total"],
        "export": ["fake target", True, 2],
    }
    assert run_dag(dag).xcoms == REAL
    assert sys.modules["team.orders"].CALLS == []


def test_a_patch_reaches_a_task_run_alone(dag, run_task):
    with mock.patch("team.orders.fetch", return_value="fake"):
        assert run_task(dag.get_task("load")).xcom[1] == "fake"


def test_a_patch_is_not_undone_by_an_import_under_another_name(dag, run_dag):
    importlib.import_module("team.orders")
    with mock.patch("dags_root.team.orders.LIMIT", 2), mock.patch("team.orders.fetch", return_value="fake"):
        result = run_dag(dag)
    assert (result.xcoms["export"][2], result.xcoms["load"][1]) == (2, "fake")


def test_a_dag_that_the_test_imported_keeps_its_own_patches(dag, run_dag):
    imported = importlib.import_module("team.orders").orders_dag
    with mock.patch("team.orders.LIMIT", 2), mock.patch("dags_root.team.orders.fetch", return_value="fake"):
        result = run_dag(imported)
    assert (result.xcoms["export"][2], result.xcoms["load"][1]) == (2, "fake")
