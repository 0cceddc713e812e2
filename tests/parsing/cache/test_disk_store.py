import os

from parsing.cache.cache_kit import LOGGED, parsed

from pytest_windtunnel.parsing.cache.disk_store import DiskStore
from pytest_windtunnel.parsing.records import Miss, ServerStart
from pytest_windtunnel.parsing.spies.fingerprints import Fingerprints, Snapshot
from support import healthy


def test_a_cache_that_cannot_be_made_costs_only_time(project):
    project.write({"dags/a.py": healthy("a", LOGGED), ".pytest_cache/d": "a file in the folder's place"})
    files, run = parsed(project)
    assert (files, run.status) == ({"a"}, 0)


def test_a_damaged_entry_is_a_miss_and_cache_clear_works(project):
    project.write({"dags/a.py": healthy("a", LOGGED)})
    parsed(project)
    for entry in project.path.glob(".pytest_cache/d/windtunnel/*.sealed"):
        entry.write_bytes(entry.read_bytes()[:-5] + b"other")
    assert parsed(project)[0] == {"a"}
    assert not parsed(project)[0]
    assert parsed(project, "--cache-clear")[0] == {"a"}


def test_the_entries_used_longest_ago_go_when_the_cache_is_full(tmp_path):
    store = DiskStore(tmp_path, Snapshot(Fingerprints({"AIRFLOW_HOME": "/home"})), {}, trace_start=dict)
    for name in "abc":
        store.put(name, ServerStart(), {}, {})
    for entry in tmp_path.iterdir():
        os.utime(entry, (0, 0))
    store.get("b", ServerStart)
    store.prune(limit=max(entry.stat().st_size for entry in tmp_path.iterdir()))
    assert [name for name in "abc" if not isinstance(store.get(name, ServerStart), Miss)] == ["b"]
