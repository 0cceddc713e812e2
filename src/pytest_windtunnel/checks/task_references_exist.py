"""Pulls and branches name tasks that are there, and that can do what is expected of them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import TopologicalSorter
from itertools import chain, islice, product

from pytest_windtunnel.analysis.pulls import Moment, pulls_of
from pytest_windtunnel.analysis.syntax import statements
from pytest_windtunnel.analysis.task_code import TaskCode
from pytest_windtunnel.analysis.task_events import Body, Pull, Pushes
from pytest_windtunnel.analysis.task_templates import TaskTemplates
from pytest_windtunnel.analysis.task_walker import rendered
from pytest_windtunnel.analysis.values import (
    KnownDict,
    KnownList,
    Vague,
    Value,
    either,
    flattened,
    is_collection,
    is_text,
    members,
)
from pytest_windtunnel.checks.shared import sent_places, wording
from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, CorpusTask, Finding, Location

_BRANCHING_OPERATORS = ("BranchMixIn", "BaseBranchOperator", "BranchSQLOperator")
# The arguments by which some of those are told what to follow.
_ARM_ARGUMENTS = ("follow_task_ids_if_true", "follow_task_ids_if_false")
# The trigger rules that skip a task if any of its upstream tasks is skipped, and those that do if all are.
_SKIPPED_BY_ANY = ("all_success", "none_skipped")
_SKIPPED_BY_ALL = ("one_success", "none_failed_min_one_success")
_MOST_OUTCOMES = 64


class _Graph:
    """The tasks of one Dag, and which comes before which."""

    def __init__(self, file: ParsedFile, dag: Dag) -> None:
        self.dag = dag
        self.tasks = {task.task_id: task for task in file.described[dag.dag_id].tasks}

    def is_before(self, earlier: str, later: str) -> bool:
        """Whether the first task is upstream of the second, at any distance."""
        return bool(self._bits[earlier] & self._ancestors[later])

    @cached_property
    def _bits(self) -> dict[str, int]:
        """One bit for each task. Sets of ids would take quadratic memory for a long chain."""
        return {task_id: 1 << number for number, task_id in enumerate(self.tasks)}

    @cached_property
    def _ancestors(self) -> dict[str, int]:
        """The bits of all the ancestors of each task."""
        parents = {task_id: task.upstream for task_id, task in self.tasks.items()}
        ancestors = dict.fromkeys(self.tasks, 0)
        for task_id in TopologicalSorter(parents).static_order():
            for parent in parents[task_id]:
                ancestors[task_id] |= self._bits[parent] | ancestors[parent]
        return ancestors


@dataclass
class _PullUse:
    """A pull that a task, or without a task a Dag's callback, makes within its own Dag."""

    graph: _Graph
    task: Operator | None
    place: Location
    pull: Pull
    moment: Moment


@dataclass
class _Branch:
    """A task that chooses which of its children run."""

    graph: _Graph
    task: Operator
    place: Location


@dataclass
class _SharedCode:
    """All who run one line of code. Code that several tasks run may choose by what it is told."""

    # The tasks of every Dag that runs it.
    task_ids: set[str]
    has_several_users: bool


def check_file(file: ParsedFile) -> Iterator[Finding]:
    # Many lines are run by the same Dags.
    task_ids_of: dict[frozenset[_Graph], set[str]] = {}
    for references in _references_by_line(file).values():
        graphs = frozenset(reference.graph for reference in references)
        if graphs not in task_ids_of:
            task_ids_of[graphs] = set().union(*(graph.tasks for graph in graphs))
        users = {id(reference.task or reference.graph) for reference in references}
        code = _SharedCode(task_ids_of[graphs], has_several_users=len(users) > 1)
        for reference in references:
            with file.guarded():
                if isinstance(reference, _Branch):
                    yield from _check_branch(file, reference, code)
                else:
                    yield from _check_pull(file, reference, code)


def _references_by_line(file: ParsedFile) -> dict[Location, list[_PullUse | _Branch]]:
    by_line = defaultdict(list)
    for dag in file.dags:
        graph = _Graph(file, dag)
        for task in (None, *dag.tasks):
            with file.guarded():
                for reference in _references_of(file, graph, task):
                    by_line[reference.place.via or reference.place].append(reference)
    return by_line


