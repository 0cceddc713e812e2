from dataclasses import replace
from pathlib import Path

from pytest_windtunnel import Finding, Location
from pytest_windtunnel.reports import annotations, markdown, terminal
from pytest_windtunnel.reports.rows import Row
from pytest_windtunnel.settings import Settings


def test_a_flood_of_findings_is_cut_short_unless_verbose():
    findings = [Finding(Location(f"/r/{n:04}.py", 1), "wrong", f"Fix {n}.") for n in range(1000)]
    short = terminal.render(findings, Settings(root=Path("/r"))).splitlines()
    assert len(short) == 40
    assert short[-1].startswith("And 973 more in 973 files")
    assert len(terminal.render(findings, Settings(root=Path("/r"), verbose=True)).splitlines()) == 2000
    rows = [Row("error", "a.py", n, "x", "<" * 9999, "<" * 9999) for n in range(1000)]
    rows = [replace(row, graph="x" * 5000) for row in rows]
    assert len(markdown.page(rows, ["a.py: why"] * 1000, 1, finished=True)) < 65_536
    assert list(annotations.github_commands(rows))[10:] == [
        "::notice::990 more findings had no room; see the step's summary."
    ]
