"""One Dag file, imported in this process: Airflow's live objects, what the import did, and its record."""

from __future__ import annotations

import ast
import inspect
import json
import random
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import jinja2

from pytest_windtunnel.compat import names, processor, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, DagBag, DagRunInfo, Operator
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.descriptions import describe_dag
from pytest_windtunnel.parsing.jobs import TIMED_OUT, Job, StartState, sample_rank
from pytest_windtunnel.parsing.lookups import placeholders
from pytest_windtunnel.parsing.lookups.answers import Lookups
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.records import CorpusDag, Failure, FileRecord, Finding, Gap, Location
from pytest_windtunnel.parsing.spies.clock_spies import watch_clock
from pytest_windtunnel.parsing.spies.environment_spies import watch_environment
from pytest_windtunnel.parsing.spies.network_spies import Attempt, connections_of, open_sockets, watch_network
from pytest_windtunnel.parsing.spies.placeholder_paths import noting_made_paths
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode, modules_after, read_source, shared_tree

T = TypeVar("T")


class ParseTimeout(BaseException):
    """Raised in a file that is out of time. Like Airflow's own, it is not caught by `except Exception`."""


class WrapParseError(Exception):
    """The project's `pytest_airflow_wrap_parse` hook failed, which says nothing about the Dag file."""


@dataclass
class RoundTrip:
    """A Dag serialized and read back, as the scheduler gets it. `text` is None if it cannot be serialized."""

    text: str | None = None
    scheduler_dag: Any = None
    failure: Failure | None = None
    seconds: float = 0.0

    @cached_property
    def next_run(self) -> DagRunInfo | None:
        if not self.scheduler_dag:
            return None
        return timetables.next_run(self.scheduler_dag)


class _Origin(NamedTuple):
    """Where a Dag or task was made."""

    # Kept so that its id is not given to another object.
    made: object
    location: Location


