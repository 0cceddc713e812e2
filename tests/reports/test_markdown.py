import pytest

from pytest_windtunnel.plan.outline import Plan, PlanItem, PlanSection
from pytest_windtunnel.reports import markdown
from support import healthy, source


def test_markdown_mentions_nobody_and_links_nowhere():
    assert (
        markdown.text("'@daily' #12 :x: http://a.b/c_d `@e`")
        == "'`@daily`' `#12` `:x:` `http://a.b/c_d` \\``@e`\\`"
    )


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


def test_a_vast_plan_fits_a_comment_and_keeps_its_consequences_and_its_last_line():
    item = PlanItem("# <b>" + "*" * 900, ("1. note",) * 50, ("+ " + "x" * 900,) * 50)
    sections = [PlanSection(f"Dag {number}", (item,) * 40, "flowchart LR") for number in range(50)]
    sections.append(PlanSection("Not compared", (PlanItem("all else"),), is_essential=True))
    page = markdown.page([], [], 0, Plan("main", "abc", tuple(sections), changed=50), finished=True)
    assert len(page) < 65_536
    assert "\n- \\# &lt;b&gt;" in page
    assert "\n  - 1\\. note" in page
    assert "- all else" in page
    assert page.endswith("**Plan: 0 added, 50 changed, 0 removed**\n")
