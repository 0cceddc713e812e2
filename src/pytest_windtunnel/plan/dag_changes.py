"""All that differs between two versions of one Dag: by `dag_diff`, and in the code and the files of its tasks."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_windtunnel.analysis.render_limits import FAULTS
from pytest_windtunnel.checks.shared import dag_diff, dag_graph, text_diff
from pytest_windtunnel.checks.shared.dag_diff import Change, DagDiff, Difference, Lines
from pytest_windtunnel.parsing.masking import Masker
from pytest_windtunnel.parsing.records import RenderedField
from pytest_windtunnel.plan.code_layout import laid_out, without_spacing
from pytest_windtunnel.plan.named_files import NamedFiles
from pytest_windtunnel.plan.notes import CodePart, TaskBehaviour
from pytest_windtunnel.plan.outline import Phrases
from pytest_windtunnel.plan.sent_text import essence, essence_of_template
from pytest_windtunnel.plan.sides import DagPair, DescribedDag


class OwnedDifference(NamedTuple):
    """A difference, and whose it is."""

    # Empty for the Dag's own.
    task_id: str
    difference: Difference


@dataclass
class DagChanges:
    """What the change does to one Dag that both sides have."""

    pair: DagPair
    diff: DagDiff
    differences: list[OwnedDifference]
    # The new id, by the old. These tasks are among the added and the removed too.
    renamed_tasks: dict[str, str]
    graph: str

    @property
    def is_empty(self) -> bool:
        shape = (
            self.diff.added_tasks,
            self.diff.removed_tasks,
            self.diff.added_edges,
            self.diff.removed_edges,
        )
        return not self.differences and not any(shape)


class DagComparer:
    """Texts are masked before they are compared, since a diff may cut a secret in two."""

    def __init__(self, masker: Masker, phrases: Phrases, files: NamedFiles) -> None:
        self._masker = masker
        self._phrases = phrases
        self._files = files

    def compare(self, pair: DagPair) -> DagChanges:
        before = self._form_of(pair.before, {})
        after = self._form_of(pair.after, pair.before.tasks)
        diff = dag_diff.diff(before, after)
        differences = [*_broken_templates(pair), *_told(diff.changes)]
        old_code = pair.before.code_of(pair.before.behaviour)
        new_code = pair.after.code_of(pair.after.behaviour)
        differences += [OwnedDifference("", found) for found in self._in_code(old_code, new_code)]
        renamed = _renamed_tasks(pair, diff)
        for old_id, new_id in renamed.items():
            old_task = {**_task_in(before, old_id), "task_id": new_id}
            new_task = _task_in(after, new_id)
            differences += _told(dag_diff.diff({"tasks": [old_task]}, {"tasks": [new_task]}).changes)
        same = {task_id: task_id for task_id in pair.before.tasks if task_id in pair.after.tasks}
        for old_id, new_id in (same | renamed).items():
            found = self._in_templates_code_and_files(
                pair, pair.before.tasks[old_id], pair.after.tasks[new_id]
            )
            differences += [OwnedDifference(new_id, difference) for difference in found]
        graph = dag_graph.flowchart(before, after, [owned.task_id for owned in differences if owned.task_id])
        return DagChanges(pair, diff, differences, renamed, graph)

    def sent_by(self, task: TaskBehaviour) -> Iterator[Difference]:
        """The queries, the commands and the pod of a new task."""
        for field in task.rendered:
            if field.kind != "other" and field.text:
                yield Difference(field.name, text_diff.changed_lines("", self._text_of(field)))

    def _form_of(self, dag: DescribedDag, old_tasks: dict[str, TaskBehaviour]) -> dict[str, Any]:
        """The Dag as `dag_diff` reads it. A text with only new comments or layout is taken from `old_tasks`."""
        tasks = []
        for task in dag.behaviour.tasks:
            old_fields = {}
            if task.task_id in old_tasks:
                old_fields = _fields_of(old_tasks[task.task_id])
            form = self._masker.data(task.arguments)
            form["downstream_task_ids"] = task.arguments["downstream_task_ids"]
            for name, field in _fields_of(task).items():
                if name in old_fields and _do_the_same(old_fields[name], field):
                    field = old_fields[name]
                form[name] = self._text_of(field)
            tasks.append({**form, "task_id": task.task_id})
        return {**self._masker.data(dag.behaviour.arguments), "tasks": tasks}

    def _text_of(self, field: RenderedField) -> str:
        text = self._masker.text(field.text)
        if field.kind == "other" and ": " not in text:
            return text
        if field.kind == "sql":
            text = inspect.cleandoc(text).rstrip()
        return Lines(text)

    def _in_templates_code_and_files(
        self, pair: DagPair, old: TaskBehaviour, new: TaskBehaviour
    ) -> Iterator[Difference]:
        yield from self._as_written(old, new)
        new_code = pair.after.code_of(new)
        yield from self._in_code(pair.before.code_of(old), new_code)
        yield from self._files.named_by(new, new_code, pair.after.behaviour.location.path)

    def _as_written(self, old: TaskBehaviour, new: TaskBehaviour) -> Iterator[Difference]:
        """The changes of templates that this run's rendering does not show, as in a branch for the first of a month."""
        old_fields = _fields_of(old)
        new_fields = _fields_of(new)
        shown = set()
        for name in old_fields.keys() | new_fields.keys():
            if not _do_the_same(old_fields.get(name), new_fields.get(name)):
                shown.add(_argument_of(name))
        kinds = {
            _argument_of(name): field.kind for name, field in new_fields.items() if field.kind != "other"
        }
        if shown:
            shown.add("included templates")
        for argument in sorted((old.written.keys() & new.written.keys()) - shown):
            is_in_pod = "pod" in shown and argument not in map(_argument_of, new_fields)
            kind = kinds.get(argument, "other")
            if argument == "included templates":
                kind = next(iter(kinds.values()), "other")
            before = _only(old.written[argument])
            after = _only(new.written[argument])
            if is_in_pod or before == after:
                continue
            if essence_of_template(before, kind) == essence_of_template(after, kind):
                continue
            forms = [{"tasks": [], argument: self._masker.data(value)} for value in (before, after)]
            for change in dag_diff.diff(*forms).changes:
                yield change.difference._replace(words=f"{change.difference.words} (as written)")

    def _in_code(self, old: list[CodePart], new: list[CodePart]) -> Iterator[Difference]:
        went = _parts_not_in(old, new)
        came = _parts_not_in(new, old)
        changed = []
        for part in list(came):
            match = _same_name_in(went, part)
            if match:
                went.remove(match)
                came.remove(part)
                changed.append(self._changed_part(match, part))
        # The diff of a changed part shows the names that came or went with it.
        if changed:
            yield from changed
            return
        old_digests = {part.digest for part in went}
        new_digests = {part.digest for part in came}
        now = [part.name for part in came if part.digest not in old_digests]
        no_longer = [part.name for part in went if part.digest not in new_digests]
        if now:
            yield Difference(f"its code now reaches {self._phrases.names(now)}")
        if no_longer:
            yield Difference(f"its code no longer reaches {self._phrases.names(no_longer)}")

    def _changed_part(self, old: CodePart, new: CodePart) -> Difference:
        before = laid_out(self._masker.text(old.text))
        after = laid_out(self._masker.text(new.text))
        words = f"{new.name} changed ({self._phrases.place(new.location)})"
        if old.text != new.text and without_spacing(old.text) == without_spacing(new.text):
            words += ", only in the spacing within a string"
        return Difference(words, text_diff.changed_lines(before, after))


