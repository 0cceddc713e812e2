"""The timeouts, defaults, groups and trigger rules of a Dag do what they seem to do.

All that it finds is valid to Airflow, and may be meant, so it only warns.
"""

from __future__ import annotations

import difflib
import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import FunctionType
from typing import NamedTuple

from pytest_windtunnel.analysis.task_code import TaskCode
from pytest_windtunnel.analysis.task_events import AttributeRead
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.dag_protocols import Dag, Operator, TaskGroup
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding

# The methods by which a task learns how the others ended.
_STATE_READERS = ("get_task_instances", "get_task_instance", "get_task_states", "get_ti_count")
# How alike two names must be, as a whole and in the words that differ, for one to count as a slip for the other.
_LIKENESS = 0.75
_LIKENESS_OF_WORDS = 0.6


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.dags:
        for rule in (_hidden_failures, _idle_timeouts, _misspelt_defaults, _gaps_at_empty_groups):
            with file.guarded():
                yield from rule(file, dag)


# A last task that succeeds whatever came before it.


def _hidden_failures(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    if not dag.on_failure_callback:
        return
    last_tasks = _last_working_tasks(dag)
    if not last_tasks:
        return
    for task in last_tasks:
        if task.trigger_rule != "all_done" or not task.upstream_task_ids:
            return
    if any(_may_pass_failure_on(file, task) for task in last_tasks):
        return
    first = last_tasks[0]
    yield Finding(
        file.origin(first),
        f"{wording.subject_of(dag, first)} ends the run under the rule all_done, "
        "so the Dag's on_failure_callback is not called when an earlier task fails",
        "A run takes its state from its last tasks. Make this one a teardown, with .as_teardown(), "
        "or add a last task that waits for the work under the default rule.",
        warning=True,
        subject=wording.names_of(dag, first, "all_done"),
    )


def _last_working_tasks(dag: Dag) -> list[Operator]:
    """The tasks that give a run its state. An empty task at the end only passes on that of its parents."""
    waiting = []
    for task in dag.tasks:
        if not task.is_teardown and all(child.is_teardown for child in task.downstream_list):
            waiting.append(task)
    seen = {task.task_id for task in waiting}
    last_tasks = []
    while waiting:
        task = waiting.pop()
        if task.trigger_rule == "all_done" or not operators.does_nothing(task):
            last_tasks.append(task)
            continue
        waiting += [parent for parent in task.upstream_list if parent.task_id not in seen]
        seen.update(task.upstream_task_ids)
    return sorted(last_tasks, key=lambda task: task.task_id)


def _may_pass_failure_on(file: ParsedFile, task: Operator) -> bool:
    """Whether the task's own code may fail because an earlier task did."""
    if any(read.name in _STATE_READERS for read in file.shared(TaskCode).of(task).all(AttributeRead)):
        return True
    for function in operators.values_of(task, "python_callable"):
        if type(function) is FunctionType and _has_raise(inspect.unwrap(function)):
            return True
    return False


def _has_raise(function: FunctionType) -> bool:
    return any(instruction.opname == "RAISE_VARARGS" for instruction in dis.get_instructions(function))


# Timeouts.


class _IdleTimeout(NamedTuple):
    """A limit of one task that another limit defeats."""

    # The argument that has no effect.
    argument: str
    problem: str
    fix: str


def _idle_timeouts(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    """Each kind is told once for a Dag, since the values mostly come from its default_args."""
    tasks_by_fault: dict[_IdleTimeout, list[Operator]] = {}
    for task in sorted(dag.tasks, key=lambda task: task.task_id):
        if operators.does_nothing(task):
            continue
        for fault in (_retry_after_run(dag, task), _limit_past_run(dag, task), _limit_of_sensor(dag, task)):
            if fault:
                tasks_by_fault.setdefault(fault, []).append(task)
    for fault, (first, *others) in tasks_by_fault.items():
        detail = ""
        if others:
            detail = f"So it is with {len(others):,} more of its tasks."
        yield Finding(
            file.origin(first),
            f"{wording.subject_of(dag, first)} {fault.problem}",
            fault.fix,
            warning=True,
            detail=detail,
            subject=wording.names_of(dag, first, fault.argument),
        )


def _retry_after_run(dag: Dag, task: Operator) -> _IdleTimeout | None:
    delay = task.retry_delay
    if not task.retries or not isinstance(delay, timedelta) or not isinstance(dag.dagrun_timeout, timedelta):
        return None
    arguments = operators.given(task)
    if arguments.get("retry_policy"):
        return None
    if arguments.get("retry_exponential_backoff") and isinstance(task.max_retry_delay, timedelta):
        delay = min(delay, task.max_retry_delay)
    if delay < dag.dagrun_timeout:
        return None
    return _IdleTimeout(
        "retry_delay",
        f"is never retried: its retry_delay of {delay} outlasts the dagrun_timeout of {dag.dagrun_timeout}",
        "The run times out first, and the task ends as skipped. Shorten retry_delay, or lengthen dagrun_timeout.",
    )


def _limit_past_run(dag: Dag, task: Operator) -> _IdleTimeout | None:
    if not isinstance(dag.dagrun_timeout, timedelta):
        return None
    limits = {"execution_timeout": task.execution_timeout, "timeout": _sensors_own_timeout(task)}
    given = {name: limit for name, limit in limits.items() if isinstance(limit, timedelta)}
    if not given:
        return None
    name = min(given, key=lambda name: given[name])
    if given[name] <= dag.dagrun_timeout:
        return None
    return _IdleTimeout(
        name,
        f"never reaches its {name} of {given[name]}, since the dagrun_timeout is {dag.dagrun_timeout}",
        "The run times out first, and the task ends as skipped, with no retry and no failure callback. "
        f"Shorten {name}, or lengthen dagrun_timeout.",
    )


def _limit_of_sensor(dag: Dag, task: Operator) -> _IdleTimeout | None:
    each_try = task.execution_timeout
    if not isinstance(each_try, timedelta) or not operators.is_a(task, "BaseSensorOperator"):
        return None
    if any(operators.values_of(task, "deferrable")):
        return None
    timeout = _sensors_own_timeout(task)
    if "reschedule" in operators.values_of(task, "mode"):
        if timeout is not None or dag.dagrun_timeout:
            return None
        default = timedelta(seconds=names.conf.getfloat("sensors", "default_timeout"))
        if default <= each_try:
            return None
        return _IdleTimeout(
            "execution_timeout",
            f"waits for up to {default}, since in reschedule mode its execution_timeout starts anew at each poke",
            "Give the sensor a `timeout`, which counts from its first poke.",
        )
    if timeout is None or not isinstance(task.retries, int):
        return None
    if timeout <= each_try * (task.retries + 1):
        return None
    return _IdleTimeout(
        "timeout",
        f"never reaches its timeout of {timeout}, since its execution_timeout of {each_try} ends each try",
        'Lengthen execution_timeout, or use mode="reschedule", in which that limits only one poke.',
    )


def _sensors_own_timeout(task: Operator) -> timedelta | None:
    """The `timeout` of a sensor, unless that is Airflow's default."""
    if not operators.is_a(task, "BaseSensorOperator"):
        return None
    default = names.conf.getfloat("sensors", "default_timeout")
    for timeout in operators.values_of(task, "timeout"):
        if isinstance(timeout, timedelta):
            return timeout
        if (
            isinstance(timeout, int | float)
            and timeout != default
            and timeout < timedelta.max.total_seconds()
        ):
            return timedelta(seconds=timeout)
    return None


# Keys of default_args that nothing takes.


def _misspelt_defaults(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    yield from _misspelt_keys(file, dag, dag.default_args, dag.tasks)
    for group in dag.task_group_dict.values():
        # A group also holds the defaults of what is around it.
        outer = {*dag.default_args, *getattr(group.parent_group, "default_args", ())}
        own = {key: value for key, value in group.default_args.items() if key not in outer}
        if own:
            yield from _misspelt_keys(file, dag, own, list(group.iter_tasks()))


def _misspelt_keys(
    file: ParsedFile, dag: Dag, defaults: Mapping[str, object], tasks: Sequence[Operator]
) -> Iterator[Finding]:
    # The check of schedules tells of a Dag's own arguments.
    known = operators.constructor_parameters(names.BaseOperator) | _arguments_of_a_dag()
    for key, value in defaults.items():
        if key in known or not isinstance(key, str):
            continue
        if any(operators.takes_default(task, key) for task in tasks):
            continue
        meant = _argument_meant(key, value, tasks)
        if meant and meant not in defaults:
            yield Finding(
                file.origin(dag),
                f"Dag {dag.dag_id!r} has {key!r} in default_args, which none of its tasks takes",
                f"Did you mean {meant!r}? Airflow drops an unknown key in silence.",
                warning=True,
                cause=f"{key} in default_args",
                subject=(dag.dag_id, key),
                rests_on=Basis(about=key),
            )


def _arguments_of_a_dag() -> frozenset[str]:
    return operators.constructor_parameters(names.DAG) | {"schedule_interval", "timetable"}


def _argument_meant(key: str, value: object, tasks: Sequence[Operator]) -> str | None:
    """The argument whose name the key is near, if the value would change some task under that name."""
    candidates: set[str] = set()
    for cls in {operators.class_of(task) for task in tasks}:
        candidates |= operators.constructor_parameters(cls)
    near = _slips_for(key, candidates)
    if key == "timeout":
        near.append("execution_timeout")
    for name in near:
        for task in tasks:
            is_unset = operators.is_mapped(task) or name not in operators.given(task)
            if is_unset and operators.takes_default(task, name) and getattr(task, name, None) != value:
                return name
    return None


def _slips_for(key: str, candidates: Iterable[str]) -> list[str]:
    """The names that the key may be a slip for, the likeliest first."""
    by_singular = {_singular(name): name for name in sorted(candidates)}
    if _singular(key) in by_singular:
        return [by_singular[_singular(key)]]
    matches = difflib.get_close_matches(key.lower(), by_singular.values(), cutoff=_LIKENESS)
    return [name for name in matches if not _names_another_thing(key.lower(), name)]


def _singular(name: str) -> str:
    return name.lower().replace("retries", "retry").removesuffix("s")


def _names_another_thing(key: str, name: str) -> bool:
    """Whether the two differ by a whole word, as `http_conn_id` and `ftp_conn_id` do."""
    words_of_key = key.split("_")
    words_of_name = name.split("_")
    only_in_key = "".join(word for word in words_of_key if word not in words_of_name)
    only_in_name = "".join(word for word in words_of_name if word not in words_of_key)
    if not only_in_key or not only_in_name:
        return False
    return difflib.SequenceMatcher(a=only_in_key, b=only_in_name).ratio() < _LIKENESS_OF_WORDS


# A group without tasks, which passes no dependency on.


def _gaps_at_empty_groups(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    told: set[str] = set()
    for group_id, group in dag.task_group_dict.items():
        if any(group.iter_tasks()):
            continue
        earlier = _tasks_next_to(dag, group, upstream=True)
        for task_id in sorted(_tasks_next_to(dag, group, upstream=False) - told):
            task = dag.task_dict[task_id]
            missed = earlier - task.get_flat_relative_ids(upstream=True) - {task_id}
            if missed:
                told.add(task_id)
                yield Finding(
                    file.origin(task),
                    f"{wording.subject_of(dag, task)} does not wait for {min(missed)!r}, "
                    f"because the group {group_id!r} between them is empty",
                    "Put an EmptyOperator in the group, or set the dependency directly too.",
                    warning=True,
                    subject=wording.names_of(dag, task, group_id),
                    rests_on=Basis(about=group_id),
                )


def _tasks_next_to(dag: Dag, empty: TaskGroup, *, upstream: bool) -> set[str]:
    """The ids of the tasks that were put before an empty group, or after it, with only empty groups between."""
    task_ids: set[str] = set()
    waiting = [empty]
    seen = {empty.group_id}
    while waiting:
        group = waiting.pop()
        if any(group.iter_tasks()):
            ends = group.roots
            if upstream:
                ends = group.leaves
            task_ids.update(task.task_id for task in ends)
            continue
        if upstream:
            task_ids.update(group.upstream_task_ids)
            group_ids = set(group.upstream_group_ids)
        else:
            task_ids.update(group.downstream_task_ids)
            group_ids = set(group.downstream_group_ids)
        waiting += [dag.task_group_dict[group_id] for group_id in group_ids if group_id not in seen]
        seen.update(group_ids)
    return task_ids & dag.task_dict.keys()
