"""What shows only across tests, or in pytest's own output. The tests share one run of pytest."""

import pytest

from support import IMPORTS

TESTS = f"""
    {IMPORTS}
    import logging
    import pytest
    from airflow.configuration import conf
    from airflow.models import DagModel, Variable as StoredVariable
    from airflow.utils.session import create_session
    from sqlalchemy import inspect, text
    from pytest_windtunnel.matchers import succeeded

    def count_rows():
        with create_session() as session:
            tables = inspect(session.get_bind()).get_table_names()
            return {{name: session.scalar(text(f'SELECT count(*) FROM "{{name}}"')) for name in tables}}

    @pytest.fixture(scope="module")
    def rows_at_first():
        StoredVariable.set("of_the_module", "kept")
        return count_rows()

    def test_writes(rows_at_first, dag_maker, session, airflow_variables, airflow_connections, airflow_configure):
        airflow_configure({{("core", "max_map_length"): "7"}})
        airflow_variables({{"api_secret": "commonword"}})
        airflow_connections({{"db": {{}}}})
        with dag_maker():
            task(task_id="write")(lambda: Variable.set("of_a_task", Variable.get("api_secret")) or 1)()
        assert dag_maker.run().success
        StoredVariable.set("of_the_module", "changed")
        session.execute(text("DELETE FROM slot_pool"))
        session.commit()
        session.execute(text("DELETE FROM log_template WHERE id < 0"))

    def test_later(rows_at_first, run_task, caplog):
        assert count_rows() == rows_at_first
        assert StoredVariable.get("of_the_module") == "kept"
        assert conf.getint("core", "max_map_length") == 7
        run_task(task(task_id="say")(lambda: logging.getLogger("team").warning("commonword"))())
        assert "commonword" in caplog.messages

    def test_pools_and_folders(dag_maker, airflow_home, airflow_dags_folder, pytestconfig):
        with dag_maker():
            task(task_id="load", pool="warehouse")(lambda: 1)()
        assert dag_maker.run().success
        assert dag_maker.session.scalar(text("SELECT pool FROM slot_pool WHERE slots = 3")) == "it's; a pool"
        assert (airflow_home / "airflow.db").exists()
        assert airflow_dags_folder == pytestconfig.rootpath / "dags"

    def test_comparison(dag_maker):
        def fetch_the_order():
            raise LookupError("no such order")

        with dag_maker():
            for number in range(9):
                task(task_id=f"step{{number}}")(fetch_the_order if number == 8 else lambda: 1)()
        assert dag_maker.run() == {{f"step{{number}}": succeeded() for number in range(9)}}

    @pytest.mark.requires_airflow2
    def test_two(): pass

    @pytest.mark.requires_airflow3
    @pytest.mark.compat
    @pytest.mark.postgres
    def test_three(): pass

    @pytest.mark.environment("here")
    def test_here(): pass

    @pytest.mark.environment("away")
    def test_away(): pass

    @pytest.mark.environment("typo")
    def test_typo(): pass
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().write({"test_all.py": TESTS, "dags/.keep": ""})
    project.ini(
        airflow_dags_folder="dags",
        airflow_pools=["warehouse = 2", "it's; a pool = 3"],
        airflow_environments=["here = dags", "away = nowhere"],
    )
    return project.run("--strict-markers")


def test_nothing_that_one_test_writes_is_there_for_the_next(run):
    assert (run.outcomes["test_writes"], run.outcomes["test_later"]) == ("passed", "passed"), run


def test_declared_pools_exist_and_the_folder_fixtures_point_at_them(run):
    assert run.outcomes["test_pools_and_folders"] == "passed", run


def test_a_failed_comparison_shows_the_whole_table_and_traceback_without_verbosity(run):
    assert "! step8  success   failed, LookupError('no such order')" in run.output
    assert "in fetch_the_order\n" in run.output
    assert "step7  success" in run.output


def test_markers_skip_by_version_and_environment(run):
    assert sorted(run.outcomes[name] for name in ("test_two", "test_three")) == ["passed", "skipped"]
    assert [run.outcomes[f"test_{name}"] for name in ("here", "away", "typo")] == [
        "passed",
        "skipped",
        "error",
    ]
    assert "airflow_environments" in run.failures["test_typo"]
