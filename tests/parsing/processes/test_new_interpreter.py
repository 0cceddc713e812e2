"""Where forks are unsafe, as on macOS, the fork server and a file's second try are new interpreters."""

import pytest

from support import healthy

CONFTEST = """
    import json, os, sys
    from unittest import mock

    import pytest
    from pytest_windtunnel.parsing.processes import new_interpreter

    from testing import TEAM

    new_interpreter.forks_are_safe = lambda: False
    pytest_plugins = ["local_plugin"]
    json.from_module = TEAM
    json.loaded_in = os.getpid()
    json.is_new = "-c" in sys.orig_argv

    def pytest_addoption(parser):
        parser.addoption("--stage")

    def pytest_configure(config):
        patch = mock.patch.object(json, "from_configure", config.getoption("--stage"), create=True)
        patch.start()
        config.add_cleanup(patch.stop)

    def pytest_airflow_wrap_parse(path):
        return mock.patch.object(json, "from_hook", path.name, create=True)
"""
LOCAL_PLUGIN = """
    import json

    class Wrapper:
        def pytest_airflow_wrap_parse(self):
            json.from_plugin = True
            yield

    def pytest_configure(config):
        config.pluginmanager.register(Wrapper())
"""
PATCHED = """
import json, os, time
assert json.is_new
assert (json.from_module, json.from_configure, json.from_plugin) == ("data", "test", True)
assert json.from_hook == os.path.basename(__file__)
is_forked = json.loaded_in != os.getpid()
"""
ARGUMENTS = ("--stage=test", "--airflow-cache", "-oairflow_smoke_strict=true", "-k", "integrity")


@pytest.fixture(scope="module")
def unsafe(new_project):
    project = new_project().ini(airflow_dag_parse_timeout=2)
    project.write(
        {
            "conftest.py": CONFTEST,
            "local_plugin.py": LOCAL_PLUGIN,
            "testing.py": "TEAM = 'data'",
            "dags/plain.py": healthy("plain", PATCHED + "assert is_forked"),
            "dags/dies.py": healthy("dies", PATCHED + "if is_forked: os.abort()"),
            "dags/hangs.py": healthy("hangs", PATCHED + "if is_forked: time.sleep(99)"),
        }
    )
    return project, project.smoke(*ARGUMENTS)


def test_patches_and_hooks_apply_and_a_second_try_is_no_finding_even_under_strict(unsafe):
    _, run = unsafe
    assert "3 files, 3 Dags" in run.expect(0).output
    assert "Warning" not in run.output


def test_a_second_try_is_cached(unsafe):
    project, _ = unsafe
    assert "(3 reused from the cache)" in project.smoke(*ARGUMENTS).expect(0).output


def test_a_file_that_hangs_in_a_new_interpreter_too_times_out_at_its_line(unsafe):
    project, _ = unsafe
    run = project.write({"stuck/a.py": healthy("a", "while True: pass")}).run(
        "--airflow-smoke", "--dag-folder=stuck", *ARGUMENTS
    )
    assert "stuck/a.py:2: timed out" in run.expect(1).output
    assert list(project.temp.iterdir()) == []
