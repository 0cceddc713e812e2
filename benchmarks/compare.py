"""Run us and the peer in turn, and print a table."""

import argparse
import os
import shutil
import statistics
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

from folders import write_folder
from measure import measure, seconds_per_save
from repositories import REPOSITORIES, Repository

SMOKE = ("--airflow-smoke", "--dag-folder={dags}")
CACHED = (*SMOKE, "--airflow-cache")
SIX = (
    *SMOKE,
    "-k",
    "integrity or roundtrip or schedule_sanity or pool_references or variable_access or top_level_io",
)
BY_ID = """
def test_feed(run_dag):
    assert run_dag("feed_0", stub={"*": None})
"""
SYNTHETIC = Repository("", (), "dags", "unit_0/feed_0.py")


@dataclass
class Workload:
    name: str
    # A number of synthetic files, "heavy", a test file, or the clone of a repository.
    project: int | str | Path
    ours: tuple[str, ...] = ()
    theirs: tuple[str, ...] = SMOKE
    # With none, the one run that samples memory is timed too.
    pairs: int = 3
    edits: bool = False
    # `theirs` runs in our own environment, in place of the peer's.
    against_us: bool = False
    repository: Repository | None = None


def watch(name: str, project: int | Path, repository: Repository | None = None) -> Workload:
    arguments = ("--airflow-watch", "--dag-folder={dags}")
    return Workload(f"{name}, against cold", project, arguments, against_us=True, repository=repository)


SYNTHETIC_WORKLOADS = [
    Workload("Six checks, 20 files", 20, SIX),
    Workload("Six checks, 500 files", 500, SIX),
    Workload("Six checks, 5,000 files", 5000, SIX, pairs=0),
    Workload("Six checks, 100 files importing pandas", "heavy", SIX),
    Workload("All default checks, 500 files", 500, SMOKE),
    Workload("Cached, 500 files, none changed", 500, CACHED),
    Workload("Cached, 500 files, one changed", 500, CACHED, edits=True),
    watch("Watch, 500 files, one saved", 500),
    Workload("dag_maker, one test", "test_one_dag.py", (), ()),
    Workload("dag_maker, forty tests", "test_forty_dags.py", (), ()),
    Workload(
        "One test by id, 500 files against one",
        "by id",
        ("--dag-folder=dags",),
        ("--dag-folder=one",),
        against_us=True,
    ),
    Workload(
        "No feature used, against plain pytest", "", (), ("-pno:pytest_windtunnel",), 31, against_us=True
    ),
]


def real_workloads(name: str, clone: Path) -> list[Workload]:
    repository = REPOSITORIES[name]
    return [
        Workload(f"{name}: six checks", clone, SIX, repository=repository),
        Workload(f"{name}: all default checks", clone, SMOKE, repository=repository),
        Workload(f"{name}: cached, against cold", clone, CACHED, against_us=True, repository=repository),
        watch(f"{name}: watch", clone, repository),
    ]


def make_project(folder: Path, workload: Workload) -> None:
    kind, repository = workload.project, workload.repository
    if repository:
        # Without its own tests, and the settings that are meant for them or for production.
        unwanted = shutil.ignore_patterns(".git", ".pytest_cache", "tests", "conftest.py", "airflow.cfg")
        shutil.copytree(kind, folder / repository.place, ignore=unwanted, symlinks=True)
        if repository.conftest and workload.ours == CACHED:
            (folder / "conftest.py").write_text(repository.conftest)
    elif isinstance(kind, int):
        write_folder(folder / "dags", kind)
    elif kind == "heavy":
        write_folder(folder / "dags", 100, "import pandas")
    elif kind == "by id":
        write_folder(folder / "dags", 500)
        write_folder(folder / "one", 1)
        shutil.copy(folder / "dags" / SYNTHETIC.saved, folder / "one" / "unit_0")
    (tests := folder / "tests").mkdir(parents=True)
    (folder / "pytest.ini").write_text("[pytest]\n")
    if kind == "by id":
        (tests / "test_by_id.py").write_text(BY_ID)
    elif str(kind).endswith(".py"):
        shutil.copy(Path(__file__).with_name("unit_tests") / kind, tests)
    elif not kind:
        (tests / "test_nothing.py").write_text("def test_nothing(): pass\n")


