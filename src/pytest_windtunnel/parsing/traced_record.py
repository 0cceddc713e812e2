"""Give a file's record the inputs that its parse read, or the reason why the same inputs may give another record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import FileRecord, Miss
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace, joined


def with_inputs(
    record: FileRecord,
    file: ParsedFile,
    trace: InputTrace,
    preloaded_inputs: dict[str, str] | None,
    preloaded_at: Mapping[str, tuple[str, int]],
) -> FileRecord:
    """The last two arguments say what the libraries read that were imported ahead, and where."""
    if file.is_dated or file.unsteady:
        trace.note_today()
    trace.note_native_reads(record.sources, file.lookups.secrets, preloaded_inputs or {})
    reason = _use_of_network(file) or trace.unrepeatable or _failure_of_machine(file) or _unjudged_draw(file)
    if reason:
        return replace(record, unrepeatable=reason)
    inputs = joined(preloaded_inputs, trace.inputs)
    return replace(record, inputs=inputs, read_at={**preloaded_at, **trace.read_at})


def _use_of_network(file: ParsedFile) -> Miss | None:
    for place, _ in file.attempts:
        return Miss("uses the network", location=place.via or place)
    return None


def _failure_of_machine(file: ParsedFile) -> Miss | None:
    for failure in file.all_failures():
        place = failure.location.via or failure.location
        if failure.is_fatal:
            return Miss("crashed or timed out", location=place)
        if failure.may_be_the_machines:
            return Miss("failed in a way that the machine may have caused", location=place)
    return None


def _unjudged_draw(file: ParsedFile) -> Miss | None:
    """A reading of the clock, or a random value, that may have decided the record without becoming a finding."""
    if _are_draws_judged(file):
        return None
    for kind, place in file.unsteady:
        if kind == "clock":
            return Miss("reads the clock", location=place.via or place)
        return Miss("draws a random value", location=place.via or place)
    return None


def _are_draws_judged(file: ParsedFile) -> bool:
    """A check that parses again, under other clocks and seeds, makes a finding of each draw that reaches a Dag."""
    for failure in file.failures:
        # That check passes over a file that fails, and any failure but these may be the clock's doing.
        if file.dags or not (failure.missing_module or failure.kind == "SyntaxError"):
            return False
    return not file.dags or any(check.hook("trials") for check in file.job.checks)
