"""In a file's child: what its Dags do, in a form that differs between two sides only if they behave differently."""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from pytest_windtunnel.analysis import template_fields
from pytest_windtunnel.analysis.rendered_record import FieldWriter, rendered_fields
from pytest_windtunnel.analysis.task_templates import TaskTemplates
from pytest_windtunnel.checks.shared.stable_form import stable_form
from pytest_windtunnel.compat import context, names, operators, pods, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.patching import pathlib_patched_too, wrapped
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.processes import reset_process
from pytest_windtunnel.parsing.records import Location
from pytest_windtunnel.parsing.spies import clock_spies
from pytest_windtunnel.parsing.spies.order_spies import watch_order
from pytest_windtunnel.plan.code_reach import CodeReach
from pytest_windtunnel.plan.line_trace import LineTrace
from pytest_windtunnel.plan.notes import (
    DOCUMENTATION,
    DagBehaviour,
    DateRange,
    FileBehaviour,
    TaskBehaviour,
    Viewpoint,
)
from pytest_windtunnel.plan.plain_values import PlainValues
from pytest_windtunnel.plan.write_guard import writes_refused
from pytest_windtunnel.running.schedules import ScheduledRun, runs_after
from pytest_windtunnel.sandbox.linked_files import links_protected

_NEXT_RUNS = 3
# After so many readings the clock moves on, so that a wait at import still ends.
_STILL_READINGS = 10_000
# These say nothing of a Dag's runs, or only repeat what its tasks and its timetable say.
_OTHER_DAG_FIELDS = (
    "tasks",
    "dag_id",
    "_dag_id",
    "dag_dependencies",
    "dataset_triggers",
    "default_args",
    "doc_md",
    "edge_info",
    "schedule_interval",
    "task_group",
    "_task_group",
    "has_on_failure_callback",
    "has_on_success_callback",
)
_ALL_ASSETS = ("AssetAll", "DatasetAll")
_ANY_ASSET = ("AssetAny", "DatasetAny")
_OTHER_TASK_ARGUMENTS = ("task_id", "dag", "task_group", "default_args", "params", "python_callable")


@contextmanager
def watch(file: ParsedFile) -> Iterator[None]:
    """Gives both sides the same clock, the same random values, and the same order of sets and of folders."""
    viewpoint: Viewpoint = file.job.argument
    ticks = itertools.count()
    draws = itertools.count()

    def hold_still(place: Location) -> float:
        """The rigged clock gains a tick at each reading. Undo that, or a new reading would move all later ones."""
        gained = min(next(ticks), _STILL_READINGS)
        if ("chance", place) in file.unsteady:
            return next(draws) - gained
        return -gained

    file.clock_shift = hold_still
    random.seed(0)
    # A helper that a conftest has imported read the real clock, so it must run again.
    reset_process.prefer_fresh_helpers()
    with ExitStack() as stack:
        stack.enter_context(clock_spies.rigged(int(viewpoint.moment.timestamp())))
        stack.enter_context(watch_order(file.user_code, lambda kind, place: False))
        stack.enter_context(
            wrapped(os, "listdir", lambda real, *args, **kwargs: sorted(real(*args, **kwargs)))
        )
        stack.enter_context(wrapped(os, "scandir", _SortedEntries))
        stack.enter_context(pathlib_patched_too())
        if viewpoint.copy:
            stack.enter_context(links_protected(Path(viewpoint.copy)))
            stack.enter_context(writes_refused(Path(viewpoint.checkout)))
        stack.enter_context(file.shared(LineTrace).running())
        yield


class _SortedEntries:
    """What `os.scandir` gives, in the order of the names."""

    def __init__(self, real: Callable[..., Any], *args: object, **kwargs: object) -> None:
        with real(*args, **kwargs) as entries:
            self._entries = iter(sorted(entries, key=lambda entry: entry.name))

    def __iter__(self) -> _SortedEntries:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> _SortedEntries:
        return self

    def close(self, *exc_info: object) -> None:
        self._entries = iter(())

    __exit__ = close


