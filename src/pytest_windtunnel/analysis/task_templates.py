"""Everything that Airflow will render for each task: its fields, its notifiers, and what some functions return."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import jinja2
from jinja2 import nodes

from pytest_windtunnel.analysis import jinja, render_limits
from pytest_windtunnel.analysis.jinja import Reach
from pytest_windtunnel.analysis.task_code import TaskCode, declared_params
from pytest_windtunnel.analysis.template_fields import Fields, FieldText, fields_of_notifier, fields_of_task
from pytest_windtunnel.analysis.values import KnownList, Place, Places, only
from pytest_windtunnel.compat import context, names, operators, rendering
from pytest_windtunnel.compat.dag_protocols import Dag, Notifier, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.search_path import ProjectLoader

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
    is_included: bool = False
    # The files that it includes, at any depth. Those have none listed.
    included: list[Template] = field(default_factory=list)
    # Why it could not be read or parsed.
    given_up: str = ""
    # Whether the text is the name of a file that was not found.
    is_missing: bool = False
    syntax_error: jinja2.TemplateSyntaxError | None = None
    outline: jinja.Outline = field(default_factory=jinja.Outline)

    @property
    def not_rendered(self) -> str:
        """Why it cannot be rendered, if that is known without trying."""
        if self.is_missing:
            return render_limits.NO_FILE
        if self.syntax_error:
            return render_limits.NOT_JINJA
        return self.given_up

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
    # The argument that it was given as, such as `on_failure_callback`.
    argument: str
    fields: Fields


class Returned(NamedTuple):
    """What the function of a task such as `@task.bash` may return."""

    # Each is a string or a list of strings.
    values: list[object]
    # Whether it returns nothing else.
    is_complete: bool
    # Where the function starts.
    definition: Places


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
        # By the ids of a Dag and of a callback, and its role. A notifier that many tasks share
        # is read for the first of them.
        self._first_owners: dict[tuple[int, int, str], Dag | Operator] = {}
        for dag in file.dags:
            for task in (None, *sorted(dag.tasks, key=lambda task: task.task_id)):
                for argument, callback, _ in operators.callbacks(task or dag):
                    key = (id(dag), id(callback), _role_of(task, argument))
                    self._first_owners.setdefault(key, task or dag)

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
        for argument, callback, _ in operators.callbacks(owner):
            is_first = self._first_owners[id(dag), id(callback), _role_of(task, argument)] is owner
            if is_first and argument != "post_execute" and _is_usual_notifier(type(callback)):
                yield NotifierFields(callback, argument, fields_of_notifier(callback, argument))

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

    def template_of(self, task: Operator, text: FieldText, *, is_returned: bool) -> Template | None:
        """The template that one string of a task's field is, or names. None if it has no Jinja in it."""
        reader = self._readers[id(task.dag)]
        if not reader.is_template(text, task.template_ext):
            return None
        readable = _readable_by(task)
        if is_returned:
            readable = self._readable_after_function(task)
        return reader.template_of(text, task.template_ext, readable)

    def returned(self, task: Operator) -> Returned:
        """What the function of a task such as `@task.bash` returns."""
        body = self._file.shared(TaskCode).of(task)
        values = []
        for choice in body.returns:
            value = _text_or_list_of_texts(choice)
            if value is not None:
                values.append(value)
        return Returned(values, len(values) == len(body.returns), body.definition)

    def _read(self, dag: Dag, task: Operator | None) -> Iterator[FieldTemplate]:
        reader = self._readers[id(dag)]
        for notifier, argument, own_fields in self.notifiers(dag, task):
            keys = context.notifier_keys(task, argument).union(notifier.template_fields)
            yield from reader.read(own_fields.texts, notifier.template_ext, Readable(keys))
        if task is None:
            return
        fields = self.fields(task)
        if fields is None:
            return
        if any(reader.is_template(text, task.template_ext) for text in fields.texts):
            yield from reader.read(fields.texts, task.template_ext, _readable_by(task))
        label = operators.given(task).get(MAP_INDEX_TEMPLATE)
        if isinstance(label, str):
            # The task may put any name in the context before this one is rendered.
            yield from reader.read([FieldText(MAP_INDEX_TEMPLATE, label)], (), Readable())
        if rendering.returned_field(task):
            results = Fields(fields.cls)
            results.add(RETURNED_COMMAND, self.returned(task).values)
            yield from reader.read(results.texts, task.template_ext, self._readable_after_function(task))

    def _readable_after_function(self, task: Operator) -> Readable:
        """Airflow adds the function's keyword arguments to the context."""
        readable = _readable_by(task)
        extra_keys = self._file.shared(TaskCode).of(task).extra_keys
        if readable.keys is None or extra_keys is None:
            return replace(readable, keys=None)
        return replace(readable, keys=readable.keys | extra_keys)


def _role_of(task: Operator | None, argument: str) -> str:
    """What decides the keys of a notifier's context."""
    if task is None and argument != "sla_miss_callback":
        return "of the Dag"
    return argument


