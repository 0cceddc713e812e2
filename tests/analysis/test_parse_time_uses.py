import json

import pytest
from checks.spellings import Spelling, Verdicts, each

TEMPLATE = "in a templated field"


def bash(arguments="bash_command='true'"):
    return f"BashOperator(task_id='t', {arguments})"


ADVICE = {
    "pool": Spelling(
        "It decides `pool`", bash("bash_command='true', pool=POOL"), before="POOL = Variable.get('a', 'p')"
    ),
    "in_place": Spelling("`retries`", bash("bash_command='true',\n retries=int(Variable.get('b', 1))")),
    "start_date_in_two_steps": Spelling(
        "`start_date`",
        bash(),
        dag="schedule=None, start_date=START",
        before="DAY = Variable.get('c', '2025-01-01')\nSTART = datetime.fromisoformat(DAY)",
    ),
    "default_args": Spelling(
        "`owner`",
        bash(),
        dag="schedule=None, default_args=DEFAULTS",
        before="DEFAULTS = {'owner': Variable.get('d', 'ann')}",
    ),
    "from_a_helper": Spelling(
        "`queue`", bash("bash_command='true', queue=shared.queue()"), before="import shared"
    ),
    "loop": Spelling("which tasks there are", "for n in Variable.get('f', 'xy'): EmptyOperator(task_id=n)"),
    "command": Spelling(TEMPLATE, bash("bash_command=COMMAND"), before="COMMAND = Variable.get('g', 'ls')"),
    "beside_a_pool": Spelling(TEMPLATE, bash("bash_command=Variable.get('h', 'ls'), pool='p'")),
    "environment": Spelling(TEMPLATE, bash("bash_command='true', env={'owner': Variable.get('i', 'ann')}")),
}
HELPER = "from airflow.models import Variable\ndef queue():\n    return Variable.get('e', 'fast')"


@pytest.fixture(scope="module")
def verdicts(new_project):
    item = "test_no_top_level_variable_access"
    options = ["--airflow-smoke-report=report.sarif"]
    project = new_project()
    Verdicts(project, item, ADVICE, files={"dags/shared.py": HELPER}, options=options)
    return json.loads(project.read("report.sarif"))["runs"][0]["results"]


@each(ADVICE)
def test_a_template_is_advised_only_where_one_could_stand(verdicts, name):
    path = f"dags/{name.replace('from_a_helper', 'shared')}.py"
    (result,) = [result for result in verdicts if path in json.dumps(result["locations"])]
    assert ADVICE[name].says in result["message"]["text"]
