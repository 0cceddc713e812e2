import pytest
from analysis.import_kit import lines

from pytest_windtunnel.checks import no_runtime_varying_dag_args


@pytest.mark.parametrize(
    "code",
    [
        "DAG('a', start_date=datetime.now())",
        "import datetime as dt; DAG('a', start_date=dt.date.today() - dt.timedelta(1))",
        "import pendulum as p; now = p.now().add(days=-1); args = {'start_date': now}; DAG('a', default_args=args)",
        "from uuid import uuid4; BashOperator(task_id=f't_{uuid4().hex}')",
        "import random; FileSensor(poke_interval=int(random.gauss(9, 1)))",
        "import time; d = DAG('a'); build(task_id='t', stamp=str(time.time()), dag=d)",
        "with DAG('a'): Custom(task_id='t', when=datetime.utcnow())",
        "@dag(start_date=datetime.today())\ndef f(): pass",
    ],
)
def test_a_varying_argument_is_found(code):
    assert lines(no_runtime_varying_dag_args, code) == [1]


@pytest.mark.parametrize(
    "code",
    [
        "DAG('a', start_date=datetime(2024, 1, 1))",
        "now = datetime.now(); now = datetime(2024, 1, 1); DAG('a', start_date=now)",
        "def now(): return datetime.now()\nDAG('a', start_date=now())",
        "cfg = {'now': datetime.now(), 'id': 'a'}; DAG(cfg['id'])",
        "DAG('a', user_defined_macros={'now': datetime.now()})",
        "with DAG('a'): print(datetime.now())",
        "Custom(task_id='t', when=datetime.now())",
        "PythonOperator(task_id='t', python_callable=datetime.now)",
        "PythonOperator(task_id='t', python_callable=lambda: datetime.now())",
        "import random; random.seed(1); DAG('a', tags=[random.choice('ab')])",
        "import time; DAG('a', description=time.ctime(0))",
    ],
)
def test_a_value_that_is_fixed_or_cannot_be_traced_is_not(code):
    assert lines(no_runtime_varying_dag_args, code) == []
