"""The `dag_corpus` fixture, tested from inside a project as a user would."""

import re

import pytest

from support import healthy, source

ORDERS = """
    import settings
    with DAG("orders", schedule="@daily", start_date=datetime(2024, 1, 1), catchup=True, tags=["sales"]):
        @task(owner="ann", pool="etl", retries=2, execution_timeout=timedelta(minutes=1), queue="big")
        def source():
            return [1]
        @task(max_active_tis_per_dag=3)
        def sink(value): ...
        sink.expand(value=source())
        sink.override(task_id="literal").expand(value=[1, 2])
"""
TESTS = """
    import dataclasses, os, sys
    from datetime import timedelta
    import pytest
    from pytest_windtunnel import dags_under

    def test_dags_hold_tags_flags_and_their_file(dag_corpus):
        dag = dag_corpus.dags["orders"]
        assert (dag.tags, dag.can_be_scheduled, dag.catchup) == (frozenset({"sales"}), True, True)
        assert (dag.fileloc, dag.location.line, dag.schedule) == (os.path.abspath("dags/team/orders.py"), 3, "@daily")
        assert not dag_corpus.dags["manual"].can_be_scheduled

    def test_tasks_hold_their_metadata(dag_corpus):
        source, sink, literal = dag_corpus.dags["orders"].tasks
        assert (source.owner, source.pool, source.retries, source.queue) == ("ann", "etl", 2, "big")
        assert (source.execution_timeout, source.downstream) == (timedelta(minutes=1), ("sink",))
        flags = [(t.is_mapped, t.mapped_over_runtime_data, t.max_active_tis_per_dag) for t in (source, sink, literal)]
        assert flags == [(False, False, None), (True, True, 3), (True, False, 3)]

    def test_every_dag_is_serialized_whatever_the_sample(dag_corpus):
        for dag in dag_corpus.dags.values():
            assert dag.serialized["fileloc"] == dag.fileloc
            assert dag.serialization_error is None and dag.serialization_seconds > 0

    def test_import_errors_are_keyed_by_absolute_path(dag_corpus):
        assert list(dag_corpus.import_errors) == [os.path.abspath("dags/broken.py")]
        assert "ZeroDivisionError" in dag_corpus.import_errors[os.path.abspath("dags/broken.py")]

    def test_stats_are_folder_relative_and_slowest_first(dag_corpus):
        stats = dag_corpus.dagbag_stats
        assert {s.file: (s.dag_num, s.task_num) for s in stats} == {
            "team/orders.py": (1, 3), "team_two/manual.py": (1, 1), "broken.py": (0, 0)}
        assert [s.duration for s in stats] == sorted((s.duration for s in stats), reverse=True)

    def test_a_lookup_names_the_innermost_frame_in_the_folder(dag_corpus):
        (lookup,) = dag_corpus.runtime_lookups
        assert (lookup.kind, lookup.key, lookup.line) == ("variable", "stage", 2)
        assert lookup.file == os.path.abspath("dags/settings.py")

    def test_the_producer_is_this_process_and_it_never_imported_airflow(dag_corpus):
        assert (dag_corpus.producer_pid, dag_corpus.producer_worker) == (os.getpid(), "master")
        assert "airflow" not in sys.modules

    def test_everything_is_read_only(dag_corpus):
        for mapping in (dag_corpus.dags, dag_corpus.import_errors, dags_under(dag_corpus, "dags", "team")):
            with pytest.raises(TypeError):
                mapping["x"] = None
        with pytest.raises(dataclasses.FrozenInstanceError):
            dag_corpus.dagbag_stats[0].file = "x"

    def test_dags_under_goes_by_path_component(dag_corpus):
        assert list(dags_under(dag_corpus, "dags", "team")) == ["orders"]
        assert list(dags_under(dag_corpus, "dags", ".")) == ["manual", "orders"]
        assert not dags_under(dag_corpus, "dags", "nowhere")
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().ini(airflow_dags_folder="dags", airflow_serialization_sample_size=1)
    return project.write(
        {
            "dags/team/orders.py": source(ORDERS),
            "dags/settings.py": "from airflow.models import Variable\nVariable.get('stage', 'dev')",
            "dags/team_two/manual.py": healthy("manual"),
            "dags/broken.py": healthy("broken", "1 / 0"),
            "test_corpus.py": TESTS,
        }
    ).run()


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", TESTS))
def test_inside_a_project(run, name):
    assert run.outcomes[name] == "passed", run


def test_no_lookup_gives_an_empty_tuple_and_one_file_may_stand_for_the_folder(project):
    test = """
        def test_one(request):
            corpus = request.getfixturevalue("dag_corpus")
            assert (list(corpus.dags), corpus.runtime_lookups, corpus.dagbag_stats[0].file) == (["a"], (), "a.py")
    """
    project.write(
        {"dags/a.py": healthy("a", "import b"), "dags/b.py": "", "dags/c.py": healthy("c"), "test_a.py": test}
    )
    project.run("--dag-folder=dags/a.py").expect(0)


def test_without_a_folder_the_fixtures_fail_and_name_the_option(project):
    run = (
        project.write({"test_a.py": "def test_a(dag_corpus): pass\ndef test_b(dag_bag): pass"})
        .run()
        .expect(1)
    )
    assert all("--dag-folder" in run.failures[name] for name in ("test_a", "test_b"))