def _broken_templates(pair: DagPair) -> Iterator[OwnedDifference]:
    """The fields that the change keeps from rendering. Their diff alone would look like an ordinary edit."""
    for task_id, old in pair.before.tasks.items():
        if task_id not in pair.after.tasks:
            continue
        broken_before = {field.name for field in old.rendered if field.not_rendered in FAULTS}
        for field in pair.after.tasks[task_id].rendered:
            if field.not_rendered in FAULTS and field.name not in broken_before:
                words = f"{field.name} can no longer be rendered: {field.not_rendered}"
                yield OwnedDifference(task_id, Difference(words))


def _told(changes: list[Change]) -> Iterator[OwnedDifference]:
    """A new operator or class comes first, and explains the arguments that went with the old one."""
    replaced = {(change.task_id, change.path[:-1]) for change in changes if _is_of_class(change)}
    for change in sorted(changes, key=lambda change: (change.task_id, not _is_of_class(change))):
        holders = {(change.task_id, change.path[:depth]) for depth in range(len(change.path))}
        went_with_class = change.after is None and not replaced.isdisjoint(holders)
        if not change.is_of_edges and not went_with_class:
            yield OwnedDifference(change.task_id, change.difference)


def _is_of_class(change: Change) -> bool:
    return change.path in (("operator",), ("timetable", "class"))


