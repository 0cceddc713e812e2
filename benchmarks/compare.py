"""Run us and the peer in turn, and print a table: compare.py OUR_PYTHON PEER_PYTHON [PART_OF_NAME ...]"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from folders import write_folder
from measure import measure

SMOKE = ("--airflow-smoke", "--dag-folder=dags")
SIX = (
    "-k",
    "integrity or roundtrip or schedule_sanity or pool_references or variable_access or top_level_io",
)
BY_ID = """
def test_feed(run_dag):
    assert run_dag("feed_0", stub={"*": None})
"""


@dataclass
class Workload:
    name: str
    # A number of synthetic files, "examples", "heavy", or a test file.
    project: int | str
    ours: tuple[str, ...] = ()
    theirs: tuple[str, ...] = SMOKE
    # With none, the one run that samples memory is timed too.
    pairs: int = 3
    edits: bool = False
    # Against our own environment with the plugin blocked, in place of the peer.
    against_nothing: bool = False
    # One test of a Dag by its id, against the same test in our own environment and a folder of one file.
    by_id: bool = False


WORKLOADS = [
    Workload("Six checks, 20 files", 20, SMOKE + SIX),
    Workload("Six checks, 500 files", 500, SMOKE + SIX),
    Workload("Six checks, 5,000 files", 5000, SMOKE + SIX, pairs=0),
    Workload("Six checks, Airflow's examples", "examples", SMOKE + SIX),
    Workload("Six checks, 100 files importing pandas", "heavy", SMOKE + SIX),
    Workload("All default checks, 500 files", 500, SMOKE),
    Workload("Cached, 500 files, none changed", 500, (*SMOKE, "--airflow-cache")),
    Workload("Cached, 500 files, one changed", 500, (*SMOKE, "--airflow-cache"), edits=True),
    Workload("dag_maker, one test", "test_one_dag.py", (), ()),
    Workload("dag_maker, forty tests", "test_forty_dags.py", (), ()),
    Workload(
        "One test by id, 500 files against one",
        500,
        ("--dag-folder=dags",),
        ("--dag-folder=one",),
        by_id=True,
    ),
    Workload("No feature used, against plain pytest", "", (), ("-pno:pytest_windtunnel",), 31, False, True),
]


def make_project(folder: Path, kind: int | str, python: str) -> None:
    folder.mkdir()
    (folder / "pytest.ini").write_text("[pytest]\n")
    if isinstance(kind, int):
        write_folder(folder / "dags", kind)
    elif kind == "heavy":
        write_folder(folder / "dags", 100, "import pandas")
    elif kind == "examples":
        find = "import importlib.util as u; print(u.find_spec('airflow').submodule_search_locations[0])"
        package = subprocess.check_output([python, "-c", find], text=True).strip()
        shutil.copytree(Path(package, "example_dags"), folder / "dags")
    elif kind:
        shutil.copy(Path(__file__).with_name("unit_tests") / kind, folder)
    else:
        (folder / "test_nothing.py").write_text("def test_nothing(): pass\n")


def compare(workload: Workload, ours: str, peer: str, folder: Path) -> str:
    make_project(folder, workload.project, ours)
    if workload.by_id:
        write_folder(folder / "one", 1)
        shutil.copy(folder / "dags" / "unit_0" / "feed_0.py", folder / "one" / "unit_0")
        (folder / "test_by_id.py").write_text(BY_ID)
        peer = ours
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AIRFLOW", "PYTEST", "PYTHON"))
    }
    sides = [
        ([ours, "-m", "pytest", "-q", *workload.ours], env),
        # The peer does not put the Dag folder on sys.path.
        (
            [ours if workload.against_nothing else peer, "-m", "pytest", "-q", *workload.theirs],
            env if workload.by_id else {**env, "PYTHONPATH": str(folder / "dags")},
        ),
    ]

    def pair(memory: bool = False):
        if workload.edits:
            with (folder / "dags" / "unit_0" / "feed_0.py").open("a") as file:
                file.write("# edited\n")
        # Airflow's examples have findings.
        allowed = (0, 1) if workload.project == "examples" else (0,)
        return [measure(command, folder, env, allowed=allowed, memory=memory) for command, env in sides]

    if "--airflow-cache" in workload.ours or isinstance(workload.project, str):
        # Fills the parse cache, or that of the database template.
        measure(sides[0][0], folder, env, allowed=(0, 1))
    sized = pair(memory=True)
    pairs = [pair() for _ in range(workload.pairs)] or [sized]
    walls = [statistics.median(costs[side].wall for costs in pairs) for side in (0, 1)]
    wall, cpu = (statistics.median(theirs[field] / mine[field] for mine, theirs in pairs) for field in (0, 1))
    memory = f"{sized[0].megabytes:.0f} MB | {sized[1].megabytes / sized[0].megabytes:.2f}"
    seconds = " | ".join(f"{each:.{3 if each < 1 else 2}f} s" for each in walls)
    return f"| {workload.name} | {seconds} | {wall:.2f} | {cpu:.2f} | {memory} |"


def main(ours: str, peer: str, *chosen: str) -> None:
    print("| Workload | Ours | Peer | Wall ratio | CPU ratio | Our peak memory | Memory ratio |")
    print("|---|---|---|---|---|---|---|")
    for workload in WORKLOADS:
        if not chosen or any(part in workload.name for part in chosen):
            with tempfile.TemporaryDirectory() as scratch:
                print(compare(workload, ours, peer, Path(scratch, "project")), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
