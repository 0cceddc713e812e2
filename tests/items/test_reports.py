"""Annotations, the step summary, SARIF, the terminal, and snapshot mismatches in words."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_windtunnel import Finding, Location
from pytest_windtunnel.checks.shared import dag_graph
from pytest_windtunnel.reports import annotations, markdown, terminal
from pytest_windtunnel.reports.rows import Row, Tally
from pytest_windtunnel.settings import Settings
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
    assert re.fullmatch(r"[0-9a-f]{16}:1", broken["partialFingerprints"]["primaryLocationLineHash"])
    assert r"\[a\](b) {{0}}" in house["message"]["text"]


def test_sarif_says_when_a_check_could_not_run(reported):
    (invocation,) = reported.run["invocations"]
    assert not invocation["executionSuccessful"]
    assert invocation["toolExecutionNotifications"][0]["message"]["text"] == "KeyError: 'absent'"


def test_a_flood_of_findings_is_cut_short_unless_verbose():
    findings = [Finding(Location(f"/r/{n:04}.py", 1), "wrong", f"Fix {n}.") for n in range(1000)]
    short = terminal.render(findings, Settings(root=Path("/r"))).splitlines()
    assert len(short) == 40
    assert short[-1].startswith("And 973 more in 973 files")
    assert len(terminal.render(findings, Settings(root=Path("/r"), verbose=True)).splitlines()) == 2000
    rows = [Row("error", "a.py", n, "x", "<" * 9999, "<" * 9999) for n in range(1000)]
    rows = [row._replace(graph="x" * 5000) for row in rows]
    assert len(markdown.page(rows, ["a.py: why"] * 1000, 1, finished=True)) < 65_536
    assert list(annotations.github_commands(rows))[10:] == [
        "::notice::990 more findings had no room; see the step's summary."
    ]


def test_one_cause_is_one_annotation_and_no_habit_pushes_a_break_out():
    rows = [Row("error", "a.py", n, "test_habit", "costs", is_habit=True) for n in range(12)]
    rows += [Row("error", "b.py", n, "test_pools", "unknown pool", cause="pool") for n in range(1, 13)]
    rows += [
        Row("error", "c.py", 1, "test_dag_bag_integrity", "boom"),
        Row("warning", "d.py", 1, "test_x", "odd"),
    ]
    tally = Tally()
    tally.add([], rows)
    messages = [command.rpartition("::")[2] for command in annotations.github_commands(tally.rows)]
    assert messages[:-1] == ["boom", "unknown pool (12 times in 1 file)", "odd", *["costs"] * 8]


def test_markdown_mentions_nobody_and_links_nowhere():
    assert (
        markdown.text("'@daily' #12 :x: http://a.b/c_d `@e`")
        == "'`@daily`' `#12` `:x:` `http://a.b/c_d` \\``@e`\\`"
    )


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text(st.sampled_from('a_.-#;"`<*\n w') | st.characters()))
def test_any_id_is_a_mermaid_label_that_reads_back(name):
    label = dag_graph.label(name)
    assert re.fullmatch(r"(#\d+;|[\w.-])*", label)
    assert re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) == name


def test_a_report_without_the_catalog_is_refused(project):
    assert "add --airflow-smoke" in project.run("--airflow-smoke-report=r.sarif").expect(4).output


ORDERS = """
    with DAG("orders", schedule={schedule!r}, start_date=datetime(2020, 1, 1), catchup=False):
        tasks = {{name: BashOperator(task_id=name, bash_command="true") for name in {names}}}
        load = BashOperator(task_id="load", bash_command="x", retries={retries}, retry_delay=timedelta(hours={retries}))
        tasks[{first!r}] >> load
"""
SEEDED = healthy("seeded", "x = Variable.get('x')", "schedule=None, description=x")


@pytest.fixture(scope="module")
def mismatch(new_project):
    project = new_project().ini(airflow_dag_snapshot_dir="snap")
    before = ORDERS.format(schedule="1 2 * * *", names=["extract", "old"], retries=2, first="extract")
    project.write({"dags/orders.py": source(before), "dags/seeded.py": SEEDED})
    project.smoke("-k", "snapshot", "--airflow-smoke-update", env={"AIRFLOW_VAR_X": "eu"}).expect(0)
    after = ORDERS.format(schedule="3 4 * * *", names=["extract", "audit"], retries=5, first="audit")
    run = project.write({"dags/orders.py": source(after)}).smoke(
        "-k", "snapshot", "--airflow-smoke-report=r.md"
    )
    run.expect(1).markdown = project.read("r.md")
    return run


def test_the_markdown_draws_the_changed_tasks_and_their_neighbours(mismatch):
    assert mismatch.markdown.startswith("### Airflow Dags: 0 breaks, 1 habit\n")
    assert "\n- task 'audit' added\n" in mismatch.markdown
    chart = mismatch.markdown.partition("```mermaid\n")[2].partition("```")[0]
    assert [line.strip() for line in chart.splitlines() if "classDef" not in line] == [
        "flowchart LR",
        't0["audit (added)"]:::added',
        't1["old (removed)"]:::removed',
        't2["load (changed)"]:::changed',
        't3["extract"]',
        "t0 ==>|added| t2",
        "t3 -.->|removed| t2",
    ]


def test_a_snapshot_mismatch_begins_in_words_and_ends_in_the_diff(mismatch):
    words, diff = mismatch.failures["test_dag_serialization_snapshot"].split("--- orders.json (committed)")
    lines = [line.strip() for line in words.strip().splitlines()[1:]]
    assert lines[:4] == [
        "task 'audit' added",
        "task 'old' removed",
        "dependency audit >> load added",
        "dependency extract >> load removed",
    ]
    assert all(line.endswith('"1 2 * * *" to "3 4 * * *"') for line in lines[4:-2])
    assert lines[4].startswith("Dag: ")
    assert lines[-2:] == ["task 'load': retries 2 to 5", "task 'load': retry_delay 2:00:00 to 5:00:00"]
    assert "@@" in diff


def test_a_placeholder_is_no_difference_from_a_snapshot_of_real_values(mismatch):
    assert "1 file ran on placeholders: dags/seeded.py" in mismatch.output
    assert "Dag 'seeded'" not in mismatch.output
