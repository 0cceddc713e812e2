"""Pulls and branches name tasks that are there, and that can do what is expected of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from pytest_windtunnel.checks import wording
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.corpus.records import CorpusTask, DagCorpus, FileRecord, Observation
from pytest_windtunnel.corpus.sealing import unsealed
from pytest_windtunnel.settings import Settings

_Tasks = Mapping[str, CorpusTask]
_SKIPPED_BY_ANY = ("all_success", "none_skipped")
_SKIPPED_BY_ALL = ("one_success", "none_failed_min_one_success")


@dataclass(frozen=True)
class _Around:
    """What the rest of the file says about one reference."""

    # The tasks of every Dag that runs the same code. Such code may choose by what it is told.
    elsewhere: set[str]
    is_shared: bool
    # Whether production may have a task of that name, although this parse made none.
    may_exist: Callable[[str], bool]


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for record in corpus.survey.files:
        if noted := list(unsealed(each for each in record.observations if each.topic == "references")):
            yield from _in_file(record, noted)


def _in_file(record: FileRecord, noted: list[Observation]) -> Iterator[Finding]:
    dags = {dag.dag_id: {task.task_id: task for task in dag.tasks} for dag in record.dags}
    optional = {name for each in noted if each.kind == "optional" for name in each.data["names"]}

    def may_exist(name: str) -> bool:
        return name.rpartition(".")[2] in optional or wording.depends_on_lookups(record)

    by_code = defaultdict(list)
    for each in noted:
        if each.kind != "optional":
            by_code[_code(each)].append(each)
    for references in by_code.values():
        users = {(str(each.dag_id), each.task_id) for each in references}
        elsewhere = {name for dag_id in {dag_id for dag_id, _ in users} for name in dags[dag_id]}
        around = _Around(elsewhere, len(users) > 1, may_exist)
        for each in references:
            tasks = dags[str(each.dag_id)]
            if each.kind == "branch":
                yield from _branch(each, tasks, around)
                yield from _joins(each, tasks)
            elif each.data["dag"] in (None, each.dag_id):
                yield from _pull(each, tasks, around)


def _code(reference: Observation) -> object:
    return reference.location.via or reference.location


def _pull(pull: Observation, tasks: _Tasks, around: _Around) -> Iterator[Finding]:
    data, who = pull.data, wording.subject(pull)
    source, key, keys, moment = data["source"], data["key"], data["keys"], data["moment"]
    may_be_meant = bool(
        data["optional"] or data["other_runs"] or (moment == "callback" and bool(pull.location.via))
    )

    def finding(problem: str, fix: str, *, warning: bool = False) -> Finding:
        return Finding(
            pull.location, f"{who} {problem}", fix, warning or may_be_meant, cause=f"{_code(pull)} {problem}"
        )

    is_pushed = keys is None or key is None or key in keys
    if source is None:
        is_own = moment != "before" and is_pushed and keys != [] and key != "return_value"
        if AIRFLOW >= (3, 0) and not (is_own or data["other_runs"] or moment == "callback"):
            problem = f"pulls {'an XCom' if key is None else repr(key)} without task_ids, and so gets None"
            yield finding(
                problem, "Airflow 3 then looks only at the task itself. Name the task that pushes it."
            )
    elif source not in tasks:
        if not (source in around.elsewhere and (data["conditional"] or may_be_meant)):
            fix = wording.suggestion(source, tasks) + "A task's id includes those of its groups."
            yield finding(
                f"pulls from {source!r}, which is no task of this Dag, and so gets None",
                fix,
                warning=around.may_exist(source),
            )
    elif not is_pushed:
        fix = wording.suggestion(key, keys) + f"It pushes {', '.join(map(repr, keys)) or 'nothing'}."
        fix += (
            " To push each key of a returned dict, set multiple_outputs=True."
            if "return_value" in keys
            else ""
        )
        yield finding(f"pulls {key!r} from {source!r}, which never pushes it", fix)
    elif pull.task_id and moment != "callback" and not data["other_runs"]:
        fix = f"Make {source!r} upstream of it."
        # Code that several tasks run, or that gathers what there is, may expect some None.
        may_be_meant |= around.is_shared or bool(data["conditional"])
        if source == pull.task_id:
            if moment == "before" or key == "return_value":
                yield finding(
                    "pulls from itself before it has pushed, and so gets None", "Name another task."
                )
        elif source in _relatives(tasks, [pull.task_id], "downstream"):
            yield finding(f"pulls from {source!r}, which runs after it, and so gets None", fix)
        elif source not in _relatives(tasks, [pull.task_id], "upstream"):
            yield finding(f"pulls from {source!r}, which may not have run yet", fix, warning=True)


def _branch(branch: Observation, tasks: _Tasks, around: _Around) -> Iterator[Finding]:
    who, groups = wording.subject(branch), branch.data["groups"]
    children = tasks[str(branch.task_id)].downstream
    for name in branch.data["named"]:
        if name not in tasks and name not in groups:
            if name not in around.elsewhere:
                yield Finding(
                    branch.location,
                    f"{who} may branch to {name!r}, which is no task of this Dag",
                    wording.suggestion(name, [*tasks, *groups])
                    + f"It leads to {', '.join(children) or 'no task'}.",
                    warning=around.may_exist(name),
                )
        elif name in tasks and name not in _relatives(tasks, [str(branch.task_id)], "downstream"):
            message = f"{who} may branch to {name!r}, which is not downstream of it"
            yield Finding(branch.location, message, "It then skips all the tasks that are.", warning=True)


def _joins(branch: Observation, tasks: _Tasks) -> Iterator[Finding]:
    groups = branch.data["groups"]
    outcomes = [
        [task for name in each for task in groups.get(name, [name])] for each in branch.data["outcomes"] or ()
    ]
    skips = [
        _skipped(tasks, str(branch.task_id), each) for each in outcomes if all(name in tasks for name in each)
    ]
    always = set.intersection(*skips) if skips else set()
    sometimes = set().union(*skips) - always
    for name in sorted(always):
        if len(arms := sorted(sometimes.intersection(tasks[name].upstream))) > 1:
            yield Finding(
                tasks[name].location,
                f"task {name!r} of Dag {branch.dag_id!r} is skipped in every run, "
                f"because {branch.task_id!r} never lets all of {', '.join(map(repr, arms))} run",
                'Give it trigger_rule="none_failed_min_one_success".',
            )


def _skipped(tasks: _Tasks, branch: str, followed: list[str]) -> set[str]:
    """The tasks that are sure not to run when the branch follows these."""
    skipped = set(tasks[branch].downstream) - {*followed, *_relatives(tasks, followed, "downstream")}
    waiting = list(skipped)
    while waiting:
        for task in (tasks[name] for name in tasks[waiting.pop()].downstream if name not in skipped):
            rule = task.trigger_rule
            if rule in _SKIPPED_BY_ANY or (rule in _SKIPPED_BY_ALL and skipped.issuperset(task.upstream)):
                skipped.add(task.task_id)
                waiting.append(task.task_id)
    return skipped


def _relatives(tasks: _Tasks, start: Iterable[str], side: str) -> set[str]:
    found: set[str] = set()
    waiting = list(start)
    while waiting:
        new = set(getattr(tasks[waiting.pop()], side)) - found
        found |= new
        waiting += new
    return found
