"""Everything that Airflow will render for each task: its fields, its notifiers, and what `@task.bash` returns."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FunctionType
from typing import Any

import jinja2
from jinja2 import nodes

from pytest_windtunnel.analysis import jinja
from pytest_windtunnel.analysis.task_code import Pull, Site, TaskCode, declared_params
from pytest_windtunnel.analysis.values import Doubt, Places
from pytest_windtunnel.compat import context, operators, rendering
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.parsing.parsed_file import ParsedFile

RETURNED_COMMAND = "the returned command"
_SETTING_ANY = ("setattr", "__dict__", "vars", "__setattr__")
_ABSENT = object()
_DEEPEST_INCLUDE = 6


@dataclass(frozen=True)
class Names:
    """What a template may read. None stands for anything."""

    keys: frozenset[str] | None
    params: frozenset[str] | None


@dataclass(eq=False)
class Template:
    """The text of a field, of a template file, or of a file that one of those includes."""

    text: str
    names: Names
    path: str | None = None
    # Where it is included, and whether only behind a condition or only for its macros.
    included_at: Places = ()
    is_conditional: bool = False
    is_imported: bool = False
    # With `is_missing`, the text is the name of a file that was not found.
    is_missing: bool = False
    syntax_error: jinja2.TemplateSyntaxError | None = None
    outline: jinja.Outline = field(default_factory=jinja.Outline)

    def at(self, line: int) -> Places:
        return ((self.path, line),) if self.path else self.included_at


class TaskTemplates:
    """The templates of each task and Dag of a file. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._file = file
        self._readers = {id(dag): TemplateReader(file, dag) for dag in file.dags}
        self._fields: dict[int, Fields | None] = {}
        self._templates: dict[int, list[tuple[str, Template]]] = {}
        # A notifier that many tasks share is read for the first of them.
        self._notified: dict[tuple[int, int], Any] = {}
        for dag in file.dags:
            for owner in (dag, *sorted(dag.tasks, key=lambda task: task.task_id)):
                for _, callback, _ in operators.callbacks(owner):
                    self._notified.setdefault((id(dag), id(callback)), owner)

    def reader(self, dag: Any) -> TemplateReader:
        return self._readers[id(dag)]

    def fields(self, task: Any) -> Fields | None:
        """None for a task that renders in its own way."""
        if id(task) not in self._fields:
            is_usual = rendering.is_usual(operators.class_of(task))
            self._fields[id(task)] = _fields_of(task) if is_usual else None
        return self._fields[id(task)]

    def notifiers(self, dag: Any, task: Any) -> Iterator[tuple[Any, Fields]]:
        owner = task or dag
        for argument, notifier, count in operators.callbacks(owner) if self._notified else ():
            cls: Any = type(notifier)
            is_first = self._notified[id(dag), id(notifier)] is owner
            is_usual = "BaseNotifier" in operators.lineage(cls) and count == 1 and rendering.is_usual(cls)
            if is_first and is_usual and not operators.overrides(cls, "__call__", "_update_context"):
                (fields := Fields(cls)).add_fields(notifier, f"{argument}.")
                yield notifier, fields

    def of(self, dag: Any, task: Any) -> Iterator[tuple[str, Template]]:
        """Each with the path of its field. With no task, those of the Dag's own notifiers."""
        if (key := id(task or dag)) in self._templates:
            yield from self._templates[key]
            return
        # One by one, since reading the task's code comes last and may fail.
        found = []
        for entry in self._read(dag, task):
            found.append(entry)
            yield entry
        self._templates[key] = found

    def _read(self, dag: Any, task: Any) -> Iterator[tuple[str, Template]]:
        read = self.reader(dag).read
        for notifier, own in self.notifiers(dag, task):
            names = Names(context.keys(callback=True).union(notifier.template_fields), None)
            yield from read(own.texts, notifier.template_ext, names)
        if task is None or not (fields := self.fields(task)):
            return
        params = declared_params(dag, task)
        own_keys = context.keys(in_loop=operators.loop_of(task) is not None)
        names = Names(own_keys, None if params is None else frozenset(params))
        yield from read(fields.texts, task.template_ext, names)
        if isinstance(label := operators.given(task).get("map_index_template"), str):
            # The task may put any name in the context before this one is rendered.
            yield from read([("map_index_template", label)], (), Names(None, None))
        if operators.is_a(task, "_BashDecoratedOperator"):
            body = self._file.shared(TaskCode).of(task)
            keys = None if body.extra_keys is None else own_keys | body.extra_keys
            commands = [(RETURNED_COMMAND, command) for command in body.returns if type(command) is str]
            yield from read(commands, task.template_ext, replace(names, keys=keys))