class ParsedFile:
    """A Dag file in the process that imports it, which is what a check of one file is given.

    `load` imports the file while every spy listens. `record` then runs the job's checks, which read the live Dags
    and never change them.
    """

    def __init__(self, job: Job, state: StartState, user_code: UserCode) -> None:
        self.job = job
        self.path = job.path
        self.settings = state.settings
        self.seeds = state.seeds
        # What every part of Airflow can import from. Only a parse and a task have the Dag folder too.
        self.import_path = state.path
        self.user_code = user_code
        self.locator = Locator(job.path, user_code)
        self.lookups = Lookups(self.locator, state.seeds, job.placeholders, job.root)
        self.timeout = _timeout(job.path, state)
        self.seconds = 0.0
        # The Dags that Airflow accepted, in the order of their ids, and every Dag that was constructed.
        self.dags: list[Dag] = []
        self.made: list[Dag] = []
        self.failures: list[Failure] = []
        # The files of the user's modules that it imported, by module name. The Dag file is the last.
        self.modules: dict[str, str] = {}
        # The path of each template file that Airflow read into a field, by its text.
        self.template_files: dict[str, str] = {}
        # The names of the environment variables that the import read.
        self.environment_reads: set[str] = set()
        # Each use of the network, with the line that made it, in order.
        self.attempts: dict[tuple[Location, Attempt], None] = {}
        # Each place that read the "clock" or drew on "chance", and the seconds by which to move the clock there.
        self.unsteady: dict[tuple[str, Location], None] = {}
        self.clock_shift: Callable[[Location], float] = lambda place: 0
        # Set by a check whose verdict rests on today's date.
        self.is_dated = False
        # Checks add what they had to leave out.
        self.gaps: list[Gap] = []
        self._wrap_hooks = state.wrap_hooks
        self._home = Path(state.environ["AIRFLOW_HOME"])
        self._origins: dict[int, _Origin] = {}
        self._shared: dict[object, Any] = {}
        self._round_trips: dict[str, RoundTrip] = {}
        self._check = ""
        self._unsure: set[str] = set()
        self._crashes: dict[str, Finding] = {}
        self._failures_of_checks: list[Failure] = []

    def load(self, bag: DagBag, *, in_pytest: bool = False) -> None:
        """Import the file. In pytest's own process the clock and network go unwatched: a module could keep a spy."""
        newest = next(reversed(sys.modules))
        stopwatch = Stopwatch()
        refusal = processor.refusal(self.path, Path(self.job.root))
        if refusal:
            errors = [refusal]
        else:
            with self._watching(in_pytest):
                self.dags, errors = processor.load_file(bag, self.path)
        self.seconds = stopwatch.seconds
        self.modules = self.user_code.modules(modules_after(newest))
        self.failures = [self._failure(error) for error in errors]
        self.failures.sort(key=lambda failure: (failure.location.path, failure.dag_id or ""))

    def record(self) -> FileRecord:
        """Run the job's checks, and return all that pytest is to know of the file."""
        findings: list[Finding] = []
        facts = {}
        rendered = ()
        for check in self.job.checks:
            self._check = check.name
            with self.guarded():
                describe = check.hook("describe_file")
                if describe:
                    facts[check.name] = describe(self)
                render_file = check.hook("render_file")
                if render_file:
                    rendered = render_file(self)
                check_file = check.hook("check_file")
                if check_file:
                    # One by one, so that a crash keeps the findings that came before it.
                    for finding in check_file(self):
                        findings.append(replace(finding, check=check.name))
        record = FileRecord(
            path=self.path,
            seconds=self.seconds,
            timeout=self.timeout,
            dags=tuple(self.described.values()),
            failures=tuple(self.failures),
            lookups=self.lookups.seen,
            findings=(*findings, *self._crashes.values()),
            facts=facts,
            unsure=tuple(sorted(self._unsure)),
            gaps=tuple(dict.fromkeys(self.gaps)),
            sources=self.sources,
            rendered=rendered,
        )
        return placeholders.excuse_record(record, gave_placeholders=self.job.placeholders.tries > 0)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turn an exception into a warning of the running check. A fault of ours proves no file wrong."""
        try:
            yield
        except Exception as error:
            failure = self.locator.failure(error)
            self._failures_of_checks.append(failure)
            message = f"was not fully checked: {self._check} raised {failure.message}"
            fix = "The file may be right. Please report this to pytest-windtunnel."
            crash = Finding(Location(self.path), message, fix, True, check=self._check)
            self._crashes.setdefault(self._check, crash)
            self._unsure.add(self._check)

    def all_failures(self) -> list[Failure]:
        """The failures of the import, of serializing its Dags, and of our own checks."""
        of_trips = [trip.failure for trip in self._round_trips.values() if trip.failure]
        return [*self.failures, *of_trips, *self._failures_of_checks]

    def check_each(self, find: Callable[[ParsedFile, Any, Any], Iterable[Finding]]) -> Iterator[Finding]:
        """Call `find(file, dag, task)` for each task, and with None for each Dag. A crash loses only that call."""
        for dag in self.dags:
            for task in (None, *dag.tasks):
                with self.guarded():
                    yield from find(self, dag, task)

    def shared(self, make: Callable[[ParsedFile], T]) -> T:
        """The result of `make(file)`, which is computed once, whichever checks ask for it."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def origin(self, dag_or_task: object) -> Location:
        """The line that made the Dag or task."""
        origin = self._origins.get(id(dag_or_task))
        if origin is None:
            return Location(self.path)
        return origin.location

    def place(self, dag_or_task: object, places: Sequence[tuple[str, int]]) -> Location:
        """The innermost of `places` that is in the Dag file, or else the line of the task or Dag that leads there."""
        if any(self.locator.in_file(path) for path, _ in places):
            return self.locator.locate(places)
        origin = self.origin(dag_or_task)
        via = origin.via
        if places:
            via = Location(*places[0])
        return Location(origin.path, origin.line, via)

    def is_placeholder(self, value: object) -> bool:
        """Whether the value was made from a placeholder, so that the running check must pass it over.

        This is for what a check leaves out before it has a finding. A finding says what it rests on instead.
        """
        is_made_up = self.job.placeholders.tries > 0 and holds_placeholder(value)
        if is_made_up:
            self._unsure.add(self._check)
        return is_made_up

    @cached_property
    def trees(self) -> dict[str, ast.Module]:
        """The syntax tree of the Dag file, or of each member of the zip that was imported, by path."""
        if self.path.endswith(".py"):
            return {self.path: shared_tree(read_source(self.path))}
        members = set(self.modules.values())
        members.update(failure.location.path for failure in self.failures)
        trees = {}
        for path in sorted(members):
            if self.locator.in_file(path) and path.endswith(".py"):
                trees[path] = shared_tree(read_source(path))
        return trees

    @property
    def sources(self) -> tuple[str, ...]:
        """The paths of the user's modules and templates that the import read."""
        paths = {*self.trees, *self.modules.values(), *self.template_files.values()}
        for failure in self.failures:
            paths.update(frame.path for frame in failure.frames)
        return tuple(sorted(paths))

    @cached_property
    def source_text(self) -> str:
        """The text of the user's modules that it imported."""
        return masking.written_in(path for path in self.sources if path.endswith(".py"))

    @cached_property
    def masker(self) -> masking.Masker:
        """The masker for a check that compares with masked text, or cuts text. The rest is masked in pytest."""
        return masking.Masker(self.lookups.secrets, lambda: masking.public_text(self.sources, self.dags))

    def round_trip(self, dag: Dag) -> RoundTrip:
        """Serialize the Dag and read it back, once."""
        if dag.dag_id in self._round_trips:
            return self._round_trips[dag.dag_id]
        trip = RoundTrip()
        self._round_trips[dag.dag_id] = trip
        started = time.perf_counter()
        try:
            trip.text = processor.serialize(dag)
            trip.scheduler_dag = processor.deserialize(trip.text)
        except Exception as error:
            trip.failure = self.locator.failure(error, self.origin(dag), dag.dag_id)
        trip.seconds = time.perf_counter() - started
        return trip

    def next_run(self, dag: Dag) -> DagRunInfo | None:
        """The dates of the Dag's next run, if a schedule gives it a dated one."""
        if not timetables.runs_by_time(dag):
            return None
        return self.round_trip(dag).next_run

    @cached_property
    def sampled(self) -> list[Dag]:
        """The Dags that this job serializes."""
        if not self.job.serialize:
            return []
        cutoff = self.job.cutoff
        if not cutoff:
            return list(self.dags)
        return [dag for dag in self.dags if sample_rank(dag.dag_id, self.settings) <= cutoff]

    @cached_property
    def described(self) -> dict[str, CorpusDag]:
        """The Dags as plain values, by id."""
        described = {dag.dag_id: describe_dag(dag, self.origin) for dag in self.dags}
        for dag in self.sampled:
            described[dag.dag_id] = self._with_round_trip(described[dag.dag_id], self.round_trip(dag))
        return described

    def _with_round_trip(self, described: CorpusDag, trip: RoundTrip) -> CorpusDag:
        serialized = None
        if trip.text and self.job.keep_serialized:
            serialized = json.loads(trip.text)["dag"]
        error = None
        if trip.failure:
            error = trip.failure.message
        return replace(
            described,
            sampled=True,
            serialized=serialized,
            serialization_error=error,
            serialization_seconds=trip.seconds,
        )

    @contextmanager
    def _watching(self, in_pytest: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for check in self.job.checks:
                watch = check.hook("watch")
                if watch:
                    stack.enter_context(watch(self))
            stack.enter_context(watch_environment(self.user_code, self._saw_environment_read))
            stack.enter_context(self.lookups.answering())
            # DAG.__init__ reads its caller's frame, so it cannot be wrapped. It always makes a root group.
            stack.enter_context(wrapped(names.TaskGroup, "create_root", self._saw_dag))
            stack.enter_context(wrapped(names.DAG, "add_task", self._saw_task))
            stack.enter_context(wrapped(jinja2.FileSystemLoader, "get_source", self._saw_template))
            if self.job.placeholders.tries:
                stack.enter_context(noting_made_paths(self._home))
            if not in_pytest:
                stack.enter_context(self._watching_the_outside())
            for hook in self._wrap_hooks:
                stack.enter_context(_wrapping(hook, self.path))
            yield

    @contextmanager
    def _watching_the_outside(self) -> Iterator[None]:
        """Note each use of the clock, of chance and of the network."""
        with watch_clock(self.user_code, self._saw_clock), watch_network(self._saw_attempt):
            sockets = open_sockets()
            dice = random.getstate()
            yield
        if not self.attempts:
            # Native code connects unseen, but may leave its socket open.
            for connection in connections_of(open_sockets() - sockets):
                self.attempts[Location(self.path), connection] = None
        if random.getstate() != dice:
            self.unsteady["chance", Location(self.path)] = None

    def _saw_dag(self, real: Callable[..., object], cls: type, dag: Dag) -> object:
        function = _dag_function_on_stack()
        if function:
            location = self.locator.function(function)
        else:
            location = self.locator.maker_of(dag)
        self.made.append(dag)
        self._origins[id(dag)] = _Origin(dag, location)
        return real(cls, dag)

    def _saw_task(self, real: Callable[..., object], dag: Dag, task: Operator) -> object:
        __tracebackhide__ = True
        if id(task) not in self._origins:
            self._origins[id(task)] = _Origin(task, self.locator.maker_of(task))
        return real(dag, task)

    def _saw_template(self, real: Callable[..., tuple[str, str, object]], *args: object) -> object:
        text, path, is_fresh = real(*args)
        self.template_files[text] = path
        return text, path, is_fresh

    def _saw_environment_read(self, name: str) -> None:
        self.environment_reads.add(name)
        self.lookups.note_environment_read(name)

    def _saw_clock(self, kind: str) -> float:
        place = self.locator.here()
        self.unsteady[kind, place] = None
        return self.clock_shift(place)

    def _saw_attempt(self, attempt: Attempt) -> None:
        if not self.locator.stack():
            # Without a frame of the file, Airflow or a policy is at work, and the parse is still not repeatable.
            attempt = Attempt("other")
        self.attempts[self.locator.here(outermost=True), attempt] = None

    def _failure(self, error: processor.LoadError) -> Failure:
        at = Location(error.path)
        if error.dag is not None:
            at = self.origin(error.dag)
        if isinstance(error.error, UnicodeDecodeError) and not error.error.__traceback__:
            at = Location(error.path, error.error.object.count(b"\n", 0, error.error.start) + 1)
        failure = self.locator.failure(error.error, at, getattr(error.dag, "dag_id", None))
        if failure.kind in ("ParseTimeout", "AirflowTaskTimeout"):
            return replace(failure, kind="timeout", message=TIMED_OUT.format(self.timeout))
        if failure.kind == "AirflowTimetableInvalid" and error.dag is not None:
            schedule = timetables.schedule_text(error.dag)
            return replace(failure, message=f"{failure.message} (its schedule is {schedule!r})")
        return failure


def _timeout(path: str, state: StartState) -> float:
    """The seconds that the file's import may take. airflow_dag_parse_timeout outranks the processor's own limit."""
    import_limit = processor.import_timeout(path)
    processor_limit = processor.processor_timeout()
    if import_limit <= 0:
        return processor_limit
    if "parse_timeout" in state.settings.given or processor_limit <= 0:
        return import_limit
    return min(import_limit, processor_limit)


def _dag_function_on_stack() -> CodeType | None:
    """The code of the `@dag` function whose Dag is being made, if that is how it is made."""
    frame = sys._getframe(1)
    for _ in range(10):
        if frame.f_code.co_name == "factory" and frame.f_globals["__name__"] == names.DAG.__module__:
            return getattr(frame.f_locals.get("f"), "__code__", None)
        frame = frame.f_back or frame
    return None


@contextmanager
def _wrapping(hook: Callable[..., Any], path: str) -> Iterator[None]:
    """Enter a `pytest_airflow_wrap_parse` hook, in whichever style it is written."""
    try:
        with ExitStack() as stack:
            _enter_hook(hook, path, stack)
            yield
    except WrapParseError:
        raise
    except Exception as error:
        raise WrapParseError(f"pytest_airflow_wrap_parse raised {type(error).__name__}: {error}") from error


def _enter_hook(hook: Callable[..., Any], path: str, stack: ExitStack) -> None:
    if "path" in inspect.signature(hook).parameters:
        result = hook(path=Path(path))
    else:
        result = hook()
    if isinstance(result, Generator):
        # It may return without yielding, for a file that it has no business with.
        next(result, None)
        stack.callback(result.close)
        stack.callback(next, result, None)
    elif isinstance(result, list | tuple):
        for manager in result:
            stack.enter_context(manager)
    elif result is not None:
        stack.enter_context(result)
