"""Annotations, the step summary, SARIF, the terminal, and snapshot mismatches in words."""

import json
import re
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from support import healthy, source

NASTY = "100%0A | <b>*x*</b> [a](b) {0}\n::error::smuggled\n ##[error]old style"
RULE = f"""
    from pytest_windtunnel import Finding

    def house(corpus):
        'Dags are tidy.'
        yield Finding(corpus.dags["odd"], {NASTY!r})
        yield Finding(corpus.dags["odd"], "only likely", warning=True)
        yield Finding(corpus.dags["odd"], "accepted")

    def crashes(corpus):
        raise KeyError("absent")

    def pytest_airflow_rules():
        return [house, crashes]
"""


@pytest.fixture(scope="module")
def reported(new_project):
    project = new_project().write(
        {
            "conftest.py": RULE,
            "dags/a, b:é.py": healthy("odd"),
            "linked/broken.py": source("1 / 0"),
            "airflow-baseline.txt": "version: 1\ndags/a,%20b%3Aé.py: test_house: accepted",
            "summary.md": "An earlier step.",
        }
    )
    (project.path / "dags/broken.py").symlink_to("../linked/broken.py")
    env = {
        "GITHUB_ACTIONS": "true",
        "GITHUB_WORKSPACE": str(project.path.parent),
        "GITHUB_STEP_SUMMARY": str(project.path / "summary.md"),
    }
    arguments = "-n2", "--collect-dag-folder=dags", "--airflow-smoke-report=out/r.sarif"
    output = project.smoke(*arguments, env=env).expect(1).output
    sarif = json.loads(project.read("out/r.sarif"))
    return SimpleNamespace(
        output=output, summary=project.read("summary.md"), sarif=sarif, run=sarif["runs"][0]
    )


def test_each_finding_is_one_annotation_on_its_line_in_the_checkout(reported):
    commands = re.findall(r"(?m)^\s*::(?!smoke::)(.*?)::(.*)", reported.output)
    assert [head for head, _ in commands] == [
        "error file=project/linked/broken.py,line=2,title=test_dag_bag_integrity",
        "error title=test_crashes",
        "error file=project/dags/a%2C b%3Aé.py,line=2,title=test_house",
        "warning file=project/dags/a%2C b%3Aé.py,line=2,title=test_house",
    ]
    assert unquote(commands[2][1]) == NASTY


def test_a_findings_text_is_no_command_in_the_terminal(reported):
    assert "\n\\::error::smuggled\n ##\\[error]old style" in reported.output


def test_the_step_summary_gains_a_table_in_which_text_stays_text(reported):
    assert reported.summary.startswith(
        "An earlier step.\n### Airflow Dags: 1 break, 2 habits (1 warning), 1 check could not run\n"
    )
    rows = [line for line in reported.summary.splitlines() if line.startswith("|")]
    assert [len(re.findall(r"(?<!\\)\|", row)) for row in rows] == [7] * 6
    assert r"100%0A \| &lt;b&gt;\*x\*&lt;/b&gt; \[a\](b)" in rows[4]


def test_sarif_holds_each_finding_that_is_not_accepted(reported):
    assert reported.sarif["version"] == "2.1.0"
    rules = reported.run["tool"]["driver"]["rules"]
    places = [result["locations"][0]["physicalLocation"] for result in reported.run["results"]]
    assert [
        (
            rules[result["ruleIndex"]]["id"],
            result["level"],
            at["artifactLocation"]["uri"],
            at["region"]["startLine"],
        )
        for result, at in zip(reported.run["results"], places, strict=True)
    ] == [
        ("test_dag_bag_integrity", "error", "project/linked/broken.py", 2),
        ("test_house", "error", "project/dags/a%2C%20b%3A%C3%A9.py", 2),
        ("test_house", "warning", "project/dags/a%2C%20b%3A%C3%A9.py", 2),
    ]


def test_sarif_has_what_code_scanning_requires(reported):
    rules = {rule["id"]: rule for rule in reported.run["tool"]["driver"]["rules"]}
    assert all(
        rule[key]["text"]
        for rule in rules.values()
        for key in ("shortDescription", "fullDescription", "help")
    )
    assert rules["test_house"]["shortDescription"]["text"] == "Dags are tidy."
    assert rules["test_dag_bag_integrity"]["shortDescription"]["text"].startswith("Every file imports")
    broken, house, _ = reported.run["results"]
    region = {"startLine": 2, "startColumn": 1, "endLine": 2, "endColumn": 6}
    assert broken["locations"][0]["physicalLocation"]["region"] == region
    assert list(broken["partialFingerprints"]) == ["windtunnelFinding/v1"]
    assert re.fullmatch(r"[0-9a-f]{16}:1", broken["partialFingerprints"]["windtunnelFinding/v1"])
    assert r"\[a\](b) {{0}}" in house["message"]["text"]


def test_sarif_says_when_a_check_could_not_run(reported):
    (invocation,) = reported.run["invocations"]
    assert not invocation["executionSuccessful"]
    assert invocation["toolExecutionNotifications"][0]["message"]["text"] == "KeyError: 'absent'"
