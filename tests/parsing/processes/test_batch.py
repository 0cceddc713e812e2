"""A forecast that proves wrong is corrected while the batch runs."""

from support import healthy

LIBRARY = "print(__name__, file=open('imports', 'a')); import time; time.sleep(0.1)"
ONE_AT_A_TIME = (
    "--airflow-dag-bag-fanout",
    "-oairflow_dag_bag_fanout_workers=1",
    "-oairflow_dag_bag_fanout_min_files=1",
)


def imports_in_a_run(project):
    project.write({"site-packages/heavy.py": LIBRARY})
    project.smoke("-k", "integrity", *ONE_AT_A_TIME, env={"PYTHONPATH": "site-packages"}).expect(0)
    return len(project.read("imports").split())


def test_the_scout_returns_when_the_later_files_are_not_like_the_first(project):
    project.write({f"dags/large_{n}.py": healthy(f"large_{n}", "#" * 999) for n in range(8)})
    project.write({f"dags/small_{n}.py": healthy(f"small_{n}", "import heavy") for n in range(10)})
    # Two files by themselves, those that have begun by then, the scout and the branch. Without a correction, all ten.
    assert imports_in_a_run(project) <= 8


def test_the_scout_returns_when_the_later_files_lack_a_library_of_the_first(project):
    log = "print('parsed', file=open('parses', 'a'))"
    project.write({f"dags/large_{n}.py": healthy(f"large_{n}", "import heavy" + "#" * 999) for n in range(8)})
    project.write({f"dags/small_{n}.py": healthy(f"small_{n}", log) for n in range(10)})
    imports_in_a_run(project)
    # Only the first few are parsed twice. Without a correction all ten would be.
    assert len(project.read("parses").split()) <= 17


def test_a_module_that_its_package_makes_is_shared_like_any_other(project):
    maker = "import sys, types, heavy\nsys.modules['old.moved'] = types.ModuleType('old.moved')"
    project.write({"site-packages/old/__init__.py": maker})
    code = "import old.moved; print('parsed', file=open('parses', 'a'))"
    project.write({f"dags/f{n}.py": healthy(f"f{n}", code) for n in range(5)})
    assert imports_in_a_run(project) == 2
    assert len(project.read("parses").split()) == 5


def test_a_library_that_the_scout_cannot_get_to_is_learnt_from_the_first_files(project):
    project.write({"dags/helper.py": "import subprocess; subprocess.run('true')\nimport heavy"})
    project.write({f"dags/f{n}.py": healthy(f"f{n}", "import helper") for n in range(12)})
    # Two files by themselves, those that have begun by then, and the branch. Without a correction, all twelve.
    assert imports_in_a_run(project) <= 8
