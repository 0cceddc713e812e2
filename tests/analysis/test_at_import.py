"""What the interpreter knows to run at import, and the three checks that ask it. No Airflow is imported."""

import tempfile
import textwrap
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_windtunnel.analysis.at_import import ImportWalker, walk_import
from pytest_windtunnel.analysis.program import Program
from pytest_windtunnel.checks import top_level_io as io_calls
from pytest_windtunnel.checks import top_level_lookups as lookups
from pytest_windtunnel.checks import varying_arguments as varying
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.settings import Settings

HEAD = "import requests; from airflow.sdk import DAG, dag, task, task_group; from datetime import datetime\n"


def walked(code):
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        file.write(
            (HEAD if "requests" in code else HEAD.removeprefix("import requests; ")) + textwrap.dedent(code)
        )
        file.flush()
        walker = ImportWalker(Program(UserCode(()), ()))
        walker.walk_module(file.name)
    return walker


def lines(check, code, **options):
    """The lines of `code` that the check finds, counted from 1."""
    walker = walked(code)
    file = SimpleNamespace(
        shared=lambda make: walker if make is walk_import else make(file),
        trees=[walker.scope.path],
        settings=Settings(**options),
        made=[],
        lookups=SimpleNamespace(seen=()),
    )
    return [finding.location.line - 1 for finding in check.check_file(file)]


RUNS = {
    "module body": "CALL",
    "class body": "class A:\n    x = CALL",
    "decorator": "@wrap(CALL)\ndef f(): pass",
    "default argument": "@task\ndef f(x=CALL): pass",
    "default of a lambda": "f = lambda x=CALL: x",
    "comprehension": "[CALL for _ in range(2)]",
    "called dag": "@dag(schedule=None)\ndef f():\n    CALL\nf()",
    "called group": "@task_group\ndef f():\n    CALL\nf()",
    "mapped group": "@task_group\ndef f(x):\n    CALL\nf.partial().expand(x=[1])",
    "called helper": "def f():\n    return CALL\nf()",
    "undecided branch": "if unknown:\n    CALL",
    "helper's chosen branch": "def f(live):\n    if live:\n        CALL\nf(True)",
    "constructor": "class A:\n    def __init__(self):\n        CALL\nA()",
    "else of main": "if __name__ == '__main__':\n    pass\nelse:\n    CALL",
    "with and try": "with DAG('a'):\n    try:\n        CALL\n    except OSError:\n        pass",
}
NEVER_RUNS = {
    "called task": "@task\ndef f():\n    CALL\nf()",
    "task in a dag": "@dag\ndef f():\n    @task.branch()\n    def g():\n        CALL\n    g()\nf()",
    "uncalled dag": "@dag\ndef f():\n    CALL",
    "python callable": "def f():\n    CALL\nPythonOperator(task_id='a', python_callable=f)",
    "lambda": "f = lambda: CALL",
    "method": "class A:\n    def execute(self):\n        CALL\nA()",
    "main": "if __name__ == '__main__':\n    CALL",
    "main, reversed": "if ok and '__main__' == __name__:\n    CALL",
    "type checking": "import typing as t\nif t.TYPE_CHECKING:\n    CALL",
    "helper's branch": "def f(live):\n    if not live:\n        return\n    CALL\nf(False)",
    "helper's undecided branch": "def f(live):\n    if live:\n        CALL\nf(unknown)",
    "generator": "def f():\n    yield CALL\nf()",
    "false constant": "DEBUG = False\nDEBUG and CALL",
}
CALLS = [(io_calls, "requests.get('u')"), (lookups, "V.get('k')")]
VARIABLE = "from airflow.models import Variable as V\n"


@pytest.mark.parametrize(("check", "call"), CALLS)
@pytest.mark.parametrize("name", RUNS)
def test_what_runs_at_import_is_found_at_its_line(name, check, call):
    code = VARIABLE + RUNS[name]
    assert lines(check, code.replace("CALL", call)) == [code.partition("CALL")[0].count("\n") + 1]


@pytest.mark.parametrize(("check", "call"), CALLS)
@pytest.mark.parametrize("name", NEVER_RUNS)
def test_what_does_not_run_at_import_is_not(name, check, call):
    assert lines(check, VARIABLE + NEVER_RUNS[name].replace("CALL", call)) == []


