"""Airflow 3.4 finds Dags through importers, and some of those serve other formats and languages."""

import json
import marshal
from importlib.util import MAGIC_NUMBER

import pytest

from pytest_windtunnel.compat.version import AIRFLOW
from support import healthy, source, zipped

pytestmark = pytest.mark.skipif(AIRFLOW < (3, 4), reason="needs Airflow 3.4")

BUNDLE = {
    "name": "dags",
    "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
    "kwargs": {},
    "importers": ["airflow.sdk.importers.yaml_importer.YamlDagImporter"],
}
CONFIG = f"""
    [dag_processor]
    dag_bundle_config_list = {json.dumps([BUNDLE])}
    [sdk]
    coordinators = {json.dumps({"java": {"classpath": "airflow.sdk.coordinators.java.JavaCoordinator"}})}
"""
YAML = """
    $schema: https://airflow.apache.org/schemas/dag/2026-10-30.json
    dag_id: {dag_id}
    tasks:
      - id: greet
        uses: airflow.providers.standard.operators.bash.BashOperator
        with:
          bash_command: {{$t: "echo {{{{ {name} }}}}"}}
"""
LOOPS = """
    with DAG("loops"):
        @task_group
        def refine():
            @task
            def improve(*, loop):
                return loop.index

            improve() >> BashOperator(task_id="show", bash_command="echo {{ loop.index }}")

        @task
        def outside(loop):
            return loop.index

        refine.loop(max_iterations=2) >> PythonOperator(task_id="after", python_callable=outside.function)
        BashOperator(task_id="lost", bash_command="echo {{ loop.index }}")
"""
OWN_TESTS = """
    def test_corpus(dag_corpus):
        assert set(dag_corpus.dags) == {"from_yaml", "misspelt", "compiled", "loops"}

    def test_bag(dag_bag):
        assert set(dag_bag.dags) == {"from_yaml", "misspelt", "compiled", "loops"}

    def test_run(run_dag):
        assert run_dag("from_yaml", stub={"greet": "hello"}).xcoms == {"greet": "hello"}
"""


@pytest.fixture(scope="module")
def run(new_project):
    code = compile(healthy("compiled"), "compiled.py", "exec")
    files = {
        "airflow.cfg": CONFIG,
        "dags/good.yaml": YAML.format(dag_id="from_yaml", name="run_id"),
        "dags/misspelt.yaml": YAML.format(dag_id="misspelt", name="run_di"),
        "dags/broken.yaml": YAML.format(dag_id="broken", name="run_id").replace("uses", "use"),
        "dags/settings.yaml": "region: eu",
        "dags/compiled.pyc": MAGIC_NUMBER + bytes(12) + marshal.dumps(code),
        "dags/torn.zip": b"no archive",
        "dags/orders.jar": zipped({"META-INF/MANIFEST.MF": "Main-Class: example.Orders\n"}),
        "dags/loops.py": source(LOOPS),
        "test_own.py": OWN_TESTS,
    }
    return new_project().write(files).smoke().expect(1)


def test_a_dag_in_another_language_is_counted_as_not_checked(run):
    assert "Not checked: 1 file of Dags in other languages: dags/orders.jar" in run.output
    assert "orders.jar" not in "".join(run.failures.values())


def test_the_bundles_own_importers_serve_the_catalog_and_the_fixtures(run):
    assert [run.outcomes[name] for name in ("test_corpus", "test_bag", "test_run")] == ["passed"] * 3, run
    assert "dags/misspelt.yaml" in run.failures["test_templates_render"]


def test_what_an_importer_cannot_read_is_an_import_error(run):
    failure = run.failures["test_dag_bag_integrity"]
    assert "dags/broken.yaml" in failure
    assert "dags/torn.zip" in failure
    assert "settings.yaml" not in run.output


def test_only_the_tasks_of_a_loop_have_it_in_their_context(run):
    assert "'after'" in run.failures["test_callables_can_run"]
    assert "refine." not in run.output