def _text_or_list_of_texts(choice: object) -> object:
    """The value of something that a function may return, if it is known in full. Else None."""
    if type(choice) is str:
        return choice
    if type(choice) is KnownList and choice.is_exact:
        choice = [only(item) for item in choice.items]
    if type(choice) is list and all(type(member) is str for member in choice):
        return choice
    return None


def _is_usual_notifier(cls: type) -> bool:
    if "BaseNotifier" not in operators.lineage(cls):
        return False
    return rendering.is_usual(cls) and not operators.overrides(
        cls, "__call__", names.spelling("update_notifiers_context")
    )


def _readable_by(task: Operator) -> Readable:
    keys = context.template_keys(task)
    params = declared_params(task.dag, task)
    if params is None:
        return Readable(keys)
    return Readable(keys, frozenset(params))


def _names_file(text: FieldText, extensions: Collection[str] | None) -> bool:
    return text.may_name_file and text.text.endswith(tuple(extensions or ()))


class _TemplateReader:
    """Parses templates with one Dag's own Jinja environment, each text once."""

    def __init__(self, file: ParsedFile, dag: Dag) -> None:
        self._file = file
        self._dag = dag
        # By the text, whether it names a file, and what it may read.
        self._parsed: dict[tuple[str, bool, Readable], Template] = {}

    @cached_property
    def environment(self) -> jinja2.Environment:
        environment = self._dag.get_template_env()
        if type(environment.loader) is jinja2.FileSystemLoader:
            dag_folder = Path(self._file.job.root)
            environment.loader = ProjectLoader(environment.loader, dag_folder, self._file.settings.root)
        return environment

    def read(
        self, texts: list[FieldText], extensions: Collection[str] | None, readable: Readable
    ) -> Iterator[FieldTemplate]:
        """The templates among the texts, each followed by those that it includes."""
        for text in texts:
            if self.is_template(text, extensions):
                template = self.template_of(text, extensions, readable)
                yield FieldTemplate(text.field, template)
                for included in template.included:
                    yield FieldTemplate(text.field, included)

    def is_template(self, text: FieldText, extensions: Collection[str] | None) -> bool:
        # The Dag may have set other delimiters than braces.
        has_own_syntax = bool(self._dag.jinja_environment_kwargs)
        # Jinja also turns Windows line ends into plain ones.
        return has_own_syntax or "{" in text.text or "\r" in text.text or _names_file(text, extensions)

    def template_of(
        self, given: FieldText, extensions: Collection[str] | None, readable: Readable
    ) -> Template:
        text = str.__str__(given.text)
        is_file = _names_file(given, extensions)
        key = (text, is_file, readable)
        if key not in self._parsed:
            # Airflow has already replaced the names of most files with their text.
            named = Template(text, readable, self._file.template_files.get(text))
            if is_file:
                template, *included = self._load(named, 0, frozenset())
            else:
                template, *included = self._parse(named, 0, frozenset())
            template.included = included
            self._parsed[key] = template
        return self._parsed[key]

    def _load(self, named: Template, depth: int, replaced_blocks: frozenset[str]) -> Iterator[Template]:
        """The template in the file whose name is the text of `named`, and those that it includes."""
        loader = self.environment.loader
        if type(loader) is not ProjectLoader:
            yield replace(named, given_up=render_limits.OWN_LOADER)
            return
        if depth > _DEEPEST_INCLUDE:
            yield replace(named, given_up=render_limits.TOO_DEEP)
            return
        try:
            text, path, _ = loader.get_source(self.environment, named.text)
        except jinja2.TemplateNotFound:
            yield replace(named, path=None, is_missing=True)
            return
        except UnicodeDecodeError:
            yield replace(named, given_up=render_limits.NOT_UTF_8)
            return
        except OSError:
            yield replace(named, given_up="its template file cannot be read")
            return
        self._file.template_files[text] = path
        yield from self._parse(replace(named, text=text, path=path), depth, replaced_blocks)

    def _parse(self, template: Template, depth: int, replaced_blocks: frozenset[str]) -> Iterator[Template]:
        """The template with its outline or its syntax error, and those that it includes."""
        if len(template.text) > render_limits.LARGEST_VALUE:
            yield replace(template, given_up=render_limits.TOO_LARGE)
            return
        try:
            tree = self.environment.parse(template.text)
            outline = jinja.outline(tree, skipped_blocks=replaced_blocks)
        except jinja2.TemplateSyntaxError as error:
            yield replace(template, syntax_error=error)
            return
        except RecursionError:
            yield replace(template, given_up=render_limits.TOO_DEEP)
            return
        template = replace(template, outline=outline)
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
            readable = replace(readable, keys=readable.keys | outer.outline.assigned | {"loop"})
        named = Template(
            name,
            readable,
            included_at=outer.at(use.node.lineno),
            is_conditional=outer.is_conditional or use.reach is not Reach.SURE,
            is_imported=outer.is_imported or is_import,
            is_included=True,
        )
        may_be_missing = isinstance(use.node, nodes.Include) and use.node.ignore_missing
        for template in self._load(named, depth, replaced_blocks):
            if not (may_be_missing and template.is_missing and template.text == name):
                yield template
