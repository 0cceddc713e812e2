"""One Dag file, imported in this process: Airflow's live objects, what the import did, and its record."""

from __future__ import annotations

import ast
import inspect
import json
import os
import random
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import jinja2

from pytest_windtunnel.compat import names, operators, processor, timetables
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.jobs import TIMED_OUT, Job, StartState, sample_rank
from pytest_windtunnel.parsing.lookups import placeholders
from pytest_windtunnel.parsing.lookups.answers import Lookups
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.records import CorpusDag, CorpusTask, Failure, FileRecord, Finding, Location
from pytest_windtunnel.parsing.spies.clock_spies import watch_clock
from pytest_windtunnel.parsing.spies.environment_spies import watch_environment
from pytest_windtunnel.parsing.spies.network_spies import Attempt, connections_of, open_sockets, watch_network
from pytest_windtunnel.parsing.spies.placeholder_paths import noting_made_paths
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode, modules_after, read_source, shared_tree

T = TypeVar("T")


class ParseTimeout(BaseException):
    """Like Airflow's own, it passes an `except Exception`."""


class WrapParseError(Exception):
    """The project's `pytest_airflow_wrap_parse` hook failed, which says nothing about the Dag file."""


@dataclass
class RoundTrip:
    """A Dag's way to the scheduler. `text` is None if it cannot be serialized."""

    text: str | None = None
    scheduler_dag: Any = None
    failure: Failure | None = None
    seconds: float = 0.0


