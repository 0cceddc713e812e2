"""Everything that Airflow will render for each task: its fields, its notifiers, and what `@task.bash` returns."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jinja2
from jinja2 import nodes

from pytest_windtunnel.analysis import jinja
from pytest_windtunnel.analysis.jinja import Reach
from pytest_windtunnel.analysis.task_code import TaskCode, declared_params
from pytest_windtunnel.analysis.template_fields import Fields, FieldText, fields_of_notifier, fields_of_task
from pytest_windtunnel.analysis.values import Place, Places
from pytest_windtunnel.compat import context, names, operators, rendering
from pytest_windtunnel.compat.dag_protocols import Dag, Notifier, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile

# The two templates that are rendered after the task's code has started, by the field that findings name.
RETURNED_COMMAND = "the returned command"
MAP_INDEX_TEMPLATE = "map_index_template"
_DEEPEST_INCLUDE = 6


@dataclass(frozen=True)
class Readable:
    """The keys of the context, and the params, that a template may read. None stands for any."""

    keys: frozenset[str] | None = None
    params: frozenset[str] | None = None


@dataclass(eq=False)
class Template:
    """The text of a field, of a template file, or of a file that one of those includes."""

    text: str
    readable: Readable
    # The file that the text is from.
    path: str | None = None
    # Where it is included, and whether that is behind a condition, or only for its macros.
    included_at: Places = ()
    is_conditional: bool = False
    is_imported: bool = False
    # Whether the text is the name of a file that was not found.
    is_missing: bool = False
    syntax_error: jinja2.TemplateSyntaxError | None = None
    outline: jinja.Outline = field(default_factory=jinja.Outline)

    def at(self, line: int) -> Places:
        """The place of one of its lines. A text that is written in the Dag file has none of its own."""
        if self.path:
            return (Place(self.path, line),)
        return self.included_at


class FieldTemplate(NamedTuple):
    """A template, and the path of the field that leads to it."""

    field: str
    template: Template


class NotifierFields(NamedTuple):
    """A notifier, and what its templated fields hold."""

    notifier: Notifier
    fields: Fields


class TaskTemplates:
    """The templates of each task and Dag of a file. Use it through `file.shared`.

    Where a method takes a Dag and a task, None for the task means the Dag's own notifiers.
    """

    def __init__(self, file: ParsedFile) -> None:
        self._file = file
        # All three by the id of the Dag or the task.
        self._readers = {id(dag): _TemplateReader(file, dag) for dag in file.dags}
        self._fields: dict[int, Fields | None] = {}
        self._templates: dict[int, list[FieldTemplate]] = {}
        # By the ids of a Dag and of a callback. A notifier that many tasks share is read for the first of them.
        self._first_owners: dict[tuple[int, int], Dag | Operator] = {}
        for dag in file.dags:
            for task in (None, *sorted(dag.tasks, key=lambda task: task.task_id)):
                for _, callback, _ in operators.callbacks(task or dag):
                    self._first_owners.setdefault((id(dag), id(callback)), task or dag)

    def environment(self, dag: Dag) -> jinja2.Environment:
        """The Dag's own Jinja environment."""
        return self._readers[id(dag)].environment

    def fields(self, task: Operator) -> Fields | None:
        """What the task's templated fields hold. None for a task that renders in its own way."""
        if id(task) not in self._fields:
            fields = None
            if rendering.is_usual(operators.class_of(task)):
                fields = fields_of_task(task)
            self._fields[id(task)] = fields
        return self._fields[id(task)]

    def notifiers(self, dag: Dag, task: Operator | None) -> Iterator[NotifierFields]:
        """The notifiers of a task that render in the usual way, less those that an earlier task has too."""
        # Most files have no callback at all.
        if not self._first_owners:
            return
        owner = task or dag
        for argument, callback, count in operators.callbacks(owner):
            is_first = self._first_owners[id(dag), id(callback)] is owner
            if is_first and count == 1 and _is_usual_notifier(type(callback)):
                yield NotifierFields(callback, fields_of_notifier(callback, argument))

    def of(self, dag: Dag, task: Operator | None) -> Iterator[FieldTemplate]:
        """Every template of a task, with those that they include."""
        key = id(task or dag)
        if key in self._templates:
            yield from self._templates[key]
            return
        # One by one, since reading the task's code comes last and may fail.
        found = []
        for entry in self._read(dag, task):
            found.append(entry)
            yield entry
        self._templates[key] = found

    def _read(self, dag: Dag, task: Operator | None) -> Iterator[FieldTemplate]:
        reader = self._readers[id(dag)]
        for notifier, own_fields in self.notifiers(dag, task):
            keys = context.keys(callback=True).union(notifier.template_fields)
            yield from reader.read(own_fields.texts, notifier.template_ext, Readable(keys))
        if task is None:
            return
        fields = self.fields(task)
        if fields is None:
            return
        readable = _readable_by(dag, task)
        yield from reader.read(fields.texts, task.template_ext, readable)
        label = operators.given(task).get(MAP_INDEX_TEMPLATE)
        if isinstance(label, str):
            # The task may put any name in the context before this one is rendered.
            yield from reader.read([FieldText(MAP_INDEX_TEMPLATE, label)], (), Readable())
        if operators.is_a(task, names.spelling("BashTask")):
            yield from self._read_returned_commands(reader, task, readable)

    def _read_returned_commands(
        self, reader: _TemplateReader, task: Operator, readable: Readable
    ) -> Iterator[FieldTemplate]:
        body = self._file.shared(TaskCode).of(task)
        keys = None
        if readable.keys is not None and body.extra_keys is not None:
            keys = readable.keys | body.extra_keys
        commands = [FieldText(RETURNED_COMMAND, text) for text in body.returns if type(text) is str]
        return reader.read(commands, task.template_ext, replace(readable, keys=keys))


