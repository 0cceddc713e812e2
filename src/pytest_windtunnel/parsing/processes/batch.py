"""Parse a list of files: scout them, give each a server that has its libraries, and keep the cores at work."""

from __future__ import annotations

import select
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_windtunnel.parsing.jobs import Job, StartState
from pytest_windtunnel.parsing.processes.branch_plan import BRANCH_SECONDS, Demand, LibraryKnowledge, Proposal
from pytest_windtunnel.parsing.processes.child_handle import TICK, ChildHandle
from pytest_windtunnel.parsing.processes.messages import (
    BranchReady,
    BranchRefused,
    CompileHelpers,
    ForkBranch,
    GatherPages,
    Hello,
    ListModules,
    ParsePackageMetadata,
    Rehearse,
)
from pytest_windtunnel.parsing.processes.scout_handle import Forecast, ScoutHandle
from pytest_windtunnel.parsing.processes.server_handle import ServerHandle, ServerLost
from pytest_windtunnel.parsing.processes.tries import Steps, Tries, Try, TryResult
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.parsing.spies.fingerprints import DATA
from pytest_windtunnel.parsing.spies.library_spies import Sighting
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import UserCode

# The branches that a watch keeps. Each holds its libraries in memory.
_MOST_KEPT = 24
# A file that needs a second parse, or has been saved in a watch, may well need a third.
_PARSES_OF_A_REPEATED_FILE = 1.5
_FILES_WORTH_HUGE_PAGES = 40


class BatchSetup(NamedTuple):
    state: StartState
    user_code: UserCode
    root_server: ServerHandle
    knowledge: LibraryKnowledge
    make_job: Callable[[str], Job]
    # How many processes may work at once.
    width: int
    # How long the scout may take for one file, and a branch for its libraries.
    import_limit: float
    # For a watch: whether branches outlast the batch, and whether the files are parsed because of a save.
    keeps_branches: bool
    follows_a_save: bool


@dataclass(eq=False)
class _WaitingFile:
    path: str
    # What its next parse is expected to load.
    libraries: tuple[str, ...] = ()
    # What the scout saw of it.
    sighting: Sighting | None = None
    # These are made when its first turn comes.
    tries: Tries = field(init=False)
    steps: Steps[FileRecord] = field(init=False)
    next_try: Try | None = None

    @property
    def is_long(self) -> bool:
        return self.sighting is not None and self.sighting.is_long


@dataclass
class _ServerWork:
    """What one server has to do in this batch."""

    # The files that may yet move to a new branch of it, and those that will be forked from it.
    undecided: list[_WaitingFile] = field(default_factory=list)
    queue: deque[_WaitingFile] = field(default_factory=deque)
    running: int = 0
    # While the scout is at work: whether the undecided files have been looked at since the last one came.
    is_planned: bool = True
    # What it has been told to do ahead of its children.
    is_rehearsed: bool = False
    has_huge_pages: bool = False
    has_package_metadata: bool = False
    compiled_helpers: int = 0

    @property
    def is_done(self) -> bool:
        return not (self.undecided or self.queue or self.running)


class _RunningParse(NamedTuple):
    child: ChildHandle
    server: ServerHandle
    file: _WaitingFile


