import re

import pytest

from support import source

PROBE = """
    import logging, os, sys, warnings

    def test_state():
        print("airflow", [name for name in sys.modules if name.partition(".")[0] == "airflow"])
        print("environment", [name for name in os.environ if "AIRFLOW" in name or "WINDTUNNEL" in name])
        print("logging", logging.root.level, len(logging.root.handlers))
        print("warnings", warnings.filters)
        print("files", os.listdir(os.environ["TMPDIR"]))
        warnings.warn("one warning")

    def test_failure():
        assert 1 == 2
"""


OWN_NAMES = """
    import time
    import pytest

    @pytest.fixture
    def session():
        return "mine"

    @pytest.fixture
    def dag_maker(session):
        return session

    def test_own_fixtures(session, dag_maker, dag_bag):
        assert (session, dag_maker, dag_bag) == ("mine", "mine", "the team's")

    @pytest.mark.parametrize("run_task", [1])
    def test_a_parameter(run_task):
        assert run_task == 1

    @pytest.mark.db_test
    @pytest.mark.requires_airflow2
    @pytest.mark.requires_airflow3
    def test_declared_markers():
        pass

    @pytest.mark.smoke
    @pytest.mark.environment("staging")
    @pytest.mark.timeout(0.01)
    def test_undeclared_markers():
        time.sleep(0.1)

    def test_deselected(run_dag):
        pass
"""
TEAM_PLUGIN = """
    import pytest

    @pytest.fixture
    def dag_bag():
        return "the team's"
"""
AIRFLOW_PROBE = """
    import os, sys

    def test_airflow():
        from airflow import settings
        seen = [settings.AIRFLOW_HOME, settings.SQL_ALCHEMY_CONN, settings.DAGS_FOLDER, sys.path]
        seen.append([getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path])
        seen.append({name: value for name, value in os.environ.items() if "AIRFLOW" in name or "WINDTUNNEL" in name})
        seen.append([name for name in os.listdir(os.environ["TMPDIR"]) if "windtunnel" in name])
        pytest.fail(repr(seen), pytrace=False)
"""


def with_and_without(project, *args, status=1):
    volatile = r"(?m)^plugins:.*$|^\S+Z |in \d+\.\d+s.*|=+"
    runs = (project.run(*args, *flags).expect(status) for flags in ([], ["-pno:pytest_windtunnel"]))
    return [re.sub(volatile, "", run.output) for run in runs]


def test_a_run_that_uses_no_feature_looks_the_same_as_one_without_the_plugin(project):
    ours, plain = with_and_without(project.write({"test_probe.py": PROBE}), "-s")
    assert "airflow []" in ours
    assert "files []" in ours
    assert ours == plain


@pytest.mark.parametrize("args", [(), ("-n1",), ("-p", "early")], ids=["plain", "xdist", "imported first"])
def test_importing_airflow_and_having_our_names_is_no_use_of_the_plugin(project, args):
    project.ini(
        markers=["db_test: ours", "requires_airflow2", "requires_airflow3(why): ours"], pythonpath="."
    )
    project.write({"team.py": TEAM_PLUGIN, "early.py": "import airflow", "test_names.py": OWN_NAMES})
    project.write({"test_airflow.py": source("    import pytest" + AIRFLOW_PROBE)})
    ours, plain = with_and_without(project, "-p", "team", "-k", "not deselected", *args)
    assert "1 failed, 4 passed" in ours
    assert f"'{project.path.parent}/airflow'" in ours
    assert ours == plain


@pytest.mark.parametrize("marker", ["smoke", "timeout(1)", "environment('a')"])
def test_strict_markers_refuses_a_marker_that_only_our_options_bring(project, marker):
    project.write({"test_a.py": f"import pytest\n@pytest.mark.{marker}\ndef test_a(): pass"})
    ours, plain = with_and_without(project, "--strict-markers", status=2)
    assert ours == plain


@pytest.mark.parametrize(
    "use",
    [
        "@pytest.mark.usefixtures('airflow_home')\ndef test_use(): pass",
        "@pytest.fixture\ndef airflow_home(airflow_home): pass\ndef test_use(airflow_home): pass",
        "@pytest.mark.requires_airflow3\ndef test_use(): pass",
        "from pytest_windtunnel.taskinstance import execute_dag_run\ndef test_use(): execute_dag_run",
    ],
    ids=["fixture", "overridden fixture", "marker", "function"],
)
def test_one_use_puts_even_earlier_tests_in_the_sandbox(project, use):
    first = "import os, pytest\ndef test_first(): assert 'windtunnel-' in os.environ['AIRFLOW_HOME']\n"
    assert project.write({"test_a.py": first + use}).run().expect(0).outcomes["test_first"] == "passed"


def test_a_run_that_uses_no_feature_loads_neither_the_corpus_nor_the_checks(project):
    test = """
        import sys

        def test_modules():
            layers = {name.split(".")[1] for name in sys.modules if name.startswith("pytest_windtunnel.")}
            assert not layers & {"corpus", "checks", "running"}
    """
    project.write({"test_probe.py": test}).run().expect(0)


def test_a_word_in_a_test_module_changes_nothing(project):
    test = """
        import gc
        FROZEN, COLLECTS = gc.get_freeze_count(), gc.isenabled()

        def test_run_task():
            "dag_maker, run_dag, run_task"
            assert COLLECTS and gc.get_freeze_count() == FROZEN
    """
    project.write({"test_probe.py": test}).run().expect(0)
