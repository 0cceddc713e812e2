"""Pulls and branches name tasks that are there, and that can do what is expected of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from pytest_windtunnel.checks import wording
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.corpus.records import CorpusTask, DagCorpus, FileRecord, Observation
from pytest_windtunnel.settings import Settings

_Tasks = Mapping[str, CorpusTask]
_SKIPPED_BY_ANY = ("all_success", "none_skipped")
_SKIPPED_BY_ALL = ("one_success", "none_failed_min_one_success")


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for record in corpus.survey.files:
        references = [each for each in record.observations if each.topic == "references"]
        dags = {dag.dag_id: {task.task_id: task for task in dag.tasks} for dag in record.dags if references}
        for each in references:
            tasks = dags[str(each.dag_id)]
            # Shared code may choose by what it is told, and then each name need only fit one of its Dags.
            sharers = {str(other.dag_id) for other in references if _code(other) == _code(each)}
            elsewhere = {name for dag_id in sharers for name in dags[dag_id]}
            if each.kind == "branch":
                yield from _branch(each, tasks, elsewhere, record)
                yield from _joins(each, tasks)
            elif each.data["dag"] in (None, each.dag_id):
                yield from _pull(each, tasks, elsewhere, record)


def _code(reference: Observation) -> object:
    return reference.location.via or reference.location


def _pull(pull: Observation, tasks: _Tasks, elsewhere: set[str], record: FileRecord) -> Iterator[Finding]:
    data, who = pull.data, wording.subject(pull)
    source, key, keys, moment = data["source"], data["key"], data["keys"], data["moment"]
    may_be_meant = (
        data["optional"] or data["other_runs"] or (moment == "callback" and bool(pull.location.via))
    )

    def finding(problem: str, fix: str, *, warning: bool = may_be_meant) -> Finding:
        return Finding(pull.location, f"{who} {problem}", fix, warning, cause=f"{_code(pull)} {problem}")

    is_pushed = keys is None or key is None or key in keys
    if source is None:
        is_own = moment != "before" and is_pushed and key != "return_value"
        if AIRFLOW >= (3, 0) and not (is_own or data["other_runs"] or moment == "callback"):
            problem = f"pulls {'an XCom' if key is None else repr(key)} without task_ids, and so gets None"
            yield finding(
                problem, "Airflow 3 then looks only at the task itself. Name the task that pushes it."
            )
    elif source not in tasks:
        if not (source in elsewhere and (data["conditional"] or may_be_meant)):
            fix = wording.suggestion(source, tasks) + "A task's id includes those of its groups."
            yield finding(
                f"pulls from {source!r}, which is no task of this Dag, and so gets None",
                fix,
                warning=may_be_meant or wording.depends_on_lookups(record),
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
        if source == pull.task_id:
            if moment == "before" or key == "return_value":
                yield finding(
                    "pulls from itself before it has pushed, and so gets None", "Name another task."
                )
        elif source in _relatives(tasks, [pull.task_id], "downstream"):
            yield finding(f"pulls from {source!r}, which runs after it, and so gets None", fix)
        elif source not in _relatives(tasks, [pull.task_id], "upstream"):
            yield finding(f"pulls from {source!r}, which may not have run yet", fix, warning=True)


def _branch(branch: Observation, tasks: _Tasks, elsewhere: set[str], record: FileRecord) -> Iterator[Finding]:
    who, groups = wording.subject(branch), branch.data["groups"]
    children = tasks[str(branch.task_id)].downstream
    for name in branch.data["named"]:
        if name not in tasks and name not in groups:
            if name not in elsewhere:
                yield Finding(
                    branch.location,
                    f"{who} may branch to {name!r}, which is no task of this Dag",
                    wording.suggestion(name, [*tasks, *groups])
                    + f"It leads to {', '.join(children) or 'no task'}.",
                    warning=wording.depends_on_lookups(record),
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
