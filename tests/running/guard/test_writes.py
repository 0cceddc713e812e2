import contextlib
import os
import py_compile
import shutil
import tempfile
from pathlib import Path

import pytest
from running.guard.guard_kit import Refused, swallowing, task_doing

FILE = "data/a.csv"


def in_folder(act, outside):
    """Act through a descriptor of the data folder, from a working directory that is not the project's."""
    descriptor = os.open("data", os.O_RDONLY)
    os.chdir(outside)
    try:
        act(descriptor)
    finally:
        os.close(descriptor)


def through_link(outside):
    (outside / "link").symlink_to(Path("data").absolute())
    (outside / "link" / "a.csv").write_text("")


def by_descriptor(outside):
    with open(FILE) as file:
        os.fchmod(file.fileno(), 0o600)


# Each gets a folder outside the project that holds the file "new".
CHANGES = {
    "w": lambda outside: open(FILE, "w").close(),
    "a": lambda outside: open(FILE, "ab").close(),
    "r+": lambda outside: open(FILE, "r+").close(),
    "x": lambda outside: open(b"data/b.csv", "x").close(),
    "O_TRUNC": lambda outside: os.open(FILE, os.O_RDONLY | os.O_TRUNC),
    "O_CREAT": lambda outside: os.open("b.csv", os.O_CREAT),
    "touch": lambda outside: Path(FILE).touch(),
    "dots": lambda outside: Path(outside, "..", Path.cwd().name, FILE).write_text(""),
    "unlink": lambda outside: Path(FILE).unlink(),
    "mkdir": lambda outside: os.makedirs("out/today"),
    "rmdir": lambda outside: os.rmdir("empty/"),
    "rename out": lambda outside: os.rename(FILE, outside / "moved"),
    "rename in": lambda outside: os.replace(outside / "new", FILE),
    "rename the parent": lambda outside: os.rename(outside.parent, f"{outside.parent}-moved"),
    "symlink": lambda outside: os.symlink(outside, "link"),
    "link in": lambda outside: os.link(outside / "new", "new"),
    "link out": lambda outside: os.link(FILE, outside / "twin"),
    "through a link": through_link,
    "truncate": lambda outside: os.truncate(FILE, 0),
    "chmod": lambda outside: os.chmod(FILE, 0o600),
    "fchmod": by_descriptor,
    "utime": lambda outside: os.utime(FILE, (0, 0)),
    "mkfifo": lambda outside: os.mkfifo("pipe"),
    "copy": lambda outside: shutil.copy(outside / "new", "data"),
    "copytree": lambda outside: shutil.copytree(outside, "copy"),
    "move": lambda outside: shutil.move("data", outside),
    "rmtree": lambda outside: shutil.rmtree("data", ignore_errors=True),
    "rmtree of the parent": lambda outside: shutil.rmtree(outside.parent),
    "archive": lambda outside: shutil.make_archive("backup", "zip", outside),
    "mkstemp": lambda outside: tempfile.mkstemp(dir="data"),
    "open with dir_fd": lambda outside: in_folder(lambda fd: os.open("b", os.O_CREAT, dir_fd=fd), outside),
    "unlink with dir_fd": lambda outside: in_folder(lambda fd: os.unlink("a.csv", dir_fd=fd), outside),
    "rename with dir_fd": lambda outside: in_folder(lambda fd: os.rename("new", "b", dst_dir_fd=fd), outside),
}


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "new").write_text("new")
    return tmp_path / "outside"


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_stopped_and_fails_the_test_although_the_task_swallows_it(
    run_task, contents, outside, change
):
    before = contents()
    with pytest.raises(Refused, match=r"test_writes.py:\d+: Task 'work' tried to .*allow_writes\("):
        run_task(task_doing(swallowing(CHANGES[change]), outside))
    assert contents() == before


def test_the_refusal_names_the_file_and_the_marker(run_task, checkout):
    with pytest.raises(
        Refused, match=r'delete data/a.csv, which is in the project.*allow_writes\("data/a.csv"\)'
    ):
        run_task(task_doing(os.remove, checkout / FILE))


def test_a_link_in_the_project_protects_what_it_leads_to_unless_that_is_scratch(
    run_task, checkout, outside, monkeypatch, pytestconfig
):
    (checkout / "shared").symlink_to(outside)
    assert run_task(task_doing(Path("shared/new").write_text, "scratch"))

    monkeypatch.setattr(tempfile, "tempdir", str(checkout / "empty"))
    monkeypatch.setattr("sys.prefix", str(checkout / "empty"))
    monkeypatch.setattr(pytestconfig.option, "basetemp", None)
    monkeypatch.setattr(run_task._runner._sandbox, "run_root", checkout / "empty")
    with pytest.raises(Refused, match="write to shared/new"):
        run_task(task_doing(Path("shared/new").write_text, "lost"))
    assert (outside / "new").read_text() == "scratch"


def test_reading_scratch_and_calls_that_change_nothing_are_free(run_task, checkout, outside, airflow_home):
    (checkout / "helper.py").write_text("")

    def work():
        shutil.copytree("data", outside / "copy")
        shutil.rmtree(outside / "copy")
        (outside / "link").symlink_to(checkout / FILE)
        (outside / "link").unlink()
        (airflow_home / "note").write_text(Path(FILE).read_text())
        Path(os.devnull).write_text("")
        os.makedirs("data", exist_ok=True)
        Path("data/none").unlink(missing_ok=True)
        py_compile.compile("helper.py")
        Path(".coverage.host.1").write_text("")
        with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(dir=folder):
            pass

    assert run_task(task_doing(work)).error is None
    with pytest.raises(Refused):
        run_task(task_doing(Path(".coveragerc").write_text, ""))


@pytest.mark.parametrize("folder", ["empty", "."])
def test_a_temporary_folder_in_the_project_is_free_and_no_more(run_task, checkout, monkeypatch, folder):
    monkeypatch.setattr(tempfile, "tempdir", str((checkout / folder).resolve()))

    def work():
        with tempfile.TemporaryDirectory() as scratch, tempfile.NamedTemporaryFile():
            Path(scratch, "part").write_text("")

    assert run_task(task_doing(work)).error is None
    with pytest.raises(Refused):
        run_task(task_doing(os.remove, FILE))


@pytest.mark.parametrize(
    ("globs", "is_allowed"),
    [
        ([], True),
        (["out"], True),
        (["./out/"], True),
        (["other", "out/*"], True),
        (["out/*/*.csv"], True),
        (["out/day/**/*.csv"], True),
        ([Path("out/day/rows.csv")], True),
        (["out/*.json"], False),
        (["ou"], False),
        (["data"], False),
    ],
)
def test_the_marker_takes_globs(run_task, checkout, request, globs, is_allowed):
    def export():
        os.makedirs("out/day")
        Path("out/day/rows.csv").write_text("")

    request.applymarker(pytest.mark.allow_writes(*globs))
    with contextlib.nullcontext() if is_allowed else pytest.raises(Refused):
        run_task(task_doing(export))
    assert (checkout / "out/day/rows.csv").exists() == is_allowed
