"""What a check's `describe_file` noted of each file, as its `check_folder` reads it."""

from typing import TypeVar

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.records import DagCorpus

Facts = TypeVar("Facts")


def facts_of(corpus: DagCorpus, check: str, kind: type[Facts]) -> list[Facts]:
    """The facts of each file, in the folder's order. A file whose parse or whose check crashed has none."""
    records = [record for record in corpus.folder.files if check in record.facts]
    return [codec.decode(kind, record.facts[check]) for record in records]
