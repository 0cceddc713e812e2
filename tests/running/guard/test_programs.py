import asyncio
import contextlib
import ctypes.util
import importlib
import multiprocessing
import os
import platform
import pty
import shutil
import subprocess

import pytest
from running.guard.guard_kit import Refused, swallowing, task_doing, with_threads_and_forks
from running.kit import BashOperator

from pytest_windtunnel.running.guard import blame

pytestmark = with_threads_and_forks
TOUCH = shutil.which("touch")


async def start_and_wait(start, *args):
    process = await start(*args)
    await process.wait()


def by_uvloop(path):
    with contextlib.closing(pytest.importorskip("uvloop").new_event_loop()) as loop:
        loop.run_until_complete(start_and_wait(asyncio.create_subprocess_exec, "touch", path))


def by_multiprocessing(method, path):
    worker = multiprocessing.get_context(method).Process(target=os.mkdir, args=(path,))
    worker.start()
    worker.join()


WAYS = {
    "run": ("touch", lambda path: subprocess.run(["touch", path])),
    "shell": ("sh", lambda path: subprocess.run(f"touch {path}", shell=True)),
    "executable": ("touch", lambda path: subprocess.run(["other", path], executable=TOUCH)),
    "system": ("sh", lambda path: os.system(f"touch {path}")),
    "popen": ("sh", lambda path: os.popen(f"touch {path}").close()),
    "spawn": ("touch", lambda path: os.spawnlp(os.P_WAIT, "touch", "touch", path)),
    "posix_spawn": ("touch", lambda path: os.waitpid(os.posix_spawn(TOUCH, ["touch", path], {}), 0)),
    "posix_spawnp": ("touch", lambda path: os.waitpid(os.posix_spawnp("touch", ["touch", path], {}), 0)),
    "exec": ("touch", lambda path: os.execvp("touch", ["touch", path])),
    "pty": ("touch", lambda path: pty.spawn(["touch", path])),
    "asyncio": (
        "touch",
        lambda path: asyncio.run(start_and_wait(asyncio.create_subprocess_exec, "touch", path)),
    ),
    "uvloop": ("touch", by_uvloop),
    "spawned worker": ("python*", lambda path: by_multiprocessing("spawn", path)),
    "forkserver worker": ("python*", lambda path: by_multiprocessing("forkserver", path)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_task_from_the_dag_folder_starts_no_program(run_task, dag_file, tmp_path, way):
    if way == "uvloop":
        pytest.importorskip("uvloop")
    name, start = WAYS[way]
    expected = (
        rf"test_programs.py:\d+: Task 'work' tried to start the program {name}.*allow_programs\(\"{name}"
    )
    with pytest.raises(Refused, match=expected):
        run_task(task_doing(swallowing(start), str(tmp_path / "ran"), dag_file=dag_file))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", [way for way in WAYS if way not in ("pty", "forkserver worker")])
def test_the_marker_that_the_refusal_names_allows_it(run_task, dag_file, tmp_path, request, way):
    name, start = WAYS[way]
    request.applymarker(pytest.mark.allow_programs(name))
    run_task(task_doing(start, str(tmp_path / "ran"), dag_file=dag_file))
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("globs", "is_allowed"), [([], True), (["git", "t?uch"], True), ([TOUCH], True), (["bash"], False)]
)
def test_the_marker_takes_globs(run_task, dag_file, tmp_path, request, globs, is_allowed):
    request.applymarker(pytest.mark.allow_programs(*globs))
    with contextlib.nullcontext() if is_allowed else pytest.raises(Refused):
        run_task(task_doing(subprocess.run, [TOUCH, tmp_path / "ran"], dag_file=dag_file))
    assert (tmp_path / "ran").exists() == is_allowed


@pytest.mark.allow_programs(["bash"])
def test_a_marker_that_is_given_no_globs_says_what_it_takes(run_task):
    with pytest.raises(TypeError, match="allow_programs takes globs"):
        run_task(task_doing(int))


def test_what_the_test_wrote_runs_its_commands(dag_maker, run_task):
    with dag_maker():
        BashOperator(task_id="greet", bash_command="echo hello")
    assert dag_maker.run().xcoms == {"greet": "hello"}
    assert run_task(BashOperator(task_id="alone", bash_command="echo alone")).xcom == "alone"
    assert run_task(task_doing(os.system, "true"))


def test_the_standard_library_runs_what_it_needs(run_task, dag_file):
    def ask():
        ctypes.util.find_library("c")
        platform.architecture()

    assert run_task(task_doing(ask, dag_file=dag_file))


def test_a_library_runs_a_program_at_its_import_but_the_teams_module_does_not(
    run_task, dag_file, tmp_path, monkeypatch
):
    for folder, module in (("site-packages", "probing_library"), ("own", "probing_helper")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{module}.py").write_text("import os\nos.system('true')\n")
        monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setattr(blame, "user_code", blame.UserCode(()))

    assert run_task(task_doing(importlib.import_module, "probing_library", dag_file=dag_file))
    with pytest.raises(Refused, match=r"probing_helper\.py:2: "):
        run_task(task_doing(importlib.import_module, "probing_helper", dag_file=dag_file))
