from types import SimpleNamespace

import pytest

from support import healthy, source

CODE = "test_callables_can_run"
FILE = "airflow-baseline.txt"


LOOKUPS, NETWORK, POOLS = (
    "test_no_top_level_variable_access",
    "test_no_top_level_network",
    "test_pool_references_exist",
)


@pytest.fixture(scope="module")
def shared(new_project):
    """One lookup in a helper, first accepted as version 1 did it: once for each Dag file, or by a comment there."""
    project = new_project().ini(airflow_smoke=True, airflow_dags_folder="dags")
    entry = f'{LOOKUPS}: Variable.get("region") runs on every parse'
    project.write(
        {
            "plugins/config.py": source("def region():\n    return Variable.get('region', 'eu')"),
            **{f"dags/{name}.py": healthy(name, "import config; config.region()") for name in "ab"},
            "dags/c.py": healthy("c", f"import config; config.region()  # windtunnel: ignore[{LOOKUPS}]"),
        }
    )
    steps = {}

    def step(name, files, *args):
        run = project.write(files).run("-k", "variable", *args)
        steps[name] = run, project.read(FILE) if (project.path / FILE).exists() else ""

    step("new", {})
    step("stored", {FILE: f"version: 1\ndags/a.py: {entry}\n# Until March.\ndags/b.py: {entry}\n"})
    step("rewritten", {}, "--airflow-smoke-accept")
    step("grown", {"dags/d.py": healthy("d", "import config; config.region()")})
    step("fixed", {"plugins/config.py": "def region(): ..."}, "--airflow-smoke-accept")
    return SimpleNamespace(**steps)


def test_a_lookup_in_a_helper_is_one_finding_at_its_line(shared):
    run = shared.new[0].expect(1)
    assert run.failures[LOOKUPS].splitlines()[:2] == [
        'plugins/config.py:3: Variable.get("region") runs on every parse (reached from 2 Dag files)',
        "      From dags/a.py:2, dags/b.py:2",
    ]
    assert "\nFindings: 0 breaks, 1 habit\n" in run.output


def test_its_entries_of_version_1_still_accept_it_and_become_one_with_their_comments(shared):
    assert "no longer" not in shared.stored[0].expect(0).output
    assert shared.rewritten[1].splitlines()[2:] == [
        "[habits]",
        "# Until March.",
        f'plugins/config.py: {LOOKUPS}: region  # Variable.get("region") runs on every parse',
    ]


def test_a_new_dag_that_imports_the_helper_adds_nothing_and_the_fix_prunes_it(shared):
    assert "1 finding accepted" in shared.grown[0].expect(0).output
    assert shared.fixed[1] == "version: 2\n"


@pytest.fixture(scope="module")
def typo(new_project):
    """One undefined name in a helper that six tasks reach, first accepted as 0.2.0 did it: once for each task."""
    project = new_project().ini(airflow_smoke=True, airflow_dags_folder="dags")
    files = {"plugins/loading.py": "def load():\n    return rowz\n"}
    entries = ""
    for name in "ab":
        files[f"dags/{name}.py"] = source(
            f"import loading\nwith DAG({name!r}, schedule=None):\n"
            "    for n in 'xyz': PythonOperator(task_id=n, python_callable=loading.load)"
        )
        entries += "".join(f"dags/{name}.py: {CODE}: {name} {task} load rowz\n" for task in "xyz")
    files["dags/only_imports.py"] = healthy("only_imports", "import loading")
    new = project.write(files).run("-k", "callables")
    project.write({FILE: f"version: 2\n[breaks]\n{entries}"})
    stored = project.run("-k", "callables")
    project.run("-k", "callables", "--airflow-smoke-accept").expect(0)
    return SimpleNamespace(new=new, stored=stored, rewritten=project.read(FILE))


def test_a_fault_in_a_helpers_code_is_one_finding_at_its_line(typo):
    first, second, *_ = typo.new.expect(1).failures[CODE].splitlines()
    assert first.startswith("plugins/loading.py:2: load() in task 'x' of Dag 'a' uses 'rowz'")
    assert first.endswith("(reached from 2 Dag files)")
    assert second == "      From dags/a.py:4, dags/b.py:4"
    assert "\nFindings: 1 break, 0 habits\n" in typo.new.output


def test_its_entries_for_each_task_still_accept_it_and_become_one(typo):
    assert "no longer" not in typo.stored.expect(0).output
    entries = [line.partition("  #")[0] for line in typo.rewritten.splitlines() if CODE in line]
    assert entries == [f"plugins/loading.py: {CODE}: load rowz"]
