"""Every Variable and Connection that the Dags name is in the team's export files, once one of that kind is named."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from pytest_windtunnel.analysis import jinja
from pytest_windtunnel.analysis.task_code import Call, TaskCode
from pytest_windtunnel.analysis.task_templates import TaskTemplates
from pytest_windtunnel.analysis.values import UNKNOWN, Named, Value, texts
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.compat import library, operators
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import DagCorpus, Finding, Location
from pytest_windtunnel.sandbox.seeds import PREFIXES, read_seeds, variable_for
from pytest_windtunnel.settings import Settings

_NAME = "test_keys_exist"
_OPTIONS = {"variable": "airflow_variables_files", "connection": "airflow_connections_files"}
_READERS = {
    "Variable.get": "variable",
    "BaseHook.get_connection": "connection",
    "Connection.get": "connection",
    "Connection.get_connection_from_secrets": "connection",
}
_WRITERS = ("Variable.set", "Variable.setdefault")


@dataclass(frozen=True)
class MissingKey:
    location: Location
    kind: str
    key: str
    # The Variable, if `key` is the path of a member that its JSON lacks.
    variable: str = ""
    nearest: str | None = None


@dataclass(frozen=True)
class FileKeys:
    missing: tuple[MissingKey, ...] = ()
    # The Variables that its tasks set.
    written: tuple[str, ...] = ()


class _Exports:
    """The keys that production is known to have. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        settings = file.settings
        seeds = read_seeds(settings) if settings.parse_secrets == "off" else file.seeds
        self._values: dict[str, Mapping[str, str]] = {
            "variable": seeds.variables,
            "connection": seeds.connections,
        }
        files = {"variable": settings.variables_files, "connection": settings.connections_files}
        # A secrets backend may have any key. Astro's file counts for the kinds that it has entries of.
        named = {kind for kind in files if files[kind] or (settings.astro_files and self._values[kind])}
        self.kinds = set() if settings.secrets_backend else named

    def value(self, kind: str, key: str) -> str | None:
        return os.environ.get(variable_for(kind, key)) or self._values[kind].get(key)

    def keys(self, kind: str) -> list[str]:
        prefix = PREFIXES[kind]
        return [
            key.removeprefix(prefix).lower() if key.startswith(prefix) else key for key in self._values[kind]
        ]


def describe_file(file: ParsedFile) -> FileKeys:
    exports = file.shared(_Exports)
    if not exports.kinds:
        return FileKeys()
    # Any other lookup at import found its key, had a default, or was caught.
    named: list[tuple[Location, str, tuple[str, ...]]] = [
        (at.location, at.kind, (at.key,))
        for at in file.lookups.seen
        if at.outcome == "placeholder" and not (at.is_one_of_many or at.by_library)
    ]
    written: set[str] = set()
    for dag in file.dags:
        for task in (None, *dag.tasks):
            with file.guarded():
                named += (
                    (file.origin(task or dag), "connection", (key,)) for key in _given_ids(file, task or dag)
                )
                named += _in_templates(file, dag, task)
                for call in file.shared(TaskCode).of(task or dag).all(Call):
                    place = file.place(task or dag, call.site.places)
                    named += (
                        (place, kind, (key,)) for kind, value in _in_call(call) for key in texts(value) or ()
                    )
                    if _qualified_name(call.callee) in _WRITERS:
                        written.update(texts(_argument(call, "key")) or ())
    missing = (
        _missing(exports, *use)
        for use in dict.fromkeys(named)
        if use[1] in exports.kinds and not file.is_placeholder(use[2])
    )
    return FileKeys(tuple(filter(None, missing)), tuple(sorted(written)))


def _missing(exports: _Exports, place: Location, kind: str, path: tuple[str, ...]) -> MissingKey | None:
    key, *members = path
    if not key or "{" in key:
        return None
    if (text := exports.value(kind, key)) is None:
        return MissingKey(place, kind, key, nearest=wording.nearest(key, exports.keys(kind)))
    with suppress(ValueError):
        value = json.loads(text) if members else None
        for depth, member in enumerate(members, 2):
            if not isinstance(value, dict) or hasattr(value, member):
                break
            if member not in value:
                return MissingKey(place, kind, ".".join(path[:depth]), key, wording.nearest(member, value))
            value = value[member]
    return None


def _given_ids(file: ParsedFile, owner: Any) -> Iterator[str]:
    """The `*conn_id` arguments of a task and of its notifiers, less the defaults that the user did not write."""
    holders = [
        (type(callback), getattr(callback, "__dict__", {})) for _, callback, _ in operators.callbacks(owner)
    ]
    if not operators.is_dag_class(type(owner)):
        cls = operators.class_of(owner)
        holders.append((cls, operators.given(owner)))
        holders += [
            (cls, {name: value})
            for mapped in operators.expansions(owner) or ()
            for name in mapped
            for value in mapped[name]
        ]
    for cls, arguments in holders:
        for name, key in arguments.items():
            is_id = name.endswith("conn_id") and isinstance(key, str)
            if is_id and (key not in _default_ids(cls) or key in file.source_text):
                yield key


def _default_ids(cls: type) -> set[object]:
    constructors = (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base))
    parameters = (
        parameter for init in constructors for parameter in inspect.signature(init).parameters.values()
    )
    return {parameter.default for parameter in parameters if isinstance(parameter.default, str)}


