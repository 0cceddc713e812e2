"""Merge the records of single files into one corpus. The order in which they arrived plays no part."""

from __future__ import annotations

import os
from dataclasses import replace
from datetime import timedelta
from types import MappingProxyType

from pytest_windtunnel.corpus.records import CorpusDag, CorpusDagFileStat, DagCorpus, Survey


def assemble(survey: Survey) -> DagCorpus:
    files = tuple(sorted(survey.files, key=lambda record: record.path))
    dags: dict[str, CorpusDag] = {}
    errors: dict[str, list[str]] = {}
    for record in files:
        for failure in record.failures:
            errors.setdefault(failure.location.path, []).append(str(failure))
        for dag in record.dags:
            if (first := dags.setdefault(dag.dag_id, dag)) is not dag:
                errors.setdefault(dag.fileloc, []).append(
                    f"AirflowDagDuplicatedIdException: Dag {dag.dag_id!r} is also defined in {first.fileloc}"
                )
    base = os.path.dirname(survey.folder) if survey.folder in survey.listing.files else survey.folder
    stats = (
        CorpusDagFileStat(
            file=record.path.removeprefix(base + os.sep),
            duration=timedelta(seconds=record.seconds),
            dag_num=len(record.dags),
            task_num=sum(len(dag.tasks) for dag in record.dags),
        )
        for record in files
    )
    return DagCorpus(
        dags=MappingProxyType(dict(sorted(dags.items()))),
        import_errors=MappingProxyType({path: "\n\n".join(texts) for path, texts in errors.items()}),
        dagbag_stats=tuple(sorted(stats, key=lambda stat: stat.duration, reverse=True)),
        runtime_lookups=tuple(lookup for record in files for lookup in record.lookups),
        producer_pid=survey.producer_pid,
        producer_worker=survey.producer_worker,
        survey=replace(survey, files=files),
    )
