"""Run us and the peer in turn, and print a table."""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from folders import write_factory_folder, write_folder, write_library_folder
from measure import Command, Cost, measure, seconds_per_save
from repositories import REPOSITORIES, Repository

HERE = Path(__file__).parent
SMOKE = ("--airflow-smoke", "--dag-folder={dags}")
CACHED = (*SMOKE, "--airflow-cache")
WATCH = ("--airflow-watch", "--dag-folder={dags}")
SIX = (
    *SMOKE,
    "-k",
    "integrity or roundtrip or schedule_sanity or pool_references or variable_access or top_level_io",
)
BY_ID = """
def test_feed(run_dag):
    assert run_dag("feed_0", stub={"*": None})
"""
SYNTHETIC = Repository("", (), "dags", 0, "unit_0/feed_0.py")
COLUMNS = ("Workload", "Ours", "Other", "Floor", "Wall ratio", "CPU ratio", "Our peak memory", "Memory ratio")


@dataclass
class Workload:
    name: str
    # Fills the project's folder.
    write: Callable[[Path], object]
    ours: tuple[str, ...] = ()
    theirs: tuple[str, ...] = SMOKE
    repository: Repository = None
    # With none, the one run that samples memory is timed too.
    pairs: int = 3
    # The file below the Dag folder that is saved before each run, or each round of a watch.
    saved: str = ""
    # `theirs` runs in our own environment, in place of the peer's.
    against_us: bool = False


def synthetic(name: str, files: int, ours: tuple[str, ...], extra_import: str = "", **more) -> Workload:
    def write(project: Path) -> None:
        write_folder(project / "dags", [extra_import] * files)

    return Workload(name, write, ours, repository=replace(SYNTHETIC, least_dags=files), **more)


def shape(name: str, write_dags: Callable[[Path], None], dags: int) -> Workload:
    repository = replace(SYNTHETIC, least_dags=dags)
    return Workload(name, lambda project: write_dags(project / "dags"), SMOKE, repository=repository)


def write_unit_test(name: str, project: Path) -> None:
    shutil.copy(HERE / "unit_tests" / name, project / "tests")


def write_test_by_id(project: Path) -> None:
    write_folder(project / "dags", [""] * 500)
    write_folder(project / "one", [""])
    shutil.copy(project / "dags" / SYNTHETIC.saved, project / "one" / "unit_0")
    (project / "tests" / "test_by_id.py").write_text(BY_ID)


def write_empty_test(project: Path) -> None:
    (project / "tests" / "test_nothing.py").write_text("def test_nothing(): pass\n")


SYNTHETIC_WORKLOADS = [
    synthetic("Six checks, 20 files", 20, SIX),
    synthetic("Six checks, 500 files", 500, SIX),
    synthetic("Six checks, 5,000 files", 5000, SIX, pairs=0),
    synthetic("Six checks, 100 files importing pandas", 100, SIX, "import pandas"),
    synthetic("All default checks, 500 files", 500, SMOKE),
    shape("All default checks, 30 files that share three libraries", write_library_folder, 30),
    shape("All default checks, 8 files, one a factory with sets", write_factory_folder, 27),
    synthetic("Cached, 500 files, none changed", 500, CACHED),
    synthetic("Cached, 500 files, one changed", 500, CACHED, saved=SYNTHETIC.saved),
    synthetic("Watch, 500 files, one saved, against cold", 500, WATCH, saved=SYNTHETIC.saved),
    Workload("dag_maker, one test", partial(write_unit_test, "test_one_dag.py"), (), (), SYNTHETIC),
    Workload(
        "dag_maker, forty tests", partial(write_unit_test, "test_forty_dags.py"), (), (), SYNTHETIC, pairs=7
    ),
    Workload(
        "One test by id, 500 files against one",
        write_test_by_id,
        ("--dag-folder=dags",),
        ("--dag-folder=one",),
        SYNTHETIC,
        against_us=True,
    ),
    Workload(
        "No feature used, against plain pytest",
        write_empty_test,
        (),
        ("-pno:pytest_windtunnel",),
        SYNTHETIC,
        pairs=31,
        against_us=True,
    ),
]


def real_workloads(name: str, clone: Path) -> list[Workload]:
    repository = REPOSITORIES[name]

    def write(project: Path) -> None:
        # Without its own tests, and the settings that are meant for them or for production.
        unwanted = shutil.ignore_patterns(".git", ".pytest_cache", "tests", "conftest.py", "airflow.cfg")
        shutil.copytree(clone, project / repository.place, ignore=unwanted, symlinks=True, dirs_exist_ok=True)

    def write_for_cache(project: Path) -> None:
        write(project)
        if repository.conftest:
            (project / "conftest.py").write_text(repository.conftest)

    row = partial(Workload, repository=repository)
    workloads = [
        row(f"{name}: six checks", write, SIX),
        row(f"{name}: all default checks", write, SMOKE),
        row(f"{name}: cached, against cold", write_for_cache, CACHED, against_us=True),
        row(f"{name}: watch, against cold", write, WATCH, saved=repository.saved),
    ]
    if repository.shared:
        workloads.append(row(f"{name}: watch, a shared file saved", write, WATCH, saved=repository.shared))
    return workloads