def _is_usual_notifier(cls: type) -> bool:
    if "BaseNotifier" not in operators.lineage(cls):
        return False
    return rendering.is_usual(cls) and not operators.overrides(
        cls, "__call__", names.spelling("update_notifiers_context")
    )


def _readable_by(dag: Dag, task: Operator) -> Readable:
    keys = context.keys(in_loop=operators.loop_of(task) is not None)
    params = declared_params(dag, task)
    if params is None:
        return Readable(keys)
    return Readable(keys, frozenset(params))


class _TemplateReader:
    """Parses templates with one Dag's own Jinja environment, each text once."""

    def __init__(self, file: ParsedFile, dag: Dag) -> None:
        self._file = file
        self._dag = dag
        # By the text, whether it names a file, and what it may read: its template and those that it includes.
        self._parsed: dict[tuple[str, bool, Readable], list[Template]] = {}

    @cached_property
    def environment(self) -> jinja2.Environment:
        return self._dag.get_template_env()

    def read(
        self, texts: list[FieldText], extensions: Collection[str] | None, readable: Readable
    ) -> Iterator[FieldTemplate]:
        """The templates among the texts. One that ends in one of the `extensions` is the name of a file."""
        # The Dag may have set other delimiters than braces.
        has_own_syntax = bool(self._dag.jinja_environment_kwargs)
        for path, text in texts:
            is_file = text.endswith(tuple(extensions or ()))
            if is_file or "{" in text or has_own_syntax:
                for template in self._templates_of(str(text), readable, is_file=is_file):
                    yield FieldTemplate(path, template)

    def _templates_of(self, text: str, readable: Readable, *, is_file: bool) -> list[Template]:
        key = (text, is_file, readable)
        if key not in self._parsed:
            # Airflow has already replaced the names of most files with their text.
            template = Template(text, readable, self._file.template_files.get(text))
            if is_file:
                self._parsed[key] = list(self._load(template, 0, frozenset()))
            else:
                self._parsed[key] = list(self._parse(template, 0, frozenset()))
        return self._parsed[key]

    def _load(self, named: Template, depth: int, replaced_blocks: frozenset[str]) -> Iterator[Template]:
        """The template in the file whose name is the text of `named`, and those that it includes."""
        loader = self.environment.loader
        if type(loader) is not jinja2.FileSystemLoader or depth > _DEEPEST_INCLUDE:
            return
        try:
            text, path, _ = loader.get_source(self.environment, named.text)
        except jinja2.TemplateNotFound:
            yield replace(named, path=None, is_missing=True)
            return
        except (OSError, UnicodeDecodeError):
            return
        self._file.template_files[text] = path
        yield from self._parse(replace(named, text=text, path=path), depth, replaced_blocks)

    def _parse(self, template: Template, depth: int, replaced_blocks: frozenset[str]) -> Iterator[Template]:
        """The template with its outline or its syntax error, and those that it includes."""
        try:
            tree = self.environment.parse(template.text)
        except jinja2.TemplateSyntaxError as error:
            yield replace(template, syntax_error=error)
            return
        template = replace(template, outline=jinja.outline(tree, skipped_blocks=replaced_blocks))
        yield template
        for use in template.outline.includes:
            blocks = replaced_blocks
            if isinstance(use.node, nodes.Extends):
                blocks |= {block.name for block in tree.find_all(nodes.Block)}
            yield from self._include(template, use, depth + 1, blocks)

    def _include(
        self, outer: Template, use: jinja.Use[jinja.Inclusion], depth: int, replaced_blocks: frozenset[str]
    ) -> Iterator[Template]:
        name = outer.outline.constant(use.node.template)
        if type(name) is not str:
            return
        is_import = isinstance(use.node, nodes.Import | nodes.FromImport)
        readable = outer.readable
        if is_import or use.reach is Reach.GUARDED:
            readable = Readable()
        elif readable.keys:
            readable = replace(readable, keys=readable.keys | outer.outline.assigned)
        named = Template(
            name,
            readable,
            included_at=outer.at(use.node.lineno),
            is_conditional=outer.is_conditional or use.reach is not Reach.SURE,
            is_imported=outer.is_imported or is_import,
        )
        may_be_missing = isinstance(use.node, nodes.Include) and use.node.ignore_missing
        for template in self._load(named, depth, replaced_blocks):
            if not (may_be_missing and template.is_missing and template.text == name):
                yield template