def _fields_of(task: TaskBehaviour) -> dict[str, RenderedField]:
    return {field.name: field for field in task.rendered}


def _do_the_same(old: RenderedField | None, new: RenderedField | None) -> bool:
    if old is None or new is None:
        return False
    return old.text == new.text or essence(old.text, old.kind) == essence(new.text, new.kind)


def _argument_of(field_name: str) -> str:
    """The `sql` of `sql[1]`."""
    return re.split(r"[.\[]", field_name)[0]


def _only(values: list[object]) -> object:
    """A field's value. A mapped task may have several."""
    if len(values) == 1:
        return values[0] or None
    return values or None


def _task_in(form: dict[str, Any], task_id: str) -> dict[str, Any]:
    return next(task for task in form["tasks"] if task["task_id"] == task_id)


def _parts_not_in(parts: list[CodePart], others: list[CodePart]) -> list[CodePart]:
    """One for each name and content, in the order of the names."""
    known = {(part.name, part.digest) for part in others}
    found = {(part.name, part.digest): part for part in parts if (part.name, part.digest) not in known}
    return [found[key] for key in sorted(found)]


def _same_name_in(parts: list[CodePart], part: CodePart) -> CodePart | None:
    """The one of the same name, and if there are several the one in a file of the same name."""
    namesakes = [other for other in parts if other.name == part.name]
    file_name = part.location.path.rpartition("/")[2]
    return min(namesakes, key=lambda other: not other.location.path.endswith(f"/{file_name}"), default=None)


def _renamed_tasks(pair: DagPair, diff: DagDiff) -> dict[str, str]:
    """A task that went and one that came are taken for one if each is the other's only match."""
    renamed: dict[str, str] = {}
    for signature in (_last_name_of, _work_of):
        went = _by_signature(pair.before, set(diff.removed_tasks) - renamed.keys(), signature)
        came = _by_signature(pair.after, set(diff.added_tasks) - set(renamed.values()), signature)
        for key, old_ids in went.items():
            if len(old_ids) == 1 and len(came.get(key, ())) == 1:
                renamed[old_ids[0]] = came[key][0]
    return renamed


def _by_signature(
    dag: DescribedDag, task_ids: set[str], signature: Callable[[DescribedDag, TaskBehaviour], object]
) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for task_id in sorted(task_ids):
        task = dag.tasks[task_id]
        groups.setdefault(repr((task.arguments["operator"], signature(dag, task))), []).append(task_id)
    return groups


def _last_name_of(dag: DescribedDag, task: TaskBehaviour) -> object:
    """A task keeps this when it moves into a group."""
    return task.task_id.rpartition(".")[2]


def _work_of(dag: DescribedDag, task: TaskBehaviour) -> object:
    return task.written, sorted(part.digest for part in dag.code_of(task))
