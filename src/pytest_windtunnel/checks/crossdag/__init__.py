"""What a Dag asks of other Dags is there to be had."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_windtunnel.checks import wording
from pytest_windtunnel.checks.crossdag import dates, outside
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus, Observation
from pytest_windtunnel.corpus.sealing import unsealed
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    noted = list(unsealed(corpus.observations("crossdag")))
    offers = {each.dag_id: each.data for each in reversed(noted) if each.kind == "dag"}
    references = [each for each in noted if each.kind in outside.VERBS]
    # Such a Dag's runs may have any date.
    triggered = {each.data["target"] for each in references if each.kind == "trigger"}
    unsure = {
        dag.dag_id
        for record in corpus.survey.files
        if wording.depends_on_lookups(record)
        for dag in record.dags
    }
    for each in references:
        if (target := each.data["target"]) in corpus.dags:
            known = {
                "task": [task.task_id for task in corpus.dags[target].tasks],
                "task group": offers[target]["groups"],
            }
            for what, names in (("task", each.data["tasks"]), ("task group", each.data["groups"])):
                for name in set(names) - set(known[what]):
                    yield _missing(
                        each, outside.VERBS[each.kind], what, name, target, known[what], target in unsure
                    )
            if each.data["deltas"] and target not in triggered:
                yield from _dates(
                    each, corpus, offers[each.dag_id], offers[target], bool({target, each.dag_id} & unsure)
                )
    for pull in unsealed(corpus.observations("references")):
        if pull.kind == "pull" and (target := pull.data["dag"]) != pull.dag_id and target in corpus.dags:
            tasks = [task.task_id for task in corpus.dags[target].tasks]
            if pull.data["source"] not in (None, *tasks):
                yield _missing(
                    pull, "pulls from", "task", pull.data["source"], target, tasks, target in unsure
                )
    yield from outside.dags(references, corpus, settings)
    yield from outside.assets(noted, settings)


def _missing(
    reference: Observation, verb: str, what: str, name: str, target: str, known: list[str], is_unsure: bool
) -> Finding:
    return Finding(
        reference.location,
        f"{wording.subject(reference)} {verb} {what} {name!r}, which Dag {target!r} does not have",
        wording.suggestion(name, known) + "An id includes those of the groups around it.",
        warning=is_unsure,
    )


def _dates(
    sensor: Observation, corpus: DagCorpus, ours: dict[str, Any], theirs: dict[str, Any], is_unsure: bool
) -> Iterator[Finding]:
    target = sensor.data["target"]
    start = f"{wording.subject(sensor)} waits for Dag {target!r}"
    if ours["dates"] and theirs["undated"]:
        message = f"{start}, whose runs have no logical date for it to match"
        yield Finding(
            sensor.location, message, "Schedule this Dag on an asset that the other one updates.", is_unsure
        )
    elif (
        ours["dates"]
        and theirs["dates"]
        and not all(dates.ever_meet(ours["dates"], theirs["dates"], delta) for delta in sensor.data["deltas"])
    ):
        schedules = " and ".join(repr(corpus.dags[str(each)].schedule) for each in (sensor.dag_id, target))
        minutes = dates.usual_gap(ours["dates"], theirs["dates"]) / 60
        yield Finding(
            sensor.location,
            f"{start} on a logical date that it never has",
            f"Set execution_delta to the time between their dates, such as timedelta(minutes={minutes:g}), "
            "or use execution_date_fn.",
            is_unsure,
            detail=f"The schedules are {schedules}.",
        )
