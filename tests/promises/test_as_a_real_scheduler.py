"""Tricky Dags end as they do under a real scheduler, API server, Dag processor and triggerer, on Postgres.

It takes minutes, so only `nox -s matrix` asks for it.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, suppress

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.engine import make_url
from sqlalchemy.pool import NullPool

from pytest_windtunnel.results import task_key
from support import AIRFLOW, source

URL = os.environ.get("WINDTUNNEL_TEST_POSTGRES_URL")
pytestmark = [
    pytest.mark.postgres,
    pytest.mark.skipif(
        not (URL and os.environ.get("WINDTUNNEL_TEST_SCHEDULER")),
        reason="WINDTUNNEL_TEST_POSTGRES_URL and WINDTUNNEL_TEST_SCHEDULER are not both set",
    ),
]
PATIENCE = 900

TRIGGER = """
    import asyncio, os
    from airflow.triggers.base import BaseTrigger, TriggerEvent

    class Ready(BaseTrigger):
        def serialize(self):
            return f"{__name__}.Ready", {}

        async def run(self):
            # A scheduler fails a task that is queued again before the executor has reported its last attempt.
            await asyncio.sleep(int(os.environ.get("TRIGGER_SECONDS", 0)))
            yield TriggerEvent({"pair": (1, 2), "price": 2.0})