@pytest.mark.parametrize(
    "code",
    [
        "import requests as r; r.post('u').json()",
        "from urllib.request import urlopen as fetch; fetch('u')",
        "import urllib.request; get = urllib.request.urlopen; get('u')",
        "from google.cloud import storage; storage.Client()",
        "import boto3; s3 = boto3.client('s3'); s3.list_buckets()",
        "from sqlalchemy import create_engine; create_engine('u').connect().execute('q')",
        "import psycopg; psycopg.connect('u').cursor().execute('q')",
        "import pyodbc; pyodbc.connect('u')",
        "import paramiko; ssh = paramiko.SSHClient(); ssh.load_system_host_keys(); ssh.connect('h')",
        "import aiohttp; aiohttp.ClientSession().get('u')",
        "import azure.storage.blob as b; b.BlobServiceClient('u').get_container_client('c').list_blobs()",
        "import azure.storage.blob as b; b.BlobClient.from_connection_string('u').download_blob().readall()",
        "session = requests.Session(); session.mount('a', 'b'); session.get('u')",
        "import socket; s = socket.socket(); s.connect(('h', 1))",
        "import smtplib; smtplib.SMTP('host')",
    ],
)
def test_io_is_resolved_through_imports_and_aliases_and_told_once(code):
    assert lines(io_calls, code) == [1]


@pytest.mark.parametrize(
    "code",
    [
        "import socket; socket.gethostname().split('.'); socket.setdefaulttimeout(1)",
        "requests.Session(); requests.auth.HTTPBasicAuth('a', 'b'); requests.exceptions.Timeout()",
        "import urllib3; urllib3.disable_warnings(); urllib3.util.Retry(3)",
        "from botocore.config import Config; Config()",
        "from google.cloud import bigquery; bigquery.SchemaField('a', 'STRING').to_api_repr()",
        "import sqlalchemy; sqlalchemy.text('select 1')",
        "import sqlalchemy as sa; engine = sa.create_engine('u'); engine.execution_options(a=1).dispose()",
        "import psycopg, paramiko, aiohttp; psycopg.sql.SQL('q'); paramiko.SSHClient(); aiohttp.ClientTimeout(1)",
        "import azure.identity as i, azure.storage.blob as b; b.BlobServiceClient('u', i.DefaultAzureCredential())",
        "import azure.storage.blob as b; b.BlobServiceClient.from_connection_string('u').get_blob_client('c')",
        "import requests_mock; requests_mock.Mocker()",
        "requests = {}; requests.get('key')",
        "from mine import redis; redis.get('key')",
    ],
)
def test_a_call_that_does_no_io_is_not_a_finding(code):
    assert lines(io_calls, code) == []


def test_the_configured_modules_replace_the_built_in_ones():
    assert lines(
        io_calls, "requests.get('u')\nimport our.api\nour.api.Client()", io_modules=("our.api",)
    ) == [3]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import airflow.sdk as sdk; sdk.Connection.get('c')", [1]),
        ("from airflow.hooks.base import BaseHook as H; H.get_connection('c')", [1]),
        ("from airflow import models; models.Connection.get_connection_from_secrets('c')", [1]),
        ("from tkinter import Variable; Variable.get('k')", []),
    ],
)
def test_lookups_are_resolved_by_origin_and_not_by_spelling(code, expected):
    assert lines(lookups, code) == expected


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
    assert lines(varying, code) == [1]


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
    assert lines(varying, code) == []


@pytest.mark.parametrize(
    ("code", "is_suspect"),
    [
        ("S = {'a', 'b'}\n' '.join(S)", True),
        ("for name in set(names): pass", True),
        ("def f(x): return list(x)\nf({n for n in names})", True),
        ("class A:\n    def names(self): return list({'a', 'b'})\nload().names()", True),
        ("sorted(names, key=lambda name: hash(name))", True),
        ("list(a.keys() - b.keys())", True),
        ("S = {'a', 'b'}\nsorted(S), len(S), 'a' in S", False),
        ("def unused(): return list({'a', 'b'})", False),
        ("@task\ndef f(): return list({'a', 'b'})\nf()", False),
        ("class A:\n    template_fields = tuple({'a'} | set(base))", False),
    ],
)
def test_a_set_is_suspect_where_the_import_may_see_its_order(code, is_suspect):
    walker = walked(code)
    walker.follow_loose_ends()
    assert walker.may_follow_process == is_suspect


WRAPPERS = [
    text
    for text in (*RUNS.values(), *NEVER_RUNS.values())
    if text.endswith("    CALL") or "    CALL\n" in text
]


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.lists(st.sampled_from(WRAPPERS), min_size=1, max_size=4))
def test_a_call_inside_anything_that_never_runs_is_never_found(wrappers):
    code = "requests.get('u')"
    for wrapper in wrappers:
        indent = wrapper.partition("CALL")[0].rpartition("\n")[2]
        code = wrapper.replace(f"{indent}CALL", textwrap.indent(code, indent))
    found = lines(io_calls, code)
    assert len(found) <= 1
    assert not found or set(wrappers) <= set(RUNS.values())
