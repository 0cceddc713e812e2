"""The examples in the manual do what it says."""

import re
import textwrap
from pathlib import Path

from support import healthy

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    fenced = re.findall(r"^( *```)\w+\n(.*?)^\1$", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(text) for _, text in fenced]


def files(page):
    return {match[1]: text for text in blocks(page) if (match := re.match(r"# (\S+\.\w+)\n", text))}


def test_the_three_steps_end_in_the_baseline_shown(project):
    given = files("adopting.md")
    shown = given.pop("airflow-baseline.txt")
    run = project.write(given).run("--airflow-smoke-accept").expect(0)
    assert project.read("airflow-baseline.txt").partition("\n")[2] == shown.partition("\n")[2]
    assert "2 findings excepted by comments" in run.output


def test_a_task_reads_the_export_files_shown(project):
    run = project.write({**files("secrets.md"), "dags/a.py": healthy("a")}).run().expect(0)
    assert run.outcomes["test_a_task_reads_the_files"] == "passed"


def test_the_rule_and_the_patch_shown_give_the_finding_shown(project):
    run = project.write(files("house-rules.md")).run().expect(1)
    assert run.failures == {"test_tasks_retry": blocks("house-rules.md")[-1].rstrip()}
