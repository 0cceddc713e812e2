"""Large data costs the sandbox nothing until something may write to it, and is as safe as a copy."""

import os
import posix
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from pytest_windtunnel.sandbox.copies import Copies
from support import healthy

LARGE = b"\0" * (1 << 20)


def is_link(path):
    return next(entry for entry in posix.scandir(path.parent) if entry.name == path.name).is_symlink()


@pytest.fixture
def large(project):
    """A large file in the sandbox's home, beside another. The test must leave the original as it was."""
    project.write({"include/large": LARGE, "include/other": LARGE})
    original = project.path / "include/large"
    before = original.stat()
    with closing(Copies(project.temp)) as copies:
        copies.make({"include": project.path / "include"})
        yield project.temp / "include/large"
    assert original.read_bytes() == LARGE
    assert original.stat().st_ctime_ns == before.st_ctime_ns


def through_own_link(path):
    path.with_name("own").symlink_to(path)
    path.with_name("own").write_text("new")


def after_moving_its_folder(path):
    moved = path.parent.rename(path.parent.with_name("moved"))
    (moved / path.name).write_text("new")
    moved.rename(path.parent)


def test_reading_copies_nothing(large):
    assert large.read_bytes() == LARGE
    assert is_link(large)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_text("new"),
        lambda path: path.open("r+b").close(),
        lambda path: path.resolve().write_text("new"),
        lambda path: path.chmod(0o600),
        lambda path: path.touch(),
        lambda path: os.truncate(path, 1),
        lambda path: shutil.copy(__file__, path),
        lambda path: sqlite3.connect(path).close(),
        through_own_link,
        after_moving_its_folder,
    ],
)
def test_a_change_is_made_to_a_copy_of_that_file_alone(large, change):
    change(large)
    assert not is_link(large)
    assert is_link(large.with_name("other"))


def test_removing_it_by_its_resolved_path_leaves_the_original(large):
    large.resolve().unlink()
    assert not large.exists()


def test_a_program_gets_copies(large):
    subprocess.run(f"echo more >> {large}", shell=True, check=True)
    assert large.read_bytes() == LARGE + b"more\n"


def test_native_code_that_writes_gets_a_copy(large):
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pytest.importorskip("pyarrow").table({"a": [1]}), str(large))
    assert parquet.read_table(large).num_rows == 1


def test_many_small_files_take_no_more_room_than_a_few_large_ones(project):
    project.write({f"include/{number}": LARGE[: 200 << 10] for number in range(60)})
    with closing(Copies(project.temp)) as copies:
        copies.make({"include": project.path / "include"})
    assert sum(path.lstat().st_size for path in project.temp.rglob("*")) < 9 << 20
    assert len(list(project.temp.glob("include/*"))) == 60


def test_once_it_stops_linking_mending_keeps_the_copies(project):
    project.write({"include/kept": LARGE, "include/removed": LARGE})
    kept, removed = project.temp / "include/kept", project.temp / "include/removed"
    with closing(Copies(project.temp)) as copies:
        copies.make({"include": project.path / "include"})
        copies.stop_linking()
        before = kept.stat().st_ctime_ns
        removed.unlink()
        copies.exposed_to_tests = True
        copies.mend()
    assert not is_link(kept)
    assert kept.stat().st_ctime_ns == before
    assert not is_link(removed)
    assert removed.read_bytes() == LARGE


@pytest.mark.parametrize("saving", ["import booster; booster.save(path)", "run_script(path)"])
def test_a_task_that_gives_a_path_of_its_own_to_an_unknown_library_writes_to_a_copy(project, saving):
    library = """
        import ctypes

        def save(path):
            assert ctypes.pythonapi.truncate(path.encode(), ctypes.c_long(1)) == 0
    """
    dag = """
        from airflow import DAG
        from airflow.decorators import task

        with DAG("train", schedule=None):
            @task
            def train(name="model"):
                from places import INCLUDE

                path = f"{INCLUDE}/{name}.bin"
                SAVING
                return len(open(path).read())

            train()

        def run_script(path):
            import runpy

            runpy.run_path("script.py", {"path": path}, run_name="__main__")
    """.replace("SAVING", saving)
    script = """
        if __name__ == "__main__":
            import booster

            booster.save(path)
    """
    test = """
        import os

        def test_a_library_alone_copies_nothing(run_dag):
            assert run_dag("train", stub={"train": 0})
            include = os.environ["AIRFLOW_" + "HOME"] + "/include"
            assert [entry.is_symlink() for entry in os.scandir(include)] == [True]

        def test_the_task_sees_its_own_write(run_dag):
            assert run_dag("train")["train"].xcom == 1

        def test_and_after_the_home_is_mended(dag_bag, run_dag):
            assert run_dag("train")["train"].xcom == 1
    """
    project.write({"dags/train.py": dag, "test_train.py": test, "include/model.bin": LARGE})
    project.write({"env/site-packages/booster.py": library, "script.py": script})
    project.write({"config/places.py": "import os; INCLUDE = os.environ['AIRFLOW_HOME'] + '/include'"})

    project.run("--dag-folder=dags", env={"PYTHONPATH": str(project.path / "env/site-packages")}).expect(0)

    assert (project.path / "include/model.bin").read_bytes() == LARGE


def test_a_run_copies_what_may_change_and_reports_a_write_that_it_missed(project):
    change = "import os; open(os.environ['AIRFLOW_HOME'] + '/include/parsed', 'w').close()"
    test = """
        import os
        from airflow.decorators import task
        from conftest import write_natively

        INCLUDE = os.environ["AIRFLOW_HOME"] + "/include"

        def test_handed_to_a_task(dag_maker):
            with dag_maker():
                task(task_id="save")(lambda paths: write_natively(paths["model"]))({"model": INCLUDE + "/handed"})
            assert dag_maker.run()

        def test_changed_on_purpose():
            open("include/meant", "w").close()
            assert os.path.getsize(INCLUDE + "/meant")

        def test_unseen():
            write_natively(INCLUDE + "/unseen")

        def test_home(dag_maker):
            with dag_maker():
                pass
            links = [entry.name for entry in os.scandir(os.environ["AIRFLOW_HOME"] + "/include") if entry.is_symlink()]
            assert "unread" in links
    """
    conftest = """
        import ctypes

        def write_natively(path):
            # Python's own handle, since loading a library would have every link copied.
            assert ctypes.pythonapi.truncate(path.encode(), ctypes.c_long(1)) == 0
    """
    project.write({"dags/a.py": healthy("a", change), "test_home.py": test, "conftest.py": conftest})
    project.write({f"include/{name}": LARGE for name in ("parsed", "unread", "handed", "meant", "unseen")})

    run = project.smoke("-k", "integrity or test_home").expect(1)

    assert list(run.failures) == ["test_unseen"]
    assert f"Your own {project.path}/include/unseen changed during this run" in run.failures["test_unseen"]
    assert (project.path / "include/parsed").read_bytes() == LARGE
    assert (project.path / "include/handed").read_bytes() == LARGE
