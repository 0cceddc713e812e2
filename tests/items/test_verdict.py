"""Strictness, files that are left out, and causes that several checks see."""

import json

import pytest

from support import healthy, source

FILE = "airflow-baseline.txt"
RULE = """
    from pytest_windtunnel import Finding

    def odd(corpus):
        yield from (Finding(dag, f"Dag {dag.dag_id!r} is odd", warning=True) for dag in corpus.dags.values())

    def pytest_airflow_rules():
        return [odd]
"""


def test_strict_fails_for_a_warning_that_the_baseline_lacks_but_not_for_a_slow_parse(project):
    project.write({"dags/a.py": healthy("a"), "dags/b.py": healthy("b"), "conftest.py": RULE})
    project.write({FILE: "version: 2\ndags/a.py: test_odd: Dag 'a' is odd"})
    run = project.ini(airflow_smoke_strict=True, airflow_dag_parse_slowpoke_ratio=1e-9).smoke().expect(1)
    assert run.failures == {"test_odd": "dags/b.py:2: Dag 'b' is odd"}
    assert "SlowDagParseWarning" in run.output
    assert "run with --airflow-smoke-accept" not in run.output


@pytest.fixture(scope="module")
def skipping(new_project):
    project = new_project().ini(airflow_dag_snapshot_dir="snap")
    project.write({"dags/a.py": healthy("a"), "dags/erp.py": healthy("erp", "Variable.get('site', 'x')")})
    project.smoke("--airflow-smoke-update", "--airflow-smoke-accept").expect(0)
    before = project.read(FILE), project.read("snap/erp.json")
    project.write(
        {
            "dags/erp.py": healthy("erp", "open('imported', 'w'); import erp_driver"),
            "test_bag.py": "def test(dag_bag, dag_corpus): assert [*dag_bag.dags] == [*dag_corpus.dags] == ['a']",
        }
    ).ini(
        airflow_dag_snapshot_dir="snap",
        airflow_smoke_strict=True,
        airflow_smoke_skip_files="dags/erp.py: needs the driver: see @ops",
    )
    flags = "--airflow-smoke-update", "--airflow-smoke-accept", "--airflow-smoke-report=r.md"
    return project, before, project.smoke(*flags, "--collect-dag-folder=dags", "-n2").expect(0)


def test_a_skipped_file_is_never_imported_and_is_named_as_not_checked(skipping):
    project, _, run = skipping
    assert not (project.path / "imported").exists()
    assert "\nNot checked: dags/erp.py: needs the driver: see @ops\n" in run.output
    assert "\n- File dags/erp.py: needs the driver: see `@ops`\n" in project.read("r.md")
    assert [name for name, outcome in run.outcomes.items() if outcome != "passed"] == ["dags.erp::dag-import"]
    assert "Dag folder: 1 file, 1 Dag" in run.output


def test_its_baseline_entries_and_snapshots_stay(skipping):
    project, before, _ = skipping
    assert "dags/erp.py" in before[0]
    assert (project.read(FILE), project.read("snap/erp.json")) == before


@pytest.mark.parametrize(
    ("line", "error"), [("pytest.ini", "of the form `path: reason`"), ("erp.py: why", "erp.py is not a file")]
)
def test_a_line_without_a_reason_or_a_file_is_refused(project, line, error):
    assert error in project.ini(airflow_smoke_skip_files=line).smoke().expect(4).output


def test_with_no_dag_no_check_passes(project):
    run = project.write({"dags/a.py": healthy("a", "Variable.get('a', 1); import absent")}).smoke().expect(1)
    told = {name: outcome for name, outcome in run.outcomes.items() if outcome != "skipped"}
    assert told == {"test_dag_bag_integrity": "failed", "test_no_top_level_variable_access": "failed"}


def test_a_cause_that_two_checks_see_is_told_and_counted_once(project):
    files = {
        "dags/now.py": healthy("now", "", "schedule=None, start_date=datetime.now()"),
        "dags/schema.py": source(
            "object.__setattr__(made := DAG('schema', schedule=None), 'max_active_runs', 'x')"
        ),
    }
    project.write(files).ini(airflow_dag_snapshot_dir="snap", airflow_smoke_strict=True)
    selection = "-k", "varying or version or serialization"
    run = project.smoke(*selection, "--airflow-smoke-update", "--airflow-smoke-report=r.sarif").expect(1)
    assert run.failures["test_dag_version_is_stable"].splitlines()[1:] == [
        "    test_no_runtime_varying_dag_args has the cause and the fix."
    ]
    assert "max_active_runs" not in run.failures["test_dag_serialization_snapshot"]
    assert "\nFindings: 1 break, 1 habit\n" in run.output
    assert [result["ruleId"] for result in json.loads(project.read("r.sarif"))["runs"][0]["results"]] == [
        "test_dag_serialization_roundtrip",
        "test_no_runtime_varying_dag_args",
    ]
