import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

from pytest_windtunnel.compat.version import AIRFLOW

ITEM = "test_hand_overs_work"
EMPTY = "EmptyOperator(task_id='t')"
TRIGGERS = """
    from airflow.triggers import base

    class Sound(getattr(base, "BaseEventTrigger", base.BaseTrigger)):
        def __init__(self, path):
            super().__init__()
            self.path = path
        def serialize(self):
            return "drop_triggers.Sound", {"path": self.path}
        async def run(self):
            yield

    class Renamed(Sound):
        def serialize(self):
            return ("drop_triggers.Renamd", {"path": self.path})

    class Forgetful(Sound):
        def serialize(self):
            return f"{type(self).__module__}.{type(self).__name__}", {}

    async def alert(channel, context): ...
"""
FILES = {
    # Airflow 2 wants this package before it builds a virtualenv task. None is run here.
    "config/virtualenv.py": "",
    "plugins/drop_triggers.py": TRIGGERS,
    "dags/team_alerts.py": "async def alert(): ...",
}


def isolated(parameters, call="()", options="", decorator="virtualenv"):
    return f"@task.{decorator}({options})\ndef work({parameters}): ...\nwork{call}"


def deferring(trigger, before=""):
    operator = f"""
class Wait(BaseOperator):
    def execute(self, context):
        self.defer(trigger={trigger}('/drop'), method_name='execute')"""
    return {"body": "Wait(task_id='t')", "before": f"import drop_triggers\n{before}{operator}"}


def deadline(callback, before=""):
    imports = (
        "from airflow.sdk.definitions.deadline import *; from airflow.sdk.definitions.callback import *; "
        "import drop_triggers, team_alerts"
    )
    alert = f"DeadlineAlert(DeadlineReference.DAGRUN_QUEUED_AT, timedelta(hours=1), {callback})"
    return {
        "body": EMPTY,
        "dag": f"schedule=None, deadline={alert}",
        "before": f"{imports}\n{before}",
        "applies": AIRFLOW >= (3, 2),
    }


def watched(trigger):
    return {
        "body": EMPTY,
        "dag": f"schedule=[Asset('{trigger}', watchers=[AssetWatcher('w', drop_triggers.{trigger}('/drop'))])]",
        "before": "from airflow.sdk import AssetWatcher; import drop_triggers",
        "applies": ON_3,
    }


FAILING = {
    "whole_context": Spelling("takes the whole context", isolated("**context")),
    "whole_context_of_a_mapped_task": Spelling(
        "the whole context", isolated("n, **context", ".expand(n=[1])")
    ),
    "dag_of_taskflow": Spelling("takes 'dag' from the context", isolated("dag=None")),
    "function_as_an_argument": Spelling(
        "op_kwargs['key'] of task 'work'", isolated("key", "(key=lambda: 1)")
    ),
    "lock_for_another_python": Spelling(
        "op_args[0]",
        isolated("lock", "([threading.Lock()])", "python='/opt/python'", "external_python"),
        before="import threading",
    ),
    "class_of_the_dag_file": Spelling(
        "needs Job from the Dag file",
        isolated("job", "(Job())", "serializer='dill'"),
        before="class Job: ...",
    ),
    "trigger_under_another_name": Spelling("has no 'Renamd'", **deferring("drop_triggers.Renamed")),
    "trigger_without_its_argument": Spelling("'path'", **deferring("drop_triggers.Forgetful")),
    "trigger_of_the_dag_file": Spelling(
        "'Own' of task 't'", **deferring("Own", "class Own(drop_triggers.Forgetful): ...")
    ),
    "watcher_under_another_name": Spelling("return 'drop_triggers.Renamed'", **watched("Renamed")),
    "deadline_in_the_dag_file": Spelling(
        "'late' of Dag", **deadline("AsyncCallback(late)", "async def late(): ...")
    ),
    "deadline_with_a_lambda": Spelling("cannot be imported", **deadline("SyncCallback(lambda: 1)")),
    "deadline_with_a_misspelt_path": Spelling(
        "Did you mean 'alert'?", **deadline("AsyncCallback('drop_triggers.alerts')")
    ),
    "deadline_without_its_argument": Spelling("'channel'", **deadline("AsyncCallback(drop_triggers.alert)")),
}
WARNING = {
    "deadline_in_the_dag_folder": Spelling(
        "is in the Dag folder", **deadline("AsyncCallback(team_alerts.alert)")
    ),
}
SILENT = {
    "plain_keys": fine(isolated("run_id=None, logical_date=None, params=None")),
    "whole_context_without_airflow": fine(isolated("**context", options="system_site_packages=False")),
    "whole_context_of_another_python": fine(
        isolated("**context", "()", "python='/opt/python'", "external_python")
    ),
    "own_argument_named_task": fine(isolated("task, dag", "('load', dag='orders')")),
    "function_through_dill": fine(isolated("key", "(key=lambda: 1)", "serializer='dill'")),
    "output_of_a_task": fine(isolated("rows", "({'rows': task(lambda: 1, task_id='first')()})")),
    "sound_trigger": fine(**deferring("drop_triggers.Sound")),
    "sound_watcher": fine(**watched("Sound")),
    "deadline_in_a_plugin": fine(**deadline("AsyncCallback(drop_triggers.alert, {'channel': 'ops'})")),
    "deadline_on_a_worker": fine(**deadline("SyncCallback(late)", "def late(): ...")),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    return Verdicts(new_project(), ITEM, FAILING, WARNING, SILENT, files=FILES)


@each(FAILING)
def test_what_cannot_reach_the_other_process_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_what_reaches_it_only_on_some_deployments_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)
