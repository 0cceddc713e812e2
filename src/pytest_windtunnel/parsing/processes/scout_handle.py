"""pytest's side of the scout: it says which libraries each waiting file is expected to load."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from pytest_windtunnel.parsing.processes.branch_plan import BRANCH_SECONDS, LibraryKnowledge, common_to
from pytest_windtunnel.parsing.processes.messages import ForkScout, Hello, SlowLibraries
from pytest_windtunnel.parsing.processes.server_handle import ProcessLine, ServerHandle, ServerLost
from pytest_windtunnel.parsing.spies.library_spies import Sighting
from pytest_windtunnel.parsing.stopwatch import Stopwatch

# If so many files in a row load the same heavy libraries, or none, the rest are taken to do so too.
_ENOUGH_ALIKE = 8
# A file that ends the scout is passed over, and a new scout goes on. But it loads every library again.
_MOST_SCOUTS = 3


class Forecast(NamedTuple):
    path: str
    libraries: tuple[str, ...]
    # None for a file that the scout has not looked at.
    sighting: Sighting | None = None


class ScoutHandle:
    """It forks a scout from the root server, and gives one forecast for each path, whatever becomes of the scout."""

    def __init__(
        self,
        server: ServerHandle,
        paths: Iterable[str],
        root: str,
        knowledge: LibraryKnowledge,
        *,
        may_guess: bool,
    ) -> None:
        """With `may_guess`, the scout stops if the first files are alike."""
        self._server = server
        self._paths = deque(paths)
        self._root = root
        self._knowledge = knowledge
        self._may_guess = may_guess
        # The libraries of each file that the scout has looked at.
        self.seen: list[tuple[str, ...]] = []
        # What it has said of the file that it is looking at, until a branch is planned for that.
        self.slow_libraries: SlowLibraries | None = None
        self._scouts = 0
        self._fork()

    @property
    def is_done(self) -> bool:
        return not self._paths

    def hear(self) -> list[Forecast]:
        """Reads the scout's next message."""
        try:
            message = self.line.hear()
        except ServerLost:
            return self._go_on_after_death()
        if isinstance(message, SlowLibraries):
            self.slow_libraries = message
            return []
        self.slow_libraries = None
        if isinstance(message, Hello):
            self.line.pid = message.pid
        self.line.stopwatch = Stopwatch(self.line.pid)
        if isinstance(message, Hello):
            return []
        self._knowledge.learn(message.loaded)
        self.seen.append(self._knowledge.with_parts(message.libraries))
        if message.has_failed:
            # It may load more than was seen, so it is like no other.
            self._may_guess = False
        forecasts = [Forecast(self._paths.popleft(), message.libraries, message)]
        if self._may_guess and len(self.seen) == _ENOUGH_ALIKE and self._are_alike():
            forecasts += self.give_up(common_to(self.seen))
        return forecasts

    def give_up(self, guess: tuple[str, ...] = ()) -> list[Forecast]:
        forecasts = [Forecast(path, guess) for path in self._paths]
        self._paths.clear()
        return forecasts

    def close(self) -> None:
        self.line.kill()
        self.line.channel.hang_up()

    def _fork(self) -> None:
        self._scouts += 1
        self.line = ProcessLine()
        self._server.line.tell(ForkScout(tuple(self._paths), self._root), [self.line.theirs])

    def _go_on_after_death(self) -> list[Forecast]:
        self.line.pid = 0
        if self._scouts == _MOST_SCOUTS or len(self._paths) == 1:
            return self.give_up()
        self.close()
        culprit = self._paths.popleft()
        self._fork()
        return [Forecast(culprit, ())]

    def _are_alike(self) -> bool:
        shared = self._knowledge.modules_of(common_to(self.seen))
        return all(self._knowledge.seconds_for(libraries, shared) < BRANCH_SECONDS for libraries in self.seen)