class TemplateReader:
    """Parses templates with one Dag's own Jinja environment, each text once."""

    def __init__(self, file: ParsedFile, dag: Any) -> None:
        self._file, self._dag = file, dag
        self._parsed: dict[tuple[str, bool, Names], list[Template]] = {}

    @cached_property
    def environment(self) -> jinja2.Environment:
        return self._dag.get_template_env()

    def read(
        self, texts: list[tuple[str, str]], extensions: Collection[str] | None, names: Names
    ) -> Iterator[tuple[str, Template]]:
        for path, text in texts:
            is_file = text.endswith(tuple(extensions or ()))
            if is_file or "{" in text or self._dag.jinja_environment_kwargs:
                if (key := (str(text), is_file, names)) not in self._parsed:
                    template = Template(str(text), names, self._file.template_files.get(text))
                    self._parsed[key] = list(self._load(template) if is_file else self._parse(template))
                yield from ((path, template) for template in self._parsed[key])

    def _load(
        self, named: Template, depth: int = 0, blocks: frozenset[str] = frozenset()
    ) -> Iterator[Template]:
        loader = self.environment.loader
        if type(loader) is not jinja2.FileSystemLoader or depth > _DEEPEST_INCLUDE:
            return
        try:
            text, path, _ = loader.get_source(self.environment, named.text)
        except jinja2.TemplateNotFound:
            yield replace(named, path=None, is_missing=True)
        except (OSError, UnicodeDecodeError):
            return
        else:
            self._file.template_files[text] = path
            yield from self._parse(replace(named, text=text, path=path), depth, blocks)

    def _parse(
        self, template: Template, depth: int = 0, blocks: frozenset[str] = frozenset()
    ) -> Iterator[Template]:
        try:
            tree = self.environment.parse(template.text)
        except jinja2.TemplateSyntaxError as error:
            yield replace(template, syntax_error=error)
            return
        outline = jinja.outline(tree, skipped_blocks=blocks)
        yield replace(template, outline=outline)
        for node, doubt in outline.includes:
            if type(name := jinja.constant(node.template, outline)) is not str:
                continue
            is_import = isinstance(node, nodes.Import | nodes.FromImport)
            names = Names(None, None) if is_import or doubt == jinja.GUARDED else template.names
            included = Template(
                name,
                replace(names, keys=names.keys and names.keys | outline.assigned),
                included_at=template.at(node.lineno),
                is_conditional=template.is_conditional or doubt != jinja.SURE,
                is_imported=template.is_imported or is_import,
            )
            own = (
                {block.name for block in tree.find_all(nodes.Block)}
                if isinstance(node, nodes.Extends)
                else ()
            )
            for inner in self._load(included, depth + 1, blocks.union(own)):
                if not (inner.is_missing and inner.text == name and getattr(node, "ignore_missing", False)):
                    yield inner


