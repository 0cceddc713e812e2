"""The records of a watch, held in memory between its rounds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from pytest_windtunnel.parsing.records import Miss
from pytest_windtunnel.parsing.spies.fingerprints import DATA, UNKNOWABLE, Snapshot

T = TypeVar("T")
# A watch names the file that was saved, so its misses need no reason.
_CHANGED = Miss("")


class _Kept(NamedTuple):
    value: object
    inputs: Mapping[str, str]


class MemoryStore:
    """Each round takes over those values of the last one that are still current, and drops the others."""

    def __init__(self, now: Snapshot) -> None:
        self.now = now
        self._before = now
        self._kept: dict[str, _Kept] = {}
        self._last_round: dict[str, _Kept] = {}
        self._passed_over: list[Mapping[str, str]] = []

    def begin_round(self, now: Snapshot) -> None:
        # Like every fingerprint, it must be taken before the parse.
        now.of([DATA])
        self._before = self.now
        self.now = now
        self._last_round = self._kept
        self._kept = {}
        self._passed_over = []

    def inputs(self) -> list[Mapping[str, str]]:
        """All that this round is known to have read."""
        return [*self._passed_over, *(kept.inputs for kept in self._kept.values())]

    def get(self, name: str, kind: type[T]) -> T | Miss:
        kept = self._kept.get(name) or self._last_round.get(name)
        if not kept or not isinstance(kept.value, kind) or not self._are_unchanged(kept.inputs):
            return _CHANGED
        self._kept[name] = kept
        return kept.value

    def put(
        self, name: str, value: object, inputs: Mapping[str, str], read_at: Mapping[str, tuple[str, int]]
    ) -> None:
        self._kept[name] = _Kept(value, inputs)

    def pass_over(self, inputs: Mapping[str, str]) -> None:
        self._passed_over.append(inputs)

    def is_current(self, traced: Mapping[str, str] | None) -> bool:
        """Whether libraries that were imported by the last round, with these inputs, may stay loaded."""
        if traced is None:
            return False
        if DATA in traced:
            traced = {**traced, DATA: self._before[DATA]}
        return self._are_unchanged(traced)

    def _are_unchanged(self, inputs: Mapping[str, str]) -> bool:
        return UNKNOWABLE not in inputs.values() and not self.now.changed(inputs)
