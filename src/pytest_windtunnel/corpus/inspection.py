"""Import one Dag file in this process, and write down what happened."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from pytest_windtunnel.compat.parsing import describe, loading, lookups, origins, processor, serialization
from pytest_windtunnel.corpus import sampling, wrapping
from pytest_windtunnel.corpus.jobs import PAYLOAD, SERIALIZE, TIMED_OUT, Job, Setup
from pytest_windtunnel.corpus.observers import observers
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.records import CorpusDag, CorpusTask, Failure, FileRecord, Location
from pytest_windtunnel.corpus.secrets import Lookups
from pytest_windtunnel.corpus.usercode import Locator, UserCode


class Inspection:
    def __init__(
        self, job: Job, setup: Setup, user_code: UserCode, reveal: Callable[[set[str]], None]
    ) -> None:
        self.scene = Scene(job, Locator(job.path, user_code))
        self.lookups = Lookups(self.scene.locator, job.root, setup.seeds, job.placeholders, reveal)
        self.timeout = _timeout(job.path, setup)
        self.seconds = 0.0
        self._job, self._setup = job, setup
        self._observers = observers(job.wants)
        self._notes: list[str] = []

    def load(self, bag: Any) -> None:
        scene, path = self.scene, self._job.path
        newest = next(reversed(sys.modules))
        started = time.perf_counter()
        if refusal := loading.refusal(path, Path(self._job.root)):
            loaded = loading.Loaded([], [refusal])
        else:
            with self._watching():
                # The listing has applied safe mode already, except to the members of a zip.
                safe_mode = not path.endswith(".py") and processor.safe_mode()
                loaded = loading.load_file(bag, path, safe_mode=safe_mode)
        self.seconds = time.perf_counter() - started
        scene.dags = loaded.dags
        # Copying sys.modules beforehand would touch, and so copy, a thousand of the template's pages.
        scene.modules = scene.locator.user_code.modules([*takewhile(newest.__ne__, reversed(sys.modules))])
        scene.failures = [
            self._failure(error) for error in (*loaded.errors, *loading.storage_errors(loaded.dags))
        ]

    def record(self) -> FileRecord:
        dags = tuple(self._describe(dag) for dag in self.scene.dags)
        for topic, observer in self._observers.items():
            try:
                self.scene.observations += observer.inspect(self.scene) if observer.inspect else ()
            except Exception as error:
                # Our fault or an odd object of the user's; neither proves the file wrong.
                reason = self.scene.locator.failure(error).message
                self._notes.append(f"was not fully checked: inspecting its {topic} raised {reason}")
        return FileRecord(
            path=self._job.path,
            seconds=self.seconds,
            timeout=self.timeout,
            dags=dags,
            failures=tuple(
                sorted(self.scene.failures, key=lambda each: (each.location.path, each.dag_id or ""))
            ),
            lookups=self.lookups.seen,
            observations=tuple(self.scene.observations),
            notes=tuple(self._notes),
        )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(lookups.listen(self.lookups))
            stack.enter_context(origins.watch(self.scene.saw_dag, self.scene.saw_task))
            for observer in self._observers.values():
                if observer.watch:
                    stack.enter_context(observer.watch(self.scene))
            for wrapper in self._setup.wrappers:
                wrapping.enter(stack, wrapper, self._job.path)
            yield

    def _failure(self, error: loading.LoadError) -> Failure:
        at = self.scene.origin(error.dag) if error.dag is not None else Location(error.path)
        if isinstance(error.error, UnicodeDecodeError) and not error.error.__traceback__:
            at = Location(error.path, error.error.object.count(b"\n", 0, error.error.start) + 1)
        failure = self.scene.locator.failure(error.error, at, getattr(error.dag, "dag_id", None))
        if loading.is_timeout(error.error):
            return replace(failure, kind="timeout", message=TIMED_OUT.format(self.timeout))
        if failure.kind == "AirflowTimetableInvalid" and error.dag is not None:
            schedule = describe.describe_dag(error.dag)["schedule"]
            return replace(failure, message=f"{failure.message} (its schedule is {schedule!r})")
        return failure

    def _describe(self, dag: Any) -> CorpusDag:
        origin = self.scene.origin(dag)
        tasks = tuple(
            CorpusTask(
                **describe.describe_task(task),
                location=place if (place := self.scene.origin(task)).line else origin,
            )
            for task in dag.tasks
        )
        job = self._job
        chosen = SERIALIZE in job.wants and (
            not job.cutoff or sampling.rank(job.seed, dag.dag_id) <= job.cutoff
        )
        outcome = self._round_trip(dag, origin) if chosen else {}
        return CorpusDag(**describe.describe_dag(dag), tasks=tasks, location=origin, **outcome)

    def _round_trip(self, dag: Any, origin: Location) -> dict[str, Any]:
        outcome: dict[str, Any] = {"sampled": True}
        started, step = time.perf_counter(), "serialize"
        try:
            text = self.scene.serialized[dag.dag_id] = serialization.serialize(dag)
            if PAYLOAD in self._job.wants:
                outcome["serialized"] = json.loads(text)["dag"]
            step = "deserialize"
            scheduler_dag = self.scene.scheduler_dags[dag.dag_id] = serialization.deserialize(text)
            step = "first_run"
            if dag.timetable.can_be_scheduled:
                serialization.first_run(scheduler_dag)
        except Exception as error:
            failure = outcome[f"{step}_failure"] = self.scene.locator.failure(error, origin, dag.dag_id)
            if step != "first_run":
                outcome["serialization_error"] = failure.message
        return {**outcome, "serialization_seconds": time.perf_counter() - started}


def _timeout(path: str, setup: Setup) -> float:
    limit, ceiling = processor.import_timeout(path), processor.processor_timeout()
    if limit <= 0:
        return ceiling
    return limit if setup.own_timeout or ceiling <= 0 else min(limit, ceiling)
