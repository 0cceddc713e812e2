import pytest

from support import healthy

INTEGRITY = "::smoke::test_dag_bag_integrity"
ALWAYS = [
    "test_dag_bag_integrity",
    "test_dag_serialization_roundtrip",
    "test_schedule_sanity",
    "test_pool_references_exist",
]
SWITCHED = ["test_no_top_level_variable_access", "test_no_top_level_io", "test_no_runtime_varying_dag_args"]
OPT_IN = {
    "airflow_forbid_catchup=true": "test_forbid_catchup",
    "airflow_forbid_unbounded_expand=true": "test_no_unbounded_expand",
    "airflow_dag_id_pattern=x": "test_dag_id_pattern",
    "airflow_required_dag_tags=x": "test_required_dag_tags",
    "airflow_forbid_default_owner=true": "test_forbid_default_owner",
    "airflow_dag_snapshot_dir=x": "test_dag_serialization_snapshot",
}


@pytest.fixture
def project(project):
    return project.write({"dags/a.py": healthy("a"), "tests/test_own.py": "def test_own(): pass"})


def collected(project, *args):
    output = project.smoke("--collect-only", "-q", *args).output
    return [line for line in output.splitlines() if "::" in line]


def test_the_default_items_follow_the_users_tests_and_the_others_are_opt_in(project):
    nodes = collected(project)
    assert nodes[:8] == ["tests/test_own.py::test_own", *(f"::smoke::{name}" for name in ALWAYS + SWITCHED)]
    added = [node for node in collected(project, *(f"-o{key}" for key in OPT_IN)) if node not in nodes]
    assert added == [f"::smoke::{name}" for name in OPT_IN.values()]


def test_a_check_can_be_switched_off_or_disabled_by_name(project):
    keys = ("top_level_variable_access", "top_level_io", "runtime_varying_dag_args")
    project.ini(**{f"airflow_forbid_{key}": "false" for key in keys}, airflow_smoke_disable=ALWAYS[:2])
    names = {node.rpartition("::")[2] for node in collected(project)}
    assert names & {*ALWAYS, *SWITCHED} == set(ALWAYS[2:])


@pytest.mark.parametrize(
    ("args", "catalog", "own"),
    [
        (["tests"], True, True),
        (["-otestpaths=tests/test_own.py"], True, True),
        (["-m", "smoke"], True, False),
        (["-m", "not smoke"], False, True),
        (["-k", "integrity"], True, False),
        (["--deselect", INTEGRITY], False, True),
        (["tests/test_own.py"], False, True),
        (["tests/test_own.py::test_own", "-m", "smoke"], True, False),
        (["tests/test_own.py", "-m", "not smoke"], False, True),
        (["tests/test_own.py", "-m", "db_test"], False, False),
        ([INTEGRITY], True, False),
    ],
    ids=str,
)
def test_pytests_own_selection_applies(project, args, catalog, own):
    nodes = collected(project, *args)
    assert (INTEGRITY in nodes, "tests/test_own.py::test_own" in nodes) == (catalog, own)


def test_one_line_says_when_a_file_leaves_the_catalog_out(project):
    assert project.smoke("tests/test_own.py").expect(0).output.count("The smoke catalog was left out") == 1


@pytest.mark.parametrize("plugins", [(), ("timeout",)])
def test_the_markers_are_registered_with_or_without_pytest_timeout(project, plugins):
    conftest = """
        def pytest_collection_finish(session):
            for item in session.items:
                print(item.name, *(f"{mark.name}{mark.args}" for mark in item.iter_markers()))
    """
    slow = "import pytest, time\n@pytest.mark.timeout(0.2)\ndef test_slow(): time.sleep(60)"
    project.write({"conftest.py": conftest, "dags/b.py": "", "tests/test_own.py": slow}).ini(
        airflow_dag_parse_timeout=20
    )
    run = project.smoke("--strict-markers", "-k", "slow or integrity or pool or io", plugins=plugins)
    assert "test_dag_bag_integrity smoke() timeout(80.0,) db_test()\n" in run.output
    assert "test_pool_references_exist smoke() timeout(80.0,) db_test()\n" in run.output
    assert "test_no_top_level_io smoke() timeout(80.0,)\n" in run.output
    assert [name for name, text in run.failures.items() if "Timeout" in text] == ["test_slow"]


@pytest.mark.parametrize(
    ("files", "args", "named"),
    [
        ({}, ["--dag-folder=nowhere"], "nowhere does not exist"),
        ({"empty/helper.py": "import airflow  # dag"}, ["--dag-folder=empty", "-k", "io or pool"], "empty"),
        ({"broken/a.py": healthy("a", "1 / 0")}, ["--dag-folder=broken", "-k", "pool"], "broken"),
        ({}, [], "No Dag folder is set"),
    ],
    ids=["missing", "no Dag", "nothing imports", "unset"],
)
def test_nothing_to_check_is_one_error_that_names_the_folder_and_the_option(project, files, args, named):
    run = project.write(files).run("--airflow-smoke", *args).expect(1)
    (failure,) = (run.failures[name] for name, outcome in run.outcomes.items() if outcome == "failed")
    assert named in failure
    assert "airflow_dags_folder" in failure


def test_last_failed_runs_the_failed_item_again(project):
    project.write({"dags/b.py": healthy("b", "1 / 0")}).smoke().expect(1)
    assert project.smoke("--lf").outcomes == {"test_dag_bag_integrity": "failed"}
