"""Tests that take the folders of $AIRFLOW_HOME for scratch space."""

import os

import pytest

from pytest_windtunnel.sandbox.copies import Copies
from support import healthy

FOLDERS = ("dags", "plugins", "config", "include")
READS_ITS_DATA = """
    import os
    from airflow import settings
    for name in ("dags", "include"):
        assert open(f"{os.environ['AIRFLOW_HOME']}/{name}/data/a.txt").read() == "a"
    assert open(os.environ["AIRFLOW_HOME"] + "/dags/../elsewhere/b.txt").read() == "b"
"""
CARELESS = f"""
    import os, shutil, subprocess
    from pathlib import Path
    from airflow import settings

    def spoil(folder):
        (folder / "data" / "a.txt").write_text("overwritten")
        subprocess.run("echo more >> linked/b.txt && touch new.txt", shell=True, cwd=folder, check=True)
        (folder / "data" / "a.txt").unlink()
        shutil.rmtree(folder / "data")

    def test_folders_of_the_home():
        for name in {FOLDERS}:
            spoil(Path(os.environ["AIRFLOW_HOME"], name))
        Path(os.environ["AIRFLOW_HOME"], "dags", "..", "elsewhere", "b.txt").unlink()

    def test_dags_still_find_their_data(dag_bag):
        assert dag_bag.dag_ids == ["orders"]

    def test_folders_of_airflows_settings():
        for folder in (settings.DAGS_FOLDER, os.environ["AIRFLOW__CORE__PLUGINS_FOLDER"]):
            spoil(Path(folder))
            shutil.rmtree(folder)
"""


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files if path.suffix != ".pyc"}


def test_no_test_reaches_the_teams_files_through_the_home_and_dag_files_still_read_them(project):
    project.write({f"team/{name}/data/a.txt": "a" for name in FOLDERS} | {"team/elsewhere/b.txt": "b"})
    for name in FOLDERS:
        (project.path / "team" / name / "linked").symlink_to("../elsewhere")
    conftest = "import os, tempfile\nos.environ['AIRFLOW_HOME'] = tempfile.mkdtemp()\nimport airflow"
    project.write({"team/dags/orders.py": healthy("orders", READS_ITS_DATA), "conftest.py": conftest})
    project.write({"test_careless.py": CARELESS})
    before = contents(project.path / "team")
    run = project.run("--airflow-smoke", "--dag-folder=team/dags").expect(0)
    assert list(run.outcomes).index("test_dag_bag_integrity") > 2
    assert contents(project.path / "team") == before


def test_findings_name_the_teams_plugin_and_not_its_copy(project):
    conftest = "import os\nos.environ['AIRFLOW_HOME'] = 'scratch'\nimport airflow"
    project.write({"conftest.py": conftest, "dags/a.py": healthy("a"), "plugins/broken.py": "1 / 0"})
    output = project.smoke().output
    assert "plugins/broken.py" in output
    assert str(project.temp) not in output


@pytest.fixture
def copies(project):
    copies = Copies(project.temp)
    copies.exposed_to_tests = True
    return copies


def test_what_cannot_or_need_not_be_copied_is_left_out(project, copies):
    kept = {"a.py": "a", ".hidden/b.txt": "b"}
    project.write({f"dags/{name}": "" for name in (".git/HEAD", "env/pyvenv.cfg", "env/lib/big.so")})
    project.write({f"dags/{name}": text for name, text in kept.items()})
    dags = project.path / "dags"
    for name, target in {"dangling": "nowhere", "itself": "itself", "here": ".", "up": ".."}.items():
        (dags / name).symlink_to(target)
    os.mkfifo(dags / "pipe")
    copies.make({"dags": dags})
    assert contents(project.temp / "dags") == kept
    assert not any(path.is_symlink() for path in project.temp.rglob("*"))


def test_mending_never_writes_through_a_link_that_a_test_made(project, copies):
    project.write({"dags/a.txt": "a", "dags/sub/b.txt": "b", "own/a.txt": "mine", "own/b.txt": "mine"})
    copies.make({"dags": project.path / "dags"})
    copy = project.temp / "dags"
    (copy / "a.txt").unlink()
    (copy / "a.txt").symlink_to(project.path / "own" / "a.txt")
    (copy / "sub").rename(copy / "moved")
    (copy / "sub").symlink_to(project.path / "own")
    copies.mend()
    assert contents(project.path / "own") == {"a.txt": "mine", "b.txt": "mine"}
    assert (copy / "a.txt").read_text() == "a"
