"""The changed Python that Dag files load, and whose effect no Dag here shows."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pytest_windtunnel.parsing.records import Location
from pytest_windtunnel.plan.base_tree import BaseTree
from pytest_windtunnel.plan.code_steps import CodeStep, FileSight, FileSteps, Sight, text_without_fields
from pytest_windtunnel.plan.sides import Side


class UnshownChange(NamedTuple):
    """A data file, or the first such line of a function, a class, a branch or a global value."""

    location: Location
    # Of the function, class or value.
    name: str = ""
    # Its line is then the base's.
    is_removed: bool = False


class LoadedCode:
    """The Python files that the Dag files of one side load."""

    def __init__(self, side: Side, reads: Mapping[str, set[str]], module_names: set[str]) -> None:
        """`reads` has the paths that each Dag file reads. Both sides must have the same `module_names`."""
        self._module_names = module_names
        self._side = side
        self._reads = reads
        self._files: dict[str, FileSteps] = {}

    def readers_of(self, path: str) -> set[str]:
        return {name for name, paths in self._reads.items() if path in paths}

    def steps_of(self, path: str) -> list[CodeStep]:
        if not self.readers_of(path):
            return []
        return self._file(path).steps

    def users_of(self, step: CodeStep, path: str) -> list[CodeStep]:
        """The steps that use a name which this one binds, in all files that are loaded with its own."""
        paths = {path}
        if not step.is_in_function:
            for name in self.readers_of(path):
                paths.update(other for other in self._reads[name] if other.endswith(".py"))
        return [user for other in paths for user in self._file(other).steps if user.uses & step.binds]

    def is_documentation(self, step: CodeStep, path: str) -> bool:
        return bool(step.binds & self._file(path).names_in_documentation)

    def bare_form_of(self, step: CodeStep) -> tuple[object, ...]:
        """The step's form without its queries and commands, which are compared as the tasks' fields."""
        return step.owner, step.conditions, text_without_fields(step, self._fields)

    def _file(self, path: str) -> FileSteps:
        if path not in self._files:
            seen = self._sights[os.path.realpath(path)]
            self._files[path] = FileSteps(path, seen, self._module_names)
        return self._files[path]

    @cached_property
    def _sights(self) -> dict[str, FileSight]:
        sights: dict[str, FileSight] = defaultdict(FileSight)
        for file in self._side.behaviours.values():
            for path, lines in file.lines_run.items():
                seen = sights[os.path.realpath(path)]
                seen.is_loaded = True
                seen.run.update(lines)
            for place in file.constructions:
                sights[os.path.realpath(place.path)].building.add(place.line or 0)
            for part in file.parts:
                seen = sights[os.path.realpath(part.location.path)]
                seen.is_loaded = True
                # A value is compared only as it came out here, and a lambda shares its line with other code.
                if not part.name.startswith(("value ", "import ", "function <lambda>")):
                    seen.reached.add(part.location.line or 0)
        return sights

    @cached_property
    def _fields(self) -> str:
        """The templated fields of all tasks as they are written, with one space between words."""
        written = [task.written for dag in self._side.dags.values() for task in dag.behaviour.tasks]
        return " ".join(" ".join(dict.fromkeys(_texts_in(written))).split())


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for member in value:
            yield from _texts_in(member)


def unshown_code(
    paths: Iterable[str], tree: BaseTree, base: LoadedCode, head: LoadedCode, differing: set[str]
) -> Iterator[UnshownChange]:
    """`paths` are the changed Python files. `differing` are the Dag files in whose Dags the plan shows a change."""
    came = {}
    went = {}
    for path in sorted(paths):
        old = base.steps_of(str(tree.path_of(path)))
        new = head.steps_of(path)
        came[path] = _not_among(new, old)
        went[path] = _not_among(old, new)
    all_that_came = [step for steps in came.values() for step in steps]
    all_that_went = [step for steps in went.values() for step in steps]

    for path in came:
        if not head.readers_of(path):
            continue
        is_explained = bool(head.readers_of(path) & differing)
        head_judge = _StepJudge(head, path, _Counterparts(base, went[path]), is_explained)
        base_judge = _StepJudge(base, str(tree.path_of(path)), _Counterparts(head, came[path]), is_explained)
        new = list(filter(head_judge.is_unshown, _not_among(came[path], all_that_went)))
        old = list(filter(base_judge.is_unshown, _not_among(went[path], all_that_came)))
        for step in _first_of_each_part(new):
            yield UnshownChange(Location(path, step.line), _name_of(step))
        # A line that was edited is named once, as it is now.
        edited = set(map(_part_of, new))
        for step in _first_of_each_part(old):
            if _part_of(step) not in edited:
                yield UnshownChange(Location(path, step.line), _name_of(step), is_removed=True)


def _first_of_each_part(steps: list[CodeStep]) -> Iterator[CodeStep]:
    """One step for each function, class, branch or other statement, and none for the branches within that."""
    owners = set()
    lines: set[int] = set()
    for step in steps:
        heads = [branch.line for branch in step.conditions]
        if step.owner and step.owner not in owners:
            owners.add(step.owner)
            yield step
        elif not step.owner and lines.isdisjoint([*heads, step.line]):
            lines.update([*heads[-1:], step.line])
            yield step


def _part_of(step: CodeStep) -> object:
    """What the two sides have in common of the part that the step stands in."""
    return _name_of(step) or step.conditions


def _not_among(steps: list[CodeStep], others: list[CodeStep]) -> list[CodeStep]:
    """The steps that have no match of their own among the others, or that are idle and stand in another order."""
    forms = Counter(other.form for other in others)
    bindings = {(other.binds, other.form) for other in others}
    left = []
    # Of two like expressions, the one that is assigned to a new name is the new one.
    for step in sorted(steps, key=lambda step: (step.binds, step.form) not in bindings):
        forms[step.form] -= 1
        if forms[step.form] < 0:
            left.append(step)
    # The order of the steps that ran shows in the Dags.
    left += [step for step in _out_of_order(steps, others) if step.sight is Sight.IDLE]
    return sorted(left, key=lambda step: step.line)


def _out_of_order(steps: list[CodeStep], others: list[CodeStep]) -> Iterator[CodeStep]:
    """In each function or branch, the first of the steps that both have whose place differs."""
    other_blocks = _by_block(others)
    for block, by_text in _by_block(steps).items():
        other_texts = [text for text in other_blocks.get(block, ()) if text in by_text]
        texts = [text for text in by_text if text in other_texts]
        for text, other_text in zip(texts, other_texts, strict=True):
            if text != other_text:
                yield by_text[text]
                break


def _by_block(steps: list[CodeStep]) -> dict[object, dict[str, CodeStep]]:
    blocks: dict[object, dict[str, CodeStep]] = {}
    for step in steps:
        if step.is_in_function or step.conditions:
            blocks.setdefault((step.owner, step.conditions), {}).setdefault(step.text, step)
    return blocks


def _name_of(step: CodeStep) -> str:
    if step.owner or step.conditions:
        return step.owner
    return min(step.binds, default="")


@dataclass
class _Counterparts:
    """The changed steps of the same file on the other side."""

    code: LoadedCode
    steps: list[CodeStep]

    @cached_property
    def bare_forms(self) -> set[tuple[object, ...]]:
        return set(map(self.code.bare_form_of, self.steps))


class _StepJudge:
    """Judges the changed steps of one file on one side."""

    def __init__(self, code: LoadedCode, path: str, counterparts: _Counterparts, is_explained: bool) -> None:
        """The file `is_explained` if one of its Dags differs."""
        self._code = code
        self._path = path
        self._counterparts = counterparts
        self._is_explained = is_explained

    def is_unshown(self, step: CodeStep) -> bool:
        if step.sight is Sight.COMPARED:
            return False
        if step.sight is Sight.IDLE:
            return True
        # An import that only came or went is told by the code that uses it.
        if step.sight is Sight.IMPORT and not self._replaces_a_value(step):
            return False
        if step.binds:
            users = self._code.users_of(step, self._path)
            if not users:
                return self._may_be_looked_up(step)
            if all(user.sight is Sight.IDLE for user in users):
                return True
        if step.sight is Sight.CHOICE:
            return True
        if step.sight is Sight.IMPORT or self._is_explained:
            return False
        if self._code.bare_form_of(step) in self._counterparts.bare_forms:
            return False
        return not self._ends_in_dags(step, set())

    def _may_be_looked_up(self, step: CodeStep) -> bool:
        """Whether a name that no code uses has a new value, which `getattr` or Airflow itself may read."""
        if step.sight is Sight.IMPORT or self._code.is_documentation(step, self._path):
            return False
        return self._replaces_a_value(step)

    def _replaces_a_value(self, step: CodeStep) -> bool:
        """Whether the other side binds the same name to something else."""
        texts = {other.text for other in self._counterparts.steps if other.binds & step.binds}
        return bool(texts) and step.text not in texts

    def _ends_in_dags(self, step: CodeStep, followed: set[CodeStep]) -> bool:
        """Whether all that the step makes is compared."""
        if step.sight is Sight.COMPARED or step in followed:
            return True
        if step.sight is not Sight.VALUE:
            return False
        followed.add(step)
        return all(self._ends_in_dags(user, followed) for user in self._code.users_of(step, self._path))
