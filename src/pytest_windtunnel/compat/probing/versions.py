"""What decides whether a parse makes a new version of a Dag."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

from airflow.models.serialized_dag import SerializedDagModel

from pytest_windtunnel.compat.version import AIRFLOW

HAS_VERSIONS = AIRFLOW >= (3, 0)
_OWN_OBJECT = re.compile(r"(<airflow\.[\w.]+ object) at 0x\w+>")


def without_own_addresses(text: str) -> str:
    """Older versions serialize some of Airflow's own objects by their address, and no Dag author can help it."""
    return _OWN_OBJECT.sub(r"\1>", text)


def version_hash(text: str) -> str | None:
    return SerializedDagModel.hash(json.loads(text)) if HAS_VERSIONS else None


def leaves(text: str) -> Iterator[tuple[str, list[str], str]]:
    """Each value of a serialized Dag, as its task's id (empty for the Dag's own), its path and its text."""
    dag = json.loads(text)["dag"]
    for wrapped in dag.pop("tasks"):
        task = wrapped.get("__var", wrapped)
        task = {**task.pop("partial_kwargs", {}), **task}
        yield from ((task["task_id"], *leaf) for leaf in _fields(task))
    yield from (("", *leaf) for leaf in _fields(dag))


def _fields(owner: dict[str, Any]) -> Iterator[tuple[list[str], str]]:
    for name, value in owner.items():
        if name == "params" and isinstance(value, list):
            yield [name], ", ".join(str(key) for key, _ in value)
            value = {key: param for key, param in value}  # noqa: C416
        yield from _flatten(value, [name.lstrip("_")])


def _flatten(value: Any, path: list[str]) -> Iterator[tuple[list[str], str]]:
    if isinstance(value, dict):
        for key, member in value.items():
            if key != "__type":
                yield from _flatten(member, path if key == "__var" else [*path, key])
    elif isinstance(value, float) and path[-1].endswith("_date"):
        yield path, datetime.fromtimestamp(value, timezone.utc).isoformat()
    elif not isinstance(value, list):
        yield path, str(value)
    elif all(isinstance(member, str) for member in value):
        # Airflow sorts these before it hashes them.
        yield path, str(sorted(value))
    else:
        for index, member in enumerate(value):
            yield from _flatten(member, [*path, str(index)])
