"""A file's findings depend on that file and what it imports, and on nothing else in the run."""

import json
import random

import pytest

from support import healthy, source

# Slow enough to be worth preloading. Two fill the registry of the third as they load.
LIBRARIES = {
    "core/__init__.py": "import time; time.sleep(0.06)\nREGISTRY = {}\nload = __import__",
    "core/extra.py": "",
    "adds_s3.py": "import time, core; time.sleep(0.06)\ncore.REGISTRY['s3'] = 'S3'",
    "adds_gcs.py": "import time, core.extra; time.sleep(0.06)\ncore.REGISTRY['gcs'] = 'GCS'",
}
IMPORTS = [
    "import adds_s3",
    "import adds_gcs",
    "import shared",
    "import wsgiref.simple_server",
    "core.load('adds_s3')",
]
USES = [
    "core.REGISTRY['s3']",
    "core.REGISTRY['gcs']",
    "core.extra",
    "assert not core.REGISTRY",
    "import wsgiref; wsgiref.simple_server",
    "import xml; xml.etree",
    "Variable.get('stage', 'dev')",
    "pass",
    "pass",
]
TASKS = [
    "BashOperator(task_id='t', bash_command=\"{{ ti.xcom_pull(task_ids='load_production') }}\")",
    "BashOperator(task_id='t', bash_command='{{ production }}', pool='production')",
    "PythonOperator(task_id='t', python_callable=lambda production: 1)",
    "EmptyOperator(task_id='t')",
]
FILES = 8


def generated(dice, name):
    lines = [*dice.sample(IMPORTS, dice.randint(1, 2)), dice.choice(USES)]
    # A use may come before the import that would have made it work.
    dice.shuffle(lines)
    return source(
        "\n".join(["import core", *lines, f"with DAG({name!r}, schedule=None):", f"    {dice.choice(TASKS)}"])
    )


def findings(project, *args, folder="dags", env=None):
    env = {"PYTHONPATH": str(project.path / "site-packages"), **(env or {})}
    run = project.run(
        "--airflow-smoke", f"--dag-folder={folder}", "--airflow-smoke-report=out.sarif", *args, env=env
    )
    by_file = {}
    for result in json.loads(project.read("out.sarif"))["runs"][0]["results"]:
        place = result["locations"][0]["physicalLocation"]
        entry = result["ruleId"], result["level"], place["region"]["startLine"], result["message"]["text"]
        by_file.setdefault(place["artifactLocation"]["uri"], set()).add(entry)
    return by_file, run


@pytest.mark.parametrize("seed", [1, 2])
def test_each_file_has_the_same_findings_in_every_run(project, seed):
    dice = random.Random(seed)
    project.write({f"site-packages/{name}": text for name, text in LIBRARIES.items()})
    project.write({f"dags/f{n}.py": generated(dice, f"f{n}") for n in range(FILES)})
    project.write({"dags/shared.py": "import core\nSEEN = dict(core.REGISTRY)"})
    alone = {}
    for n in range(FILES):
        alone |= findings(project, folder=f"dags/f{n}.py")[0]
    assert len({rule for entries in alone.values() for rule, *_ in entries}) >= 3

    assert findings(project)[0] == alone
    unrelated = {"AIRFLOW_VAR_OTHER": "production", "AIRFLOW_CONN_OTHER": "x://u:simple_server@h"}
    assert findings(project, env=unrelated)[0] == alone
    findings(project, "--airflow-cache")
    cached, run = findings(project, "--airflow-cache")
    assert cached == alone
    assert f"({FILES} reused from the cache)" in run.output
    with_bag, run = findings(project.write({"test_bag.py": "def test_bag(dag_bag): assert dag_bag.dags"}))
    assert with_bag == alone
    assert run.outcomes["test_bag"] == "passed"


def test_what_a_conftest_imported_is_run_again_and_keeps_its_patches(project):
    helper = "from airflow.models import Variable\nREGION = Variable.get('region', 'eu')\ndef fetch(): 1 / 0"
    project.write(
        {
            "conftest.py": "import sys; sys.path.append('dags'); import common.config\ncommon.config.fetch = list",
            "dags/common/__init__.py": "",
            "dags/common/config.py": helper,
            "dags/a.py": healthy("a", "from common import config\nconfig.fetch()"),
            "dags/b.py": healthy("b", "import xml\nxml.etree"),
        }
    )
    run = project.smoke("-k", "integrity or variable", env={"AIRFLOW_VAR_REGION": "eu"})
    assert "From dags/a.py:2" in run.failures["test_no_top_level_variable_access"]
    assert run.failures["test_dag_bag_integrity"].startswith("dags/b.py:3: AttributeError")


def test_a_check_that_raises_warns_of_that_file_and_costs_no_other_finding(project):
    odd = """
        class Odd(EmptyOperator):
            template_fields = ('names',)
            names = ()
        with DAG('odd', schedule=None):
            vars(Odd(task_id='first'))['names'] = type('Names', (set,), {'__iter__': lambda self: 1 / 0})()
            BashOperator(task_id='second', bash_command='{{ ds', pool='nowhere')
    """
    run = project.write({"dags/odd.py": source(odd)}).smoke("-k", "templates or pool or callables")
    assert "task 'second' of Dag 'odd' is not valid Jinja" in run.failures["test_templates_render"]
    assert "unknown pool" in run.failures["test_pool_references_exist"]
    assert run.output.count("was not fully checked") == 1
    assert (
        "dags/odd.py:0: SmokeWarning: was not fully checked: test_templates_render raised Zero" in run.output
    )
