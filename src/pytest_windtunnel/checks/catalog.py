"""The catalog: every check, in the order in which they run.

The item `test_x` has its code in the module `x` of this package, which defines one or more of these hooks.

In the fork server:

- `warm_up()` loads what most children of a server with several files would each load for the check.
- `read_helper(source)` is given each module that several files import, to fill caches that their children inherit.

In the child that parses one file:

- `watch(file)` is a context manager around the import.
- `check_file(file)` yields findings from the live Dags of a `ParsedFile`. Most checks need only this.
- `describe_file(file)` returns a dataclass of plain values, for `check_folder` to read with `facts_of`.
- `render_file(file)` returns what the file's tasks send. Only `RENDERED_FIELDS` has it.
- `follow_up(file, record, import_again)` runs last, and may import the file again. It returns findings to take the
  place of that dataclass, or None to keep it.

In pytest:

- `trials(record, mask)` has the file parsed again. It is a generator that yields the `argument` of each further
  parse, is sent that parse's record, and returns findings.
- `check_folder(corpus, settings)` yields findings from the records of the whole folder. Its row needs `in_folder`.
"""

from __future__ import annotations

import ast
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_windtunnel.parsing.jobs import FileCheck
from pytest_windtunnel.parsing.lookups.placeholders import excuse_findings
from pytest_windtunnel.parsing.masking import mask_findings
from pytest_windtunnel.parsing.records import DagCorpus, Finding
from pytest_windtunnel.settings import Settings

# The items that code outside their own module names.
INTEGRITY = "test_dag_bag_integrity"
ROUNDTRIP = "test_dag_serialization_roundtrip"
POOLS = "test_pool_references_exist"
CROSS_DAG = "test_cross_dag_references"
PLUGINS = "test_plugins_work"
SNAPSHOT = "test_dag_serialization_snapshot"

# A job that has this among its checks gets `FileRecord.rendered`.
RENDERED_FIELDS = FileCheck("rendered_fields", "pytest_windtunnel.analysis.rendered_record")

FolderHook = Callable[[DagCorpus, Settings], Iterable[Finding]]


@dataclass(frozen=True)
class Check:
    """One row of the catalog."""

    # The name of its item.
    name: str
    # Its module in this package, if that is not its name without `test_`. A house rule has `rule` instead.
    module: str = ""
    rule: FolderHook | None = None
    # Whether the settings switch it on.
    enabled: Callable[[Settings], object] = lambda settings: True
    # Whether it has work to do for each file, and for the whole folder. Its module is imported only where it has.
    in_files: bool = True
    in_folder: bool = False
    # Whether it judges the serialized Dags, and so only those of the sample.
    serializes: bool = False
    # Whether its item has the marker `db_test`.
    db_test: bool = False
    # Whether it finds habits, which only cost. The others find breaks, which fail or are lost in production.
    habit: bool = False
    # Whether what it finds in a helper is one finding there, however many Dag files lead to it.
    by_helper: bool = False

    @property
    def summary(self) -> str:
        """The first line of its docstring, which is read without importing what the check needs."""
        if self.rule:
            docstring = inspect.getdoc(self.rule) or f"The house rule {self.name}."
        else:
            source = Path(__file__).with_name(f"{self._module_name}.py").read_bytes()
            docstring = ast.get_docstring(ast.parse(source)) or self.name
        return docstring.partition("\n")[0]

    @property
    def file_checks(self) -> tuple[FileCheck, ...]:
        """What it adds to the job of each file."""
        if not self.in_files:
            return ()
        return (FileCheck(self.name, f"{__package__}.{self._module_name}"),)

    def findings(self, corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
        """All its findings: those that the parses left in the records, and then those of the whole folder."""
        records = corpus.folder.files
        for record in records:
            for finding in record.findings:
                if finding.check == self.name:
                    yield finding
        if self.in_folder:
            check_folder = (
                self.rule or importlib.import_module(f".{self._module_name}", __package__).check_folder
            )
            findings = excuse_findings(check_folder(corpus, settings), records)
            yield from mask_findings(findings, records)

    @property
    def _module_name(self) -> str:
        return self.module or self.name.removeprefix("test_")


CATALOG = (
    Check(INTEGRITY, in_folder=True, db_test=True),
    Check(ROUNDTRIP, serializes=True),
    Check("test_schedule_sanity", serializes=True),
    Check(POOLS, in_folder=True, db_test=True),
    Check(
        "test_no_top_level_variable_access",
        enabled=lambda s: s.forbid_variable_access,
        habit=True,
        by_helper=True,
    ),
    Check("test_no_top_level_io", enabled=lambda s: s.forbid_io, habit=True),
    Check("test_no_runtime_varying_dag_args", enabled=lambda s: s.forbid_varying_args, habit=True),
    Check("test_templates_render"),
    Check("test_sql_parses"),
    Check("test_commands_can_start"),
    Check("test_task_references_exist"),
    Check("test_tasks_fit_together"),
    Check(CROSS_DAG, in_folder=True),
    Check("test_callables_can_run", by_helper=True),
    Check("test_hand_overs_work"),
    Check(PLUGINS, in_folder=True, serializes=True),
    Check("test_keys_exist", in_folder=True),
    Check("test_dag_version_is_stable", habit=True),
    Check("test_no_lost_dags", in_folder=True),
    Check("test_no_top_level_network", habit=True, by_helper=True),
    Check("test_forbid_catchup", enabled=lambda s: s.forbid_catchup, habit=True),
    Check("test_no_unbounded_expand", enabled=lambda s: s.forbid_unbounded_expand, habit=True),
    Check("test_dag_id_pattern", enabled=lambda s: s.dag_id_pattern, habit=True),
    Check("test_required_dag_tags", enabled=lambda s: s.required_tags, habit=True),
    Check("test_forbid_default_owner", enabled=lambda s: s.forbid_default_owner, habit=True),
    Check(SNAPSHOT, enabled=lambda s: s.snapshot_dir, in_folder=True, serializes=True, habit=True),
)
BUILT_IN = {check.name: check for check in CATALOG}


def is_habit(name: str) -> bool:
    """Whether the findings of a check, a house rule or a per-file item count as habits."""
    if name in BUILT_IN:
        return BUILT_IN[name].habit
    # A house rule's name starts like a check's, and that of a per-file item does not.
    return name.startswith("test_")


def is_by_helper(name: str) -> bool:
    return name in BUILT_IN and BUILT_IN[name].by_helper


def choose_checks(settings: Settings, rules: Iterable[Check]) -> list[Check]:
    """The checks of the catalog and the house rules that the settings switch on."""
    checks = dict(BUILT_IN)
    for rule in rules:
        if rule.name in checks:
            raise pytest.UsageError(f"pytest_airflow_rules: two checks are named {rule.name}; rename yours")
        checks[rule.name] = rule
    unknown = [name for name in settings.disabled if name not in checks]
    if unknown:
        raise pytest.UsageError(
            f"airflow_smoke_disable: there is no item {', '.join(unknown)}. The items are {', '.join(checks)}."
        )
    chosen = []
    for check in checks.values():
        if check.enabled(settings) and check.name not in settings.disabled:
            chosen.append(check)
    if settings.update_snapshots and settings.sample_size and checks[SNAPSHOT] in chosen:
        raise pytest.UsageError(
            "--airflow-smoke-update would rewrite only a sample of the snapshots. "
            "Add -o airflow_serialization_sample_size=0."
        )
    return chosen
