"""A serialized Dag in a form that is the same in every process and every checkout."""

from __future__ import annotations

import ast
import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytest_windtunnel.settings import Settings

_PATH_FIELDS = ("fileloc", "relative_fileloc", "_processor_dags_folder")
# The lists that Airflow, or common operators, fill by walking a set.
_UNORDERED_FIELDS = {
    "tags",
    "template_fields",
    "template_ext",
    "dag_dependencies",
    "deps",
    "_operator_extra_links",
    "upstream_task_ids",
    "downstream_task_ids",
    "upstream_group_ids",
    "downstream_group_ids",
}
# A memory address, or the hash of a path in the name that Airflow gives a Dag file's module.
_ACCIDENT = re.compile(r" at 0x[0-9a-f]{6,}|(?<=unusual_prefix_)[0-9a-f]{40}_")
_TEMPORARY_HOME = re.compile(r"(/[^/\s'\"]+)*/windtunnel-\w{8}(/gw\d+-\w{8})?")
_POSSIBLE_SET = re.compile(r"\{[^{}]+,[^{}]+\}")


def stable_form(serialized: Mapping[str, Any], clean_text: Callable[[str], str]) -> dict[str, Any]:
    """The Dag without the paths of its file, with each text cleaned, and with its tasks and sets sorted."""
    fields = {name: value for name, value in serialized.items() if name not in _PATH_FIELDS}
    dag = _cleaned(fields, clean_text)
    dag["tasks"].sort(key=lambda task: untagged(task)["task_id"])
    return dag


def untagged(serialized: dict[str, Any]) -> dict[str, Any]:
    """The fields of a serialized task, which newer versions wrap with a tag of its type."""
    return serialized.get("__var", serialized)


def _cleaned(value: object, clean_text: Callable[[str], str], *, is_unordered: bool = False) -> Any:
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, list):
        members = [_cleaned(member, clean_text) for member in value]
        if is_unordered:
            members.sort(key=as_text)
        return members
    if not isinstance(value, dict):
        return value
    if value.get("__type") in ("set", "frozenset"):
        return value | {"__var": _cleaned(value["__var"], clean_text, is_unordered=True)}
    cleaned = {}
    for name, member in value.items():
        cleaned[clean_text(name)] = _cleaned(member, clean_text, is_unordered=name in _UNORDERED_FIELDS)
    return cleaned


def as_text(serialized: object) -> str:
    """The JSON of a serialized Dag or a part of it, as a snapshot's file holds it."""
    return json.dumps(serialized, indent=2, sort_keys=True) + "\n"


def text_cleaner(settings: Settings, parsed_folder: str) -> Callable[[str], str]:
    """A function that takes out of a text whatever depends on the process or on where the checkout lies."""
    dag_folder = settings.dag_folder or Path(parsed_folder)
    # A run of one subfolder must give what a run of the whole would.
    whole = settings.configured_dag_folder
    if whole and dag_folder.is_relative_to(whole):
        dag_folder = whole
    labels = {sys.prefix: "<python>", str(dag_folder): "<dags>", str(settings.root): "<root>"}
    longest_first = sorted(labels, key=len, reverse=True)
    any_folder = "|".join(map(re.escape, longest_first))
    known_folder = re.compile(rf"(?<![\w./-])({any_folder})(?![\w.-])")

    def clean_text(text: str) -> str:
        # The home first, since it may lie within one of the folders.
        text = _TEMPORARY_HOME.sub("<airflow_home>", text)
        text = known_folder.sub(lambda match: labels[match[0]], text)
        return without_accidents(text)

    return clean_text


def without_accidents(text: str) -> str:
    """The text without memory addresses, the run's temporary home, and the order of sets."""
    text = _TEMPORARY_HOME.sub("<airflow_home>", text)
    text = _ACCIDENT.sub("", text)
    return _POSSIBLE_SET.sub(lambda match: _sorted_if_set(match[0]), text)


def _sorted_if_set(text: str) -> str:
    """The repr of a set of strings with its members sorted. Airflow stores some values as their repr."""
    try:
        node = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        return text
    # Only Python's own spelling is touched, since the order within a shell's {a,b} matters.
    if not isinstance(node, ast.Set) or ast.unparse(node) != text or "'" not in text:
        return text
    members = sorted(map(ast.unparse, node.elts))
    return "{" + ", ".join(members) + "}"
