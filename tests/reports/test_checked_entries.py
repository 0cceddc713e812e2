from collections import Counter

import pytest

from pytest_windtunnel import Location
from pytest_windtunnel.parsing.corpus import assemble
from pytest_windtunnel.parsing.records import CorpusDag, Failure, FileRecord, Listing, ParsedFolder
from pytest_windtunnel.reports import baseline
from pytest_windtunnel.reports.checked_entries import checked_entries
from pytest_windtunnel.settings import Settings


@pytest.mark.parametrize(
    ("folder", "by_sample", "checked"),
    [
        ("dags", False, {"dags/in.py", "dags/out.py", "dags/gone.py", "dags/ignored.py"}),
        ("dags", True, {"dags/in.py", "dags/gone.py"}),
        ("dags/in.py", False, {"dags/in.py"}),
    ],
)
def test_a_run_checks_only_the_files_and_dags_that_it_saw(project, folder, by_sample, checked):
    root = project.path
    there = ["dags/in.py", "dags/out.py", "dags/ignored.py", "elsewhere/x.py"]
    project.write(dict.fromkeys(there, ""))
    records = tuple(
        FileRecord(
            str(root / path), dags=(CorpusDag(path, frozenset(), (), False, False, "", sampled="in" in path),)
        )
        for path in there[:2]
        if path.startswith(folder)
    )
    corpus = assemble(
        ParsedFolder(str(root / folder), Listing(tuple(each.path for each in records)), records)
    )
    entries = Counter(baseline.Entry(path, check, "") for path in [*there, "dags/gone.py"] for check in "xy")
    found = checked_entries(entries, {"x": by_sample}, corpus, Settings(root=root))
    assert set(found) == {baseline.Entry(path, "x", "") for path in checked}


@pytest.mark.parametrize("breaks", [False, True])
def test_a_reference_to_another_dag_is_checked_only_when_every_file_imports(project, breaks):
    a, b = (str(project.path / name) for name in ("a.py", "b.py"))
    records = FileRecord(a), FileRecord(b, failures=(Failure(Location(b), "KeyError", ""),) * breaks)
    corpus = assemble(ParsedFolder(str(project.path), Listing((a, b)), records))
    entries = Counter([baseline.Entry("a.py", "test_cross_dag_references", "")])
    found = checked_entries(
        entries, {"test_cross_dag_references": False}, corpus, Settings(root=project.path)
    )
    assert found == (Counter() if breaks else entries)