def describe_file(file: ParsedFile) -> FileBehaviour:
    describer = _Describer(file)
    dags = []
    for dag in file.dags:
        try:
            dags.append(describer.dag(dag))
        except Exception as error:
            problem = f"describing it raised {type(error).__name__}"
            dags.append(DagBehaviour(dag.dag_id, file.origin(dag), problem))
    # A plugin was loaded before the trace began.
    lines_run: dict[str, tuple[int, ...]] = dict.fromkeys(
        file.user_code.modules(list(sys.modules)).values(), ()
    )
    for path, lines in file.shared(LineTrace).lines.items():
        lines_run[path] = tuple(lines)
    origins = [file.origin(made) for dag in file.dags for made in (dag, *dag.tasks)]
    constructions = dict.fromkeys(origin.via or origin for origin in origins)
    return FileBehaviour(tuple(dags), describer.reach.parts, lines_run, tuple(constructions))


class _Describer:
    def __init__(self, file: ParsedFile) -> None:
        self._file = file
        self._viewpoint: Viewpoint = file.job.argument
        labels = [(os.environ["AIRFLOW_HOME"], "<airflow_home>"), *self._viewpoint.labels]
        self._writer = FieldWriter(file, labels)
        self._masked = functools.cache(self._writer.masked)
        self.reach = CodeReach(file, self._masked)

    def dag(self, dag: Dag) -> DagBehaviour:
        trip = self._file.round_trip(dag)
        if trip.failure or not trip.text:
            return DagBehaviour(dag.dag_id, self._file.origin(dag), "Airflow cannot store it")
        values = PlainValues(self._file.user_code, self._masked)
        stored = stable_form(json.loads(trip.text)["dag"], str)
        arguments = {name: value for name, value in stored.items() if name not in _OTHER_DAG_FIELDS}
        arguments["catchup"] = bool(dag.catchup)
        for argument, callback, _ in operators.callbacks(dag):
            arguments.setdefault(argument, []).append(callback)
        arguments = values.of(arguments)
        code = self.reach.reached_from([*values.code, type(timetables.by_time(dag.timetable))])
        code += self.reach.settings_in(path for path in self._file.sources if path.endswith(".py"))
        tasks = sorted(dag.tasks, key=lambda task: task.task_id)
        return DagBehaviour(
            dag.dag_id,
            self._file.origin(dag),
            arguments=arguments,
            tasks=tuple(self._task(dag, task) for task in tasks),
            group_ids=tuple(dag.task_group_dict),
            code=code,
            schedule=self._masked(_schedule_in_words(dag)),
            next_runs=self._next_runs(dag, trip.scheduler_dag),
            catches_up=_range_of_catchup(dag, trip.scheduler_dag),
        )

    def _next_runs(self, dag: Dag, scheduler_dag: object) -> tuple[str, ...]:
        if not timetables.runs_by_time(dag):
            return ()
        try:
            runs = runs_after(scheduler_dag, self._viewpoint.moment, _NEXT_RUNS)
        except Exception as error:
            return (f"unknown, since its timetable raises {type(error).__name__}",)
        return tuple(_run_in_words(run, dag) for run in runs)

    def _task(self, dag: Dag, task: Operator) -> TaskBehaviour:
        values = PlainValues(self._file.user_code, self._masked)
        rendered = rendered_fields(self._file, task, self._writer)
        written = {}
        for name in template_fields.field_names(task):
            written[name] = values.of(template_fields.values_of_field(task, name))
        arguments: dict[str, object] = {"operator": _name_of_operator(operators.class_of(task))}
        for name, value in _arguments_of(dag, task).items():
            if name not in written:
                arguments[name] = values.of(value)
        # Ids are no secret, and must stay as the tasks have them.
        arguments["downstream_task_ids"] = sorted(task.downstream_task_ids)
        if any(field.name == "pod" and field.text for field in rendered):
            arguments = {name: value for name, value in arguments.items() if name not in pods.FIELDS}
        # The results are dropped: converting a value also collects its functions and classes in `values.code`.
        values.of([operators.class_of(task), operators.values_of(task, "python_callable")])
        templates = list(self._file.shared(TaskTemplates).of(dag, task))
        values.of(_macros_named_in(dag, [template.text for _, template in templates]))
        included = [
            template.text for _, template in templates if template.is_included or template.is_imported
        ]
        written["included templates"] = values.of(included)
        return TaskBehaviour(task.task_id, arguments, rendered, written, self.reach.reached_from(values.code))


def _name_of_operator(cls: type) -> str:
    """Such as `BashOperator` or `@task.bash`."""
    return str(vars(cls).get("custom_operator_name") or cls.__name__)


