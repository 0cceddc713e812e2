"""The Dags of the two sides, paired: which came, which went, which both have, and which cannot be compared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pytest_windtunnel.parsing import codec, masking
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.plan.notes import (
    BEHAVIOUR,
    CodePart,
    DagBehaviour,
    FileBehaviour,
    FileUsage,
    TaskBehaviour,
)


@dataclass(frozen=True, eq=False)
class DescribedDag:
    """One Dag as one side has it."""

    # The path of its file in the Dag folder.
    file: str
    behaviour: DagBehaviour
    parts: tuple[CodePart, ...]

    @property
    def dag_id(self) -> str:
        return self.behaviour.dag_id

    @cached_property
    def tasks(self) -> dict[str, TaskBehaviour]:
        return {task.task_id: task for task in self.behaviour.tasks}

    def code_of(self, owner: DagBehaviour | TaskBehaviour) -> list[CodePart]:
        return [self.parts[position] for position in owner.code]


class DagPair(NamedTuple):
    """A Dag at the base and in the working tree."""

    before: DescribedDag
    after: DescribedDag


@dataclass
class Side:
    """The base, or the working tree. Files are known by their paths in the Dag folder."""

    # The files that were parsed for the plan.
    records: Mapping[str, FileRecord]
    # Of every file of the folder.
    usages: Mapping[str, FileUsage]
    # The files whose Dags are not all known, or not to be trusted, each with the reason.
    doubts: dict[str, str] = field(default_factory=dict)

    @cached_property
    def behaviours(self) -> dict[str, FileBehaviour]:
        described = {}
        for name, record in sorted(self.records.items()):
            if BEHAVIOUR.name in record.facts:
                described[name] = codec.decode(FileBehaviour, record.facts[BEHAVIOUR.name])
        return described

    @cached_property
    def dags(self) -> dict[str, DescribedDag]:
        dags: dict[str, DescribedDag] = {}
        for name, file in self.behaviours.items():
            for dag in file.dags:
                dags.setdefault(dag.dag_id, DescribedDag(name, dag, file.parts))
        return dags

    @cached_property
    def consumers(self) -> dict[str, list[str]]:
        """The ids of the Dags that wait for an asset, by its name and by its URI."""
        consumers: dict[str, list[str]] = {}
        for usage in self.usages.values():
            for asset in usage.awaited_assets:
                for name in asset.names:
                    consumers.setdefault(name, []).append(asset.dag_id)
        return consumers

    def file_that_may_hide(self, dag: DescribedDag, other: Side) -> str | None:
        """The file in doubt that may be why this side lacks a Dag of the other."""
        if dag.file in self.doubts:
            return dag.file
        for name in sorted(self.doubts.keys() & self.records.keys()):
            has_taken_its_place = name not in other.usages and dag.file not in self.usages
            if has_taken_its_place or masking.stands_in(
                dag.dag_id, masking.written_in([self.records[name].path])
            ):
                return name
        return None


class Pairing:
    """Sorts the Dags of the files that the change can reach."""

    def __init__(self, base: Side, head: Side, untouched: Iterable[str], strays: Iterable[str]) -> None:
        """`untouched` are the ids of the other files' Dags. The base's parse of the `strays` read changed files."""
        self.base = base
        self.head = head
        self.pairs: list[DagPair] = []
        self.added: list[DescribedDag] = []
        self.removed: list[DescribedDag] = []
        # The ids of the Dags that cannot be compared, by the file that is the cause.
        self.hidden: dict[str, list[str]] = {}
        # The reason, by the id of a Dag that could not be described.
        self.problems: dict[str, str] = {}
        self.strays = set(strays)
        for dag_id in sorted((base.dags.keys() | head.dags.keys()).difference(untouched)):
            self._sort(dag_id, base.dags.get(dag_id), head.dags.get(dag_id))
        # Each is among the added and the removed too.
        self.renamed = self._renamed()

    @property
    def uncompared_files(self) -> set[str]:
        """The files of which some Dag may be missing from the comparison."""
        files = self.base.doubts.keys() | self.head.doubts.keys()
        for side in (self.base, self.head):
            files.update(side.dags[dag_id].file for dag_id in self.problems.keys() & side.dags.keys())
        return files

    def _sort(self, dag_id: str, before: DescribedDag | None, after: DescribedDag | None) -> None:
        cause = self._cause_of_doubt(before, after)
        if cause:
            self.hidden.setdefault(cause, []).append(dag_id)
        elif after and after.behaviour.problem:
            self.problems[dag_id] = after.behaviour.problem
        elif before and after and before.behaviour.problem:
            self.problems[dag_id] = f"at the base, {before.behaviour.problem}"
        elif before and after:
            self.pairs.append(DagPair(before, after))
        elif after:
            self.added.append(after)
        elif before:
            self.removed.append(before)

    def _cause_of_doubt(self, before: DescribedDag | None, after: DescribedDag | None) -> str | None:
        if before and before.file in self.strays:
            return before.file
        if before and not after:
            return self.head.file_that_may_hide(before, self.base)
        if after and not before:
            return self.base.file_that_may_hide(after, self.head)
        return None

    def _renamed(self) -> list[DagPair]:
        """A Dag that went and one that came are taken for one if each is the other's only match."""
        matches = [DagPair(old, new) for old in self.removed for new in self.added if _are_alike(old, new)]
        times = Counter(dag for match in matches for dag in match)
        return [match for match in matches if times[match.before] == times[match.after] == 1]


def _are_alike(old: DescribedDag, new: DescribedDag) -> bool:
    if old.file == new.file:
        return bool(old.tasks.keys() & new.tasks.keys())
    return (
        bool(old.tasks)
        and old.behaviour.schedule == new.behaviour.schedule
        and _work_of(old) == _work_of(new)
    )


def _work_of(dag: DescribedDag) -> object:
    return [(task.task_id, task.arguments, task.written) for task in dag.behaviour.tasks]
