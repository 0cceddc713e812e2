"""A file's verdict depends on that file and what it imports, and on the folder as production reads it."""

import pytest

from pytest_windtunnel.compat.version import AIRFLOW
from support import healthy, source, zipped

LEAKS = """
    import os, sys, shared
    os.environ["LEAKED"] = "yes"
    sys.path.append(os.path.dirname(__file__) + "/vendor")
    shared.ARGS["added"] = shared.ARGS.pop("kept")
    EmptyOperator.leaked = True
    Variable.set("leaked", "yes")
    assert Variable.get("leaked") == "yes"
"""
PASSING = {
    "a_leaks.py": healthy("a_leaks", LEAKS),
    "needs_intact_helper.py": healthy("needs_intact_helper", "import shared; shared.ARGS['kept']"),
    "needs_intact_class.py": healthy("needs_intact_class", "assert not hasattr(EmptyOperator, 'leaked')"),
    "needs_no_variable.py": healthy("needs_no_variable", "assert Variable.get('leaked', 'no') == 'no'"),
    "needs_conftest.py": healthy(
        "needs_conftest", "import os, json; os.environ['FROM_CONFTEST'], json.patched"
    ),
    "warns.py": healthy("warns", "import warnings; warnings.warn('old', DeprecationWarning)"),
    "bom.py": ("\ufeff" + healthy("bom")).replace("\n", "\r\n").encode(),
    "équipe [eu]/données v1.2.py": healthy("odd_name"),
    "test_named_like_a_module.py": healthy("named", "import sys; assert 'rewrite' not in str(sys.meta_path)"),
    "clean.zip": zipped({"in_zip.py": healthy("in_zip", "import zip_helper"), "zip_helper.py": ""}),
}
FAILING = {
    "needs_leaked_variable.py": healthy("v", "import os; os.environ['LEAKED']"),
    "needs_leaked_path.py": healthy("p", "import vendored"),
    "needs_leaked_key.py": healthy("k", "import shared; shared.ARGS['added']"),
    "needs_test_module.py": healthy("t", "import os; os.environ['FROM_TEST_MODULE']"),
    "needs_the_root.py": healthy("r", "import dags.shared"),
    "latin1.py": ("# coding: latin-1\n# é\n" + healthy("latin1")).encode("latin-1"),
    "broken.zip": zipped({"member.py": healthy("member", "raise ValueError('bad')")}),
    "cycle.py": source(
        "with DAG('cycle'):\n    a = EmptyOperator(task_id='a')\n    a >> EmptyOperator(task_id='b') >> a"
    ),
}
UNSEEN = {
    "shared.py": "ARGS = {'kept': 1}",
    "vendor/vendored.py": "",
    "script.py": "open('ran', 'w')",
    "drafts/old.py": healthy("old", "open('ran', 'w')"),
    ".airflowignore": "# comment\r\n\r\ndrafts\r\n",
}
PROBE = """
    import os
    os.environ["FROM_TEST_MODULE"] = "yes"

    def test_probe(dag_corpus):
        print("DAGS", *dag_corpus.dags)
"""


@pytest.fixture(scope="module")
def mixed(new_project):
    project = new_project().ini(filterwarnings="error::DeprecationWarning")
    project.write({f"dags/{name}": text for name, text in {**PASSING, **FAILING, **UNSEEN}.items()})
    project.write(
        {
            "conftest.py": "import json, os  # Not sys.path.\nos.environ['FROM_CONFTEST'] = json.patched = 'yes'",
            "test_probe.py": PROBE,
            "elsewhere/linked.py": healthy("linked"),
        }
    )
    (project.path / "dags/team").symlink_to("../elsewhere")
    return project, project.smoke("-sv", "-k", "probe or integrity").expect(1)


@pytest.mark.parametrize("name", PASSING)
def test_a_file_that_production_accepts_is_not_blamed(mixed, name):
    assert name not in mixed[1].failures["test_dag_bag_integrity"]


@pytest.mark.parametrize("name", FAILING)
def test_a_file_that_production_refuses_is_named(mixed, name):
    assert f"\ndags/{name}" in "\n" + mixed[1].failures["test_dag_bag_integrity"]


def test_zips_links_and_odd_names_give_their_dags(mixed):
    found = mixed[1].output.partition("DAGS ")[2].splitlines()[0].split()
    assert {"in_zip", "linked", "odd_name", "bom", "named", "needs_conftest"} <= set(found)


def test_files_that_safe_mode_or_airflowignore_leave_out_never_run(mixed):
    assert not (mixed[0].path / "ran").exists()


def test_an_import_from_the_projects_root_says_how_to_allow_it(mixed):
    assert "pythonpath = ." in mixed[1].failures["test_dag_bag_integrity"]


def test_a_path_that_the_project_asks_for_applies(project):
    project.write({"dags/a.py": healthy("a", "import lib.helper"), "lib/helper.py": ""}).ini(pythonpath=".")
    project.smoke("-k", "integrity").expect(0)


def test_the_teams_ignore_syntax_and_safe_mode_apply(project):
    project.ini(
        airflow_config=["core.dag_ignore_file_syntax = regexp", "core.dag_discovery_safe_mode = False"]
    )
    project.write(
        {"dags/.airflowignore": r"draft_\d+", "dags/draft_12.py": "1 / 0", "dags/script.py": "1 / 0"}
    )
    failure = project.smoke("-k", "integrity").expect(1).failures["test_dag_bag_integrity"]
    assert "script.py" in failure
    assert "draft" not in failure


def test_a_link_that_loops_is_one_error_that_names_the_folder(project):
    project.write({"dags/team/a.py": healthy("a")})
    (project.path / "dags/team/top").symlink_to("..")
    run = project.smoke().expect(1)
    assert list(run.outcomes.values()).count("failed") == 1
    assert "recursive loop" in run.failures["test_dag_bag_integrity"]


def test_a_query_at_import_is_refused_on_airflow_3_and_answered_on_airflow_2(project):
    query = "from airflow.models import Pool; assert Pool.get_pools()"
    run = project.write({"dags/a.py": healthy("a", query)}).smoke("-k", "integrity")
    run.expect(1 if AIRFLOW >= (3, 0) else 0)
    assert ("not allowed" in run.output) == (AIRFLOW >= (3, 0))
