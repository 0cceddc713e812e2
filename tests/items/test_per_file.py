import pytest

from support import healthy

CASES = """
    from airflow.models.param import Param
    PYTEST_DAG_CASES = {"stale": {}}
    PYTEST_DAG_CASES: dict = {"dev": {"stage": "dev"}, "odd": {"stage": 1}, "typo": {"stag": "dev"}}
"""
FILES = {
    "good.py": healthy("good", "import _private"),
    "team/broken.py": healthy("broken", "PYTEST_DAG_CASES = {'any': {}}\n1 / 0"),
    "dies.py": healthy("dies", "import os; os._exit(0)"),
    "params.py": healthy("params", CASES, "schedule=None, params={'stage': Param('dev', type='string')}"),
    "no_dag.py": "import airflow  # dag",
    "script.py": "open('ran', 'w')",
    "test_like.py": healthy("like", "def test_inside(): pass"),
    "_private.py": "",
    "drafts/old.py": healthy("old", "1 / 0"),
    "drafts/test_kept.py": "def test_kept(): pass",
    ".airflowignore": "drafts",
}


def with_files(project):
    return project.write({f"dags/{name}": text for name, text in FILES.items()}).write(
        {"tests/test_own.py": "def test_own(): pass"}
    )


@pytest.fixture(scope="module")
def both(new_project):
    project = with_files(new_project())
    return project, project.smoke("--collect-dag-folder=dags", "-k", "not smoke or integrity")


def test_each_file_and_case_passes_or_fails_on_its_own(both):
    assert both[1].outcomes == {
        "dags.good::dag-import": "passed",
        "dags.team.broken::dag-import": "failed",
        "dags.team.broken::dag-params[any]": "failed",
        "dags.dies::dag-import": "failed",
        "dags.params::dag-import": "passed",
        "dags.params::dag-params[dev]": "passed",
        "dags.params::dag-params[odd]": "failed",
        "dags.params::dag-params[typo]": "failed",
        "dags.no_dag::dag-import": "failed",
        "dags.script::dag-import": "failed",
        "dags.test_like::dag-import": "passed",
        "test_kept": "passed",
        "test_own": "passed",
        "test_dag_bag_integrity": "failed",
    }


def test_a_file_has_the_same_message_as_in_the_catalog(both):
    failures = both[1].failures
    for name in ("dags.team.broken::dag-import", "dags.dies::dag-import"):
        assert failures[name] in failures["test_dag_bag_integrity"]


def test_a_bad_case_names_the_param(both):
    assert "has no param 'stag'" in both[1].failures["dags.params::dag-params[typo]"]
    assert "rejects param 'stage'" in both[1].failures["dags.params::dag-params[odd]"]


def test_a_file_that_safe_mode_skips_is_not_run(both):
    assert "safe mode" in both[1].failures["dags.script::dag-import"]
    assert not (both[0].path / "ran").exists()


@pytest.mark.parametrize(
    ("args", "count"),
    [
        (["tests", "-m", "db_test and not smoke"], 11),
        (["-otestpaths=tests", "--deselect", "dags/params.py::dag-params", "--ignore=dags/team"], 6),
        (["dags/team"], 2),
        (["dags/params.py::dag-import"], 1),
        (["tests/test_own.py"], 0),
    ],
    ids=str,
)
def test_the_folder_is_collected_once_unless_the_arguments_name_files_or_a_part_of_it(project, args, count):
    run = with_files(project).run("--collect-dag-folder=dags", "--collect-only", "-q", *args).expect(0)
    assert run.output.count("::dag-") == count


def test_a_malformed_declaration_is_a_collection_error_and_the_file_is_not_imported(project):
    project.write({"dags/a.py": healthy("a", "open('ran', 'w')\nPYTEST_DAG_CASES = dict(a={})")})
    assert (
        "dags/a.py:3: PYTEST_DAG_CASES must be a literal"
        in project.run("--collect-dag-folder=dags").expect(2).output
    )
    assert not (project.path / "ran").exists()


def test_a_folder_without_files_is_an_error(project):
    project.write({"dags/_only.py": "", "test_own.py": "def test_own(): pass"})
    assert "airflow_collect_dags_folder" in project.run("--collect-dag-folder=dags").expect(2).output
