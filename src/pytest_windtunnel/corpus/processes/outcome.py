"""Turn what the supervisor saw of a child into a record, with every secret masked."""

from __future__ import annotations

import json
import linecache
import re
import signal
from dataclasses import dataclass, field, replace

from pytest_windtunnel.corpus import codec
from pytest_windtunnel.corpus.jobs import TIMED_OUT, Job
from pytest_windtunnel.corpus.masking import Masker
from pytest_windtunnel.corpus.records import Failure, FileRecord, Frame
from pytest_windtunnel.corpus.usercode import Locator, UserCode

_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@dataclass
class Outcome:
    job: Job
    record: bytes | None = None
    secrets: list[str] = field(default_factory=list)
    output: bytes = b""
    # Those that the child had to import for itself.
    libraries: list[str] = field(default_factory=list)
    # faulthandler's account of where the child was.
    stack: bytes = b""
    seconds: float = 0.0
    limit: float = 0.0
    imported: bool = False
    timed_out: bool = False
    # As in subprocess: minus the signal, if one ended it.
    status: int = 0
    # The signal that ended the first, forked try.
    first_signal: int | None = None


def to_record(outcome: Outcome, user_code: UserCode, known_secrets: frozenset[str]) -> FileRecord:
    output = outcome.output.decode(errors="replace")
    data = json.loads(outcome.record or codec.dumps(_death(outcome, user_code)))
    data["output"] = output
    if outcome.secrets:
        masker = Masker(outcome.secrets)
        data = masker.record(data)
        inputs, data["inputs"] = data["inputs"], None
        # A value that became an id or a pool must stay whole, and so the record is not for the cache.
        if inputs is not None and masker.text(text := json.dumps(data)) == text:
            data["inputs"] = inputs
    if known_secrets and (output or data["failures"] or data["observations"]):
        # A file can also read AIRFLOW_CONN_* straight from the environment.
        free = {key: data[key] for key in ("output", "failures", "observations")}
        data.update(Masker(known_secrets).record(free))
    record = codec.decode(FileRecord, data)
    if outcome.first_signal and outcome.record:
        note = (
            f"crashed with {_signal_name(outcome.first_signal)} in a forked process, and parsed in a new one"
        )
        return replace(record, notes=(*record.notes, note))
    return record


def _death(outcome: Outcome, user_code: UserCode) -> FileRecord:
    if outcome.timed_out and outcome.imported:
        kind, message = (
            "timeout",
            f"timed out: its Dags were not serialized and checked in {outcome.limit:g} s",
        )
    elif outcome.timed_out:
        kind, message = "timeout", TIMED_OUT.format(outcome.limit)
    elif outcome.status < 0:
        kind, message = "crash", f"crashed the interpreter with {_signal_name(-outcome.status)}"
    else:
        kind, message = (
            "exit",
            f"ended the process with exit status {outcome.status} before the parse was done",
        )
    locator = Locator(outcome.job.path, user_code)
    stack = [
        # faulthandler escapes whatever is not ASCII.
        (path.encode().decode("unicode_escape") if "\\" in path else path, int(line), function)
        for path, line, function in _FRAME.findall(outcome.stack.decode(errors="replace"))
    ]
    while stack and not locator.in_file(stack[-1][0]):
        stack.pop()
    frames = [
        Frame(*frame, linecache.getline(*frame[:2]).strip()) for frame in stack if frame[0] in user_code
    ]
    failure = Failure(
        locator.locate([frame[:2] for frame in stack]), kind, message, tuple(reversed(frames[:12]))
    )
    return FileRecord(outcome.job.path, outcome.seconds, outcome.limit, failures=(failure,))


def _signal_name(number: int) -> str:
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    return f"{name} ({signal.strsignal(number)})"
