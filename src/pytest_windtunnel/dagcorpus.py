"""The records behind the `dag_corpus` fixture."""

from pytest_windtunnel.parsing.records import (
    CorpusDag,
    CorpusDagFileStat,
    CorpusTask,
    DagCorpus,
    SecretsLookup,
    dags_under,
)

__all__ = ["CorpusDag", "CorpusDagFileStat", "CorpusTask", "DagCorpus", "SecretsLookup", "dags_under"]
