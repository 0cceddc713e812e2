"""Decide which libraries a new branch of the fork server should load, and for which files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from pytest_windtunnel.parsing.spies.library_spies import ImportGraph, LoadedModules

# What a branch costs to fork and to prepare. Libraries that take longer to load count as heavy.
BRANCH_SECONDS = 0.05

# The libraries that each branch added, on the way from the root to the one that a file was forked from.
Route = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Routes:
    """What the cache keeps for the next run: the route of each Dag file, by its path."""

    by_path: dict[str, Route]


class Demand(NamedTuple):
    """A file that waits for its parse."""

    libraries: tuple[str, ...]
    # How many parses it is likely to need.
    parses: float = 1


class Proposal(NamedTuple):
    libraries: tuple[str, ...]
    paths: tuple[str, ...]


class LibraryKnowledge:
    """What has been seen of files and libraries. It decides only how fast a run is, and never a verdict."""

    def __init__(self) -> None:
        # By the path of a Dag file.
        self.expected: dict[str, tuple[str, ...]] = {}
        self.routes: dict[str, Route] = {}
        self._graph = ImportGraph()
        # By module, without the time of its imports.
        self._seconds: dict[str, float] = {}
        # The modules that were slow to load, without those that can only be loaded with a larger one.
        self._parts: list[str] = []
        self._refused: set[str] = set()
        self._refused_for_good: set[str] = set()

    def recall(self, routes: Routes) -> None:
        """Takes the routes of an earlier run. Each branch on them counts as heavy until it has been timed."""
        for path, route in routes.by_path.items():
            if path in self.expected:
                continue
            self.routes[path] = route
            self.expected[path] = tuple(library for branch in route for library in branch)
            for branch in route:
                for library in branch:
                    self._seconds.setdefault(library, 2 * BRANCH_SECONDS / len(branch))

    def learn(self, loaded: LoadedModules) -> None:
        for name, imports in loaded.imports.items():
            if name not in self._graph.imports:
                self._graph.add(name, imports)
                self._seconds[name] = loaded.seconds[name]
        for index, name in enumerate(loaded.slow):
            leads_to_a_larger_one = not self._graph.reach(name).isdisjoint(loaded.slow[index + 1 :])
            if not leads_to_a_larger_one and name not in self._parts:
                self._parts.append(name)

    def with_parts(self, libraries: tuple[str, ...]) -> tuple[str, ...]:
        """The libraries, and after them the heavy ones that they import.

        Files that ask for different operators of one provider can then share the provider's client library.
        """
        modules = self.modules_of(libraries)
        return (*libraries, *(name for name in self._parts if name in modules and name not in libraries))

    def refuse(self, libraries: Sequence[str], *, for_good: bool = False) -> None:
        """From now on each file loads these for itself, and any library that imports one of them."""
        self._refused.update(libraries)
        if for_good:
            self._refused_for_good.update(libraries)

    def reconsider_refusals(self) -> None:
        """After a save, which may have mended what made a library fail."""
        self._refused = set(self._refused_for_good)

    def allowed(self, libraries: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in libraries if self._refused.isdisjoint(self._graph.reach(name)))

    def modules_of(self, libraries: Iterable[str]) -> frozenset[str]:
        return frozenset().union(*map(self._graph.reach, libraries))

    def seconds_for(self, libraries: Iterable[str], loaded: frozenset[str] = frozenset()) -> float:
        """How long the libraries take in a process that has the `loaded` modules."""
        missing = self.modules_of(name for name in libraries if name not in loaded) - loaded
        return sum(self._seconds.get(name, 0.0) for name in missing)

    def propose(self, waiting: Mapping[str, Demand], loaded: frozenset[str]) -> Proposal | None:
        """The branch that saves the most time for the files that wait at one server, if any saves some.

        It loads all that its files have in common.
        """
        best = None
        best_saving = BRANCH_SECONDS
        for group in _groups(waiting, loaded):
            spared_loads = sum(waiting[path].parses for path in group.paths) - 1
            if not spared_loads:
                continue
            saving = spared_loads * self.seconds_for(group.libraries, loaded)
            if saving > best_saving:
                best = group
                best_saving = saving
        if not best:
            return None
        common = common_to([waiting[path].libraries for path in best.paths])
        return Proposal(tuple(name for name in common if name not in loaded), best.paths)

    def propose_early(
        self, seen: Sequence[tuple[str, ...]], waiting: Sequence[tuple[str, ...]], loaded: frozenset[str]
    ) -> str:
        """While the scout is at work: the best heavy library, if any, of those that most files seen so far load.

        A branch for that is safe to make already. Any further library would shut out the later files that lack it.
        `waiting` holds the libraries of each file that waits at the server.
        """
        all_users = Counter(chain.from_iterable(seen))
        savings = {}
        for name, users in Counter(chain.from_iterable(waiting)).items():
            if users >= 2 and all_users[name] >= len(seen) / 2 and name not in loaded:
                seconds = self.seconds_for([name], loaded)
                if seconds >= BRANCH_SECONDS:
                    savings[name] = all_users[name] * seconds
        return max(savings, key=savings.__getitem__, default="")


def common_to(lists: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """The names that are in every list, in the order of the first."""
    common = set(lists[0]).intersection(*lists)
    return tuple(name for name in lists[0] if name in common)


def _groups(waiting: Mapping[str, Demand], loaded: frozenset[str]) -> list[Proposal]:
    """The missing libraries, with those together that exactly the same files ask for."""
    users: dict[str, list[str]] = {}
    for path, demand in waiting.items():
        for library in demand.libraries:
            if library not in loaded:
                users.setdefault(library, []).append(path)
    groups: dict[tuple[str, ...], list[str]] = {}
    for library, paths in users.items():
        groups.setdefault(tuple(paths), []).append(library)
    return [Proposal(tuple(libraries), paths) for paths, libraries in groups.items()]
