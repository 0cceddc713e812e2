import pytest
from checks.spellings import Spelling, Verdicts, each, fine

from support import healthy

ITEM = "test_plugins_work"
LISTENERS = """
    from airflow.listeners import hookimpl
    from airflow.plugins_manager import AirflowPlugin

    class Faulty:
        @hookimpl
        def on_dag_run_failure(self, dag_run): ...
        @hookimpl
        def on_dag_run_success(self, dag_run, session): ...
        @hookimpl
        def on_dag_run_running(self, *, dag_run): ...
        @hookimpl
        async def before_stopping(self): ...
        def on_task_instance_running(self, task_instance): ...

    class NoInstance:
        @hookimpl
        def on_starting(self, component): ...

    class Sound:
        @hookimpl
        def on_task_instance_failed(self, task_instance, session=None): ...
        @hookimpl
        def on_dataset_created(self): ...
        @hookimpl
        def on_asset_created(self): ...
        @hookimpl(optionalhook=True)
        def on_later_version(self): ...
        @hookimpl(specname="on_task_instance_success")
        def done(self, previous_state): ...
        @property
        def client(self): raise RuntimeError

    class Listeners(AirflowPlugin):
        name = "listeners"
        listeners = [Faulty(), NoInstance, Sound()]
"""
TIMETABLES = """
    from datetime import timedelta
    from airflow.plugins_manager import AirflowPlugin
    from airflow.timetables.base import DagRunInfo, DataInterval, Timetable

    class OnlyScheduled(Timetable):
        def __init__(self, days=1, closed=()):
            self.days = days
            self.closed = closed
        def next_dagrun_info(self, *, last_automated_data_interval, restriction):
            start = getattr(last_automated_data_interval, "end", restriction.earliest)
            return DagRunInfo.interval(start, start + timedelta(days=self.days))

    class Forgetful(OnlyScheduled):
        def infer_manual_data_interval(self, run_after):
            return DataInterval.exact(run_after)

    class Slotted(Forgetful):
        __slots__ = ("days",)

    class Kept(Forgetful):
        def serialize(self):
            return {"days": self.days, "closed": list(self.closed)}
        @classmethod
        def deserialize(cls, data):
            return cls(**data)

    class OddlyNamed(Kept):
        def generate_run_id(self, **arguments):
            return "run of the day"

    class Misfit(Kept):
        def infer_manual_data_interval(self, when): ...

    class Unused(Timetable):
        def infer_manual_data_interval(self, run_after): ...

    class Timetables(AirflowPlugin):
        name = "timetables"
        timetables = [OnlyScheduled, Forgetful, Slotted, Kept, OddlyNamed, Misfit, Unused]
"""
SETTINGS = """
    def dag_policy(renamed): ...
    def pod_mutation_hook(pod, namespace): ...
    def get_airflow_context_vars(context, *, team): ...
    def task_polcy(task): ...
    def helper(task): ...
"""
FILES = {
    "plugins/listeners.py": LISTENERS,
    "plugins/calendars.py": TIMETABLES,
    "config/airflow_local_settings.py": SETTINGS,
}


def scheduled(timetable):
    return {
        "body": "EmptyOperator(task_id='t')",
        "dag": f"schedule={timetable}",
        "before": "from calendars import *",
    }


FAILING = {
    "lost_step": Spelling("loses 'days' on its way", **scheduled("Forgetful(days=7)")),
    "lost_slot": Spelling("loses 'days' on its way", **scheduled("Slotted(days=7)")),
}
WARNING = {"lost_holidays": Spelling("loses 'closed'", **scheduled("Forgetful(closed=['2030-01-01'])"))}
SILENT = {
    "nothing_to_lose": fine(**scheduled("Forgetful()")),
    "kept": fine(**scheduled("Kept(7, closed=('2030-01-01',))")),
    "uses_only_scheduled": fine(**scheduled("OnlyScheduled()")),
    "uses_misfit": fine(**scheduled("Misfit()")),
    "uses_oddly_named": fine(**scheduled("OddlyNamed()")),
}
FAULTS_IN_PLUGINS = [
    "plugins/listeners.py:5: the listener's on_dag_run_failure() is never called",
    "Did you mean 'on_dag_run_failed'?",
    "on_dag_run_success() takes 'session'",
    "on_dag_run_running() cannot be called",
    "before_stopping() is async",
    "Put an instance of the class",
    "the timetable OnlyScheduled has no infer_manual_data_interval()",
    "infer_manual_data_interval() of the timetable Misfit cannot be called",
    "config/airflow_local_settings.py:2: the cluster policy pod_mutation_hook() cannot be called",
    "get_airflow_context_vars() cannot be called",
]
DOUBTS_IN_PLUGINS = [
    "on_task_instance_running() is never called, because it lacks",
    "the timetable Unused has no next_dagrun_info()",
    "Did you mean 'task_policy'?",
]


@pytest.fixture(scope="module")
def verdicts(new_project):
    options = ["::smoke::test_dag_serialization_roundtrip"]
    return Verdicts(new_project(), ITEM, FAILING, WARNING, SILENT, files=FILES, options=options)


@pytest.mark.parametrize("text", FAULTS_IN_PLUGINS)
def test_what_airflow_cannot_call_fails_once_however_many_files_there_are(verdicts, text):
    assert verdicts.failures.count(text) == 1, verdicts.failures


@pytest.mark.parametrize("text", DOUBTS_IN_PLUGINS)
def test_what_is_idle_today_warns(verdicts, text):
    assert verdicts.warnings.count(text) == 1, verdicts.warnings


@pytest.mark.parametrize(
    "name", ["on_task_instance_failed", "set_created", "on_later", "instance_success", "dag_policy", "helper"]
)
def test_sound_hooks_and_policies_pass(verdicts, name):
    assert name not in verdicts.failures + verdicts.warnings


def test_lost_state_fails_if_it_moves_the_runs_and_else_warns(verdicts):
    verdicts.assert_fails("lost_step")
    verdicts.assert_fails("lost_slot")
    verdicts.assert_warns("lost_holidays")


@each(SILENT)
def test_a_dag_is_not_blamed_for_its_timetables_class(verdicts, name):
    verdicts.assert_silent(name)


def test_a_run_id_that_airflow_refuses_fails_the_round_trip(verdicts):
    failure = verdicts.run.failures["test_dag_serialization_roundtrip"]
    assert "Dag 'uses_oddly_named' gives no run id that Airflow takes" in failure


def test_a_policy_that_keeps_every_dag_from_loading_is_named(project):
    settings = "def dag_policy(dag, team): ..."
    project.write({"dags/a.py": healthy("a"), "config/airflow_local_settings.py": settings})
    run = project.smoke("-k", "integrity or plugins").expect(1)
    assert "airflow_local_settings.py:1: the cluster policy dag_policy()" in run.failures[ITEM]


def test_the_baseline_accepts_a_fault_of_a_plugin_and_notices_its_cure(project):
    project.write({"dags/a.py": healthy("a"), "config/airflow_local_settings.py": SETTINGS})
    project.smoke("-k", "plugins", "--airflow-smoke-accept").expect(0)
    project.write({"config/airflow_local_settings.py": "def task_polcy(task): ..."})
    assert (
        "2 entries of airflow-baseline.txt no longer match" in project.smoke("-k", "plugins").expect(0).output
    )
