"""The base is parsed with its own code, wherever the project keeps it."""

import pytest
from plan.history import commit, edit, git, run_plan, section

from support import source

# What `pip install -e` leaves behind, where the build tool maps packages with a finder.
FINDER = """
import importlib.util, os, sys

class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "mapped":
            return importlib.util.spec_from_file_location(name, {path!r})

sys.meta_path.append(Finder)
"""
POLICY = "def task_policy(task):\n    if task.task_id == 'policed':\n        task.retries = 1\n"


def echoing(dag_id, before, task_id="echo"):
    body = f"BashOperator(task_id={task_id!r}, bash_command=f'echo {{WORD}}')"
    return source(f"{before}\nwith DAG({dag_id!r}, schedule=None):\n    {body}\n")


@pytest.fixture(scope="module")
def run(new_project):
    """The project lies in a folder of its repository, and xdist is at work."""
    project = new_project()
    top = project.path
    libraries = ["src/on_path.py", "lib/mapped/__init__.py", "fixed/by_literal.py"]
    commit(
        project,
        {
            **dict.fromkeys(libraries, "WORD = 'old'\n"),
            "airflow/pytest.ini": "[pytest]\n",
            "airflow/config/airflow_local_settings.py": POLICY,
            "airflow/dags/on_path_dag.py": echoing("on_path", "from on_path import WORD"),
            "airflow/dags/mapped_dag.py": echoing("mapped", "from mapped import WORD"),
            "airflow/dags/literal.py": echoing(
                "literal", f"import sys; sys.path.append('{top}/fixed'); from by_literal import WORD"
            ),
            "airflow/dags/policed.py": echoing("policed", "WORD = 1", "policed"),
            "airflow/dags/ignored.py": echoing("ignored", "WORD = 1"),
            "airflow/dags/patched.py": echoing("patched", "import builtins; WORD = builtins.WORD + 'old'"),
            "airflow/dags/writer.py": echoing("writer", "WORD = 'old'; open('../big.bin', 'w').write(WORD)"),
            "airflow/dags/overwriter.py": echoing("overwriter", f"WORD = open('{top}/kept.txt', 'w')"),
            "kept.txt": "mine",
            ".gitignore": "big.bin\n",
            "big.bin": "x" * 300_000,
        },
    )
    for name in (*libraries, "airflow/dags/patched.py"):
        edit(project, name, "old", "new")
    edit(project, "airflow/dags/writer.py", "; open('../big.bin', 'w').write(WORD)", "")
    edit(project, "airflow/dags/overwriter.py", "open", "max")
    edit(project, "airflow/config/airflow_local_settings.py", "= 1", "= 2")
    conftest = "import builtins\ndef pytest_configure():\n    builtins.WORD = 'is '\n"
    project.write({"airflow/dags/.airflowignore": "ignored.py\n", "airflow/conftest.py": conftest})
    (project.temp / "sitecustomize.py").write_text(FINDER.format(path=f"{top}/lib/mapped/__init__.py"))
    run = run_plan(project, "-n1", cwd="airflow", env={"PYTHONPATH": f"{top}/src:{project.temp}"})
    run.big_file = project.read("big.bin")
    run.kept_file = project.read("kept.txt")
    return run


def test_an_editable_install_gives_the_base_its_own_code(run):
    assert "task 'echo' of Dags 'mapped', 'on_path'\n      - echo old\n      + echo new" in run.plan


def test_a_dag_whose_base_read_the_working_tree_is_not_compared(run):
    assert "tree's ../fixed/by_literal.py\n      Not compared: Dag 'literal'" in section(
        run.plan, "Not compared"
    )


def test_the_base_has_its_own_policies_and_its_own_listing(run):
    assert "task 'policed': retries 1 to 2" in run.plan
    assert "Dag 'ignored' is removed" in run.plan


def test_a_new_conftest_serves_both_sides(run):
    assert "- echo is old\n      + echo is new" in run.plan


def test_the_base_cannot_write_through_to_a_large_ignored_file(run):
    assert run.big_file == "x" * 300_000


def test_the_base_cannot_write_to_the_working_tree_by_its_full_path(run):
    assert run.kept_file == "mine"
    assert "the plan does not let the base change the working tree" in run.plan


def test_the_dag_folder_may_move(project):
    commit(project, {"pipelines/a.py": echoing("a", "WORD = __file__")})
    git(project, "mv", "pipelines", "dags")
    assert run_plan(project).plan == "Plan: 0 added, 0 changed, 0 removed"


def test_the_repository_may_lie_within_the_dag_folder(project):
    files = {
        "dags/team/a.py": echoing("a", "from team.words import WORD"),
        "dags/team/words.py": "WORD = 'old'",
    }
    edit(commit(project, files, cwd="dags/team"), "dags/team/words.py", "old", "new")
    assert "- echo old\n      + echo new" in run_plan(project).plan


@pytest.mark.skipif(pytest.version_tuple < (8, 1), reason="pytest needs an ini file for a path")
def test_a_pythonpath_from_the_command_line_serves_the_base_without_an_ini_file(project):
    commit(project, {"dags/a.py": echoing("a", "from lib.words import WORD"), "lib/words.py": "WORD = 'old'"})
    (project.path / "pytest.ini").unlink(missing_ok=True)
    edit(project, "lib/words.py", "old", "new")
    assert "- echo old\n      + echo new" in run_plan(project, "-o", "pythonpath=.").plan


def test_a_large_log_that_a_dag_file_adds_to_fails_no_run(project):
    logging = "WORD = 'old'; print(WORD, file=open('app.log', 'a'))"
    commit(project, {"dags/a.py": echoing("a", logging), ".gitignore": "app.log\n", "app.log": "x" * 300_000})
    edit(project, "dags/a.py", "old", "new")
    run_plan(project).expect(0)