def _references_of(file: ParsedFile, graph: _Graph, task: Operator | None) -> Iterator[_PullUse | _Branch]:
    dag = graph.dag
    for pull, moment in pulls_of(file, dag, task):
        if pull.dag_id in (None, dag.dag_id) and not file.is_placeholder((pull.source, pull.key)):
            yield _PullUse(graph, task, file.place(task or dag, pull.site.places), pull, moment)
    if task and operators.is_a(task, *_BRANCHING_OPERATORS):
        definition = file.shared(TaskCode).of(task).definition
        yield _Branch(graph, task, file.place(task, definition))


def _is_behind_condition(file: ParsedFile, task_id: str) -> bool:
    """Whether the file has a task of that name under an `if`, which production may decide the other way."""
    return _without_groups(task_id) in file.shared(_unmade_task_ids)


def _unmade_task_ids(file: ParsedFile) -> set[object]:
    """The ids that are written as `task_id=` within an `if`, and that no task has."""
    written: set[object] = set()
    for tree in file.trees.values():
        for statement in statements(tree.body):
            if type(statement) is ast.If:
                written.update(_task_ids_written_in(statement))
    for dag in file.dags:
        written.difference_update(map(_without_groups, dag.task_dict))
    return written


def _task_ids_written_in(statement: ast.stmt) -> Iterator[object]:
    for node in ast.walk(statement):
        if type(node) is ast.keyword and node.arg == "task_id" and type(node.value) is ast.Constant:
            yield node.value.value


def _without_groups(task_id: str) -> str:
    return task_id.rpartition(".")[2]


# Pulls.


def _check_pull(file: ParsedFile, use: _PullUse, code: _SharedCode) -> Iterator[Finding]:
    source = use.pull.source
    if source is None:
        finding = _pulls_without_task(file, use)
    elif source not in use.graph.tasks:
        finding = _pulls_unknown_task(file, use, source, code)
    else:
        finding = _pulls_unpushed_key(file, use, source) or _pulls_too_early(use, source, code)
    if finding:
        yield finding


def _pulls_without_task(file: ParsedFile, use: _PullUse) -> Finding | None:
    """Finds a pull that names no task. On Airflow 2 it looked at every task, and on Airflow 3 only at its own."""
    if AIRFLOW < (3, 0) or use.pull.is_of_other_runs or use.moment is Moment.IN_CALLBACK:
        return None
    if _may_pull_own_push(file, use):
        return None
    what = "an XCom"
    if use.pull.key is not None:
        what = repr(use.pull.key)
    return _pull_finding(
        use,
        f"pulls {what} without task_ids, and so gets None",
        "Airflow 3 then looks only at the task itself. Name the task that pushes it.",
    )


def _may_pull_own_push(file: ParsedFile, use: _PullUse) -> bool:
    key = use.pull.key
    if use.moment is Moment.BEFORE or key == RETURN_KEY:
        return False
    if use.task is None:
        return True
    pushes = file.shared(TaskCode).of(use.task).pushes
    if pushes.is_open or _pushes_in_template(file, use.task):
        return True
    if key is None:
        return bool(pushes.keys)
    return key in pushes.keys or file.is_placeholder(pushes.keys)


def _pulls_unknown_task(file: ParsedFile, use: _PullUse, source: str, code: _SharedCode) -> Finding | None:
    # Code that several Dags share may pull from a task that only some of them have.
    if source in code.task_ids and (use.pull.site.doubt.conditional or _may_expect_none(use)):
        return None
    finding = _pull_finding(
        use,
        f"pulls from {source!r}, which is no task of this Dag, and so gets None",
        wording.suggestion(source, use.graph.tasks) + "A task's id includes those of its groups.",
        warning=_is_behind_condition(file, source),
    )
    finding = sent_places.with_line_of_constant(file, finding, source)
    return replace(finding, rests_on=Basis(structure=True, complete_parse=True))


