"""The catalog: every check, in the order in which they run.

A check's module has one or more of these hooks. The first four are for the files that are parsed, the first three
in the file's own child.

- `watch(file)`: a context manager around the import.
- `check_file(file)`: findings, from the live Dags of one `ParsedFile`.
- `describe_file(file)`: a record of plain values, which `record.facts` then holds under the check's name.
- `parse_again(records, pool, job)`: the records with the findings of further parses, before they are cached.
- `check_folder(corpus, settings)`: findings, from the records of the whole folder.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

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
    Check(INTEGRITY, "integrity", in_folder=True, db_test=True),
    Check(ROUNDTRIP, "roundtrip", serializes=True),
    Check("test_schedule_sanity", "schedule", serializes=True),
    Check("test_pool_references_exist", "pools", in_folder=True, db_test=True),
    Check("test_no_top_level_variable_access", "top_level_lookups", lambda s: s.forbid_variable_access),
    Check("test_no_top_level_io", "top_level_io", lambda s: s.forbid_io),
    Check("test_no_runtime_varying_dag_args", "varying_arguments", lambda s: s.forbid_varying_args),
    Check("test_templates_render", "templates"),
    Check("test_task_references_exist", "task_references"),
    Check(CROSS_DAG, "cross_dag", in_folder=True),
    Check("test_callables_can_run", "callables"),
    Check("test_keys_exist", "keys", in_folder=True),
    Check("test_dag_version_is_stable", "versions"),
    Check("test_no_lost_dags", "lost_dags", in_folder=True),
    Check("test_no_top_level_network", "top_level_network"),
    Check("test_forbid_catchup", "house_style:catchup", lambda s: s.forbid_catchup),
    Check("test_no_unbounded_expand", "house_style:unbounded_expand", lambda s: s.forbid_unbounded_expand),
    Check("test_dag_id_pattern", "house_style:dag_id_pattern", lambda s: s.dag_id_pattern),
    Check("test_required_dag_tags", "house_style:required_tags", lambda s: s.required_tags),
    Check("test_forbid_default_owner", "house_style:default_owner", lambda s: s.forbid_default_owner),
    Check(SNAPSHOT, "snapshot", lambda s: s.snapshot_dir, in_folder=True, serializes=True),
)
BUILT_IN = {check.name: check for check in CATALOG}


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