class Bench:
    """One workload in a project folder of its own."""

    def __init__(self, workload: Workload, ours: str, peer: str, project: Path) -> None:
        self.workload = workload
        self.repository = workload.repository
        self.our_python = ours
        self.peer_python = peer
        self.project = project
        self.dags = project / self.repository.dags
        (project / "tests").mkdir(parents=True)
        workload.write(project)
        (project / "pytest.ini").write_text("[pytest]\n")

    def row(self) -> list[str]:
        if self.workload.ours == WATCH:
            return self.watch_row()
        if self.workload.ours == CACHED or not self.repository.least_dags:
            # Fills the parse cache, or that of the database template.
            measure(self.ours(self.workload.ours))
        our_size, their_size = self.pair(memory=True)
        pairs = [self.pair() for _ in range(self.workload.pairs)] or [(our_size, their_size)]
        return [
            seconds(statistics.median(ours.wall for ours, _ in pairs)),
            seconds(statistics.median(theirs.wall for _, theirs in pairs)),
            self.floor(),
            f"{statistics.median(theirs.wall / ours.wall for ours, theirs in pairs):.2f}",
            f"{statistics.median(theirs.cpu / ours.cpu for ours, theirs in pairs):.2f}",
            f"{our_size.megabytes:.0f} MB",
            f"{their_size.megabytes / our_size.megabytes:.2f}",
        ]

    def watch_row(self) -> list[str]:
        first_round, rounds = seconds_per_save(self.ours(WATCH), self.save, 5)
        after_save = statistics.median(rounds)
        return [seconds(after_save), seconds(first_round), "", f"{first_round / after_save:.1f}", "", "", ""]

    def pair(self, memory: bool = False) -> tuple[Cost, Cost]:
        if self.workload.saved:
            self.save()
        ours = measure(self.ours(self.workload.ours), memory=memory)
        if self.workload.against_us:
            return ours, measure(self.ours(self.workload.theirs), memory=memory)
        return ours, measure(self.peer(), memory=memory)

    def floor(self) -> str:
        """It has the peer's environment, so it also shows that the Dags load there."""
        if self.workload.ours not in (SMOKE, SIX):
            return ""
        environment = self.environment(self.dags) | {"AIRFLOW_HOME": str(self.project.parent / "home")}
        arguments = [self.peer_python, HERE / "floor.py", self.dags]
        return seconds(
            measure(Command(arguments, self.project, environment, self.repository.least_dags)).wall
        )

    def ours(self, options: tuple[str, ...]) -> Command:
        arguments = self.pytest(self.our_python, (*options, *self.repository.options))
        return Command(arguments, self.project, self.environment(), self.repository.least_dags)

    def peer(self) -> Command:
        # The peer does not put the Dag folder on sys.path.
        arguments = self.pytest(self.peer_python, self.workload.theirs)
        return Command(arguments, self.project, self.environment(self.dags))

    def pytest(self, python: str, options: tuple[str, ...]) -> list[str]:
        return [python, "-m", "pytest", "-q", "tests", *(option.format(dags=self.dags) for option in options)]

    def environment(self, *more_path: Path) -> dict[str, str]:
        environment = {}
        for name, value in os.environ.items():
            if not name.startswith(("AIRFLOW", "PYTEST", "PYTHON")):
                environment[name] = value
        if self.repository.variables:
            for key, value in json.loads((self.project / self.repository.variables).read_text()).items():
                if not isinstance(value, str):
                    value = json.dumps(value)
                environment[f"AIRFLOW_VAR_{key.upper()}"] = value
        for name, value in self.repository.environment.items():
            environment[name] = value.format(dags=self.dags)
        folders = [*(self.project / folder for folder in self.repository.path), *more_path]
        environment["PYTHONPATH"] = os.pathsep.join(map(str, folders))
        # As in CI, each run has an id of its own.
        environment["BENCHMARK_RUN_ID"] = uuid.uuid4().hex
        return environment

    def save(self) -> None:
        with (self.dags / self.workload.saved).open("a") as file:
            file.write("# edited\n")


def seconds(value: float) -> str:
    if value < 1:
        return f"{value:.3f} s"
    return f"{value:.2f} s"


def print_row(cells) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", help="the Python that has this plugin")
    parser.add_argument("peer", help="the Python that has the peer")
    parser.add_argument("chosen", nargs="*", help="parts of the names of the rows to run")
    parser.add_argument(
        "--repository", nargs=2, metavar=("NAME", "CLONE"), help="in place of synthetic files"
    )
    arguments = parser.parse_args()
    workloads = SYNTHETIC_WORKLOADS
    if arguments.repository:
        name, clone = arguments.repository
        workloads = real_workloads(name, Path(clone))
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for workload in workloads:
        if not arguments.chosen or any(part in workload.name for part in arguments.chosen):
            with tempfile.TemporaryDirectory() as scratch:
                bench = Bench(workload, arguments.ours, arguments.peer, Path(scratch, "project"))
                print_row([workload.name, *bench.row()])


if __name__ == "__main__":
    main()
