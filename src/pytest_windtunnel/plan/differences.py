"""The plan's sections on what changed: one for what several Dags share, and one for each Dag."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

from pytest_windtunnel.checks.shared.dag_diff import Difference
from pytest_windtunnel.checks.shared.wording import count
from pytest_windtunnel.plan.dag_changes import DagChanges, DagComparer
from pytest_windtunnel.plan.outline import Phrases, PlanItem, PlanSection
from pytest_windtunnel.plan.sides import DescribedDag

# From so many tasks on, they are counted, and the same edit in different texts is shown for the first only.
_MANY_TASKS = 4
_TOKEN = re.compile(r"\w+|\S")
# Comparing more words than this one by one is slow, and nobody makes such an edit twice.
_MOST_TOKENS = 400


@dataclass
class _Group:
    """One difference, and all who have it."""

    difference: Difference
    # The ids of the tasks, by the id of their Dag. The Dag's own difference has an empty id.
    owners: dict[str, list[str]] = field(default_factory=dict)
    # Whose diff is shown, if the others' differ in the words around the edit.
    shown_for: str = ""

    @property
    def size(self) -> int:
        return sum(map(len, self.owners.values()))

    def add(self, dag_id: str, task_ids: Sequence[str]) -> None:
        self.owners[dag_id] = sorted({*self.owners.get(dag_id, ()), *task_ids})


def changed_sections(
    changes: Sequence[DagChanges], comparer: DagComparer, phrases: Phrases
) -> list[PlanSection]:
    groups = _groups_in(changes)
    if not phrases.is_verbose:
        groups = _with_same_edits_joined(groups)
    shared = [group for group in groups if len(group.owners) > 1]
    sections = []
    if shared:
        items = tuple(_shared_item(group, phrases) for group in shared)
        sections.append(PlanSection("Changed in several Dags", items))
    for dag in changes:
        after = dag.pair.after
        own = [group for group in groups if list(group.owners) == [after.dag_id]]
        items = (*_shape_items(dag, comparer), *(_own_item(group, after.dag_id, phrases) for group in own))
        if items:
            sections.append(PlanSection(_title_of(dag, phrases), items, dag.graph))
    return sections


def added_section(dag: DescribedDag, comparer: DagComparer, phrases: Phrases) -> PlanSection:
    behaviour = dag.behaviour
    items = [
        PlanItem(f"schedule: {behaviour.schedule}", tuple(f"runs {run}" for run in behaviour.next_runs[:1]))
    ]
    upstream: dict[str, list[str]] = {task_id: [] for task_id in dag.tasks}
    for task_id, task in dag.tasks.items():
        for downstream in task.arguments["downstream_task_ids"]:
            upstream[downstream].append(task_id)
    for task_id in TopologicalSorter(upstream).static_order():
        item = _added_task(dag, task_id, comparer)
        if upstream[task_id]:
            item = replace(item, sentence=f"{item.sentence}, after {phrases.names(upstream[task_id])}")
        items.append(item)
    return PlanSection(f"Dag {dag.dag_id!r} added ({phrases.place(behaviour.location)})", tuple(items))


def _title_of(dag: DagChanges, phrases: Phrases) -> str:
    before, after = dag.pair
    place = phrases.place(after.behaviour.location)
    if before.dag_id != after.dag_id:
        return f"Dag {after.dag_id!r} added in place of {before.dag_id!r} ({place})"
    return f"Dag {after.dag_id!r} changed ({place})"


def _groups_in(changes: Sequence[DagChanges]) -> list[_Group]:
    """The Dags' own differences come first. Two are the same if their changed lines are, whatever stands around."""
    groups: dict[object, _Group] = {}
    for dag in changes:
        for task_id, difference in dag.differences:
            key = (bool(task_id), difference.words, _signed(difference, "-"), _signed(difference, "+"))
            groups.setdefault(key, _Group(difference)).add(dag.pair.after.dag_id, [task_id])
    return sorted(groups.values(), key=lambda group: not _is_of_dags(group))


def _is_of_dags(group: _Group) -> bool:
    return [""] in group.owners.values()


