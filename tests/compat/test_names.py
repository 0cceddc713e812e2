import ast
import re
from pathlib import Path

import pytest

import pytest_windtunnel
from pytest_windtunnel.compat import names
from support import airflow3, healthy

EVERY_NAME = """
    import importlib.util, inspect, pkgutil, re
    import pytest
    from pytest_windtunnel.compat import names
    from pytest_windtunnel.compat.version import AIRFLOW

    def need_provider(place):
        parts = place.partition(":")[0].split(".")
        if parts[:2] == ["airflow", "providers"] and not importlib.util.find_spec(".".join(parts[:3])):
            pytest.skip("the provider is not installed")

    @pytest.mark.parametrize("name", names.PLACES)
    def test_name(name, airflow_home):
        place = names.place_of(name)
        need_provider(place or "")
        # One that is promised and missing raises.
        assert getattr(names, name) is None or place

    @pytest.mark.parametrize("name", [name for name in names.ATTRIBUTES if names.place_of(name)])
    def test_attribute(name, airflow_home):
        owner, _, attribute = names.place_of(name).rpartition(".")
        cls = pkgutil.resolve_name(owner)
        source = "".join(inspect.getsource(base) for base in cls.__mro__ if base.__module__.startswith("airflow."))
        written = attribute.removeprefix(f"_{cls.__name__}")
        assert re.search(rf"(self\\.|^    ){written}(:| =)", source, re.MULTILINE)

    def test_process_context(airflow_home):
        assert AIRFLOW < (3, 1) or names.PROCESS_CONTEXT in inspect.getsource(names.supervisor)
"""


def test_every_name_is_where_the_tables_say_on_the_installed_airflow(project):
    run = project.write({"test_names.py": EVERY_NAME}).run().expect(0)
    assert run.outcomes["test_name[DAG]"] == run.outcomes["test_attribute[init_kwargs]"] == "passed"


def test_no_other_module_spells_a_private_name_of_the_tables():
    places = [place for history in (names.PLACES | names.ATTRIBUTES).values() for place in history.values()]
    private = {name for place in filter(None, places) for name in re.split("[.:]", place) if name[0] == "_"}
    spelt = set()
    for path in Path(pytest_windtunnel.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and node.value in private:
                spelt.add((path.name, node.value))
    assert {(file, name) for file, name in spelt if file != "names.py"} == set()


def as_airflow_3_99(project):
    """The environment of a run in which only the installed version's number is another."""
    metadata = "Metadata-Version: 2.1\nName: apache-airflow\nVersion: 3.99.0\n"
    project.write({"newer/apache_airflow-3.99.0.dist-info/METADATA": metadata, "dags/a.py": healthy("a")})
    return {"PYTHONPATH": str(project.path / "newer")}


@airflow3
def test_an_airflow_newer_than_we_know_is_named_in_the_header(project):
    output = project.smoke("--collect-only", env=as_airflow_3_99(project)).output
    assert "Airflow 3.99.0 is newer than" in output.partition("collected")[0]


@airflow3
def test_a_run_that_does_not_use_the_plugin_is_not_told(project):
    env = as_airflow_3_99(project)
    assert "3.99" not in project.write({"test_own.py": "def test_own(): pass"}).run(env=env).expect(0).output


@pytest.mark.parametrize(
    "name", ["plugins_manager", "importer_registry", "list_py_file_paths", "own_logger", "init_kwargs"]
)
def test_a_name_that_has_moved_is_our_failure_and_not_the_files(project, name):
    if not names.place_of(name):
        pytest.skip("this Airflow is not asked for it")
    conftest = f"""
        from pytest_windtunnel.compat import names

        history = names.PLACES.get({name!r}) or names.ATTRIBUTES[{name!r}]
        history["2.0"] = names.place_of({name!r}) + "_of_old"
    """
    dag = healthy("a").replace("EmptyOperator(", "BashOperator(bash_command='true', ")
    run = project.write({"conftest.py": conftest, "dags/a.py": dag}).smoke("-o", "airflow_smoke_strict=true")
    assert "_of_old, which Airflow" in run.expect(1).output
    assert "roduction" not in run.output
    assert "this project's settings" not in run.output
