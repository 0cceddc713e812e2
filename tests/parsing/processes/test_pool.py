"""Fan-out and sampling change how long a parse takes, and nothing else."""

import hashlib
import itertools
import os
import random
import re

import pytest

from support import healthy, source

FAULTS = [
    "",
    "1 / 0",
    "Variable.get('stage', 'dev')",
    "import os; os._exit(1)",
    "import shared; shared.SEEN.append(1); assert len(shared.SEEN) == 1",
    "import socket; False and socket.create_connection(('127.0.0.1', 1))",
]
DUMP = """
    import dataclasses

    def test_dump(dag_corpus):
        dags = [dataclasses.replace(dag, serialization_seconds=0) for dag in dag_corpus.dags.values()]
        stats = sorted((stat.file, stat.dag_num, stat.task_num) for stat in dag_corpus.dagbag_stats)
        print(dags, dict(dag_corpus.import_errors), dag_corpus.runtime_lookups, stats, file=open("dump", "w"))
"""
# Serializing it fails, so the round-trip item names exactly the Dags of the sample.
UNSERIALIZABLE = """
    from airflow.timetables.simple import OnceTimetable
    class Unregistered(OnceTimetable): pass
    for number in range({first}, {first} + 3):
        with DAG(f"dag_{{number}}", schedule=Unregistered(), start_date=datetime(2024, 1, 1)):
            EmptyOperator(task_id="start")
"""


def fan_out(workers, *more):
    keys = (f"workers={workers}", "min_files=1", *more)
    return "--airflow-dag-bag-fanout", *(f"-oairflow_dag_bag_fanout_{key}" for key in keys)


@pytest.mark.parametrize("seed", [1, 2])
def test_shuffling_the_files_or_changing_the_worker_count_changes_no_finding(project, seed):
    chance = random.Random(seed)
    files = {f"dags/f{n}.py": healthy(f"dag_{chance.randrange(9)}", chance.choice(FAULTS)) for n in range(12)}
    project.write({"dags/shared.py": "SEEN = []", "test_dump.py": DUMP})
    results = []
    for flags in ((), fan_out(1), fan_out(chance.randint(3, 6))):
        # Files are parsed largest first, so padding shuffles them.
        project.write({name: f"{text}\n{'#' * chance.randrange(999)}" for name, text in files.items()})
        run = project.smoke("-v", *flags, env={"PYTHONHASHSEED": "0"}).expect(1)
        results.append((run.failures, project.read("dump")))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(("threshold", "expected"), [(3, ["3"]), (4, [])])
def test_fan_out_starts_at_the_threshold_and_is_capped_by_the_file_count(project, threshold, expected):
    project.write({f"dags/{name}.py": healthy(name) for name in "abc"})
    run = project.smoke(
        "-k", "integrity", "--log-cli-level=INFO", *fan_out(8, f"min_files={threshold}")
    ).expect(0)
    assert re.findall(r"Fanning out to (\d+)", run.output) == expected


def test_a_fan_out_that_times_out_falls_back_to_one_file_at_a_time(project):
    project.write({f"dags/{name}.py": healthy(name, "import time; time.sleep(0.3)") for name in "abc"})
    run = project.smoke("-k", "integrity", *fan_out(3, "timeout=0.01")).expect(0)
    assert "airflow_dag_bag_fanout_timeout" in run.output
    assert "3 Dags" in run.output


@pytest.mark.parametrize(("size", "flags"), [(4, ()), (4, fan_out(4)), (12, ())])
def test_the_sample_is_the_dags_of_lowest_rank(project, size, flags):
    project.write({f"dags/f{n}.py": source(UNSERIALIZABLE.format(first=3 * n)) for n in range(4)})
    project.ini(airflow_serialization_sample_size=size, airflow_serialization_sample_seed="pepper")
    failure = (
        project.smoke("-v", "-k", "roundtrip", *flags).expect(1).failures["test_dag_serialization_roundtrip"]
    )
    ranked = sorted(
        (f"dag_{n}" for n in range(12)), key=lambda id: hashlib.sha256(f"pepper:{id}".encode()).digest()
    )
    assert set(re.findall(r"Dag '(\w+)' cannot", failure)) == set(ranked[:size])


def test_the_checks_share_one_serialization_and_without_them_there_is_none(project):
    plugin = """
        from airflow.plugins_manager import AirflowPlugin
        from airflow.timetables.simple import OnceTimetable
        class Counted(OnceTimetable):
            def serialize(self):
                print(file=open("count", "a"))
                return {}
        class Plugin(AirflowPlugin):
            name, timetables = "counted", [Counted]
    """
    arguments = "schedule=Counted(), start_date=datetime(2024, 1, 1), catchup=False"
    project.write(
        {"plugins/counted.py": plugin, "dags/a.py": healthy("a", "from counted import Counted", arguments)}
    )
    serializing = ["test_dag_serialization_roundtrip", "test_schedule_sanity", "test_plugins_work"]
    project.ini(airflow_smoke_disable=serializing)
    project.smoke().expect(0)
    assert not (project.path / "count").exists()
    project.ini().smoke("-k", "roundtrip").expect(0)
    once = project.read("count")
    project.ini(airflow_dag_snapshot_dir="snapshots").smoke(
        "--airflow-smoke-update", "-k", "not plugins_work"
    ).expect(0)
    assert project.read("count") == once * 2


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_by_default_as_many_files_are_parsed_at_once_as_the_process_has_cores(project):
    log = "import time; print('+', file=open('log', 'a')); time.sleep(0.5); print('-', file=open('log', 'a'))"
    project.write({f"dags/f{n}.py": healthy(f"dag_{n}", log) for n in range(6)})
    project.ini(airflow_config="dag_processor.parsing_processes = 1").smoke("-k", "integrity").expect(0)
    running = itertools.accumulate(1 if mark == "+" else -1 for mark in project.read("log").split())
    assert max(running) == min(4, len(os.sched_getaffinity(0)))