def compare(workload: Workload, ours: str, peer: str, folder: Path) -> str:
    make_project(folder, workload)
    repository = workload.repository or SYNTHETIC
    dags = folder / repository.dags
    inherited = {n: v for n, v in os.environ.items() if not n.startswith(("AIRFLOW", "PYTEST", "PYTHON"))}
    given = {name: value.format(dags=dags) for name, value in repository.environment.items()}

    def side(arguments: tuple[str, ...], *, is_ours: bool) -> tuple[list[str], Path, dict[str, str]]:
        options = [argument.format(dags=dags) for argument in arguments]
        options += repository.options if is_ours else ()
        # The peer does not put the Dag folder on sys.path.
        path = os.pathsep.join(
            str(folder / part) for part in (*repository.path, *([] if is_ours else [dags]))
        )
        # As in CI, each run has an id of its own.
        env = inherited | given | {"PYTHONPATH": path, "BENCHMARK_RUN_ID": uuid.uuid4().hex}
        return [ours if is_ours else peer, "-m", "pytest", "-q", "tests", *options], folder, env

    def save() -> None:
        with (dags / repository.saved).open("a") as file:
            file.write("# edited\n")

    def run(arguments: tuple[str, ...], *, is_ours: bool, memory: bool = False):
        # Real repositories have findings.
        allowed = (0, 1) if workload.repository else (0,)
        return measure(*side(arguments, is_ours=is_ours), allowed=allowed, memory=memory)

    def pair(memory: bool = False):
        if workload.edits:
            save()
        mine = run(workload.ours, is_ours=True, memory=memory)
        return mine, run(workload.theirs, is_ours=workload.against_us, memory=memory)

    if "--airflow-watch" in workload.ours:
        saves = statistics.median(seconds_per_save(*side(workload.ours, is_ours=True), save, 5))
        cold = statistics.median(run(SMOKE, is_ours=True).wall for _ in range(workload.pairs))
        return f"| {workload.name} | {_seconds(saves)} | {_seconds(cold)} | {cold / saves:.1f} | | | |"
    if workload.ours == CACHED or isinstance(workload.project, str):
        # Fills the parse cache, or that of the database template.
        run(workload.ours, is_ours=True)
    sized = pair(memory=True)
    pairs = [pair() for _ in range(workload.pairs)] or [sized]
    walls = " | ".join(_seconds(statistics.median(costs[side].wall for costs in pairs)) for side in (0, 1))
    wall, cpu = (statistics.median(theirs[field] / mine[field] for mine, theirs in pairs) for field in (0, 1))
    memory = f"{sized[0].megabytes:.0f} MB | {sized[1].megabytes / sized[0].megabytes:.2f}"
    return f"| {workload.name} | {walls} | {wall:.2f} | {cpu:.2f} | {memory} |"


def _seconds(seconds: float) -> str:
    return f"{seconds:.{3 if seconds < 1 else 2}f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", help="the Python that has this plugin")
    parser.add_argument("peer", help="the Python that has the peer")
    parser.add_argument("chosen", nargs="*", help="parts of the names of the rows to run")
    parser.add_argument(
        "--repository", nargs=2, metavar=("NAME", "CLONE"), help="in place of synthetic files"
    )
    arguments = parser.parse_args()
    name, clone = arguments.repository or ("", "")
    print("| Workload | Ours | Other | Wall ratio | CPU ratio | Our peak memory | Memory ratio |")
    print("|---|---|---|---|---|---|---|")
    for workload in real_workloads(name, Path(clone)) if name else SYNTHETIC_WORKLOADS:
        if not arguments.chosen or any(part in workload.name for part in arguments.chosen):
            with tempfile.TemporaryDirectory() as scratch:
                print(compare(workload, arguments.ours, arguments.peer, Path(scratch, "project")), flush=True)


if __name__ == "__main__":
    main()
