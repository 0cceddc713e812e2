"""Pulls and branches name tasks that are there, and that can do what is expected of them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from itertools import islice, product
from typing import Any

from pytest_windtunnel.analysis.program import statements
from pytest_windtunnel.analysis.task_code import Pull, TaskCode, rendered
from pytest_windtunnel.analysis.task_templates import TaskTemplates, pulls_of
from pytest_windtunnel.analysis.values import Many, Table, Vague, Value, either, flattened, is_text, members
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.compat import operators
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding, Location

# These push nothing but what they return.
_PLAIN = {"PythonOperator", "_PythonDecoratedOperator", "BashOperator", "EmptyOperator"}
_BRANCHING = ("BranchMixIn", "BaseBranchOperator", "BranchSQLOperator")
_ARMS = ("follow_task_ids_if_true", "follow_task_ids_if_false")
_SKIPPED_BY_ANY = ("all_success", "none_skipped")
_SKIPPED_BY_ALL = ("one_success", "none_failed_min_one_success")
_MOST_OUTCOMES = 64


class _Graph:
    """The tasks of one Dag, and which comes before which."""

    def __init__(self, file: ParsedFile, dag: Any) -> None:
        self.dag = dag
        self.tasks = {task.task_id: task for task in file.described[dag.dag_id].tasks}

    @cached_property
    def _ancestors(self) -> dict[str, tuple[int, int]]:
        """For each task its own bit, and the bits of all its ancestors."""
        found: dict[str, tuple[int, int]] = {}
        order = TopologicalSorter({name: task.upstream for name, task in self.tasks.items()}).static_order()
        for number, name in enumerate(order):
            bits = 0
            for parent in self.tasks[name].upstream:
                bits |= found[parent][0] | found[parent][1]
            found[name] = 1 << number, bits
        return found

    def is_before(self, earlier: str, later: str) -> bool:
        return bool(self._ancestors[earlier][0] & self._ancestors[later][1])


@dataclass
class _Reference:
    """A pull, or with none a branch."""

    graph: _Graph
    task: Any
    place: Location
    pull: Pull | None = None
    moment: str = ""


@dataclass
class _SharedCode:
    """What the references at one place have in common. Code that several tasks run may choose by what it is told."""

    # The tasks of every Dag that runs it.
    task_ids: set[str]
    has_several_users: bool


def check_file(file: ParsedFile) -> Iterator[Finding]:
    by_code: dict[Location, list[_Reference]] = defaultdict(list)
    for dag in file.dags:
        graph = _Graph(file, dag)
        for task in (None, *dag.tasks):
            with file.guarded():
                for reference in _references(file, graph, task):
                    by_code[reference.place.via or reference.place].append(reference)
    ids_of: dict[frozenset[_Graph], set[str]] = {}
    for references in by_code.values():
        if (graphs := frozenset(reference.graph for reference in references)) not in ids_of:
            ids_of[graphs] = {name for graph in graphs for name in graph.tasks}
        code = _SharedCode(ids_of[graphs], len({id(user.task or user.graph) for user in references}) > 1)
        for reference in references:
            with file.guarded():
                pull = reference.pull
                findings = _pull(file, reference, pull, code) if pull else _branch(file, reference, code)
                yield from map(file.unless_guessed, findings)


def _references(file: ParsedFile, graph: _Graph, task: Any) -> Iterator[_Reference]:
    for pull, moment in pulls_of(file, graph.dag, task):
        if pull.dag_id in (None, graph.dag.dag_id) and not file.is_placeholder((pull.source, pull.key)):
            yield _Reference(graph, task, file.place(task or graph.dag, pull.site.places), pull, moment)
    if task and operators.is_a(task, *_BRANCHING):
        yield _Reference(graph, task, file.place(task, file.shared(TaskCode).of(task).definition))


def _may_exist(file: ParsedFile, name: str) -> bool:
    """Whether production may have a task of that name, although this parse made none."""
    return file.lacks_values or name.rpartition(".")[2] in file.shared(_ids_behind_conditions)


def _ids_behind_conditions(file: ParsedFile) -> set[object]:
    """Those that were not made, since production may decide the other way."""
    conditions = [
        node for tree in file.trees.values() for node in statements(tree.body) if type(node) is ast.If
    ]
    written: set[object] = {
        node.value.value
        for condition in conditions
        for node in ast.walk(condition)
        if type(node) is ast.keyword and node.arg == "task_id" and type(node.value) is ast.Constant
    }
    return written - {task_id.rpartition(".")[2] for dag in file.dags for task_id in dag.task_dict}


def _pull(file: ParsedFile, reference: _Reference, pull: Pull, code: _SharedCode) -> Iterator[Finding]:
    graph, task, moment, place = reference.graph, reference.task, reference.moment, reference.place
    source, key, doubt = pull.source, pull.key, pull.site.doubt
    may_be_meant = (
        pull.has_default
        or doubt.caught
        or pull.is_of_other_runs
        or (moment == "callback" and bool(place.via))
    )

    def finding(problem: str, fix: str, *, warning: bool = False) -> Finding:
        message = f"{wording.subject_of(graph.dag, task)} {problem}"
        return Finding(
            place,
            message,
            fix,
            warning or may_be_meant,
            cause=f"{place.via or place} {problem}",
            subject=wording.names_of(graph.dag, task, source or key or ""),
        )

    if source:
        keys = _all_keys(file, graph.dag.task_dict[source]) if source in graph.tasks else None
    else:
        keys = _pushed(file, task, file.shared(TaskCode).of(task).pushes) if task else None
    is_pushed = keys is None or key is None or key in keys or file.is_placeholder(keys)
    if source is None:
        is_own = moment != "before" and is_pushed and keys != [] and key != RETURN_KEY
        if AIRFLOW >= (3, 0) and not (is_own or pull.is_of_other_runs or moment == "callback"):
            problem = f"pulls {'an XCom' if key is None else repr(key)} without task_ids, and so gets None"
            yield finding(
                problem, "Airflow 3 then looks only at the task itself. Name the task that pushes it."
            )
    elif source not in graph.tasks:
        if not (source in code.task_ids and (doubt.conditional or may_be_meant)):
            fix = wording.suggestion(source, graph.tasks) + "A task's id includes those of its groups."
            problem = f"pulls from {source!r}, which is no task of this Dag, and so gets None"
            yield finding(problem, fix, warning=_may_exist(file, source))
    elif not is_pushed and key is not None and keys is not None:
        fix = wording.suggestion(key, keys) + f"It pushes {', '.join(map(repr, keys)) or 'nothing'}."
        fix += " To push each key of a returned dict, set multiple_outputs=True." * (RETURN_KEY in keys)
        yield finding(f"pulls {key!r} from {source!r}, which never pushes it", fix)
    elif task and moment != "callback" and not pull.is_of_other_runs:
        fix = f"Make {source!r} upstream of it."
        # Code that several tasks run, or that gathers what there is, may expect some None.
        may_be_meant |= code.has_several_users or doubt.conditional
        if source == task.task_id:
            if moment == "before" or key == RETURN_KEY:
                yield finding(
                    "pulls from itself before it has pushed, and so gets None", "Name another task."
                )
        elif graph.is_before(task.task_id, source):
            yield finding(f"pulls from {source!r}, which runs after it, and so gets None", fix)
        elif not graph.is_before(source, task.task_id):
            yield finding(f"pulls from {source!r}, which may not have run yet", fix, warning=True)


def _pushed(file: ParsedFile, task: Any, pushes: set[str | None]) -> list[str] | None:
    templates = file.shared(TaskTemplates).of(task.dag, task)
    is_open = None in pushes or any("xcom_push" in template.text for _, template in templates)
    return None if is_open else sorted(map(str, pushes))


def _all_keys(file: ParsedFile, task: Any) -> list[str] | None:
    """Every key that the task can push, or None if they are not known."""
    cls, code = operators.class_of(task), file.shared(TaskCode)
    if cls.__name__ not in _PLAIN or not cls.__module__.startswith("airflow."):
        return None
    here, body = code.of(task), code.on_every_side(task)
    if (keys := _pushed(file, task, body.pushes | here.pushes | here.late_pushes)) is None:
        return None
    returns = [choice for choice in body.returns if choice is not None]
    if not returns or cls.__name__ == "EmptyOperator" or operators.values_of(task, "do_xcom_push") == [False]:
        return keys
    if not (getattr(task, "multiple_outputs", False) or any(operators.values_of(task, "multiple_outputs"))):
        return [*keys, RETURN_KEY]
    if all(type(table) is Table and not table.is_open for table in returns):
        return sorted({*keys, RETURN_KEY, *(str(key) for table in returns for key in table.items)})
    return None


def _branch(file: ParsedFile, reference: _Reference, code: _SharedCode) -> Iterator[Finding]:
    graph, task, bodies = reference.graph, reference.task, file.shared(TaskCode)
    if arms := [value for name in _ARMS for value in operators.values_of(task, name)]:
        here = anywhere = either(rendered(arm, task) for arm in arms)
    else:
        here, anywhere = bodies.of(task).returns, bodies.on_every_side(task).returns
    functions = operators.values_of(task, "python_callable")
    if any(getattr(function, "__annotations__", {}).get("return") in (str, "str") for function in functions):
        anywhere = tuple(Vague.TEXT if choice is Vague.ANYTHING else choice for choice in anywhere)
    who, groups = wording.subject_of(graph.dag, task), graph.dag.task_group_dict
    for name in sorted({str(choice) for choice in flattened(here) if is_text(choice) and choice}):
        if name in graph.tasks and not graph.is_before(task.task_id, name):
            message = f"{who} may branch to {name!r}, which is not downstream of it"
            yield Finding(
                reference.place,
                message,
                "It then skips all the tasks that are.",
                warning=True,
                subject=wording.names_of(graph.dag, task, name),
            )
        elif name not in code.task_ids and name not in groups and not file.is_placeholder(name):
            children = ", ".join(graph.tasks[task.task_id].downstream) or "no task"
            yield Finding(
                reference.place,
                f"{who} may branch to {name!r}, which is no task of this Dag",
                wording.suggestion(name, [*graph.tasks, *groups]) + f"It leads to {children}.",
                warning=_may_exist(file, name),
                subject=wording.names_of(graph.dag, task, name),
            )
    if not operators.expand_inputs(task):
        yield from _skipped_joins(graph, task.task_id, anywhere)


def _skipped_joins(graph: _Graph, branch: str, returns: Value) -> Iterator[Finding]:
    groups = {
        name: [root.task_id for root in group.roots] for name, group in graph.dag.task_group_dict.items()
    }
    outcomes = _outcomes(returns, [*graph.tasks[branch].downstream, *groups]) or []
    followed = ([task for name in outcome for task in groups.get(name, [name])] for outcome in outcomes)
    skips = [
        _skipped(graph, branch, names) for names in followed if all(name in graph.tasks for name in names)
    ]
    always = set.intersection(*skips) if skips else set()
    sometimes = set().union(*skips) - always
    for name in sorted(always):
        if len(arms := sorted(sometimes.intersection(graph.tasks[name].upstream))) > 1:
            yield Finding(
                graph.tasks[name].location,
                f"{wording.subject(graph.dag.dag_id, name)} is skipped in every run, "
                f"because {branch!r} never lets all of {', '.join(map(repr, arms))} run",
                'Give it trigger_rule="none_failed_min_one_success".',
                subject=(graph.dag.dag_id, name, branch),
            )


def _outcomes(returns: Value, candidates: list[str]) -> list[list[str]] | None:
    """For each way in which a branch can end, at least the ids that it then follows. None if they are not known."""
    outcomes: list[list[str]] = []
    for choice in returns:
        if choice is None:
            outcomes.append([])
        elif choice is Vague.TEXT:
            # Any one name will do, and a group's name stands for several tasks.
            outcomes += [[name] for name in candidates]
        elif is_text(choice):
            outcomes.append([choice])
        elif type(choice) is Many and choice.is_exact:
            outcomes += map(list, islice(product(*choice.items), _MOST_OUTCOMES))
        elif type(choice) in (Many, list, tuple, set, frozenset):
            outcomes.append(list(members((choice,))))
        else:
            return None
    is_known = len(outcomes) < _MOST_OUTCOMES and all(
        is_text(name) for outcome in outcomes for name in outcome
    )
    return [list(map(str, outcome)) for outcome in outcomes] if is_known else None


def _skipped(graph: _Graph, branch: str, followed: list[str]) -> set[str]:
    """The tasks that are sure not to run when the branch follows these."""
    tasks = graph.tasks
    skipped = {
        child
        for child in tasks[branch].downstream
        if not any(name == child or graph.is_before(name, child) for name in followed)
    }
    waiting = list(skipped)
    while waiting:
        for task in (tasks[name] for name in tasks[waiting.pop()].downstream if name not in skipped):
            rule = task.trigger_rule
            if rule in _SKIPPED_BY_ANY or (rule in _SKIPPED_BY_ALL and skipped.issuperset(task.upstream)):
                skipped.add(task.task_id)
                waiting.append(task.task_id)
    return skipped
