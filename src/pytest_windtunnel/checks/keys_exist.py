"""Every Variable and Connection that the Dags name is in the team's export files, once one of that kind is named.

Each file's child notes the keys that the exports lack. They are reported in pytest, since a task of another file may
set a Variable. A SQL task whose Connection is no database's is found in the child.
"""

from __future__ import annotations

import ast
import inspect
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

from pytest_windtunnel.analysis import jinja
from pytest_windtunnel.analysis.jinja import Reach
from pytest_windtunnel.analysis.libraries import Libraries
from pytest_windtunnel.analysis.syntax import constructor_in
from pytest_windtunnel.analysis.task_code import TaskCode
from pytest_windtunnel.analysis.task_events import Call
from pytest_windtunnel.analysis.task_templates import TaskTemplates
from pytest_windtunnel.analysis.values import UNKNOWN, Named, Value, is_class, texts
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.checks.shared.facts import facts_of
from pytest_windtunnel.compat import library, operators, sql_tasks
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import DagCorpus, Finding, Location
from pytest_windtunnel.sandbox.seeds import PREFIXES, read_seeds, variable_for
from pytest_windtunnel.settings import Settings

_NAME = "test_keys_exist"
_OPTIONS = {"variable": "airflow_variables_files", "connection": "airflow_connections_files"}
_CONNECTION_READERS = ("BaseHook.get_connection", "Connection.get", "Connection.get_connection_from_secrets")
_VARIABLE_WRITERS = ("Variable.set", "Variable.setdefault")
# Without these Connections, their hooks use the identity of the machine or the pod.
_OPTIONAL_CONNECTIONS = ("aws_default", "kubernetes_default")
_VARIABLE_OF_A_TEAM = re.compile(r"AIRFLOW_(VAR|CONN)__(?P<team>.+?)___")
_PLACES_NAMED = 3


@dataclass(frozen=True)
class MissingKey:
    """One use of a key that the exports lack."""

    location: Location
    # "variable" or "connection".
    kind: str
    key: str
    # If the Variable is there, the dotted path of the member that its JSON lacks.
    member: str | None = None
    nearest: str | None = None


@dataclass(frozen=True)
class FileKeys:
    """What this check notes of one file."""

    missing: tuple[MissingKey, ...] = ()
    # The Variables that its tasks set.
    written: tuple[str, ...] = ()


class _KeyUse(NamedTuple):
    """A place that needs a Variable or a Connection."""

    location: Location
    kind: str
    key: str
    # The members that it reads from a Variable's JSON, each within the one before.
    members: tuple[str, ...] = ()


class _Exports:
    """The keys that production is known to have. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        settings = file.settings
        seeds = file.seeds
        if settings.parse_secrets == "off":
            seeds = read_seeds(settings)
        self._values: dict[str, Mapping[str, str]] = {
            "variable": seeds.variables,
            "connection": seeds.connections,
        }
        # The kinds of which it knows every key. A secrets backend may have any.
        self.kinds = set()
        if not settings.secrets_backend:
            # Astro's file counts for the kinds that it has entries of.
            if settings.variables_files or (settings.astro_files and seeds.variables):
                self.kinds.add("variable")
            if settings.connections_files or (settings.astro_files and seeds.connections):
                self.kinds.add("connection")

    def value(self, kind: str, key: str) -> str | None:
        return self._in_environment(kind, key) or self._values[kind].get(key)

    def connection_type(self, key: str) -> str | None:
        """The `conn_type` of a Connection that is there. Only `airflow connections import` keeps it as written."""
        connection = self.value("connection", key) or ""
        if not connection.lstrip().startswith("{"):
            return library.type_of_scheme(urlsplit(connection).scheme)
        conn_type = json.loads(connection).get("conn_type")
        if conn_type and self._in_environment("connection", key):
            return library.type_of_scheme(conn_type)
        return conn_type

    def _in_environment(self, kind: str, key: str) -> str | None:
        """The value of its environment variable, here or in an `.env` file. That of the Dag's team comes first."""
        variables = [variable_for(kind, f"_{team}___{key}") for team in self._teams]
        for variable in (*variables, variable_for(kind, key)):
            value = os.environ.get(variable) or self._values[kind].get(variable)
            if value:
                return value
        return None

    @cached_property
    def _teams(self) -> list[str]:
        """The team of the Dag folder. Where the project does not say, it may be any that an `.env` file names."""
        team = library.team_of_folder()
        if team:
            return [team]
        teams = set()
        for values in self._values.values():
            for match in filter(None, map(_VARIABLE_OF_A_TEAM.match, values)):
                teams.add(match["team"])
        return sorted(teams)

    def keys(self, kind: str) -> Iterator[str]:
        """The keys as a Dag would spell them. An `.env` file has them as environment variables."""
        for key in self._values[kind]:
            if key.startswith(PREFIXES[kind]):
                key = key.removeprefix(PREFIXES[kind]).lower()
            yield key


