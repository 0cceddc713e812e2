"""Every file imports in time, and no two Dags claim one dag_id."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_windtunnel.checks.shared import import_advice, upgrade_advice
from pytest_windtunnel.compat import timetables
from pytest_windtunnel.compat.version import IS_UNTESTED, UNTESTED_NOTE
from pytest_windtunnel.errors import MissingNameError
from pytest_windtunnel.parsing.jobs import TIMED_OUT
from pytest_windtunnel.parsing.records import OWN_FAILURE, DagCorpus, Failure, FileRecord, Finding, Location
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

SLOW = "SlowDagParseWarning"


def check_file(file: ParsedFile) -> Iterator[Finding]:
    by_id: dict[str, list[Any]] = {}
    # One without tasks is a stand-in, and a copy made by calling a factory twice loses nothing.
    for dag in file.made if len(file.made) > len(file.dags) else ():
        if getattr(dag, "task_dict", None):
            by_id.setdefault(dag.dag_id, []).append(dag)
    for dag in file.dags:
        if len(twins := by_id.get(dag.dag_id, [])) > 1 and len(set(map(_outline, twins))) > 1:
            yield Finding(
                file.origin(twins[-1]),
                f"Dag id {dag.dag_id!r} is used by {len(twins)} different Dags of this file",
                "Give each Dag its own id. Production keeps any one of them, and says nothing.",
            )


def _outline(dag: Any) -> str:
    """Equal for two Dags that do the same, as far as their templated fields show."""
    fields = [
        (task.task_id, [getattr(task, name, None) for name in task.template_fields]) for task in dag.tasks
    ]
    return re.sub(r"0x[0-9a-f]+", "", repr((timetables.schedule_text(dag), fields)))


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    """Import errors are judged here, since the child may not have survived them."""
    folder = corpus.folder
    for record in folder.files:
        yield from (_failure(failure, record, settings) for failure in record.failures)
        yield from _slowness(record, settings)
        if record.excused:
            yield _needs_values(record.excused, record)
        for dag in record.dags:
            if (first := corpus.dags[dag.dag_id]) is not dag:
                yield Finding(
                    dag.location,
                    f"Dag id {dag.dag_id!r} is also used by {first.location.path}",
                    "Give each Dag its own id. In production the two files overwrite each other on every parse.",
                )
    for source, error in sorted(folder.listing.plugin_errors.items()):
        fix = "Airflow carries on without it, so what it registers is missing. "
        fix += upgrade_advice.for_error(error, source)
        yield Finding(
            Location(source),
            f"the plugin does not load: {error}",
            fix.strip(),
            warning=True,
            cause=error,
            subject=("plugin",),
        )
    # These say how the run went, which the machine's load may decide.
    yield from (Finding(Location(folder.path), note, warning=True, category=SLOW) for note in folder.notes)


def _failure(failure: Failure, record: FileRecord, settings: Settings) -> Finding:
    if failure.kind in (OWN_FAILURE, MissingNameError.__name__):
        return _own_failure(failure)
    message, _, detail = failure.message.partition("\n")
    if failure.dag_id:
        message = f"Dag {failure.dag_id!r} is refused: {message}"
    if failure.kind in ("timeout", "crash", "exit", "SystemExit", "EOFError") or settings.verbose:
        detail += f"\nIts output:\n{record.output}" if record.output.strip() else ""
    # Only the same old spelling, missing package, or words from one helper are sure to be one fault.
    in_helper = f"{failure.location.via} {message}" if failure.location.via else None
    spelling = upgrade_advice.for_error(failure.message, (failure.location.via or failure.location).path)
    cause = spelling or failure.missing_module or in_helper
    fix = spelling or import_advice.fix_for(failure, record, settings)
    return Finding(
        failure.location,
        message,
        fix,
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


def _needs_values(failure: Failure, record: FileRecord) -> Finding:
    keys = [
        f"{lookup.kind.capitalize()} {lookup.key!r}" for lookup in record.placeholders if lookup.has_fallback
    ]
    error = failure.message.partition("\n")[0]
    return Finding(
        failure.location,
        f"fails on the default of a Variable, and imports with a placeholder: {error}",
        f"Correct the default, or seed {import_advice.listed(keys)} if production has a value.",
        warning=True,
        cause=f"{failure.location.via or failure.location} {error}",
        subject=("default",),
    )


def _slowness(record: FileRecord, settings: Settings) -> Iterator[Finding]:
    if record.failures or record.timeout <= 0:
        return
    took = f"It took {record.seconds:.2f} s."
    if record.seconds > record.timeout:
        yield Finding(
            Location(record.path), TIMED_OUT.format(record.timeout), import_advice.TOO_SLOW, detail=took
        )
    elif record.is_slow(settings.slowpoke_ratio):
        message = f"takes over {settings.slowpoke_ratio:.0%} of the parse timeout of {record.timeout:g} s"
        yield Finding(
            Location(record.path),
            message,
            import_advice.TOO_SLOW,
            True,
            detail=took,
            category=SLOW,
        )