class ParsedFile:
    """`load` imports the file while every spy listens. `record` then runs the job's checks, which get this object.

    Checks read the live Dags and never change them.
    """

    def __init__(self, job: Job, state: StartState, user_code: UserCode) -> None:
        self.job, self.path, self.settings, self.seeds = job, job.path, state.settings, state.seeds
        # What every part of Airflow can import from. Only a parse and a task have the Dag folder too.
        self.import_path = state.path
        self.user_code, self.locator = user_code, Locator(job.path, user_code)
        self.lookups = Lookups(self.locator, state.seeds, job.placeholders, job.root)
        self.timeout = _timeout(job.path, state)
        self.seconds = 0.0
        # The Dags that Airflow accepted, in the order of their ids, and every Dag that was constructed.
        self.dags: list[Any] = []
        self.made: list[Any] = []
        self.failures: list[Failure] = []
        # The files of the user's modules that it imported, by module name. The Dag file is the last.
        self.modules: dict[str, str] = {}
        # The path of each template file that Airflow read into a field, by its text.
        self.template_files: dict[str, str] = {}
        self.attempts: dict[tuple[Location, Attempt], None] = {}
        # Each place that read the "clock" or drew on "chance", and the seconds by which to move the clock there.
        self.unsteady: dict[tuple[str, Location], None] = {}
        self.clock_shift: Callable[[Location], float] = lambda place: 0
        # Set by a check whose verdict rests on today's date.
        self.is_dated = False
        self._wrap_hooks = state.wrap_hooks
        self._home = Path(state.environ["AIRFLOW_HOME"])
        self._origins: dict[int, tuple[Any, Location]] = {}
        self._shared: dict[object, Any] = {}
        self._round_trips: dict[str, RoundTrip] = {}
        self._check = ""
        self._unsure: set[str] = set()
        self._crashes: dict[str, Finding] = {}
        self._failures_of_checks: list[Failure] = []

    def load(self, bag: Any, *, in_pytest: bool = False) -> None:
        """In pytest's own process, the clock and the network go unwatched: a module could keep such a spy."""
        newest = next(reversed(sys.modules))
        stopwatch = Stopwatch()
        if refusal := processor.refusal(self.path, Path(self.job.root)):
            errors = [refusal]
        else:
            with self._watching(in_pytest):
                self.dags, errors = processor.load_file(bag, self.path)
        self.seconds = stopwatch.seconds
        self.modules = self.user_code.modules(modules_after(newest))
        self.failures = sorted(map(self._failure, errors), key=lambda f: (f.location.path, f.dag_id or ""))

    def record(self) -> FileRecord:
        findings: list[Finding] = []
        facts = {}
        for check in self.job.checks:
            self._check = check.name
            with self.guarded():
                if describe := check.hook("describe_file"):
                    facts[check.name] = describe(self)
                if check_file := check.hook("check_file"):
                    # One by one, so that a crash keeps the findings that came before it.
                    findings.extend(replace(finding, check=check.name) for finding in check_file(self))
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
            sources=self.sources,
        )
        return placeholders.excuse_record(record, gave_placeholders=self.job.placeholders.tries > 0)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An exception becomes a warning of the running check: our fault, or an odd object, proves no file wrong."""
        try:
            yield
        except Exception as error:
            failure = self.locator.failure(error)
            self._failures_of_checks.append(failure)
            message = f"was not fully checked: {self._check} raised {failure.message}"
            fix = "The file may be right. Please report this to pytest-windtunnel."
            self._crashes.setdefault(
                self._check, Finding(Location(self.path), message, fix, True, check=self._check)
            )
            self._unsure.add(self._check)

    def all_failures(self) -> list[Failure]:
        """Those of the import, of serializing its Dags, and of our own checks."""
        of_trips = [trip.failure for trip in self._round_trips.values() if trip.failure]
        return [*self.failures, *of_trips, *self._failures_of_checks]

    def check_each(self, find: Callable[[ParsedFile, Any, Any], Iterable[Finding]]) -> Iterator[Finding]:
        """`find(file, dag, task)` for each task, and with None for each Dag. One crash costs one task."""
        for dag in self.dags:
            for task in (None, *dag.tasks):
                with self.guarded():
                    yield from find(self, dag, task)

    def shared(self, make: Callable[[ParsedFile], T]) -> T:
        """Work that is done once for the file, whichever checks ask for it."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def origin(self, dag_or_task: Any) -> Location:
        """The line that made it."""
        return self._origins.get(id(dag_or_task), (None, Location(self.path)))[1]

    def place(self, dag_or_task: Any, places: Sequence[tuple[str, int]]) -> Location:
        """The innermost of `places` that is in the Dag file, or else the line of the task or Dag that leads there."""
        if any(self.locator.in_file(path) for path, _ in places):
            return self.locator.locate(places)
        origin = self.origin(dag_or_task)
        return Location(origin.path, origin.line, Location(*places[0]) if places else origin.via)

    def is_placeholder(self, value: object) -> bool:
        """Whether it was made from a placeholder, so that the running check must pass it over.

        This is for what a check leaves out before it has a finding. A finding says what it rests on instead.
        """
        is_made_up = self.job.placeholders.tries > 0 and holds_placeholder(value)
        self._unsure.update([self._check] if is_made_up else [])
        return is_made_up

    @cached_property
    def trees(self) -> dict[str, ast.Module]:
        """The Dag file, or each member of the zip that was imported, by path."""
        members = {*self.modules.values(), *(failure.location.path for failure in self.failures)}
        paths = [self.path] if self.path.endswith(".py") else sorted(filter(self.locator.in_file, members))
        return {path: shared_tree(read_source(path)) for path in paths if path.endswith(".py")}

    @property
    def sources(self) -> tuple[str, ...]:
        failed = (frame.path for failure in self.failures for frame in failure.frames)
        return tuple(sorted({*self.trees, *self.modules.values(), *failed, *self.template_files.values()}))

    @cached_property
    def source_text(self) -> str:
        """The text of the user's modules that it imported."""
        return masking.written_in(path for path in self.sources if path.endswith(".py"))

    @cached_property
    def masker(self) -> masking.Masker:
        """For a check that compares with masked text, or cuts text. All else is masked when the record arrives."""
        return masking.Masker(self.lookups.secrets, lambda: masking.public_text(self.sources, self.dags))

    def round_trip(self, dag: Any) -> RoundTrip:
        if dag.dag_id not in self._round_trips:
            trip = self._round_trips[dag.dag_id] = RoundTrip()
            started = time.perf_counter()
            try:
                trip.text = processor.serialize(dag)
                trip.scheduler_dag = processor.deserialize(trip.text)
            except Exception as error:
                trip.failure = self.locator.failure(error, self.origin(dag), dag.dag_id)
            trip.seconds = time.perf_counter() - started
        return self._round_trips[dag.dag_id]

    def next_run(self, dag: Any) -> Any:
        """Airflow's `DagRunInfo`, if a schedule gives the Dag a dated run."""
        if timetables.runs_by_time(dag) and (scheduler_dag := self.round_trip(dag).scheduler_dag):
            return timetables.next_run(scheduler_dag)
        return None

    @cached_property
    def sampled(self) -> list[Any]:
        """The Dags that this job serializes."""
        cutoff = self.job.cutoff
        chosen = [dag for dag in self.dags if not cutoff or sample_rank(dag.dag_id, self.settings) <= cutoff]
        return chosen if self.job.serialize else []

    @cached_property
    def described(self) -> dict[str, CorpusDag]:
        """The Dags as plain values, by id."""
        described = {dag.dag_id: _describe_dag(dag, self) for dag in self.dags}
        for dag in self.sampled:
            trip = self.round_trip(dag)
            described[dag.dag_id] = replace(
                described[dag.dag_id],
                sampled=True,
                serialized=json.loads(trip.text)["dag"] if trip.text and self.job.keep_serialized else None,
                serialization_error=trip.failure.message if trip.failure else None,
                serialization_seconds=trip.seconds,
            )
        return described

    @contextmanager
    def _watching(self, in_pytest: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for check in self.job.checks:
                if watch := check.hook("watch"):
                    stack.enter_context(watch(self))
            stack.enter_context(watch_environment(self.user_code, self.lookups.note_environment_read))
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
        """Notes each use of the clock, of chance and of the network."""
        with watch_clock(self.user_code, self._saw_clock), watch_network(self._saw_attempt):
            sockets = open_sockets()
            dice = random.getstate()
            yield
        if not self.attempts:
            self.attempts = {
                (Location(self.path), left): None for left in connections_of(open_sockets() - sockets)
            }
        if random.getstate() != dice:
            self.unsteady["chance", Location(self.path)] = None

    def _saw_dag(self, real: Callable[..., Any], cls: type, dag: Any) -> Any:
        function = _dag_function_on_stack()
        self.made.append(dag)
        self._origins[id(dag)] = (
            dag,
            self.locator.function(function) if function else self.locator.maker_of(dag),
        )
        return real(cls, dag)

    def _saw_task(self, real: Callable[..., Any], dag: Any, task: Any) -> Any:
        __tracebackhide__ = True
        # The object is kept so that its id is not given to another.
        self._origins.setdefault(id(task), (task, self.locator.maker_of(task)))
        return real(dag, task)

    def _saw_template(self, real: Callable[..., Any], *args: Any) -> Any:
        text, path, is_fresh = real(*args)
        self.template_files[text] = path
        return text, path, is_fresh

    def _saw_clock(self, kind: str) -> float:
        self.unsteady[kind, place := self.locator.here()] = None
        return self.clock_shift(place)

    def _saw_attempt(self, attempt: Attempt) -> None:
        # Without a frame of the file, Airflow or a policy is at work, and the parse is still not repeatable.
        is_own = bool(self.locator.stack())
        self.attempts[self.locator.here(outermost=True), attempt if is_own else Attempt("other")] = None

    def _failure(self, error: processor.LoadError) -> Failure:
        at = self.origin(error.dag) if error.dag is not None else Location(error.path)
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
    """The option airflow_dag_parse_timeout outranks the processor's own limit."""
    limit, ceiling = processor.import_timeout(path), processor.processor_timeout()
    if limit <= 0:
        return ceiling
    return limit if "parse_timeout" in state.settings.given or ceiling <= 0 else min(limit, ceiling)


def _dag_function_on_stack() -> CodeType | None:
    frame = sys._getframe(1)
    for _ in range(10):
        if frame.f_code.co_name == "factory" and frame.f_globals["__name__"] == names.DAG.__module__:
            return getattr(frame.f_locals.get("f"), "__code__", None)
        frame = frame.f_back or frame
    return None


@contextmanager
def _wrapping(hook: Callable[..., Any], path: str) -> Iterator[None]:
    """Enters a `pytest_airflow_wrap_parse` hook, in whichever style it is written."""
    try:
        with ExitStack() as stack:
            result = hook(**({"path": Path(path)} if "path" in inspect.signature(hook).parameters else {}))
            if isinstance(result, Generator):
                # It may return without yielding, for a file that it has no business with.
                next(result, None)
                stack.callback(result.close)
                stack.callback(next, result, None)
            elif result is not None:
                for manager in result if isinstance(result, list | tuple) else [result]:
                    stack.enter_context(manager)
            yield
    except WrapParseError:
        raise
    except Exception as error:
        raise WrapParseError(f"pytest_airflow_wrap_parse raised {type(error).__name__}: {error}") from error


def _describe_dag(dag: Any, file: ParsedFile) -> CorpusDag:
    origin = file.origin(dag)
    return CorpusDag(
        dag_id=dag.dag_id,
        tags=frozenset(map(str, dag.tags or ())),
        tasks=tuple(
            _describe_task(task, at if (at := file.origin(task)).line else origin) for task in dag.tasks
        ),
        can_be_scheduled=bool(dag.timetable.can_be_scheduled),
        catchup=bool(dag.catchup),
        fileloc=os.fspath(dag.fileloc),
        location=origin,
        schedule=timetables.schedule_text(dag),
        description=str(dag.description or ""),
    )


def _describe_task(task: Any, location: Location) -> CorpusTask:
    inputs, cls = operators.expand_inputs(task), operators.class_of(task)
    # A literal list is bounded even when its members are XComs.
    mapped_over = [
        value for given in inputs for value in (given.values() if isinstance(given, dict) else [given])
    ]
    module = (
        cls.__module__.split("_", 3)[3] if cls.__module__.startswith(processor.GENERATED) else cls.__module__
    )
    email, timeout = task.email or (), task.execution_timeout
    return CorpusTask(
        task_id=task.task_id,
        owner=str(task.owner),
        pool=str(task.pool),
        is_mapped=bool(inputs),
        mapped_over_runtime_data=any(
            operators.is_xcom(value) or type(value).__name__ == "MappedArgument" for value in mapped_over
        ),
        max_active_tis_per_dag=task.max_active_tis_per_dag if inputs else None,
        location=location,
        operator=f"{module}.{cls.__qualname__}",
        retries=int(task.retries or 0),
        email=(email,) if isinstance(email, str) else tuple(map(str, email)),
        email_on_failure=bool(getattr(task, "email_on_failure", False)),
        execution_timeout=timeout if isinstance(timeout, timedelta) else None,
        queue=str(task.queue),
        pool_slots=task.pool_slots,
        trigger_rule=str(getattr(task.trigger_rule, "value", task.trigger_rule)),
        upstream=tuple(sorted(task.upstream_task_ids)),
        downstream=tuple(sorted(task.downstream_task_ids)),
    )