# The keys that one file needs.


def describe_file(file: ParsedFile) -> FileKeys:
    exports = file.shared(_Exports)
    if not exports.kinds:
        return FileKeys()
    uses = list(_uses_at_import(file))
    written: set[str] = set()
    for dag in file.dags:
        for task in (None, *dag.tasks):
            with file.guarded():
                uses += keys_used_by(file, dag, task)
                written.update(_variables_set_by(file, task or dag))
    missing: list[MissingKey] = []
    for use in dict.fromkeys(uses):
        if use.kind in exports.kinds and not file.is_placeholder((use.key, use.members)):
            missing += _look_up(use, exports)
    return FileKeys(tuple(missing), tuple(sorted(written)))


def keys_used_by(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[_KeyUse]:
    """The keys that a task cannot run without. With no task, those of the Dag's own callbacks."""
    yield from _uses_in_arguments(file, dag, task)
    yield from _uses_in_templates(file, dag, task)
    yield from _uses_in_code(file, task or dag)


def _look_up(use: _KeyUse, exports: _Exports) -> Iterator[MissingKey]:
    """Yields the key or the member that the exports lack, if they lack one."""
    is_template = "{" in use.key
    if not use.key or is_template:
        return
    text = exports.value(use.kind, use.key)
    if text is None:
        nearest = wording.nearest(use.key, exports.keys(use.kind))
        yield MissingKey(use.location, use.kind, use.key, nearest=nearest)
    elif use.members:
        yield from _look_up_members(use, text)


def _look_up_members(use: _KeyUse, text: str) -> Iterator[MissingKey]:
    try:
        value = json.loads(text)
    except ValueError:
        return
    path = []
    for member in use.members:
        # Jinja gives a dict's own attribute, such as `items`, before a key.
        if not isinstance(value, dict) or hasattr(value, member):
            return
        path.append(member)
        if member not in value:
            yield MissingKey(use.location, use.kind, use.key, ".".join(path), wording.nearest(member, value))
            return
        value = value[member]


def _uses_at_import(file: ParsedFile) -> Iterator[_KeyUse]:
    for lookup in file.lookups.seen:
        # Any other lookup found its key, had a default, or was caught.
        if lookup.outcome == "placeholder" and not lookup.is_one_of_many and not lookup.by_library:
            yield _KeyUse(lookup.location, lookup.kind, lookup.key)


class _GivenArgument(NamedTuple):
    """One argument of the constructor of an operator or a notifier."""

    cls: type
    name: str
    value: object


def _uses_in_arguments(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[_KeyUse]:
    """The `*conn_id` arguments of a task and of its notifiers, less the defaults that the user did not write."""
    for cls, name, value in _given_arguments(dag, task):
        if not name.endswith("conn_id") or not isinstance(value, str) or value in _OPTIONAL_CONNECTIONS:
            continue
        if value not in _default_texts(cls) or value in file.source_text:
            yield _KeyUse(file.origin(task or dag), "connection", value)


def _given_arguments(dag: Dag, task: Operator | None) -> Iterator[_GivenArgument]:
    for _, callback, _ in operators.callbacks(task or dag):
        for name, value in getattr(callback, "__dict__", {}).items():
            yield _GivenArgument(type(callback), name, value)
    if task is None:
        return
    cls = operators.class_of(task)
    for name, value in operators.given(task).items():
        yield _GivenArgument(cls, name, value)
    for arguments in operators.expansions(task) or ():
        for name, values in arguments.items():
            for value in values:
                yield _GivenArgument(cls, name, value)


def _default_texts(cls: type) -> set[str]:
    """The strings that are the default of any parameter of the class's constructors."""
    defaults = set()
    for constructor in operators.constructors(cls):
        for parameter in inspect.signature(constructor).parameters.values():
            if isinstance(parameter.default, str):
                defaults.add(parameter.default)
    return defaults


def _uses_in_templates(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[_KeyUse]:
    for _, template in file.shared(TaskTemplates).of(dag, task):
        for read in _reads_without_default(template.outline):
            if read.name not in ("var", "conn") or read.name in template.outline.assigned:
                continue
            place = file.place(task or dag, template.at(read.line))
            match read.path:
                case ("conn", key, *_) if key != "get":
                    yield _KeyUse(place, "connection", key)
                case ("var", "value", key, *_) if key != "get":
                    yield _KeyUse(place, "variable", key)
                case ("var", "json", key, *members) if key != "get":
                    # Jinja passes a missing member on, and fails only if that is then used.
                    if read.is_fallback:
                        members = members[:-1]
                    yield _KeyUse(place, "variable", key, tuple(members))


def _reads_without_default(outline: jinja.Outline) -> Iterator[jinja.Read]:
    """The reads that fail if their name is missing. `var.value.get("key")` counts as a read of `var.value.key`."""
    for read in outline.reads:
        if not read.has_default and read.reach is not Reach.GUARDED:
            yield read
    for use in outline.lookups:
        call = use.node
        # `conn.get` gives None for an unknown id, which the template may expect.
        if len(call.args) != 1 or call.kwargs or jinja.path_of(call.node) == ("conn", "get"):
            continue
        key = outline.constant(call.args[0])
        if type(key) is str:
            yield jinja.Read(("var", "value", key), call.lineno, use.reach, has_default=False)


def _uses_in_code(file: ParsedFile, owner: Dag | Operator) -> Iterator[_KeyUse]:
    for call in file.shared(TaskCode).of(owner).all(Call):
        if not call.site.lets_through(KeyError):
            continue
        for key in _variables_read_by(call):
            yield _KeyUse(file.place(owner, call.site.places), "variable", key)
        for key in _connections_read_by(file, call):
            yield _KeyUse(file.place(owner, call.site.places), "connection", key)


def _variables_set_by(file: ParsedFile, owner: Dag | Operator) -> Iterator[str]:
    for call in file.shared(TaskCode).of(owner).all(Call):
        if _airflows_name(call.callee) in _VARIABLE_WRITERS:
            yield from texts(_first_argument(call, "key"))


def _variables_read_by(call: Call) -> list[str]:
    if _airflows_name(call.callee) == "Variable.get" and not _may_have_default(call):
        return texts(_first_argument(call, "key"))
    return []


def _connections_read_by(file: ParsedFile, call: Call) -> Iterator[str]:
    """The ids that the call looks up, or passes to a hook or a library that will."""
    name = _airflows_name(call.callee)
    if name in _CONNECTION_READERS:
        if not _may_have_default(call):
            yield from texts(_first_argument(call, "conn_id"))
        return
    # What the user's own function does with an id shows in its body.
    is_followed = inspect.isfunction(call.callee) and not name
    if is_followed or not call.site.places:
        return
    arguments = list(call.arguments.named.items.items())
    if name.endswith("Hook") and _passes_unknown_text(file, call):
        arguments += zip(_positional_parameters(file, call.callee), call.arguments.positional, strict=False)
    for keyword, value in arguments:
        if str(keyword).endswith("conn_id"):
            yield from (key for key in texts(value) if key not in _OPTIONAL_CONNECTIONS)


def _passes_unknown_text(file: ParsedFile, call: Call) -> bool:
    """Whether a positional argument is text that names no Connection. Only then does the signature matter."""
    exports = file.shared(_Exports)
    for value in call.arguments.positional:
        if not all(exports.value("connection", text) for text in texts(value)):
            return True
    return False


def _positional_parameters(file: ParsedFile, hook: object) -> list[str]:
    """The names of the arguments that a hook's class takes by position."""
    if type(hook) is Named:
        libraries = file.shared(Libraries)
        # Importing a provider takes long, and its source mostly tells.
        in_source = _positional_parameters_in(libraries.definition(hook.name))
        if in_source:
            return in_source
        hook = libraries.load(hook.name)
    if not is_class(hook):
        return []
    for constructor in operators.constructors(hook):
        _, *parameters = inspect.signature(constructor).parameters.values()
        kinds = [parameter.kind for parameter in parameters]
        # One that starts with `*args` passes them on to its base.
        if kinds[:1] != [inspect.Parameter.VAR_POSITIONAL]:
            return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    # A database's hook takes the id as the first of its `*args`.
    if "DbApiHook" in operators.lineage(hook):
        return ["conn_id"]
    return []


def _positional_parameters_in(definition: ast.stmt | None) -> list[str]:
    if not isinstance(definition, ast.ClassDef):
        return []
    constructor = constructor_in(definition)
    if constructor is None:
        return []
    return [argument.arg for argument in constructor.args.args[1:]]


def _airflows_name(callee: object) -> str:
    """The name of one of Airflow's classes, functions or methods, such as `Variable.get`. Anything else has none."""
    if type(callee) is Named and callee.name.startswith("airflow."):
        *_, owner, name = callee.name.split(".")
        # Every hook inherits it.
        if name == "get_connection":
            return "BaseHook.get_connection"
        if owner[0].isupper():
            return f"{owner}.{name}"
        return name
    if library.name_of(callee):
        return getattr(callee, "__qualname__", "")
    return ""


def _may_have_default(call: Call) -> bool:
    named = call.arguments.named
    if named.is_open or "default" in named.items or "default_var" in named.items:
        return True
    return len(_written_positional(call)) > 1


def _written_positional(call: Call) -> list[Value]:
    """The positional arguments, without the class that a live classmethod is given."""
    positional = call.arguments.positional
    if positional and type(call.callee) is not Named and not texts(positional[0]):
        return positional[1:]
    return positional


def _first_argument(call: Call, name: str) -> Value:
    positional = _written_positional(call)
    if positional:
        return positional[0]
    return call.arguments.named.items.get(name, UNKNOWN)


# The Connections of SQL tasks.


def check_file(file: ParsedFile) -> Iterator[Finding]:
    if file.settings.connections_files or file.settings.astro_files:
        yield from file.check_each(_check_sql_task)


def _check_sql_task(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[Finding]:
    if task is None or not sql_tasks.takes_hook_from_connection(task):
        return
    field = sql_tasks.connection_field(task)
    for key in operators.values_of(task, field):
        if not isinstance(key, str):
            continue
        exports = file.shared(_Exports)
        if not exports.value("connection", key):
            continue
        conn_type = exports.connection_type(key)
        has_hook = library.has_database_hook(conn_type)
        if has_hook:
            continue
        problem = "has no database hook"
        fix = "Name a database's Connection, or correct this one's type."
        if has_hook is None:
            problem = "no installed provider has a hook for"
            fix += " If the type is right, install its provider here as on the workers."
        who = wording.subject_of(dag, task)
        yield Finding(
            file.origin(task),
            f"{who} runs SQL on the Connection {key!r}, whose type {conn_type!r} {problem}",
            fix,
            warning=has_hook is None,
            cause=f"connection {key}",
            subject=wording.names_of(dag, task, key),
        )


# The whole folder.


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    files = facts_of(corpus, _NAME, FileKeys)
    written: set[str] = set()
    for file in files:
        written.update(file.written)
    uses_by_key: dict[tuple[str, str], list[MissingKey]] = {}
    for file in files:
        for use in file.missing:
            if use.kind == "connection" or use.key not in written:
                uses_by_key.setdefault((use.kind, _full_name(use)), []).append(use)
    for first, *others in uses_by_key.values():
        yield _missing_key(first, others)


def _full_name(use: MissingKey) -> str:
    if use.member is None:
        return use.key
    return f"{use.key}.{use.member}"


def _missing_key(first: MissingKey, others: list[MissingKey]) -> Finding:
    problem = "is not in"
    if first.member is not None:
        problem = f"has no member {first.member!r} in"
    fix = f"If production has it, add it to a file of {_OPTIONS[first.kind]}."
    if first.nearest:
        fix = f"Did you mean {first.nearest!r}? {fix}"
    return Finding(
        first.location,
        f"the {first.kind.capitalize()} {first.key!r} {problem} the export files",
        fix,
        warning=True,
        detail=_also_at(others),
        subject=(first.kind, _full_name(first)),
    )


def _also_at(uses: list[MissingKey]) -> str:
    if not uses:
        return ""
    places = list(dict.fromkeys(f"{use.location.path}:{use.location.line}" for use in uses))
    if len(places) > _PLACES_NAMED:
        places = [*places[:_PLACES_NAMED], "..."]
    return f"Also at {', '.join(places)}"
