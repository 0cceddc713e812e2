"""The catalog: every check, in the order in which they run.

A check's module has one or more of these hooks. The first four are for the files that are parsed, the first three
in the file's own child.

- `watch(file)`: a context manager around the import.
- `check_file(file)`: findings, from the live Dags of one `ParsedFile`.
- `describe_file(file)`: a record of plain values, which `record.facts` then holds under the check's name.
- `trials(record, mask)`: a generator that yields the `argument` of each further parse, is sent that parse's record,
  and returns findings.
- `check_folder(corpus, settings)`: findings, from the records of the whole folder.
"""

from __future__ import annotations

import ast
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.parsing.jobs import FileCheck
from pytest_windtunnel.parsing.masking import mask_findings
from pytest_windtunnel.parsing.records import DagCorpus, Finding
from pytest_windtunnel.settings import Settings

INTEGRITY = "test_dag_bag_integrity"
ROUNDTRIP = "test_dag_serialization_roundtrip"
CROSS_DAG = "test_cross_dag_references"
SNAPSHOT = "test_dag_serialization_snapshot"
FolderHook = Callable[[DagCorpus, Settings], Iterable[Finding]]


@dataclass(frozen=True)
class Check:
    name: str
    # A module of this package, or `module:function` for a lone `check_file`. A house rule has `rule` instead.
    module: str = ""
    enabled: Callable[[Settings], object] = lambda settings: True
    # Where it has work to do. A module is imported only there.
    in_files: bool = True
    in_folder: bool = False
    # It judges the serialized Dags, and so only those of the sample.
    serializes: bool = False
    db_test: bool = False
    rule: FolderHook | None = None
    # What it finds only costs. A break is what fails, or is lost, in production.
    habit: bool = False
    # What it finds in a helper is one finding there, however many Dag files lead to it.
    by_helper: bool = False

    @property
    def summary(self) -> str:
        """The first line of its docstring, which is read without importing what the check needs."""
        if not self.module:
            return (inspect.getdoc(self.rule) or f"The house rule {self.name}.").partition("\n")[0]
        module, _, function = self.module.partition(":")
        tree = ast.parse(Path(__file__).with_name(f"{module}.py").read_bytes())
        node: Any = next((node for node in tree.body if getattr(node, "name", None) == function), tree)
        return (ast.get_docstring(node) or self.name).partition("\n")[0]

    @property
    def file_checks(self) -> tuple[FileCheck, ...]:
        return (FileCheck(self.name, f"{__package__}.{self.module}"),) if self.in_files else ()

    def findings(self, corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
        records = corpus.folder.files
        yield from (
            finding for record in records for finding in record.findings if finding.check == self.name
        )
        if self.in_folder:
            check_folder = self.rule or importlib.import_module(f"{__package__}.{self.module}").check_folder
            yield from mask_findings(check_folder(corpus, settings), records)


CATALOG = (
    Check(INTEGRITY, "dag_bag_integrity", in_folder=True, db_test=True),
    Check(ROUNDTRIP, "dag_serialization_roundtrip", serializes=True),
    Check("test_schedule_sanity", "schedule_sanity", serializes=True),
    Check("test_pool_references_exist", "pool_references_exist", in_folder=True, db_test=True),
    Check(
        "test_no_top_level_variable_access",
        "no_top_level_variable_access",
        lambda s: s.forbid_variable_access,
        habit=True,
        by_helper=True,
    ),
    Check("test_no_top_level_io", "no_top_level_io", lambda s: s.forbid_io, habit=True),
    Check(
        "test_no_runtime_varying_dag_args",
        "no_runtime_varying_dag_args",
        lambda s: s.forbid_varying_args,
        habit=True,
    ),
    Check("test_templates_render", "templates_render"),
    Check("test_task_references_exist", "task_references_exist"),
    Check(CROSS_DAG, "cross_dag_references", in_folder=True),
    Check("test_callables_can_run", "callables_can_run"),
    Check("test_keys_exist", "keys_exist", in_folder=True),
    Check("test_dag_version_is_stable", "dag_version_is_stable", habit=True),
    Check("test_no_lost_dags", "no_lost_dags", in_folder=True),
    Check("test_no_top_level_network", "no_top_level_network", habit=True, by_helper=True),
    Check("test_forbid_catchup", "house_style:catchup", lambda s: s.forbid_catchup, habit=True),
    Check(
        "test_no_unbounded_expand",
        "house_style:unbounded_expand",
        lambda s: s.forbid_unbounded_expand,
        habit=True,
    ),
    Check("test_dag_id_pattern", "house_style:dag_id_pattern", lambda s: s.dag_id_pattern, habit=True),
    Check("test_required_dag_tags", "house_style:required_tags", lambda s: s.required_tags, habit=True),
    Check(
        "test_forbid_default_owner", "house_style:default_owner", lambda s: s.forbid_default_owner, habit=True
    ),
    Check(
        SNAPSHOT,
        "dag_serialization_snapshot",
        lambda s: s.snapshot_dir,
        in_folder=True,
        serializes=True,
        habit=True,
    ),
)
BUILT_IN = {check.name: check for check in CATALOG}


def is_habit(name: str) -> bool:
    """Of a check, a house rule or a file's own item. Only a house rule's name starts like a check's."""
    return BUILT_IN[name].habit if name in BUILT_IN else name.startswith("test_")


def is_by_helper(name: str) -> bool:
    return name in BUILT_IN and BUILT_IN[name].by_helper


def choose_checks(settings: Settings, rules: Iterable[Check]) -> list[Check]:
    checks = dict(BUILT_IN)
    for check in rules:
        if checks.setdefault(check.name, check) is not check:
            raise pytest.UsageError(f"pytest_airflow_rules: two checks are named {check.name}; rename yours")
    if unknown := [name for name in settings.disabled if name not in checks]:
        raise pytest.UsageError(
            f"airflow_smoke_disable: there is no item {', '.join(unknown)}. The items are {', '.join(checks)}."
        )
    chosen = [
        check for check in checks.values() if check.enabled(settings) and check.name not in settings.disabled
    ]
    if settings.update_snapshots and settings.sample_size and checks[SNAPSHOT] in chosen:
        raise pytest.UsageError(
            "--airflow-smoke-update would rewrite only a sample of the snapshots. "
            "Add -o airflow_serialization_sample_size=0."
        )
    return chosen
