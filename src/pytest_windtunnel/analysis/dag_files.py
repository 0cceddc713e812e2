"""Whether a file makes a Dag, as far as its words show. It is for files that are not parsed, and makes no finding."""

import re
from pathlib import Path

from pytest_windtunnel.parsing.user_code import read_source
from pytest_windtunnel.settings import Settings

_BUILDS_DAG = re.compile(rb"\bDAG\(|@dag\b|\bDbtDag\(|\bload_yaml_dags\(")
_NAMES_DAG = re.compile(rb"\bDAG\b")


def makes_dag(source: bytes) -> bool:
    """Whether the source calls `DAG`, `@dag` or a well-known factory."""
    return bool(_BUILDS_DAG.search(source))


def may_make_dag(source: bytes) -> bool:
    """Whether the source makes a Dag or so much as names the class. Ask this where a wrong "no" loses something."""
    return makes_dag(source) or bool(_NAMES_DAG.search(source))


def is_whole_folder(checked: Path, settings: Settings) -> bool:
    """Whether no Dag file can lie outside the folder that was checked."""
    configured = settings.configured_dag_folder
    if configured and configured != checked:
        return configured.is_relative_to(checked)
    if not checked.is_relative_to(settings.root):
        return True
    parts = checked.relative_to(settings.root).parts
    if len(parts) < 2:
        return True
    # It is a subfolder, so its siblings may be parts of the same Dag folder.
    for path in (settings.root / parts[0]).rglob("*.py"):
        if not path.is_relative_to(checked) and may_make_dag(read_source(str(path))):
            return False
    return True