def _signed(difference: Difference, sign: str) -> str:
    return "\n".join(line[2:].strip() for line in difference.lines if line.startswith(sign))


def _with_same_edits_joined(groups: list[_Group]) -> list[_Group]:
    """As where one helper makes `DELETE FROM a` and `DELETE FROM b`, and both become `TRUNCATE`."""
    by_edit: dict[object, list[_Group]] = {}
    for group in groups:
        edit = _edit_in(group.difference) or id(group)
        by_edit.setdefault((_is_of_dags(group), group.difference.words, edit), []).append(group)
    joined = []
    for first, *others in by_edit.values():
        if not others or sum(group.size for group in (first, *others)) < _MANY_TASKS:
            joined += [first, *others]
            continue
        dag_id, task_ids = next(iter(first.owners.items()))
        whole = _Group(first.difference, shown_for=task_ids[0] or dag_id)
        for group in (first, *others):
            for dag_id, task_ids in group.owners.items():
                whole.add(dag_id, task_ids)
        joined.append(whole)
    return joined


def _edit_in(difference: Difference) -> tuple[object, ...]:
    """The words that went and those that came in their place."""
    old = _TOKEN.findall(_signed(difference, "-"))
    new = _TOKEN.findall(_signed(difference, "+"))
    if len(old) + len(new) > _MOST_TOKENS:
        return ()
    edits = []
    for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            edits.append((tuple(old[old_start:old_end]), tuple(new[new_start:new_end])))
    return tuple(edits)


def _shared_item(group: _Group, phrases: Phrases) -> PlanItem:
    dags = count(len(group.owners), "Dag")
    if _is_of_dags(group):
        notes = [phrases.names(sorted(group.owners))]
        subject = dags
    else:
        dags_by_tasks: dict[str, list[str]] = {}
        for dag_id in sorted(group.owners):
            dags_by_tasks.setdefault(phrases.tasks(group.owners[dag_id]), []).append(dag_id)
        notes = [f"{tasks} of {phrases.dags(dag_ids)}" for tasks, dag_ids in dags_by_tasks.items()]
        subject = f"{count(group.size, 'task')} of {dags}"
    return PlanItem(f"{subject}: {_words_of(group)}", tuple(notes), group.difference.lines)


def _own_item(group: _Group, dag_id: str, phrases: Phrases) -> PlanItem:
    task_ids = group.owners[dag_id]
    notes = []
    if _is_of_dags(group):
        subject = "Dag"
    elif len(task_ids) < _MANY_TASKS:
        subject = phrases.tasks(task_ids)
    else:
        subject = count(len(task_ids), "task")
        notes.append(phrases.names(task_ids))
    return PlanItem(f"{subject}: {_words_of(group)}", tuple(notes), group.difference.lines)


def _words_of(group: _Group) -> str:
    if group.shown_for:
        return (
            f"{group.difference.words}, each by the same edit (shown for {group.shown_for!r}; -v shows each)"
        )
    return group.difference.words


def _shape_items(dag: DagChanges, comparer: DagComparer) -> Iterator[PlanItem]:
    """The tasks and dependencies that came or went."""
    renamed = dag.renamed_tasks
    for old_id, new_id in sorted(renamed.items()):
        yield PlanItem(f"task {old_id!r} removed, and task {new_id!r} added in its place")
    for task_id in dag.diff.removed_tasks:
        if task_id not in renamed:
            yield PlanItem(f"task {task_id!r} removed")
    for line in dag.diff.renaming(renamed).edges_in_words():
        yield PlanItem(line)
    for task_id in dag.diff.added_tasks:
        if task_id not in renamed.values():
            yield _added_task(dag.pair.after, task_id, comparer)


def _added_task(dag: DescribedDag, task_id: str, comparer: DagComparer) -> PlanItem:
    task = dag.tasks[task_id]
    lines = []
    for sent in comparer.sent_by(task):
        lines += [f"  {sent.words}:", *sent.lines]
    return PlanItem(f"task {task_id!r} added ({task.arguments['operator']})", diff=tuple(lines))
