"""The manual's examples run, and its generated page is current."""

import functools
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from plan.history import commit, git

from pytest_windtunnel.checks.catalog import CATALOG
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.settings import Settings

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
newest_only = pytest.mark.skipif(AIRFLOW < (3, 3), reason="the manual is written for the newest Airflow")
every_check = pytest.mark.parametrize("name", [check.name for check in CATALOG])


def files_in(text):
    """A block that is a file has its path in a comment on the first line."""
    return dict(re.findall(r"(?ms)^```\w+\n(?:#|--) (\S+)\n(.*?)^```", text))


def section(name, title):
    return (DOCS / "checks" / f"{name}.md").read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def shares_a_run(name, title):
    """A file's verdict does not depend on its neighbours, so the examples of a single file can be judged together."""
    return list(files_in(section(name, title))) == ["dags/orders.py"]


@pytest.fixture(scope="module")
def shared_run(new_project):
    """Call it with "Bad" or "Good" for one run of all those examples."""

    @functools.cache
    def run(title):
        project = new_project()
        for check in CATALOG:
            if shares_a_run(check.name, title):
                source = files_in(section(check.name, title))["dags/orders.py"]
                project.write(
                    {f"dags/{check.name}_dag.py": re.sub(r"\borders\b", f"orders_{check.name}", source)}
                )
        return project.smoke("::smoke")

    return run


@newest_only
@every_check
def test_the_bad_example_of_a_check_fails_it(project, shared_run, name):
    if shares_a_run(name, "Bad"):
        run = shared_run("Bad")
        assert f"dags/{name}_dag.py" in run.failures[name]
    else:
        run = project.write(files_in(section(name, "Bad"))).smoke(f"::smoke::{name}")
    assert run.outcomes[name] == "failed"


@newest_only
@every_check
def test_the_good_example_of_a_check_passes_the_whole_catalog(project, shared_run, name):
    if shares_a_run(name, "Good"):
        assert shared_run("Good").expect(0).outcomes[name] == "passed"
        return
    text = section(name, "Good")
    project.write(files_in(text))
    if "--airflow-smoke-update" in text:
        project.smoke("--airflow-smoke-update").expect(0)
    assert project.smoke().expect(0).outcomes[name] == "passed"


@every_check
def test_the_overview_links_every_check(name):
    assert f"(checks/{name}.md)" in (DOCS / "checks.md").read_text()


def test_the_page_of_options_is_what_the_settings_table_gives():
    assert runpy.run_path(DOCS / "make_options.py")["page"]() == (DOCS / "options.md").read_text()


@newest_only
@pytest.mark.parametrize("page", ["per-file.md", "corpus.md", "coverage.md"])
def test_the_files_of_a_page_make_a_project_that_passes(project, page):
    run = project.write(files_in((DOCS / page).read_text())).run(plugins=["pytest_cov"]).expect(0)
    assert len(run.outcomes) > 1


@newest_only
def test_the_example_project_passes(project):
    shutil.copytree(ROOT / "examples", project.path, dirs_exist_ok=True)
    assert project.run().expect(0).outcomes["test_orders_are_summed"] == "passed"


@newest_only
@pytest.mark.parametrize("page", ["ci.md", "upgrading.md"])
def test_the_commands_of_a_recipe_pass_on_the_example_project(project, page):
    shutil.copytree(ROOT / "examples", project.path, dirs_exist_ok=True)
    commands = re.findall(
        r"(?m)^(?:\$| +-| +- run:| +entry:) (?:\S+/)?pytest\b(.*)", (DOCS / page).read_text()
    )
    assert len(commands) > 2
    defaults = sum(1 for check in CATALOG if check.enabled(Settings()))
    git(commit(project, {}), "commit", "-q", "--allow-empty", "-m", "A pull request")
    for command in commands:
        command = command.replace("$BASE", "main")
        assert f"{defaults} passed" in project.run(*shlex.split(command), "-m", "smoke").expect(0).output


def test_the_manual_names_every_public_module():
    modules = {path.stem for path in (ROOT / "src" / "pytest_windtunnel").glob("*.py")}
    named = set(re.findall(r"`pytest_windtunnel\.(\w+)` \|", (DOCS / "moving.md").read_text()))
    assert named == modules - {"__init__", "plugin", "settings"}


@newest_only
def test_the_readmes_unit_test_passes(project):
    shutil.copytree(ROOT / "examples" / "dags", project.path / "dags")
    project.write(files_in((ROOT / "README.md").read_text()))
    assert project.run("tests/test_orders.py").outcomes == {"test_orders_are_summed": "passed"}


@newest_only
def test_the_readme_shows_real_output(project):
    shutil.copytree(ROOT / "examples", project.path, dirs_exist_ok=True)
    report = project.read("dags/report.py").replace("{{ ds }}", "{{ logical_date.strftim('%F') }}")
    orders = project.read("dags/orders.py").replace("return fetch_orders", "return fetch_order")
    project.write({"dags/report.py": report, "dags/orders.py": orders.replace("shop_url", "shop_uri")})
    output = project.run("-m", "smoke", "-o", "airflow_smoke_strict=true").expect(1).output
    shown = (ROOT / "README.md").read_text().partition("```text\n")[2].partition("```")[0].splitlines()
    assert len(shown) > 5
    assert [line for line in shown if re.sub(r" in [\d.]+ ?s\b.*", "", line).strip("_ ") not in output] == []


@newest_only
def test_the_readme_shows_a_real_plan(project):
    shutil.copytree(ROOT / "examples", project.path, dirs_exist_ok=True)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *arguments], cwd=project.path, env=project.environment(), check=True)
    orders = project.read("dags/orders.py").replace("catchup=False", "catchup=True")
    report = project.read("dags/report.py").replace("{{ ds }}", "{{ macros.ds_add(ds, -1) }}")
    project.write({"dags/orders.py": orders, "dags/report.py": report})
    output = project.run("-m", "smoke", "--airflow-plan=HEAD").expect(0).output
    shown = re.search(r"(?s)```console\n(Consequences.*?)```", (ROOT / "README.md").read_text())[1]
    # The dates and the number of runs follow the day.
    changing = re.compile(r"[\d,]+ runs|(?<=eu )[\d-]+")
    assert changing.sub("", shown) in changing.sub("", output)