def _pulls_unpushed_key(file: ParsedFile, use: _PullUse, source: str) -> Finding | None:
    key = use.pull.key
    if key is None:
        return None
    task = use.graph.dag.task_dict[source]
    code = file.shared(TaskCode)
    keys = _keys_pushed_by(file, task, code.of(task))
    # The second walk can only add keys.
    if keys is not None and key not in keys:
        keys = _keys_pushed_by(file, task, code.on_every_side(task))
    # A key that a placeholder spelt may be the very one, and the order of the tasks is then still to be judged.
    if keys is None or key in keys or file.is_placeholder(keys):
        return None
    pushed = ", ".join(map(repr, keys)) or "nothing"
    fix = wording.suggestion(key, keys) + f"It pushes {pushed}."
    if RETURN_KEY in keys:
        fix += " To push each key of a returned dict, set multiple_outputs=True."
    return _pull_finding(use, f"pulls {key!r} from {source!r}, which never pushes it", fix)


def _pulls_too_early(use: _PullUse, source: str, code: _SharedCode) -> Finding | None:
    if use.task is None or use.moment is Moment.IN_CALLBACK or use.pull.is_of_other_runs:
        return None
    task_id = use.task.task_id
    # Code that several tasks run, or that gathers what there is, may expect some None.
    may_be_meant = code.has_several_users or use.pull.site.doubt.conditional
    if source == task_id:
        if use.moment is not Moment.BEFORE and use.pull.key != RETURN_KEY:
            return None
        problem = "pulls from itself before it has pushed, and so gets None"
        return _pull_finding(use, problem, "Name another task.", warning=may_be_meant)
    if use.graph.is_before(source, task_id):
        return None
    fix = f"Make {source!r} upstream of it."
    if use.graph.is_before(task_id, source):
        problem = f"pulls from {source!r}, which runs after it, and so gets None"
        return _pull_finding(use, problem, fix, warning=may_be_meant)
    return _pull_finding(use, f"pulls from {source!r}, which may not have run yet", fix, warning=True)


def _may_expect_none(use: _PullUse) -> bool:
    """Whether the code shows that it is ready for the pull to find nothing."""
    pull = use.pull
    if pull.has_default or pull.site.doubt.caught or pull.is_of_other_runs:
        return True
    # A callback in a helper serves many Dags.
    return use.moment is Moment.IN_CALLBACK and use.place.via is not None


def _pull_finding(use: _PullUse, problem: str, fix: str, *, warning: bool = False) -> Finding:
    dag = use.graph.dag
    return Finding(
        use.place,
        f"{wording.subject_of(dag, use.task)} {problem}",
        fix,
        warning=warning or _may_expect_none(use),
        cause=f"{use.place.via or use.place} {problem}",
        subject=wording.names_of(dag, use.task, use.pull.source or use.pull.key or ""),
        rests_on=Basis(structure=True),
    )


def _keys_pushed_by(file: ParsedFile, task: Operator, walked: Body) -> list[str] | None:
    """Every key that the task can push, as that walk of its code and its callbacks show. None if they may be any."""
    cls = operators.class_of(task)
    # These push only what their function or their templates push, and what they return.
    plain = ("PythonOperator", names.spelling("PythonTask"), "BashOperator", "EmptyOperator")
    if cls.__name__ not in plain or not cls.__module__.startswith("airflow."):
        return None
    body = file.shared(TaskCode).of(task)
    pushes = Pushes()
    for part in (body.pushes, body.late_pushes, walked.pushes):
        pushes.add(part)
    if pushes.is_open or _pushes_in_template(file, task):
        return None
    results = [choice for choice in walked.returns if choice is not None]
    if not results or cls.__name__ == "EmptyOperator" or operators.values_of(task, "do_xcom_push") == [False]:
        return sorted(pushes.keys)
    if not _has_multiple_outputs(task):
        return [*sorted(pushes.keys), RETURN_KEY]
    keys = pushes.keys | {RETURN_KEY}
    for result in results:
        if type(result) is not KnownDict or result.is_open:
            return None
        keys.update(map(str, result.items))
    return sorted(keys)


