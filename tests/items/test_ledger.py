"""One project through the life of its baseline, and the file's format."""

from types import SimpleNamespace

import pytest

from pytest_windtunnel.compat.version import AIRFLOW
from support import healthy, source

FILE = "airflow-baseline.txt"
LOOKUP = "Variable.get('région', 'x')"
RULE = """
    from pytest_windtunnel import Finding

    def described(corpus):
        yield Finding(corpus.dags["a"], "has no description")
        yield Finding(corpus.dags["a"], "is a little odd", warning=True, subject="a")

    def pytest_airflow_rules():
        return [described]
"""


def pooled(dag_id):
    return source(f"with DAG({dag_id!r}, schedule=None):\n    EmptyOperator(task_id='t', pool='nowhere')")


@pytest.fixture(scope="module")
def life(new_project):
    project = new_project().ini(airflow_smoke=True, airflow_dags_folder="dags")
    steps = {}

    def step(name, files, *args):
        steps[name] = project.write(files).run(*args), project.read(FILE)

    start = {"dags/a.py": healthy("a", LOOKUP), "dags/b é.py": pooled("b"), "dags/c.py": pooled("c")}
    step("accept", {**start, "conftest.py": RULE}, "--airflow-smoke-accept", "-n2")
    edited = (
        project.read(FILE).replace("dags/c.py", "\n# Until March.\n  dags/c.py").replace("uses the", "had a")
    )
    saved = edited.replace("\n", "\r\n").encode("utf-8-sig")
    step("moved", {"dags/a.py": healthy("a", f"pass\npass\n{LOOKUP}"), FILE: saved})
    step("changed", {"dags/a.py": healthy("a", f"{LOOKUP}\n{LOOKUP}"), "dags/b é.py": healthy("b")})
    step("partial", {}, "--airflow-smoke-accept", "-k", "variable")
    step("broken", {"dags/c.py": "import airflow  # dag\n1 / 0", "conftest.py": ""}, "--airflow-smoke-accept")
    return SimpleNamespace(**steps)


def test_accepting_writes_a_sorted_versioned_file_and_passes(life):
    run, text = life.accept
    assert (
        "5 findings accepted in airflow-baseline.txt (5 added, 0 pruned): 2 breaks, 3 habits"
        in run.expect(0).output
    )
    assert text.splitlines()[1:] == [
        "version: 2",
        "",
        "[breaks]",
        "dags/b%20é.py: test_pool_references_exist: b t nowhere  # task 't' of Dag 'b' uses the unknown pool 'nowhere'",
        "dags/c.py: test_pool_references_exist: c t nowhere  # task 't' of Dag 'c' uses the unknown pool 'nowhere'",
        "",
        "[habits]",
        "dags/a.py: test_described: a  # is a little odd",
        "dags/a.py: test_described: has no description",
        'dags/a.py: test_no_top_level_variable_access: région  # Variable.get("région") runs on every parse',
    ]


def test_accepting_lists_the_breaks_and_no_habit(life):
    listed = life.accept[0].output.partition("production still has them:\n")[2].partition("Dag folder")[0]
    assert [line.split(": ")[0].strip() for line in listed.splitlines()] == ["dags/b é.py:3", "dags/c.py:3"]


def test_entries_survive_moved_lines_other_words_and_an_editor(life):
    output = life.moved[0].expect(0).output
    assert "5 findings accepted by airflow-baseline.txt: 2 breaks, 3 habits\n" in output
    assert "no longer" not in output
    assert "a little odd" not in output


def test_one_more_of_an_accepted_finding_fails(life):
    failures = life.changed[0].expect(1).failures
    assert list(failures) == ["test_no_top_level_variable_access"]
    assert "dags/a.py:3: " in failures["test_no_top_level_variable_access"]
    assert "the new one may be on line 2" in failures["test_no_top_level_variable_access"]


def test_an_entry_that_no_longer_matches_is_reported_and_left_in_place(life):
    run, text = life.changed
    assert "1 entry of airflow-baseline.txt no longer matches" in run.output
    assert "\n    dags/b%20é.py: test_pool_references_exist" in run.output
    assert text == life.moved[1]


def test_a_partial_run_keeps_what_it_did_not_check(life):
    run, text = life.partial
    assert "(1 added, 0 pruned)" in run.expect(0).output
    assert set(life.accept[1].replace("uses the", "had a").splitlines()) < set(text.splitlines())


def test_an_import_error_is_never_accepted_and_its_file_keeps_its_entries_and_comments(life):
    run, text = life.broken
    assert list(run.expect(1).failures) == ["test_dag_bag_integrity"]
    assert "ZeroDivisionError" not in text
    assert "# Until March.\ndags/c.py: test_pool" in text


def test_an_update_prunes_fixed_faults_and_removed_rules(life):
    run, text = life.broken
    assert "(0 added, 3 pruned)" in run.output
    assert "b%20" not in text
    assert "test_described" not in text


def test_an_accepted_outside_dag_does_not_hide_a_new_one(project):
    module = "airflow.providers.standard" if AIRFLOW >= (3, 0) else "airflow"
    triggers = f"""
        from {module}.operators.trigger_dagrun import TriggerDagRunOperator
        with DAG("a", schedule=None):
            TriggerDagRunOperator(task_id="one", trigger_dag_id="known")
            TriggerDagRunOperator(task_id="two", trigger_dag_id="mistyped")
    """
    entry = "dags/a.py: test_cross_dag_references: task 'one' of Dag 'a' triggers Dag 'known'"
    project.write({"dags/a.py": source(triggers), FILE: f"version: 1\n{entry}, which is not in this folder"})
    output = project.smoke("-k", "cross_dag").expect(0).output
    assert "'mistyped'" in output
    assert "'known'" not in output


def test_an_empty_folder_is_never_accepted(project):
    before = "version: 1\ndags/a.py: test_forbid_catchup: x\n"
    run = project.write({"dags/notes.txt": "", FILE: before}).smoke("--airflow-smoke-accept").expect(1)
    assert "No Dag was found" in run.output
    assert project.read(FILE) == before


def test_a_files_own_item_accepts_only_for_that_file(project):
    other = "dags/other.py: dag-import: declares no Dag"
    project.write(
        {"dags/a.py": source(""), "dags/other.py": healthy("o"), "accepted.txt": f"version: 1\n{other}"}
    )
    project.ini(airflow_collect_dags_folder="dags", airflow_smoke_baseline="accepted.txt")
    project.run("dags/a.py", "--airflow-smoke-accept").expect(0)
    assert project.read("accepted.txt") == (
        f"version: 2\n\n[breaks]\ndags/a.py: dag-import: no Dag  # declares no Dag\n\n[version 1]\n{other}\n"
    )


def test_a_newer_format_is_refused_and_left_alone(project):
    run = project.write({FILE: "# Ours.\nversion: 3\n???"}).smoke("--airflow-smoke-accept").expect(4)
    assert "airflow-baseline.txt:2: has format version 3" in run.output
    assert project.read(FILE) == "# Ours.\nversion: 3\n???"