class Batch:
    """A file goes to the scout, unless its libraries are known, and then to the fullest server that suits it.

    There it is undecided until a plan has moved the files that share more libraries into new branches. It is
    then queued and parsed, and takes the same way again for each further try. A branch ends with its work.
    """

    def __init__(self, setup: BatchSetup) -> None:
        self._setup = setup
        self._root = setup.root_server
        self._knowledge = setup.knowledge
        self._work: defaultdict[ServerHandle, _ServerWork] = defaultdict(_ServerWork)
        self._scout: ScoutHandle | None = None
        self._loading: list[ServerHandle] = []
        self._parses: list[_RunningParse] = []
        self._helper_users: Counter[str] = Counter()
        self._shared_helpers: list[str] = []
        self._files_list_packages = False
        # Heavy libraries that a file has loaded for itself although nobody expected it to.
        self._surprises: set[str] = set()
        # Libraries that a file was given and did not ask for.
        self._unwanted: set[str] = set()

    def run(self, paths: list[str], seconds: float | None) -> Iterator[FileRecord]:
        deadline = time.monotonic() + (seconds or float("inf"))
        self._size = len(paths)
        self._first_job = self._setup.make_job(paths[0])
        self._begin(paths)
        self._fill_cores()
        while self._busy_cores():
            if time.monotonic() > deadline:
                raise ServerLost("it ran past airflow_dag_bag_fanout_timeout")
            self._wait()
            finished = self._take_finished()
            # The cores get their next files before the records are decoded.
            self._fill_cores()
            records = [self._conclude(parse) for parse in finished]
            self._fill_cores()
            self._close_idle_branches()
            yield from filter(None, records)

    def close(self) -> None:
        for parse in self._parses:
            parse.child.close()
        if self._scout:
            self._scout.close()
        for branch in self._root.branches_below():
            if branch.inputs is None:
                branch.close()

    # Which server a file waits at

    def _begin(self, paths: list[str]) -> None:
        expected = self._knowledge.expected
        unknown = [path for path in paths if path not in expected]
        if self._is_worth_a_scout(len(unknown)):
            self._start_scout(unknown, may_guess=True)
            paths = [path for path in paths if path in expected]
        # The scout needs no rehearsal, and so has the other core meanwhile.
        self._rehearse(self._root, self._size)
        self._root.modules = self._root.line.ask(ListModules())
        for path in paths:
            self._place(_WaitingFile(path, expected.get(path, ())))

    def _is_worth_a_scout(self, files: int) -> bool:
        return files > max(2, self._setup.width)

    def _start_scout(self, paths: list[str], *, may_guess: bool) -> None:
        self._scout = ScoutHandle(
            self._root, paths, self._first_job.root, self._knowledge, may_guess=may_guess
        )

    def _take_forecasts(self, forecasts: list[Forecast]) -> None:
        for branch in self._root.branches_below():
            # It may have been planned before the scout had seen all of its libraries.
            if not branch.is_ready:
                self._estimate(branch)
        for forecast in forecasts:
            if forecast.sighting:
                self._note_shared_work(forecast.sighting)
            libraries = self._knowledge.with_parts(forecast.libraries)
            self._place(_WaitingFile(forecast.path, libraries, forecast.sighting))
        # Each file may tip the balance for a library, wherever the others that want it wait.
        for work in self._work.values():
            work.is_planned = False
        if self._scout and self._scout.is_done:
            self._scout.close()
            self._scout = None

    def _place(self, file: _WaitingFile) -> None:
        missing = [name for name in file.libraries if name not in self._root.modules]
        file.libraries = self._knowledge.allowed(missing)
        server = self._fullest_server(file.libraries)
        work = self._work[server]
        if server.modules.issuperset(file.libraries):
            _enqueue(work, file)
        else:
            work.undecided.append(file)
            work.is_planned = False

    def _fullest_server(self, libraries: Iterable[str]) -> ServerHandle:
        """The server that saves the most time, of those that have no other libraries than these."""
        wanted = set(libraries)
        suitable = [branch for branch in self._root.branches_below() if branch.libraries <= wanted]
        return max(suitable, key=lambda branch: branch.seconds, default=self._root)

    def _place_again(self, servers: Iterable[ServerHandle]) -> None:
        files = []
        for server in servers:
            files += self._work[server].undecided
            self._work[server].undecided = []
        for file in files:
            self._place(file)

    def _plan_everything(self) -> None:
        """With no scout at work: plans every branch that pays, and queues each file at its server."""
        while True:
            # From the root down, since a new branch there may suit the files that wait further down.
            servers = (self._root, *reversed(self._root.branches_below()))
            server = next((server for server in servers if self._work[server].undecided), None)
            if not server:
                return
            proposal = self._propose(server)
            if proposal:
                self._add_branch(server, proposal.libraries)
            else:
                work = self._work[server]
                for file in work.undecided:
                    _enqueue(work, file)
                work.undecided = []

    def _plan_for_an_idle_core(self, scout: ScoutHandle) -> bool:
        """While the scout is at work: plans one heavy branch, or else queues a file that lacks nothing heavy."""
        ready = {}
        for server in (self._root, *reversed(self._root.branches_below())):
            if server.is_ready and not self._work[server].is_planned:
                ready[server] = self._work[server]
        for server, work in ready.items():
            waiting = [file.libraries for file in work.undecided]
            library = self._knowledge.propose_early(scout.seen, waiting, server.modules)
            if library:
                self._add_branch(server, (library,))
                return True
        for server, work in ready.items():
            for file in work.undecided:
                if not self._is_heavy(file.libraries, server):
                    work.undecided.remove(file)
                    _enqueue(work, file)
                    return True
            work.is_planned = True
        return self._follow_the_scout(scout)

    def _follow_the_scout(self, scout: ScoutHandle) -> bool:
        """Plans a branch for the slow libraries of the file in the scout, which that file will need in any case."""
        slow = scout.slow_libraries
        if not slow:
            return False
        scout.slow_libraries = None
        server = self._fullest_server(self._knowledge.with_parts((*slow.asked, *slow.names)))
        missing = [name for name in self._knowledge.allowed(slow.names) if name not in server.modules]
        if missing:
            self._add_branch(server, tuple(missing))
        return bool(missing)

    def _propose(self, server: ServerHandle) -> Proposal | None:
        waiting = {}
        for file in self._work[server].undecided:
            waiting[file.path] = Demand(file.libraries)
            if file.next_try or self._setup.follows_a_save:
                waiting[file.path] = Demand(file.libraries, _PARSES_OF_A_REPEATED_FILE)
        return self._knowledge.propose(waiting, server.modules)

    def _add_branch(self, parent: ServerHandle, libraries: tuple[str, ...]) -> None:
        self._estimate(ServerHandle(parent, libraries))
        self._place_again(list(self._work))

    def _estimate(self, branch: ServerHandle) -> None:
        """Notes the modules that the branch has, and their time to load, as far as they are known by now."""
        branch.modules = self._root.modules | self._knowledge.modules_of(branch.libraries)
        branch.seconds = self._knowledge.seconds_for(branch.libraries, self._root.modules)

    def _is_heavy(self, libraries: Iterable[str], server: ServerHandle) -> bool:
        return self._knowledge.seconds_for(libraries, server.modules) >= BRANCH_SECONDS

    # What each core does next

    def _busy_cores(self) -> int:
        busy = len(self._parses) + len(self._loading)
        if self._scout:
            busy += 1
        return busy

    def _fill_cores(self) -> None:
        if not self._scout:
            self._plan_everything()
        while self._busy_cores() < self._setup.width:
            if self._start_something():
                continue
            if not self._scout or not self._plan_for_an_idle_core(self._scout):
                return

    def _start_something(self) -> bool:
        branches = self._root.branches_below()
        to_parse = [
            server for server in (*branches, self._root) if server.is_ready and self._work[server].queue
        ]
        to_open = [branch for branch in branches if _can_be_opened(branch)]
        if self._start_a_long_file(to_parse, to_open):
            return True
        # Loading takes longest, so one branch keeps ahead of the parses. More would only hold memory.
        is_ahead = bool(self._loading) or len(to_parse) > self._setup.width
        if to_open and not (to_parse and is_ahead):
            # A slow one that came last would leave the other cores idle.
            self._open(max(to_open, key=_seconds_to_load))
        elif to_parse:
            self._parse_next(to_parse[0])
        return bool(to_open or to_parse)

    def _start_a_long_file(self, to_parse: list[ServerHandle], to_open: list[ServerHandle]) -> bool:
        """Starts a long file, or a branch that it waits for. If it came last, the other cores would be idle."""
        waiting_at = {server for server, work in self._work.items() if work.queue and work.queue[0].is_long}
        for server in to_parse:
            if server in waiting_at:
                self._parse_next(server)
                return True
        for branch in to_open:
            if not waiting_at.isdisjoint((branch, *branch.branches_below())):
                self._open(branch)
                return True
        return False

    def _open(self, branch: ServerHandle) -> None:
        assert branch.parent
        self._do_shared_work(branch.parent)
        self._work[branch].compiled_helpers = len(self._shared_helpers)
        self._work[branch].has_package_metadata = self._files_list_packages
        branch.open()
        self._loading.append(branch)
        branch.parent.line.tell(ForkBranch(branch.added, self._first_job.root), [branch.line.theirs])

    def _parse_next(self, server: ServerHandle) -> None:
        work = self._work[server]
        self._rehearse(server, len(work.queue) + len(work.undecided))
        self._do_shared_work(server)
        self._gather_pages(server)
        file = work.queue.popleft()
        if not file.next_try:
            file.tries = Tries(self._setup.state, file.libraries)
            file.steps = file.tries.run(self._setup.make_job(file.path))
            file.next_try = next(file.steps)
        child = server.child(len(work.queue) + 1, in_new_interpreter=file.next_try.in_new_interpreter)
        self._parses.append(_RunningParse(child, server, file))
        work.running += 1
        server.used_at = time.monotonic()
        child.assign(file.next_try.job)

    def _rehearse(self, server: ServerHandle, files: int) -> None:
        if not self._work[server].is_rehearsed:
            self._work[server].is_rehearsed = True
            server.line.tell(Rehearse(self._first_job, files))

    def _note_shared_work(self, sighting: Sighting) -> None:
        if sighting.lists_packages:
            self._files_list_packages = True
        for path in sighting.helpers:
            self._helper_users[path] += 1
            if self._helper_users[path] == 2:
                self._shared_helpers.append(path)

    def _do_shared_work(self, server: ServerHandle) -> None:
        """Has the server do once what each of its children would otherwise do."""
        work = self._work[server]
        if self._files_list_packages and not work.has_package_metadata:
            server.line.tell(ParsePackageMetadata())
            work.has_package_metadata = True
        if work.compiled_helpers < len(self._shared_helpers):
            server.line.tell(CompileHelpers(tuple(self._shared_helpers[work.compiled_helpers :])))
            work.compiled_helpers = len(self._shared_helpers)

    def _gather_pages(self, server: ServerHandle) -> None:
        work = self._work[server]
        # The server then shares no memory with a scout any more, so that must have ended.
        if not self._scout and not work.has_huge_pages and len(work.queue) >= _FILES_WORTH_HUGE_PAGES:
            server.line.tell(GatherPages())
            work.has_huge_pages = True

    def _close_idle_branches(self) -> None:
        if self._scout:
            # Any branch may suit the next file.
            return
        branches = self._root.branches_below()
        kept = len(branches)
        for branch in sorted(branches, key=lambda branch: branch.used_at):
            is_idle = not branch.branches and self._work[branch].is_done and branch not in self._loading
            if is_idle and (branch.inputs is None or kept > _MOST_KEPT):
                branch.close()
                del self._work[branch]
                kept -= 1

    # What the processes say

    def _wait(self) -> None:
        children = {fd: parse.child for parse in self._parses for fd in parse.child.open}
        lines = [branch.line for branch in self._loading]
        if self._scout:
            lines.append(self._scout.line)
        poll = select.poll()
        for fd in (*children, *(line.channel.fd for line in lines)):
            poll.register(fd, select.POLLIN)
        milliseconds = TICK * 1000
        if any(not parse.child.open for parse in self._parses):
            # Its exit status is about to come.
            milliseconds = 2
        ready = {fd for fd, _ in poll.poll(milliseconds)}

        for fd in ready & children.keys():
            children[fd].read(fd)
        for branch in list(self._loading):
            if branch.line.channel.fd in ready:
                self._hear_branch(branch)
            elif branch.line.stopwatch.seconds > self._setup.import_limit:
                # Each file then loads the libraries itself, and times out at its own line.
                branch.line.kill()
                self._give_up_branch(branch, BranchRefused(branch.added))
        if self._scout and self._scout.line.channel.fd in ready:
            self._take_forecasts(self._scout.hear())
        elif self._scout and self._scout.line.stopwatch.seconds > self._setup.import_limit:
            self._take_forecasts(self._scout.give_up())

    def _hear_branch(self, branch: ServerHandle) -> None:
        try:
            message = branch.line.hear()
        except ServerLost:
            message = BranchRefused(branch.added)
        match message:
            case Hello(pid=pid):
                branch.line.pid = pid
                branch.line.stopwatch = Stopwatch(pid)
            case BranchRefused():
                self._give_up_branch(branch, message)
            case BranchReady(loaded=loaded, inputs=inputs):
                self._loading.remove(branch)
                self._knowledge.learn(loaded)
                self._estimate(branch)
                branch.is_ready = True
                if self._setup.keeps_branches and inputs is not None:
                    # Native code may read the project's data files when a Dag file calls it, but not as it loads.
                    branch.inputs = {name: value for name, value in inputs.items() if name != DATA}

    def _give_up_branch(self, branch: ServerHandle, refusal: BranchRefused) -> None:
        self._loading.remove(branch)
        self._knowledge.refuse(refusal.libraries, for_good=refusal.is_for_good)
        files: list[_WaitingFile] = []
        for server in (*branch.branches_below(), branch):
            work = self._work.pop(server, _ServerWork())
            files += (*work.queue, *work.undecided)
        branch.close()
        for file in files:
            self._place(file)
        self._place_again(list(self._work))

    def _take_finished(self) -> list[_RunningParse]:
        finished = [parse for parse in self._parses if parse.child.is_done()]
        for parse in finished:
            self._parses.remove(parse)
            parse.child.finish()
        return finished

    def _conclude(self, parse: _RunningParse) -> FileRecord | None:
        """Returns the file's record, or else places the file for another try."""
        child, server, file = parse
        self._work[server].running -= 1
        sighting = child.sighting()
        if sighting:
            self._learn_from(sighting, file, server)
        record = child.record(self._setup.user_code)
        result = TryResult(record, child.secrets, server.libraries, sighting, child.fatal_signal)
        try:
            file.next_try = file.steps.send(result)
        except StopIteration as done:
            self._remember(file, server, done.value)
            return done.value
        file.libraries = file.next_try.libraries
        self._place(file)
        return None

    def _remember(self, file: _WaitingFile, server: ServerHandle, record: FileRecord) -> None:
        """Notes the file's libraries for its next parse, in this watch or in a later run."""
        if record.failures and file.path in self._knowledge.expected:
            # It may have ended before its imports, and will want them again once it is mended.
            return
        self._knowledge.expected[file.path] = file.tries.libraries
        # The route of a file that was parsed nearly alone says nothing about what it shares.
        if self._is_worth_a_scout(self._size):
            self._knowledge.routes[file.path] = server.route

    def _learn_from(self, sighting: Sighting, file: _WaitingFile, server: ServerHandle) -> None:
        self._knowledge.learn(sighting.loaded)
        if not file.sighting:
            self._note_shared_work(sighting)
        unexpected = [name for name in sighting.libraries if name not in file.tries.libraries]
        heavy = [name for name in unexpected if self._is_heavy([name], server)]
        repeated = tuple(name for name in heavy if name in self._surprises)
        self._surprises.update(heavy)
        unwanted = set()
        if not sighting.has_failed:
            unwanted = set(server.libraries).difference(sighting.libraries)
        is_unwanted_again = not self._unwanted.isdisjoint(unwanted)
        self._unwanted |= unwanted
        if self._scout:
            return
        if repeated:
            self._expect_of_files_seen_in_part(repeated)
        if repeated or is_unwanted_again:
            self._scout_the_unseen()

    def _untried(self) -> list[_WaitingFile]:
        return [file for work in self._work.values() for file in work.queue if not file.next_try]

    def _scout_the_unseen(self) -> None:
        """Two files have proved their forecasts wrong in the same way, so no guess is trusted any longer."""
        unseen = [file for file in self._untried() if not file.sighting]
        if self._is_worth_a_scout(len(unseen)):
            self._withdraw(unseen)
            self._start_scout([file.path for file in unseen], may_guess=False)

    def _expect_of_files_seen_in_part(self, surprises: tuple[str, ...]) -> None:
        """Two files have loaded these libraries unexpectedly, so those that failed in the scout may too."""
        untried = self._untried()
        seen_in_part = [file for file in untried if file.sighting and file.sighting.has_failed]
        self._withdraw(seen_in_part)
        for file in seen_in_part:
            file.libraries = tuple(dict.fromkeys((*file.libraries, *surprises)))
            self._place(file)

    def _withdraw(self, files: list[_WaitingFile]) -> None:
        unwanted = set(files)
        for work in self._work.values():
            work.queue = deque(file for file in work.queue if file not in unwanted)


def _enqueue(work: _ServerWork, file: _WaitingFile) -> None:
    if file.next_try or file.is_long:
        # A file that has begun is finished first, so that progress is steady. A long one must not come last.
        work.queue.appendleft(file)
    else:
        work.queue.append(file)


def _can_be_opened(branch: ServerHandle) -> bool:
    return not branch.is_open and branch.parent is not None and branch.parent.is_ready


def _seconds_to_load(branch: ServerHandle) -> float:
    assert branch.parent
    return branch.seconds - branch.parent.seconds
