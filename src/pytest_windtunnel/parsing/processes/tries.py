"""The parses that one file gets: after a crash, with placeholders, without preloading, and as trials."""

from __future__ import annotations

import re
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.jobs import FileCheck, Job, StartState
from pytest_windtunnel.parsing.lookups.placeholders import furthest
from pytest_windtunnel.parsing.processes import new_interpreter
from pytest_windtunnel.parsing.records import Failure, FileRecord, Finding
from pytest_windtunnel.parsing.secret_parts import Secrets
from pytest_windtunnel.parsing.spies.input_tracing import joined

# Python's and Airflow's words for an argument that the callee does not take.
MISFIT = re.compile("unexpected keyword argument|Invalid arguments were passed")


class Try(NamedTuple):
    job: Job
    # Where nothing is preloaded.
    at_root: bool = False
    in_new_interpreter: bool = False


class Result(NamedTuple):
    # With true values.
    record: FileRecord
    secrets: Secrets
    # Whether libraries were loaded that production leaves to the file, and whether the file changed what they had read.
    was_preloaded: bool
    is_disturbed: bool
    fatal_signal: str | None


T = TypeVar("T")
Steps = Generator[Try, Result, T]


class Tries:
    """`run` yields each try, is sent its result, and returns the file's masked record."""

    def __init__(self, state: StartState) -> None:
        self._state = state
        self._inputs: dict[str, str] | None = {}
        self._secrets: Secrets = {}
        self._at_root = False
        self._in_new_interpreter = False

    def run(self, job: Job) -> Steps[FileRecord]:
        job, record = yield from self._settle(job)
        for check in job.checks:
            findings = yield from self._trials(check, job, record)
            record = replace(record, findings=(*record.findings, *findings)) if findings else record
        return masking.mask_record(replace(record, inputs=self._inputs), self._secrets, self._state.environ)

    def _once(self, job: Job) -> Steps[Result]:
        while True:
            result = yield Try(job, self._at_root, self._in_new_interpreter)
            self._secrets |= result.secrets
            if not self._in_new_interpreter and _may_be_the_forks_fault(result):
                self._at_root = self._in_new_interpreter = True
            elif result.is_disturbed:
                self._at_root = True
            else:
                # Each try decides what comes next, so the outcome rests on what all of them read.
                self._inputs = joined(self._inputs, result.record.inputs)
                return result

    def _settle(self, job: Job) -> Steps[tuple[Job, FileRecord]]:
        """The try that got furthest."""
        best: tuple[Job, FileRecord] | None = None
        # What went wrong among preloaded libraries, while that is being confirmed without them.
        unconfirmed = None
        while True:
            result = yield from self._once(job)
            if not best or furthest(best[1], result.record) is result.record:
                best = job, result.record
            may_stand_in = (
                self._state.settings.parse_secrets != "off" and result.record.failures != unconfirmed
            )
            if may_stand_in and (policy := job.placeholders.after(result.record)):
                job = replace(job, placeholders=policy)
                continue
            job, record = best
            if not self._is_in_doubt(result, record):
                break
            best, unconfirmed, self._at_root = None, record.failures or None, True
        return job, record if record.failures else replace(record, excused=job.placeholders.excused)

    def _trials(self, check: FileCheck, job: Job, record: FileRecord) -> Steps[list[Finding]]:
        if not (hook := check.hook("trials")):
            return []
        trials, answer = hook(record, lambda text: masking.masker_for(record, self._secrets).text(text)), None
        while True:
            try:
                argument = trials.send(answer)
            except StopIteration as done:
                return done.value
            trial = Job(job.path, job.root, (check,), placeholders=job.placeholders, argument=argument)
            result = yield from self._once(trial)
            if self._is_in_doubt(result, result.record):
                self._at_root = True
                result = yield from self._once(trial)
            answer = result.record

    def _is_in_doubt(self, latest: Result, record: FileRecord) -> bool:
        is_odd = not all(map(_is_the_files_own, record.failures))
        return latest.was_preloaded and (is_odd or record.is_slow(self._state.settings.slowpoke_ratio))


def _may_be_the_forks_fault(result: Result) -> bool:
    """Some libraries do not survive a fork. Where forks are unsafe, that may also show as a hang."""
    if result.fatal_signal:
        return True
    has_hung = any(failure.kind == "timeout" for failure in result.record.failures)
    return has_hung and not new_interpreter.forks_are_safe()


def _is_the_files_own(failure: Failure) -> bool:
    """Libraries that came in another order take away no module, name or parameter, and spoil no syntax."""
    is_misfit = failure.kind == "TypeError" and bool(MISFIT.search(failure.message))
    return bool(failure.missing_module) or is_misfit or failure.kind in ("SyntaxError", "NameError")