def _pushes_in_template(file: ParsedFile, task: Operator) -> bool:
    templates = file.shared(TaskTemplates).of(task.dag, task)
    return any("xcom_push" in template.text for _, template in templates)


def _has_multiple_outputs(task: Operator) -> bool:
    return bool(getattr(task, "multiple_outputs", False)) or any(
        operators.values_of(task, "multiple_outputs")
    )


# Branches.


def _check_branch(file: ParsedFile, branch: _Branch, code: _SharedCode) -> Iterator[Finding]:
    graph = branch.graph
    task = branch.task
    returns = _arms_in_arguments(task) or file.shared(TaskCode).of(task).returns
    targets = {str(choice) for choice in flattened(returns) if is_text(choice) and choice}
    has_wrong_target = False
    for target in sorted(targets):
        if target in graph.tasks:
            if not graph.is_before(task.task_id, target):
                has_wrong_target = True
                yield _branches_out_of_reach(branch, target)
        elif target not in code.task_ids and target not in graph.dag.task_group_dict:
            has_wrong_target = True
            yield _branches_to_unknown_task(file, branch, target)
    # Each instance of a mapped branch may choose another way.
    if operators.expand_inputs(task):
        return
    skipped_by_outcome = []
    for followed in _outcomes(file, branch):
        skipped_by_outcome.append(_skipped_tasks(graph, task.task_id, followed))
    if not skipped_by_outcome:
        return
    always_skipped = set.intersection(*skipped_by_outcome)
    sometimes_skipped = set.union(*skipped_by_outcome) - always_skipped
    yield from _joins_that_never_run(branch, always_skipped, sometimes_skipped)
    # A misspelt name is likely meant for the child that is left out, and is reported already.
    if not has_wrong_target:
        yield from _children_never_chosen(branch, always_skipped)


def _arms_in_arguments(task: Operator) -> Value | None:
    """What a branching operator follows, if its arguments say so and not a function."""
    arms = []
    for name in _ARM_ARGUMENTS:
        for value in operators.values_of(task, name):
            arms.append(rendered(value, task))
    if not arms:
        return None
    return either(arms)


def _branches_out_of_reach(branch: _Branch, target: str) -> Finding:
    dag = branch.graph.dag
    return Finding(
        branch.place,
        f"{wording.subject_of(dag, branch.task)} may branch to {target!r}, which is not downstream of it",
        "It then skips all the tasks that are.",
        warning=True,
        subject=wording.names_of(dag, branch.task, target),
    )


def _branches_to_unknown_task(file: ParsedFile, branch: _Branch, target: str) -> Finding:
    graph = branch.graph
    known = [*graph.tasks, *graph.dag.task_group_dict]
    children = ", ".join(graph.tasks[branch.task.task_id].downstream) or "no task"
    return Finding(
        branch.place,
        f"{wording.subject_of(graph.dag, branch.task)} may branch to {target!r}, which is no task of this Dag",
        wording.suggestion(target, known) + f"It leads to {children}.",
        warning=_is_behind_condition(file, target),
        subject=wording.names_of(graph.dag, branch.task, target),
        rests_on=Basis(about=target, structure=True, complete_parse=True),
    )


def _children_never_chosen(branch: _Branch, always_skipped: set[str]) -> Iterator[Finding]:
    dag = branch.graph.dag
    branch_id = branch.task.task_id
    for task_id in sorted(always_skipped.intersection(branch.task.downstream_task_ids)):
        if not dag.task_dict[task_id].is_teardown:
            yield Finding(
                branch.graph.tasks[task_id].location,
                f"{wording.subject(dag.dag_id, task_id)} is skipped in every run, "
                f"because the branch {branch_id!r} never chooses it",
                "Have the branch return its id too, or put it after a task that the branch does choose.",
                warning=True,
                subject=(dag.dag_id, task_id, branch_id, "never chosen"),
            )