"""
DAGS = """
    import os
    import in_folder, installed
    try:
        from airflow.sdk import Asset, BaseSensorOperator
        from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
    except ImportError:
        from airflow.datasets import Dataset as Asset
        from airflow.operators.trigger_dagrun import TriggerDagRunOperator
        from airflow.sensors.base import BaseSensorOperator

    ROWS, ORDERS = [], Asset("s3://bucket/orders")

    def once(dag_id, schedule="@once", **arguments):
        return DAG(dag_id, schedule=schedule, start_date=datetime(2020, 1, 1), catchup=False, **arguments)

    def step(name, body=lambda: None, **arguments):
        return task(task_id=name, **arguments)(body)()

    def shown(name, value):
        return task(task_id=name)(lambda value: repr(value))(value)

    class Submit(BaseOperator):
        def __init__(self, kind, **kwargs):
            super().__init__(**kwargs)
            self.kind, self.job = kind, {}

        def execute(self, context):
            self.job["id"] = 7
            self.defer(trigger=self.kind(), method_name="done")

        def done(self, context, event=None):
            return repr([self.job, sorted(event.items())])

    class SeenTwice(BaseSensorOperator):
        seen = []

        def poke(self, context):
            self.seen.append(1)
            return len(self.seen) > 1

    def count_runs():
        from airflow.models import DagRun
        return len(DagRun.find(dag_id="orm"))

    def count_events(**context):
        events = context.get("triggering_asset_events") or context["triggering_dataset_events"]
        return [event.extra for listed in events.values() for event in listed]

    with once("globals"):
        step("write", lambda: ROWS.append(1)) >> step("read", lambda: ROWS[0])

    with once("params", params={"tables": ["orders"]}):
        first = step("change", lambda params=None: params["tables"].append("audit") or os.chdir("/usr"))
        first >> step("read", lambda params=None: [params["tables"], os.getcwd() == "/usr"])

    with once("resumed"):
        Submit(task_id="submit", kind=installed.Ready)

    with once("trigger_in_folder"):
        Submit(task_id="submit", kind=in_folder.Ready)

    with once("rescheduled"):
        SeenTwice(task_id="wait", mode="reschedule", poke_interval=40, timeout=5, soft_fail=True) >> step("next")

    with once("orm"):
        step("count", count_runs)

    with once("kept_values"):
        values = [2.0, 2**63 + 1, 1e17, (1, 2), {"long": 1, "b": 2, "a": 3}, {1: "number key"}]
        shown("shown", step("values", lambda: values))
        shown("price_shown", step("price", lambda: 2.0))

    with once("refused_values"):
        step("huge", lambda: 2**70)
        step("nul", lambda: "a" + chr(0))
        shown("vast_shown", step("vast", lambda: 1e22))
        step("object", lambda: object())
        shown("nan_shown", step("nan", lambda: [float("nan")]))

    with once("branches"):
        left, right = step("left", lambda: 1 / 0), step("right")
        task.branch(task_id="choose")(lambda: "left")() >> [left, right]
        left >> [step("after"), step("alarm", lambda: "rung", trigger_rule="one_failed")]
        [left, right] >> EmptyOperator(task_id="join", trigger_rule="all_done")

    with once("mapping"):
        doubled = task(task_id="double")(lambda x: x * 2).expand(x=step("numbers", lambda: [1, 2]))
        task(task_id="total")(lambda values: sum(values))(doubled)
        task(task_id="none")(lambda x: x).expand(x=step("empty", lambda: []))

    with once("retries"):
        def flaky(ti=None):
            ROWS.append(1)
            return [len(ROWS), 1 // (ti.try_number - 1)]

        create = step("create", flaky, retries=1, retry_delay=timedelta(seconds=1))
        create >> step("work", lambda: 1 / 0) >> step("drop").as_teardown(setups=create)

    with once("parent"):
        how = {"trigger_dag_id": "child", "wait_for_completion": True, "poke_interval": 2}
        TriggerDagRunOperator(task_id="start", conf={"divisor": 0}, **how) >> step("next")

    with once("child", schedule=None):
        step("read", lambda dag_run=None: dag_run.conf) >> step("divide", lambda params=None: 1 / params["divisor"])

    with once("producer"):
        step("write", lambda outlet_events=None: outlet_events[ORDERS].extra.update(rows=3), outlets=[ORDERS])

    with once("consumer", schedule=[ORDERS]):
        step("read", count_events)
        BashOperator(task_id="date", bash_command="echo {{ ds }}", do_xcom_push=False)
"""
LEDGER = """
    from airflow.timetables.interval import CronDataIntervalTimetable

    days = {"start_date": datetime(2020, 1, 1), "end_date": datetime(2020, 1, 3, 12), "catchup": True}
    with DAG("ledger", schedule=CronDataIntervalTimetable("0 6 * * *", "UTC"), **days):
        @task
        def extract(data_interval_start=None, data_interval_end=None):
            return [data_interval_start.isoformat(), data_interval_end.isoformat()]

        @task(depends_on_past=True)
        def load(window, ti=None, ds=None, dag_run=None):
            assert (ds, ti.try_number) != ("2020-01-02", 1)
            return [ds, ti.try_number, dag_run.run_id, dag_run.run_type, str(getattr(dag_run, "run_after", ""))[:19]]

        task(task_id="report")(lambda loaded: loaded[1])(load(extract()))
"""
IDS = re.findall(r'with once\("(\w+)"', DAGS)
OURS = f"""
    import json

    def test_all(run_dag):
        results = {{}}
        for dag_id in {[dag_id for dag_id in IDS if dag_id not in ("child", "consumer")]}:
            result = run_dag(dag_id, follow=True, run_triggerer=True)
            results |= {{dag_id: result, **result.runs}}
        with open("ours.json", "w") as file:
            ends = {{name: {{key: [run[key].state, run[key].xcom] for key in run}} for name, run in results.items()}}
            json.dump(ends, file, default=str)

    def test_ledger(backfill):
        def ends(runs):
            return {{run.run_id: {{key: [run[key].state, run[key].xcom] for key in run}} for run in runs}}

        first, failed, held = backfill("ledger", "2020-01-01", "2020-01-03")
        stages = {{"backfill": ends([first, failed, held])}}
        stages["rerun"] = ends([first, failed.rerun("load"), held.rerun("load")])
        with open("ledger.json", "w") as file:
            json.dump(stages, file)
"""
ENDS = """
    SELECT dag_id, run_id, task_id, map_index, state, value FROM task_instance
    LEFT JOIN (SELECT * FROM xcom WHERE key = 'return_value') returned USING (dag_id, run_id, task_id, map_index)
"""
if AIRFLOW >= (3, 4):
    # Each try has a row of its own there.
    ENDS = """
        SELECT dag_id, run_id, task_id, region_index, state, value FROM task_instance
        LEFT JOIN xcom_v2 ON task_instance_id = task_instance.id AND key = 'return_value'
        WHERE working_set
    """


@pytest.fixture(scope="module")
def project(new_project):
    files = {"dags/tricky.py": source(DAGS), "dags/in_folder.py": TRIGGER, "plugins/installed.py": TRIGGER}
    files["dags/ledger.py"] = source(LEDGER)
    return new_project().write({**files, "dags/.airflowignore": "in_folder.py", "test_ours.py": OURS})


@pytest.fixture(scope="module")
def database():
    url = make_url(URL).set(drivername="postgresql+psycopg2")
    name = f"scheduler_{uuid.uuid4().hex}"
    with create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as server:
        server.execute(text(f"CREATE DATABASE {name}"))
        yield create_engine(url.set(database=name), poolclass=NullPool)
        server.execute(text(f"DROP DATABASE {name} WITH (FORCE)"))


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture(scope="module")
def theirs(project, database):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        "DATABASE__SQL_ALCHEMY_CONN": database.url.render_as_string(hide_password=False),
        "CORE__DAGS_FOLDER": project.path / "dags",
        "CORE__PLUGINS_FOLDER": project.path / "plugins",
        # Before 3.2 Airflow cannot use a key with the newest cryptography.
        "CORE__FERNET_KEY": "",
        "CORE__LOAD_EXAMPLES": False,
        "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
        "CORE__EXECUTOR": "LocalExecutor",
        "CORE__PARALLELISM": 3,
        "CORE__EXECUTION_API_SERVER_URL": f"http://127.0.0.1:{port}/execution/",
        "API_AUTH__JWT_SECRET": uuid.uuid4().hex * 2,
    }
    env = project.environment({f"AIRFLOW__{name}": str(value) for name, value in options.items()})
    env |= {"AIRFLOW_HOME": str(project.temp / "home"), "NO_PROXY": "*", "TRIGGER_SECONDS": "40"}
    airflow = [sys.executable, "-m", "airflow"]
    subprocess.run([*airflow, "db", "migrate"], env=env, check=True, capture_output=True)
    with ExitStack() as stack:

        def start(*arguments):
            log = stack.enter_context((project.temp / f"{arguments[0]}.log").open("w"))
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen([*airflow, *arguments], env=env, start_new_session=True, **streams)
            stack.callback(stop, process)

        if AIRFLOW >= (3, 0):
            start("api-server", "--apps=execution", "--host=127.0.0.1", f"--port={port}", "--workers=1")
            start("dag-processor")
            wait_until(lambda: is_listening(port), project)
        start("triggerer", "--skip-serve-logs")
        start("scheduler", "--skip-serve-logs")
        ended = "SELECT dag_id FROM dag_run WHERE state IN ('success', 'failed')"
        extracted = "SELECT 1 FROM task_instance WHERE task_id = 'extract' AND state = 'success'"
        # The third run of the ledger is held back, until its second is cleared.
        wait_until(
            lambda: len(query(database, ended)) == len(IDS) + 2 and len(query(database, extracted)) == 3,
            project,
        )
        ends = ends_by_dag(database)
        ends["backfill"] = ends["ledger"]
        day = "2020-01-02T06:00:00+00:00"
        clear = [
            "tasks",
            "clear",
            "ledger",
            "--task-regex=load",
            "--downstream",
            "--yes",
            "-s",
            day,
            "-e",
            day,
        ]
        subprocess.run([*airflow, *clear], env=env, check=True, capture_output=True)
        wait_until(lambda: len(query(database, ended)) == len(IDS) + 3, project)
        ends["rerun"] = ends_by_dag(database)["ledger"]
    return ends


def ends_by_dag(database):
    """For each Dag, its runs by id, and in each the state and value of every instance."""
    ends = {}
    for dag_id, run_id, task_id, index, state, value in query(database, ENDS):
        value = json.loads(bytes(value)) if isinstance(value, bytes | memoryview) else value
        ends.setdefault(dag_id, {}).setdefault(run_id, {})[task_key(task_id, index)] = [state, value]
    return ends


def query(database, sql):
    with database.connect() as connection:
        return connection.execute(text(sql)).all()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, project):
    for _ in range(PATIENCE):
        if condition():
            return
        time.sleep(1)
    pytest.fail(f"Airflow did not get there. Its logs are in {project.temp}.")


@pytest.fixture(scope="module")
def ours(project):
    project.run("--dag-folder=dags", "-oairflow_allowed_programs=bash", "test_ours.py").expect(0)
    return json.loads(project.read("ours.json"))


@pytest.mark.parametrize("dag_id", IDS)
def test_states_and_xcoms_are_those_of_a_real_deployment(ours, theirs, dag_id):
    (their_run,) = theirs[dag_id].values()
    for key in ours[dag_id].keys() & {"choose", "values"}:
        # Airflow 3 stores no branch's choice, and the stored form of a tuple is not its value. A later task shows both.
        ours[dag_id][key][1] = their_run[key][1]
    # As text, in which 2.0 is not 2.
    assert {key: json.dumps(end) for key, end in ours[dag_id].items()} == {
        key: json.dumps(end) for key, end in their_run.items()
    }


@pytest.mark.parametrize("stage", ["backfill", "rerun"])
def test_a_backfill_and_a_rerun_are_those_of_a_real_deployment(ours, theirs, project, stage):
    assert json.loads(project.read("ledger.json"))[stage] == theirs[stage]