def _in_templates(file: ParsedFile, dag: Any, task: Any) -> Iterator[tuple[Location, str, tuple[str, ...]]]:
    for _, template in file.shared(TaskTemplates).of(dag, task):
        outline = template.outline
        reads = [
            (read.path, read.line)
            for read in outline.reads
            if not read.has_default and read.doubt != jinja.GUARDED
        ]
        for call, _ in outline.lookups:
            if (
                len(call.args) == 1
                and not call.kwargs
                and type(key := jinja.constant(call.args[0], outline)) is str
            ):
                # `conn.get` gives None for an unknown id, which the template may expect.
                reads += (
                    [(("var", "value", key), call.lineno)]
                    if getattr(call.node.node, "name", "") != "conn"
                    else []
                )
        for path, line in reads:
            start = (
                1
                if path[0] == "conn"
                else 2
                if path[:2] in (("var", "value"), ("var", "json"))
                else len(path)
            )
            if path[start:] and path[start] != "get" and path[0] not in outline.assigned:
                keys = path[start:] if path[1] == "json" and start == 2 else path[start : start + 1]
                yield (
                    file.place(task or dag, template.at(line)),
                    "connection" if start == 1 else "variable",
                    keys,
                )


def _in_call(call: Call) -> Iterator[tuple[str, Value]]:
    """The kind and the possible keys of each lookup that the call leads to."""
    if not call.site.lets_through(KeyError):
        return
    arguments = call.arguments
    if kind := _READERS.get(_qualified_name(call.callee)):
        has_default = (
            len(_explicit(call)) > 1
            or arguments.named.is_open
            or {"default", "default_var"} & {*arguments.named.items}
        )
        yield from (
            () if has_default else [(kind, _argument(call, "key" if kind == "variable" else "conn_id"))]
        )
    elif call.site.places and not _is_followed(call):
        yield from (
            ("connection", value)
            for name, value in arguments.named.items.items()
            if str(name).endswith("conn_id")
        )
        if arguments.positional and _qualified_name(call.callee).endswith("Hook"):
            yield "connection", arguments.positional[0]


def _is_followed(call: Call) -> bool:
    """What the user's own function does with an id shows in its body."""
    return inspect.isfunction(call.callee) and not library.name_of(call.callee)


def _qualified_name(callee: Any) -> str:
    """Of one of Airflow's classes or methods, such as `Variable.get`."""
    if type(callee) is Named and callee.name.startswith("airflow."):
        *_, owner, name = callee.name.split(".")
        return (
            "BaseHook.get_connection"
            if name == "get_connection"
            else f"{owner}.{name}"
            if owner[0].isupper()
            else name
        )
    return callee.__qualname__ if library.name_of(callee) else ""


def _explicit(call: Call) -> list[Value]:
    """The positional arguments, without the class that a classmethod is given."""
    given = call.arguments.positional
    return given[1:] if given and type(call.callee) is not Named and not texts(given[0]) else given


def _argument(call: Call, name: str) -> Value:
    return next(iter(_explicit(call)), None) or call.arguments.named.items.get(name, UNKNOWN)


def check_file(file: ParsedFile) -> Iterator[Finding]:
    return (
        file.check_each(_check_sql_task)
        if file.settings.connections_files or file.settings.astro_files
        else iter(())
    )


def _check_sql_task(file: ParsedFile, dag: Any, task: Any) -> Iterator[Finding]:
    if task is None or not operators.is_a(task, "BaseSQLOperator", "SqlSensor"):
        return
    cls = operators.class_of(task)
    definers = (operators.definer(cls, name) for name in ("get_db_hook", "get_hook", "_hook", "_get_hook"))
    if any(base and not base.__module__.startswith("airflow.providers.common.sql.") for base in definers):
        return
    for key in operators.values_of(task, getattr(cls, "conn_id_field", "conn_id")):
        if not isinstance(key, str) or not (text := file.shared(_Exports).value("connection", key)):
            continue
        is_json = text.lstrip().startswith("{")
        # Airflow reads a URI's scheme in this way, and keeps a `conn_type` as it is written.
        kind = json.loads(text).get("conn_type") if is_json else library.type_of_scheme(urlsplit(text).scheme)
        if (is_database := library.has_database_hook(kind)) is not True:
            why = "has no database hook" if is_database is False else "no installed provider has a hook for"
            yield Finding(
                file.origin(task),
                f"{wording.subject_of(dag, task)} runs SQL on the Connection {key!r}, whose type {kind!r} {why}",
                "Name a database's Connection, or correct this one's type."
                + " If the type is right, install its provider here as on the workers."
                * (is_database is None),
                warning=is_database is None,
                cause=f"connection {key}",
                subject=wording.names_of(dag, task, key),
            )


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    files = [
        codec.decode(FileKeys, record.facts[_NAME]) for record in corpus.folder.files if _NAME in record.facts
    ]
    written = {key for file in files for key in file.written}
    uses: dict[tuple[str, str], list[MissingKey]] = {}
    for missing in (missing for file in files for missing in file.missing):
        if missing.kind != "variable" or (missing.variable or missing.key) not in written:
            uses.setdefault((missing.kind, missing.key), []).append(missing)
    for (kind, key), (first, *others) in uses.items():
        lack = f"has no member {key.partition('.')[2]!r} in" if first.variable else "is not in"
        places = dict.fromkeys(f"{use.location.path}:{use.location.line}" for use in others)
        yield Finding(
            first.location,
            f"the {kind.capitalize()} {first.variable or key!r} {lack} the export files",
            f"Did you mean {first.nearest!r}? " * bool(first.nearest)
            + f"If production has it, add it to a file of {_OPTIONS[kind]}.",
            warning=True,
            detail=f"Also at {', '.join(list(places)[:3])}{', ...' * (len(places) > 3)}" if places else "",
            subject=(kind, key),
        )
