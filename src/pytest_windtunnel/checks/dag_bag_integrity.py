"""Every file imports in time, and no two Dags claim one dag_id.

Import errors are judged in pytest, from the records, since a file's child may not have survived them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_windtunnel.checks.shared import import_advice, upgrade_advice
from pytest_windtunnel.compat import timetables
from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.compat.version import IS_UNTESTED, UNTESTED_NOTE
from pytest_windtunnel.errors import MissingNameError
from pytest_windtunnel.parsing.jobs import TIMED_OUT
from pytest_windtunnel.parsing.lookups.placeholders import key_in_words
from pytest_windtunnel.parsing.records import OWN_FAILURE, DagCorpus, Failure, FileRecord, Finding, Location
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

# The category of the warnings that the machine's load may decide.
SLOW = "SlowDagParseWarning"
# Failures of these kinds say little by themselves, so the file's output is shown with them.
_TERSE_KINDS = ("timeout", "crash", "exit", "SystemExit", "EOFError")


def check_file(file: ParsedFile) -> Iterator[Finding]:
    """Finds different Dags of one file that share an id. Airflow keeps only one, so the record cannot show them."""
    if len(file.made) <= len(file.dags):
        return
    made_by_id: dict[str, list[Dag]] = {}
    for dag in file.made:
        # Losing one without tasks loses nothing.
        if getattr(dag, "task_dict", None):
            made_by_id.setdefault(dag.dag_id, []).append(dag)
    for dag in file.dags:
        twins = made_by_id.get(dag.dag_id, [])
        if len(twins) > 1 and _differ(twins):
            yield Finding(
                file.origin(twins[-1]),
                f"Dag id {dag.dag_id!r} is used by {len(twins)} different Dags of this file",
                "Give each Dag its own id. Production keeps any one of them, and says nothing.",
            )


def _differ(dags: list[Dag]) -> bool:
    """Whether their schedules, tasks or templated fields differ. A factory that is called twice makes equal ones."""
    outlines = set()
    for dag in dags:
        parts: list[object] = [timetables.schedule_text(dag)]
        for task in dag.tasks:
            parts.append(task.task_id)
            parts.append([getattr(task, name, None) for name in task.template_fields])
        outlines.add(re.sub(r"0x[0-9a-f]+", "", repr(parts)))
    return len(outlines) > 1


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    folder = corpus.folder
    for record in folder.files:
        for failure in record.failures:
            if failure.kind in (OWN_FAILURE, MissingNameError.__name__):
                yield _own_failure(failure)
            else:
                yield _import_error(failure, record, settings)
        yield from _slowness(record, settings)
        if record.excused:
            yield _fails_on_default(record.excused, record)
        yield from _ids_of_earlier_files(record, corpus)
    for source, error in sorted(folder.listing.plugin_errors.items()):
        yield _broken_plugin(source, error)
    for note in folder.notes:
        yield Finding(Location(folder.path), note, warning=True, category=SLOW)


def _import_error(failure: Failure, record: FileRecord, settings: Settings) -> Finding:
    message, _, detail = failure.message.partition("\n")
    if failure.dag_id:
        message = f"Dag {failure.dag_id!r} is refused: {message}"
    if record.output.strip() and (failure.kind in _TERSE_KINDS or settings.verbose):
        detail += f"\nIts output:\n{record.output}"
    helper = failure.location.via
    new_spelling = upgrade_advice.for_error(failure.message, (helper or failure.location).path)
    # Only the same old spelling, missing package, or words from one helper are sure to be one fault.
    cause = new_spelling or failure.missing_module
    if not cause and helper:
        cause = f"{helper} {message}"
    return Finding(
        failure.location,
        message,
        new_spelling or import_advice.fix_for(failure, record, settings),
        cause=cause,
        frames=failure.frames,
        detail=detail.strip(),
    )


def _own_failure(failure: Failure) -> Finding:
    """The finding for a file that the plugin, through its own fault, could not check."""
    message, _, detail = failure.message.partition("\n")
    fix = "This is a failure of pytest-windtunnel, and the file may be right. Please report it."
    if IS_UNTESTED and UNTESTED_NOTE not in message:
        fix += f" {UNTESTED_NOTE}"
    return Finding(failure.location, f"was not checked: {message}", fix, cause=message, detail=detail)


def _slowness(record: FileRecord, settings: Settings) -> Iterator[Finding]:
    if record.failures or record.timeout <= 0:
        return
    place = Location(record.path)
    detail = f"It took {record.seconds:.2f} s."
    if record.seconds > record.timeout:
        yield Finding(place, TIMED_OUT.format(record.timeout), import_advice.TOO_SLOW, detail=detail)
    elif record.is_slow(settings.slowpoke_ratio):
        message = f"takes over {settings.slowpoke_ratio:.0%} of the parse timeout of {record.timeout:g} s"
        yield Finding(place, message, import_advice.TOO_SLOW, warning=True, detail=detail, category=SLOW)


def _fails_on_default(failure: Failure, record: FileRecord) -> Finding:
    keys = [key_in_words(lookup) for lookup in record.placeholders if lookup.has_fallback]
    error = failure.message.partition("\n")[0]
    return Finding(
        failure.location,
        f"fails on the default of a Variable, and imports with a placeholder: {error}",
        f"Correct the default, or seed {import_advice.listed(keys)} if production has a value.",
        warning=True,
        cause=f"{failure.location.via or failure.location} {error}",
        subject=("default",),
    )


def _ids_of_earlier_files(record: FileRecord, corpus: DagCorpus) -> Iterator[Finding]:
    for dag in record.dags:
        first = corpus.dags[dag.dag_id]
        if first is not dag:
            yield Finding(
                dag.location,
                f"Dag id {dag.dag_id!r} is also used by {first.location.path}",
                "Give each Dag its own id. In production the two files overwrite each other on every parse.",
            )


def _broken_plugin(source: str, error: str) -> Finding:
    new_spelling = upgrade_advice.for_error(error, source)
    fix = f"Airflow carries on without it, so what it registers is missing. {new_spelling}"
    return Finding(
        Location(source),
        f"the plugin does not load: {error}",
        fix.strip(),
        warning=True,
        cause=error,
        subject=("plugin",),
    )
