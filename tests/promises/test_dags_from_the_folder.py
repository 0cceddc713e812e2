"""Dags from the folder, by their id. The tests share one run of pytest, which starts under a frozen clock."""

import re
import socket
import sys

import pytest

from support import AIRFLOW, healthy, source

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="127.0.0.2 is a loopback address only on Linux"
)

TRIGGER = """
    from airflow.triggers.base import BaseTrigger, TriggerEvent

    class Ready(BaseTrigger):
        def serialize(self):
            return f"{__name__}.Ready", {}

        async def run(self):
            yield TriggerEvent("ready")
"""
ACROSS = (
    "from airflow.sdk import Asset; "
    "from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator"
    if AIRFLOW >= (3, 0)
    else "from airflow.datasets import Dataset as Asset; "
    "from airflow.operators.trigger_dagrun import TriggerDagRunOperator"
)
FILES = {
    "dags/orders.py": source("""
        class Export(BaseOperator):
            def execute(self, context):
                raise OSError

        @dag(schedule="@daily", start_date=datetime(2020, 1, 1))
        def orders():
            Export(task_id="export")
            task(task_id="region")(lambda region: region)(Variable.get("region", "unset"))

        orders()
    """),
    "dags/factory.py": source("""
        for name in ("eu", "us"):
            with DAG(f"sales_{name}", schedule=None):
                EmptyOperator(task_id="start")
    """),
    "dags/mentions.py": healthy("mentions", "OTHERS = ['orders', 'sales_us']"),
    "dags/broken.py": healthy("broken", "import no_such_module"),
    "dags/parent.py": source(f"""
        {ACROSS}
        with DAG("parent", schedule=None):
            TriggerDagRunOperator(task_id="start", trigger_dag_id="{{{{ 'sales_' + 'eu' }}}}", outlets=[Asset("s3://done")])
    """),
    "dags/consumer.py": healthy(
        "consumer", ACROSS, "schedule=[Asset('s3://done')], start_date=datetime(2020, 1, 1)"
    ),
    "dags/common/__init__.py": "",
    "dags/common/early.py": "CACHE = {}",
    "dags/common/late.py": "CACHE = {}",
    "dags/common/triggers.py": TRIGGER,
    "plugins/installed.py": TRIGGER,
    "dags/state.py": source("""
        import functools
        from common import early

        ROWS, COUNT = [], 0

        class Client:
            made = 0

            def __init__(self):
                self.calls = 0

        CLIENT = Client()

        @functools.cache
        def once():
            return object()

        @dag(schedule=None)
        def state():
            enclosed = []

            def touch(default=None):
                global COUNT
                from common import late

                sizes = map(len, (ROWS, enclosed, early.CACHE, late.CACHE))
                seen = [*sizes, COUNT, Client.made, CLIENT.calls, once.cache_info().currsize]
                ROWS.append(1), enclosed.append(1), once()
                COUNT = Client.made = CLIENT.calls = early.CACHE["a"] = late.CACHE["a"] = 1
                return sum(seen)

            task(task_id="first")(touch)() >> task(task_id="second")(touch).expand(default=[1, 2])

        state()
    """),
    "dags/waits.py": source(
        TRIGGER
        + """
    import installed
    from common import triggers

    class Wait(BaseOperator):
        def execute(self, context):
            kind = {"own": Ready, "folder": triggers.Ready, "plugins": installed.Ready}[self.task_id]
            self.defer(trigger=kind(), method_name="done")

        def done(self, context, event=None):
            return event

    with DAG("waits", schedule=None):
        [Wait(task_id=name) for name in ("own", "folder", "plugins")]
    """
    ),
}
TESTS = """
    import os, signal, socket, sys
    import freezegun
    import pytest
    from pytest_windtunnel.errors import WindtunnelError
    from pytest_windtunnel.matchers import failed, succeeded

    def imported():
        return [name.split("_")[3] for name in sys.modules if name.startswith("unusual_prefix_")]

    @pytest.fixture
    def frozen():
        with freezegun.freeze_time("2025-03-01"):
            yield

    def test_time_is_frozen_before_the_fixtures(frozen, dag_maker):
        with dag_maker():
            from airflow.decorators import task
            task(task_id="load")(lambda: 1)()
        assert dag_maker.run()

    def test_only_the_file_that_holds_the_dag_is_imported(run_dag, next_runs, caplog):
        caplog.set_level("INFO", "pytest_windtunnel")
        assert run_dag("orders", stub={"export": 1}) == {"export": succeeded(1), "region": succeeded("unset")}
        assert str(next_runs("orders", after="2025-03-01T01:00")[0].run_after.date()) == "2025-03-02"
        assert imported() == ["orders"]
        assert "Parsing" not in caplog.text

    def test_the_file_is_imported_with_what_the_test_has_set(run_dag, airflow_variables):
        airflow_variables({"region": "eu"})
        from orders import Export

        assert run_dag("orders", stub={Export: None}).xcoms == {"region": "eu"}

    def test_a_generated_id_is_found(run_dag):
        assert run_dag("sales_us")
        assert imported() == ["orders", "factory"]

    def test_an_unknown_id_names_the_nearest_and_a_broken_file_its_error(run_dag):
        with pytest.raises(WindtunnelError, match="(?s)The nearest ids: orders, .*broken.py does not import"):
            run_dag("ordrs")
        with pytest.raises(WindtunnelError, match="(?s)does not import.*no_such_module"):
            run_dag("broken")

    def test_the_folders_dags_are_followed(run_dag):
        result = run_dag("parent", follow=True)
        assert result and sorted(result.runs) == ["consumer", "sales_eu"]

    def test_no_global_outlives_an_attempt(run_dag):
        assert run_dag("state").xcoms == {"first": 0, "second": [0, 0]}

    def test_a_trigger_must_be_on_the_triggerers_path(run_dag):
        in_folder = succeeded() if os.environ["MAJOR"] == "2" else failed()
        assert run_dag("waits", run_triggerer=True) == {"own": failed(), "folder": in_folder, "plugins": succeeded()}

    @pytest.mark.timeout(250)
    def test_the_time_limit_survives_the_dag_bag(request):
        request.getfixturevalue("dag_bag")
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 0

    def test_the_ini_key_allows_a_host(run_dag):
        address = ("127.0.0.2", int(os.environ["PORT"]))
        assert run_dag("orders", stub={"export": lambda context: socket.create_connection(address).close()})
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().write({**FILES, "test_all.py": TESTS})
    with socket.create_server(("127.0.0.2", 0)) as server:
        port = server.getsockname()[1]
        project.ini(airflow_dags_folder="dags", airflow_allowed_hosts=["other", f"127.0.0.?:{port}"])
        return project.run("test_all.py", env={"PORT": str(port), "MAJOR": str(AIRFLOW[0])})


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", TESTS))
def test_in_a_project(run, name):
    assert run.outcomes.get(name) == "passed", run.failures.get(name, run)
