"""Every file imports in time, and no two Dags claim one dag_id."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_windtunnel.compat import timetables
from pytest_windtunnel.parsing.jobs import TIMED_OUT
from pytest_windtunnel.parsing.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.placeholders import keys_to_seed
from pytest_windtunnel.parsing.records import DagCorpus, Failure, FileRecord, Finding, Location
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_FIXES = {
    "timeout": "Move slow work into a task. Production parses the file again every few seconds.",
    "crash": "Move the native code that crashes into a task, or pin a build of it that works.",
    "exit": 'Take the exit out, or put it under `if __name__ == "__main__":`.',
    "SystemExit": 'Take the exit out, or put it under `if __name__ == "__main__":`.',
    "EOFError": "Nobody answers a prompt in production. Take the value from a param or the environment.",
    "UnicodeDecodeError": "Save the file as UTF-8. Airflow reads it as that, whatever encoding it declares.",
    "AirflowDagCycleException": "Remove one of the dependencies that form the cycle.",
    "AirflowClusterPolicyViolation": "Change the Dag so that the cluster policy accepts it.",
    "AirflowTimetableInvalid": "Correct the Dag's schedule.",
    "WrapParseError": "Correct the hook in conftest.py. The Dag file itself was not checked.",
    "SyntaxError": "Correct the syntax.",
    "ImportError": "Import the name from where the installed version keeps it.",
}
_USUAL_FIX = "Fix the error. Production shows it as an import error, and the file's Dags do not run."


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
        yield from (Finding(Location(record.path), note, warning=True) for note in record.notes)
        for dag in record.dags:
            if (first := corpus.dags[dag.dag_id]) is not dag:
                yield Finding(
                    dag.location,
                    f"Dag id {dag.dag_id!r} is also used by {first.location.path}",
                    "Give each Dag its own id. In production the two files overwrite each other on every parse.",
                )
    for source, error in sorted(folder.listing.plugin_errors.items()):
        fix = "Airflow carries on without it, so what it registers is missing."
        yield Finding(Location(source), f"the plugin does not load: {error}", fix, warning=True, cause=error)
    yield from (Finding(Location(folder.path), note, warning=True) for note in folder.notes)


def _failure(failure: Failure, record: FileRecord, settings: Settings) -> Finding:
    message, _, detail = failure.message.partition("\n")
    if failure.dag_id:
        message = f"Dag {failure.dag_id!r} is refused: {message}"
    if failure.kind in ("timeout", "crash", "exit", "SystemExit", "EOFError") or settings.verbose:
        detail += f"\nIts output:\n{record.output}" if record.output.strip() else ""
    fix = _FIXES.get(failure.kind, _USUAL_FIX)
    if failure.missing_module and not holds_placeholder(failure.missing_module):
        fix = _missing_module_fix(failure.missing_module, settings)
    elif keys := keys_to_seed(record, failure):
        fix = (
            f"It ran on placeholders, and may need a real value: seed {', '.join(keys)} in an export file or "
            "the environment. If it connects at import, patch that client with pytest_airflow_wrap_parse."
        )
    # Only the same words from the same helper, or the same missing package, are sure to be one fault.
    cause = failure.missing_module or (failure.location.via and f"{failure.location.via} {message}")
    return Finding(
        failure.location, message, fix, cause=cause or None, frames=failure.frames, detail=detail.strip()
    )


def _missing_module_fix(module: str, settings: Settings) -> str:
    top = module.partition(".")[0]
    if top != "airflow" and any((settings.root / name).exists() for name in (top, f"{top}.py")):
        return (
            "Airflow puts only the Dag, plugins and config folders on sys.path. "
            "If production adds the project's root, say so with `pythonpath = .` in pytest's configuration."
        )
    return f"Install the package that provides {module!r}, here and in production, or correct the import."


def _slowness(record: FileRecord, settings: Settings) -> Iterator[Finding]:
    if record.failures or record.timeout <= 0:
        return
    took = f"It took {record.seconds:.2f} s."
    if record.seconds > record.timeout:
        yield Finding(Location(record.path), TIMED_OUT.format(record.timeout), _FIXES["timeout"], detail=took)
    elif record.seconds > record.timeout * settings.slowpoke_ratio:
        message = f"takes over {settings.slowpoke_ratio:.0%} of the parse timeout of {record.timeout:g} s"
        yield Finding(
            Location(record.path),
            message,
            _FIXES["timeout"],
            True,
            detail=took,
            category="SlowDagParseWarning",
        )