@dataclass
class Fields:
    """The values in the templated fields of a task or a notifier, walked as Airflow will when it renders them."""

    cls: type
    # Each with the path of its field, such as `env['NAME']`.
    texts: list[tuple[str, str]] = field(default_factory=list)
    xcoms: list[Any] = field(default_factory=list)
    # Text within a templated field that Airflow passes over: a key, or an attribute of a plain object.
    passed_over: list[tuple[str, str]] = field(default_factory=list)
    # Template fields that are no attribute, with the name of the class.
    absent: list[tuple[str, str]] = field(default_factory=list)
    _seen: set[int] = field(default_factory=set)

    def add_fields(self, owner: Any, prefix: str = "") -> None:
        for name in _field_names(owner):
            try:
                value = getattr(owner, name, _ABSENT)
            except Exception:
                # A property may need what only a run has.
                continue
            if value is not _ABSENT:
                self.add(prefix + name, value)
            elif not operators.definer(type(owner), name):
                self.absent.append((prefix + name, type(owner).__name__))

    def add(self, path: str, value: Any) -> None:
        if isinstance(value, str):
            self.texts.append((path, value))
        elif value is None or isinstance(value, int | float | FunctionType) or id(value) in self._seen:
            return
        elif operators.is_xcom(value):
            self.xcoms.append(value)
        elif not operators.definer(type(value), "resolve") and not isinstance(value, os.PathLike):
            self._seen.add(id(value))
            self._add_members(path, value)
            self._seen.discard(id(value))

    def _add_members(self, path: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, member in value.items():
                self.add(f"{path}[{key!r}]" if isinstance(key, str | int) else path, member)
                self.passed_over += (
                    [(f"a key of {path}", key)] if isinstance(key, str) and "{{" in key else []
                )
        elif isinstance(value, list | tuple | set):
            for member in value:
                self.add(path, member)
        elif callable(value):
            return
        elif operators.definer(type(value), "template_fields") or "template_fields" in _attributes(value):
            self.add_fields(value, f"{path}.")
        elif names := rendering.nested_fields(self.cls, value):
            # An environment variable has the same path as in a dict, whichever form the provider keeps.
            owner = f"{path}[{value.name!r}]" if "name" in names else path
            for name in names:
                self.add(owner if name == "value" else f"{owner}.{name}", getattr(value, name, None))
        elif operators.lineage(type(value)) == frozenset():
            self.passed_over += [
                (f"{path}.{name}", text) for name, text in _attributes(value).items() if type(text) is str
            ]


def _attributes(value: Any) -> dict[str, Any]:
    return vars(value) if operators.definer(type(value), "__dict__") else {}


def _field_names(owner: Any) -> list[str]:
    names = owner.template_fields
    return [names] if isinstance(names, str) else sorted(names or ())


def _fields_of(task: Any) -> Fields:
    fields = Fields(operators.class_of(task))
    if not operators.is_mapped(task):
        fields.add_fields(task)
        return fields
    cls = task.operator_class
    for name in _field_names(cls):
        for value in operators.values_of(task, name):
            fields.add(name, value)
        if not _may_set(cls, name):
            fields.absent.append((name, cls.__name__))
    for arguments in (operators.expansions(task) or ()) if operators.expands_callable(task) else ():
        for name, values in arguments.items():
            fields.add(f"op_kwargs[{name!r}]", values)
    return fields


def _may_set(cls: type, name: str) -> bool:
    """A mapped task has no instance until it runs, so its class's code has to tell."""
    for base in cls.__mro__:
        own = vars(base)
        if name in own or (base.__module__.startswith("airflow.") and name in own.get("template_fields", ())):
            return True
        if "__getattr__" in own or name in own.get("__annotations__", ()):
            return True
        words = {name, *(_SETTING_ANY if operators.overrides(base, "__module__") else ())}
        if any(not words.isdisjoint(code.co_names) for member in own.values() for code in _codes(member)):
            return True
    return False


def _codes(function: Any) -> Iterator[Any]:
    while type(function) is FunctionType:
        if "__wrapped__" not in vars(function):
            yield function.__code__
        function = vars(function).get("__wrapped__")


def _pulls_in(template: Template, field_path: str) -> Iterator[Pull]:
    # Of the macros in an imported file, the template may call only one.
    for call, doubt in () if template.is_imported else template.outline.pulls:
        given = dict(zip(("task_ids", "dag_id", "key", "include_prior_dates"), call.args, strict=False))
        given |= {keyword.key: keyword.value for keyword in call.kwargs}
        ids, dag_id, key = (
            jinja.constant(given.get(name), template.outline) for name in ("task_ids", "dag_id", "key")
        )
        if call.dyn_args or call.dyn_kwargs or isinstance(dag_id, nodes.Node):
            continue
        is_conditional = template.is_conditional or doubt != jinja.SURE
        site = Site(
            "", field_path, template.at(call.lineno), Doubt(is_conditional, caught=doubt == jinja.GUARDED)
        )
        key = RETURN_KEY if "key" not in given else key if type(key) is str else None
        is_of_other_runs = "include_prior_dates" in given or "run_id" in given
        for source in ids if isinstance(ids, list) else [ids]:
            if source is None or type(source) is str:
                yield Pull(site, source, dag_id, key, is_of_other_runs, "default" in given)


def pulls_of(file: ParsedFile, dag: Any, task: Any) -> Iterator[tuple[Pull, str]]:
    """Each pull of a task or a Dag, and its moment: "before" the task's code runs, "during" it, or in a "callback"."""
    templates = file.shared(TaskTemplates)
    for path, template in templates.of(dag, task):
        is_late = path in ("map_index_template", RETURNED_COMMAND)
        moment = "callback" if "_callback." in path else "during" if is_late else "before"
        yield from ((pull, moment) for pull in _pulls_in(template, path))
    for pull in file.shared(TaskCode).of(task or dag).all(Pull):
        if pull.site.is_reached:
            yield pull, "callback" if pull.site.is_callback else "during"
    for xcom in fields.xcoms if task and (fields := templates.fields(task)) else ():
        # Passing on a result that is None is a common way to order tasks.
        if type(xcom).__name__ == "PlainXComArg" and xcom.key != RETURN_KEY:
            yield Pull(Site("", ""), xcom.operator.task_id, xcom.operator.dag_id, xcom.key), "before"