def _joins_that_never_run(
    branch: _Branch, always_skipped: set[str], sometimes_skipped: set[str]
) -> Iterator[Finding]:
    """Finds the tasks that wait for several arms of a branch, of which one is skipped whichever way it goes."""
    graph = branch.graph
    branch_id = branch.task.task_id
    for task_id in sorted(always_skipped):
        task = graph.tasks[task_id]
        arms = sorted(sometimes_skipped.intersection(task.upstream))
        if len(arms) > 1:
            yield Finding(
                task.location,
                f"{wording.subject(graph.dag.dag_id, task_id)} is skipped in every run, "
                f"because {branch_id!r} never lets all of {', '.join(map(repr, arms))} run",
                'Give it trigger_rule="none_failed_min_one_success".',
                warning=_is_only_a_marker(graph.dag.task_dict[task_id]),
                subject=(graph.dag.dag_id, task_id, branch_id),
                rests_on=Basis(structure=True),
            )


def _is_only_a_marker(task: Operator) -> bool:
    """Whether no work is lost when the task is skipped, since it does none and starts none."""
    has_effect = task.downstream_task_ids or task.outlets or any(operators.callbacks(task))
    return operators.does_nothing(task) and not has_effect


def _outcomes(file: ParsedFile, branch: _Branch) -> list[list[str]]:
    """The tasks that a branch may follow, for each way in which it can succeed. Empty unless all ways are known."""
    graph = branch.graph
    groups = graph.dag.task_group_dict
    candidates = [*graph.tasks[branch.task.task_id].downstream, *groups]
    returned: list[Value] = []
    for choice in _returns_on_every_side(file, branch.task):
        returned += _as_lists_of_names(choice, candidates)
    if len(returned) >= _MOST_OUTCOMES or not all(map(is_text, chain.from_iterable(returned))):
        return []
    outcomes = []
    for ids in returned:
        followed = []
        for name in map(str, ids):
            if name in groups:
                followed += [root.task_id for root in groups[name].roots]
            else:
                followed.append(name)
        # An unknown name fails the branch, so nothing is skipped.
        if all(task_id in graph.tasks for task_id in followed):
            outcomes.append(followed)
    return outcomes


def _returns_on_every_side(file: ParsedFile, task: Operator) -> Iterator[object]:
    """All that a branch may return, whatever production's settings decide."""
    functions = operators.values_of(task, "python_callable")
    annotations = [getattr(function, "__annotations__", {}).get("return") for function in functions]
    returns_one_name = str in annotations or "str" in annotations
    for choice in _arms_in_arguments(task) or file.shared(TaskCode).on_every_side(task).returns:
        if choice is Vague.ANYTHING and returns_one_name:
            yield Vague.TEXT
        else:
            yield choice


def _as_lists_of_names(choice: object, candidates: list[str]) -> list[Value]:
    """The lists of names that one result of a branch may be. Where a name is not known, a list holds no text."""
    if choice is None:
        return [()]
    if choice is Vague.TEXT:
        # It is one name, and any will do.
        return [(name,) for name in candidates]
    if type(choice) is KnownList and choice.is_exact:
        return list(islice(product(*choice.items), _MOST_OUTCOMES))
    if is_collection(choice):
        return [members((choice,))]
    return [(choice,)]


def _skipped_tasks(graph: _Graph, branch_id: str, followed: list[str]) -> set[str]:
    """The tasks that are sure not to run when the branch follows these."""
    skipped = set()
    for child in graph.tasks[branch_id].downstream:
        # Airflow spares a child that is also downstream of one that is followed.
        if not any(task_id == child or graph.is_before(task_id, child) for task_id in followed):
            skipped.add(child)
    waiting = list(skipped)
    while waiting:
        for child in graph.tasks[waiting.pop()].downstream:
            if child not in skipped and _is_skipped_after(graph.tasks[child], skipped):
                skipped.add(child)
                waiting.append(child)
    return skipped


def _is_skipped_after(task: CorpusTask, skipped: set[str]) -> bool:
    """Whether a task, of which at least one parent is among the skipped, is skipped too."""
    if task.trigger_rule in _SKIPPED_BY_ALL:
        return skipped.issuperset(task.upstream)
    return task.trigger_rule in _SKIPPED_BY_ANY
