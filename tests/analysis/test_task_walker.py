"""Which keys a task may push, where the push stands in code that Python calls by itself."""

import pytest
from checks.spellings import Spelling, Verdicts, each

PUSH = "get_current_context()['ti'].xcom_push('rows', 1)"
FILES = {
    "site-packages/tracking.py": """
        class Run:
            def __enter__(self): ...
            def __exit__(self, *error): ...
            def finish(self): ...
    """
}


def pulled(says, body, before):
    """A Dag in which one task runs `body`, and the next pulls the key `rows` from it."""
    tasks = (
        f"@task\ndef first():\n    {body}\n"
        "@task\ndef second(ti=None): ti.xcom_pull(task_ids='first', key='rows')\n"
        "first() >> second()"
    )
    return Spelling(says, tasks, before=before)


FAILING = {
    "method_that_pushes_nothing": pulled(
        "never pushes it", "Job().run()", "class Job:\n    def run(self): ..."
    ),
    "open_file": pulled("never pushes it", "with open('a') as file: file.read()", ""),
}
SILENT = {
    "own_base_class": pulled(
        None,
        "Job().run()",
        f"class Base:\n    def run(self): {PUSH}\nclass Job(Base):\n    def run(self): super().run()",
    ),
    "librarys_base_class": pulled(
        None,
        "Job().finish()",
        "from tracking import Run\nclass Job(Run):\n    def finish(self): super().finish()",
    ),
    "own_exit": pulled(
        None,
        "with Job(): pass",
        f"class Job:\n    def __enter__(self): ...\n    def __exit__(self, *error): {PUSH}",
    ),
    "librarys_exit": pulled(None, "with Run(): pass", "from tracking import Run"),
    "property": pulled(None, "Job().rows", f"class Job:\n    @property\n    def rows(self): {PUSH}"),
    "special_method": pulled(
        None, "for _ in Job(): pass", f"class Job:\n    def __iter__(self): yield {PUSH}"
    ),
    "method_by_its_name": pulled(
        None, "getattr(Job(), sys.argv[0])()", f"class Job:\n    def run(self): {PUSH}"
    ),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    project = new_project()
    env = {"PYTHONPATH": str(project.path / "site-packages")}
    return Verdicts(project, "test_task_references_exist", FAILING, SILENT, files=FILES, env=env)


@each(FAILING)
def test_a_key_that_code_which_was_followed_never_pushes_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(SILENT)
def test_code_that_python_calls_by_itself_may_push_any_key(verdicts, name):
    verdicts.assert_silent(name)
