"""Every scheduled Dag has a first run, and runs on the schedule that was written for it."""

from collections.abc import Iterator

from pytest_windtunnel.checks import wording
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus, Observation
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    yield from map(_observed, corpus.observations("schedule"))
    for dag in corpus.dags.values():
        if failure := dag.first_run_failure:
            yield Finding(
                failure.location,
                f"Dag {dag.dag_id!r} cannot compute its first run from {dag.schedule!r}: {failure.message}",
                "Correct the schedule. The scheduler only logs this error, and never starts a run.",
                frames=failure.frames,
            )
        elif dag.can_be_scheduled and dag.serialization_error:
            yield Finding(
                dag.location,
                f"Dag {dag.dag_id!r} has no first run, because it never reaches the scheduler",
                "Make it pass test_dag_serialization_roundtrip.",
                detail=dag.serialization_error,
            )


def _observed(fault: Observation) -> Finding:
    who = wording.subject(fault)
    if fault.kind == "reversed":
        return Finding(
            fault.location,
            f"{who} has an end_date before its start_date, so it is never scheduled",
            "Correct the dates, which may come from default_args.",
            warning=not fault.data["by_time"],
            detail="start_date {}, end_date {}".format(*fault.quotes),
        )
    if fault.kind == "no_run":
        message = f"{who} has no run between its start_date and its end_date"
        return Finding(fault.location, message, "Correct the dates or the schedule.")
    name = fault.data["name"]
    return Finding(
        fault.location,
        f"{who} has {name!r} in default_args, where it is ignored",
        f"Pass `{'schedule' if name in ('schedule_interval', 'timetable') else name}` to the Dag itself.",
        cause=None if fault.data["unscheduled"] else f"{name} in default_args",
        warning=not fault.data["unscheduled"],
    )