def _arguments_of(dag: Dag, task: Operator) -> dict[str, object]:
    """The arguments that are in effect, after defaults and policies. Those that only repeat the Dag's are left out."""
    cls = operators.class_of(task)
    given = operators.given(task)
    attributes = {}
    if not operators.is_mapped(task):
        attributes = vars(task)
    common = operators.constructor_parameters(names.BaseOperator)
    defaults = _defaults_of(cls)
    arguments = {}
    for name in operators.constructor_parameters(cls).difference(_OTHER_TASK_ARGUMENTS, DOCUMENTATION):
        value = attributes.get(name, given.get(name))
        is_own_default = name not in common and _is_same_literal(value, defaults.get(name))
        if not is_own_default and not _is_nothing(value):
            arguments[name] = value
    for name in ("start_date", "end_date"):
        if arguments.get(name) == getattr(dag, name):
            arguments.pop(name, None)
    inherited = context.defaults_of(dag.params)
    own_params = context.defaults_of(task.params).items()
    arguments["params"] = {name: value for name, value in own_params if inherited.get(name, ...) != value}
    arguments["expand"] = dict(enumerate(operators.expand_inputs(task)))
    if len(operators.expand_inputs(task)) == 1:
        (arguments["expand"],) = operators.expand_inputs(task)
    for flag in ("is_setup", "is_teardown", "on_failure_fail_dagrun"):
        arguments[flag] = getattr(task, flag, False)
    return arguments


@functools.cache
def _defaults_of(cls: Any) -> dict[str, object]:
    defaults: dict[str, object] = {}
    for constructor in operators.constructors(cls):
        for parameter in inspect.signature(constructor).parameters.values():
            defaults.setdefault(parameter.name, parameter.default)
    return defaults


def _is_same_literal(value: object, default: object) -> bool:
    return type(value) in (str, int, float, bool) and type(default) is type(value) and value == default


def _is_nothing(value: object) -> bool:
    return value is None or (type(value) in (list, tuple, dict, set) and not value)


def _macros_named_in(dag: Dag, templates: list[str]) -> list[object]:
    words = set(re.findall(r"\w+", " ".join(templates)))
    macros = {**(dag.user_defined_macros or {}), **(dag.user_defined_filters or {})}
    return [macro for name, macro in macros.items() if name in words]


def _range_of_catchup(dag: Dag, scheduler_dag: object) -> DateRange | None:
    if not dag.catchup or not timetables.runs_by_time(dag):
        return None
    restriction = names.read(scheduler_dag, "time_restriction")
    earliest = restriction.earliest and restriction.earliest.timestamp()
    latest = restriction.latest and restriction.latest.timestamp()
    return DateRange(earliest, latest)


def _schedule_in_words(dag: Dag) -> str:
    """Such as "0 6 * * *", "every 6:00:00" or "assets (orders or refunds)"."""
    parts = []
    if isinstance(timetables.schedule_of(dag), timedelta):
        parts.append(f"every {timetables.schedule_text(dag)}")
    elif timetables.runs_by_time(dag):
        parts.append(", ".join(timetables.cron_texts(dag)) or str(timetables.schedule_text(dag)))
    for condition in timetables.asset_conditions(dag):
        parts.append(f"assets {_condition_in_words(condition)}")
    return " and ".join(parts) or "none"


def _condition_in_words(condition: Any) -> str:
    kinds = operators.lineage(type(condition))
    if kinds.isdisjoint(_ALL_ASSETS + _ANY_ASSET) or timetables.is_alias(condition):
        return str(getattr(condition, "name", None) or getattr(condition, "uri", type(condition).__name__))
    members = sorted(map(_condition_in_words, condition.objects))
    if len(members) == 1:
        return members[0]
    if kinds.isdisjoint(_ANY_ASSET):
        return f"({' and '.join(members)})"
    return f"({' or '.join(members)})"


def _run_in_words(run: ScheduledRun, dag: Dag) -> str:
    """Such as "2026-01-02 00:00 UTC, for 2026-01-01 00:00 to 2026-01-02 00:00", in the Dag's time zone."""

    def local(moment: datetime) -> str:
        return moment.astimezone(dag.timezone).strftime("%Y-%m-%d %H:%M")

    start = f"{local(run.run_after)} {run.run_after.astimezone(dag.timezone).tzname()}"
    if not run.data_interval:
        return start
    if run.data_interval.start == run.data_interval.end == run.run_after:
        return f"{start}, with an empty data interval"
    return f"{start}, for {local(run.data_interval.start)} to {local(run.data_interval.end)}"
