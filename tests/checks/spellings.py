"""Many small Dag files in one project, so that one run of an item answers for all of them."""

import re
import textwrap
from dataclasses import dataclass

import pytest

from pytest_windtunnel.compat.version import AIRFLOW
from support import IMPORTS

ON_3 = AIRFLOW >= (3, 0)
# Still one line, so that a body starts on line 2.
HEAD = f"{IMPORTS}; from functools import partial, wraps; import sys; " + (
    "from airflow.sdk import Asset, AssetAlias, Param, TaskGroup, get_current_context; "
    "from airflow.sdk.definitions.template import literal; "
    "from airflow.providers.standard.operators.python import BranchPythonOperator, ExternalPythonOperator; "
    "from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator; "
    "from airflow.providers.standard.sensors.external_task import ExternalTaskMarker, ExternalTaskSensor"
    if ON_3
    else "from airflow.datasets import Dataset as Asset, DatasetAlias as AssetAlias; "
    "from airflow.models.param import Param; from airflow.utils.task_group import TaskGroup; "
    "from airflow.utils.template import literal; "
    "from airflow.operators.python import BranchPythonOperator, ExternalPythonOperator, get_current_context; "
    "from airflow.operators.trigger_dagrun import TriggerDagRunOperator; "
    "from airflow.sensors.external_task import ExternalTaskMarker, ExternalTaskSensor"
)


@dataclass
class Spelling:
    """`body` stands inside `with DAG(<its name>, <dag>)`, unless `dag` is None. `says` is part of the finding."""

    says: str | None
    body: str
    dag: str | None = "schedule='@daily'"
    before: str = ""
    applies: bool = True

    def file(self, name):
        before, body = (textwrap.dedent(text).strip("\n") for text in (self.before, self.body))
        if self.dag is not None:
            start = "" if "start_date" in self.dag else "start_date=datetime(2025, 1, 1), "
            body = f"with DAG({name!r}, {start}{self.dag}):\n{textwrap.indent(body, '    ')}"
        return "\n".join(filter(None, [HEAD, before, body, ""])) + "\n"


def fine(body, **options):
    return Spelling(None, body, **options)


def each(spellings):
    return pytest.mark.parametrize("name", [name for name, one in spellings.items() if one.applies])


class Verdicts:
    def __init__(self, project, item, *tables, files=None, options=(), env=None):
        self._spellings = {name: one for table in tables for name, one in table.items() if one.applies}
        assert len(self._spellings) == sum(one.applies for table in tables for one in table.values()), (
            "a name twice"
        )
        project.write({f"dags/{name}.py": one.file(name).encode() for name, one in self._spellings.items()})
        project.write(files or {})
        items = (f"::smoke::{name}" for name in ("test_dag_bag_integrity", item))
        self.run = project.smoke("-v", *options, *items, env=env)
        assert self.run.outcomes.get("test_dag_bag_integrity") == "passed", self.run.output
        assert "not fully checked" not in self.run.output, self.run.output
        self.failures = self.run.failures.get(item, "")
        self.warnings = self.run.output.partition("warnings summary")[2].partition("-- Docs:")[0]

    def failed(self, name):
        return _about(name, self.failures)

    def warned(self, name):
        return _about(name, self.warnings)

    def assert_fails(self, name):
        assert self._spellings[name].says in self.failed(name), self.failed(name) + self.warned(name)

    def assert_warns(self, name):
        assert self._spellings[name].says in self.warned(name), self.failed(name) + self.warned(name)
        assert not self.failed(name)

    def assert_silent(self, name):
        assert not (found := self.failed(name) + self.warned(name)), found


def _about(name, text):
    """The findings placed in that file, or in a helper that it leads to, each with the lines below it."""
    blocks = re.split(r"(?m)^ *(?=dags/\S+\.py[:\s])", text)
    about = re.compile(rf"^dags/{name}\.py|\n +From .*dags/{name}\.py")
    return "".join(block for block in blocks if about.search(block))
