"""Take out of a serialized Dag whatever depends on the process, the hash seed or the checkout."""

from __future__ import annotations

import ast
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

_LOCATIONS = ("fileloc", "relative_fileloc", "_processor_dags_folder")
# Lists that Airflow, or common operators, fill by walking a set.
_UNORDERED = {"tags", "template_fields", "template_ext", "dag_dependencies", "deps", "_operator_extra_links"}
_UNORDERED |= {f"{side}stream_{what}_ids" for side in ("up", "down") for what in ("task", "group")}
_ACCIDENTS = re.compile(r" at 0x[0-9a-f]{6,}|(?<=unusual_prefix_)[0-9a-f]{40}_")
_HOME = re.compile(r"(/[^/\s'\"]+)*/windtunnel-\w{8}(/gw\d+-\w{8})?")
_BRACES = re.compile(r"\{[^{}]+,[^{}]+\}")


def render(snapshot: Any) -> str:
    return json.dumps(snapshot, indent=2, sort_keys=True) + "\n"


def without_accidents(text: str) -> str:
    """Without addresses, the run's temporary home and the order of sets."""
    return _BRACES.sub(_sorted_set, _ACCIDENTS.sub("", _HOME.sub("<airflow_home>", text)))


def normalize(serialized: Mapping[str, Any], folders: Mapping[str, str]) -> dict[str, Any]:
    """`folders` maps the absolute paths of this checkout to the names that stand for them."""
    names = {sys.prefix: "<python>", **folders}
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    paths = re.compile(rf"(?<![\w./-])({longest_first})(?![\w.-])")

    def clean(value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            text = paths.sub(lambda match: names[match[0]], _HOME.sub("<airflow_home>", value))
            return without_accidents(text)
        if isinstance(value, list):
            members = [clean(member) for member in value]
            return sorted(members, key=render) if key in _UNORDERED else members
        if isinstance(value, dict):
            if value.get("__type") in ("set", "frozenset"):
                return {**value, "__var": clean(value["__var"], "tags")}
            return {clean(name): clean(member, name) for name, member in value.items()}
        return value

    snapshot = clean({key: value for key, value in serialized.items() if key not in _LOCATIONS})
    snapshot["tasks"].sort(key=lambda task: task.get("__var", task)["task_id"])
    return snapshot


def _sorted_set(match: re.Match[str]) -> str:
    """Airflow stores some values as their repr, and that of a set follows the hash seed."""
    try:
        node = ast.parse(match[0], mode="eval").body
    except (SyntaxError, ValueError):
        return match[0]
    # Only Python's own spelling is touched: the order within a shell's {a,b} matters.
    if not isinstance(node, ast.Set) or ast.unparse(node) != match[0] or "'" not in match[0]:
        return match[0]
    return "{" + ", ".join(sorted(map(ast.unparse, node.elts))) + "}"
