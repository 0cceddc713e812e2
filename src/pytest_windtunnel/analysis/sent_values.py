"""What each task sends: the values of its templated fields once they are rendered, and its pod."""

from __future__ import annotations

import copy
import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

from jinja2.nativetypes import native_concat

from pytest_windtunnel.analysis import own_methods, render_limits, template_fields
from pytest_windtunnel.analysis.renderings import Renderings
from pytest_windtunnel.analysis.stand_ins import UNKNOWN_WORD, mark_of
from pytest_windtunnel.analysis.task_templates import TaskTemplates, Template
from pytest_windtunnel.analysis.template_fields import FieldText
from pytest_windtunnel.analysis.values import Place, Places
from pytest_windtunnel.compat import operators, pods, rendering
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.parsed_file import ParsedFile

MADE_IN_RUN = "its function makes it as it runs"


class Kind(enum.Enum):
    """What a field's value is to whoever receives it."""

    SQL = "sql"
    COMMAND = "command"
    POD = "pod"
    OTHER = "other"


# By the word that an operator's `template_fields_renderers` has for a field.
_KINDS_BY_RENDERER = {
    "sql": Kind.SQL,
    "hql": Kind.SQL,
    "mysql": Kind.SQL,
    "postgresql": Kind.SQL,
    "tsql": Kind.SQL,
    "bash": Kind.COMMAND,
}


class SentText(str):
    """A string of a field, after rendering. If it could not be rendered, it stands as written."""

    # None if it has no Jinja in it.
    template: Template | None = None
    # The template file that it is from.
    path: str | None = None
    # These three are as in `Rendering`.
    other_text: str | None = None
    has_one_condition: bool = False
    not_rendered: str = ""

    def __deepcopy__(self, memo: object) -> SentText:
        return self


class UnknownValue(str):
    """The mark that takes the place of a whole value that only a run knows. That value may be of any type."""


@dataclass(frozen=True)
class SentObject:
    """An object within a field, by those of its attributes that Airflow renders."""

    cls: type
    attributes: dict[str, object]


class SentField(NamedTuple):
    """One value of one templated field."""

    # The field, as in `template_fields`.
    argument: str
    # The same, with an index if the task is mapped over the field or its function has several results.
    name: str
    value: object
    # Why the value, or a text in it, was not rendered.
    not_rendered: str = ""
    # Where the function starts that returns the value, for a task such as `@task.bash`.
    returned_at: Places = ()

    @property
    def is_given_up(self) -> bool:
        """Whether a template in it may have a fault that no finding tells."""
        return self.not_rendered not in ("", MADE_IN_RUN, *render_limits.FAULTS)


@dataclass(frozen=True)
class SentPart:
    """A query or a command within a field."""

    # The path to it, such as `sql[1]` or `configuration.query.query`.
    name: str
    kind: Kind
    value: object
    field: SentField


@dataclass(frozen=True)
class BuiltPod:
    """What came of building a task's pod. One of the three is set."""

    pod: Any = None
    error: Exception | None = None
    not_built: str = ""


class SentValues:
    """What each task of a file sends. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._file = file
        self._by_task: dict[int, SentByTask] = {}

    def of(self, task: Operator) -> SentByTask:
        if id(task) not in self._by_task:
            self._by_task[id(task)] = SentByTask(self._file, task)
        return self._by_task[id(task)]


class SentByTask:
    """What one task sends. Each field is rendered when it is first asked for."""

    def __init__(self, file: ParsedFile, task: Operator) -> None:
        self._file = file
        self._task = task
        self._cls: Any = operators.class_of(task)
        self._arguments = template_fields.field_names(task)
        self._returned_field = rendering.returned_field(task)
        self._fields: dict[str, list[SentField]] = {}

    @cached_property
    def fields(self) -> list[SentField]:
        fields = []
        for argument in self._arguments:
            fields += self.field(argument)
        return fields

    def field(self, argument: str) -> list[SentField]:
        """Each value that the field is known to take. A task that is not mapped has one, as a rule."""
        if argument not in self._fields:
            self._fields[argument] = list(self._render_field(argument))
        return self._fields[argument]

    def parts(self, kind: Kind) -> Iterator[SentPart]:
        """The task's queries, or its commands."""
        for path, kind_of_path in self._kinds.items():
            if kind_of_path is kind:
                argument, *keys = path.split(".")
                for field in self.field(argument):
                    yield from _parts_in(field, keys, kind)

    def places_at(self, text: SentText, offset: int) -> Places:
        """The line of a template file that gave the character at this offset. A text from Python has none."""
        if text.template:
            return self._file.shared(Renderings).places_at(self._task, text.template, offset)
        if text.path:
            return (Place(text.path, text.count("\n", 0, offset) + 1),)
        return ()

    @cached_property
    def pod(self) -> BuiltPod | None:
        """None for a task that starts no pod."""
        task = self._task
        if not pods.starts_pod(task):
            return None
        if operators.is_mapped(task):
            return BuiltPod(not_built="the task is mapped")
        if not pods.builds_as_usual(task):
            return BuiltPod(not_built=f"{self._cls.__name__} builds its pod in its own way")
        values = {}
        for field in self.fields:
            if field.argument in pods.FIELDS or field.argument == pods.TEMPLATE_FILE:
                if field.not_rendered and not isinstance(field.value, UnknownValue):
                    return BuiltPod(not_built=field.not_rendered)
                if own_methods.may_set(self._cls, field.argument):
                    return BuiltPod(not_built=f"{self._cls.__name__} sets {field.argument} as it runs")
                values[field.argument] = field.value
        if pods.template_file_is_absent(values.get(pods.TEMPLATE_FILE)):
            return BuiltPod(not_built="its pod_template_file is not on this machine")
        return _build_pod(task, values)

    @cached_property
    def _kinds(self) -> dict[str, Kind]:
        """By the path of each field, or member of one, that the operator says is a query or a command."""
        kinds = {"sql": Kind.SQL}
        for path, renderer in rendering.renderers(self._cls).items():
            if renderer in _KINDS_BY_RENDERER:
                kinds[path] = _KINDS_BY_RENDERER[renderer]
        if operators.is_a(self._task, "DockerOperator"):
            kinds["command"] = Kind.COMMAND
        if operators.is_a(self._task, "BashSensor"):
            kinds["bash_command"] = Kind.COMMAND
        return {path: kind for path, kind in kinds.items() if path.partition(".")[0] in self._arguments}

    def _render_field(self, argument: str) -> Iterator[SentField]:
        if argument == self._returned_field:
            yield from self._render_results(argument)
            return
        values = template_fields.values_of_field(self._task, argument)
        yield from self._render_values(argument, values)
        if not values and argument in self._kinds and operators.expansions(self._task) is None:
            yield SentField(argument, argument, UnknownValue(mark_of("what the task is mapped over")))

    def _render_results(self, argument: str) -> Iterator[SentField]:
        """For a task such as `@task.bash`, whose function returns the field's value."""
        returned = self._file.shared(TaskTemplates).returned(self._task)
        for field in self._render_values(argument, returned.values):
            yield field._replace(returned_at=returned.definition)
        if not returned.is_complete:
            unknown = UnknownValue(mark_of("what the function returns"))
            yield SentField(argument, argument, unknown, MADE_IN_RUN, returned.definition)

    def _render_values(self, argument: str, values: list[object]) -> Iterator[SentField]:
        is_returned = argument == self._returned_field
        for index, value in enumerate(values):
            name = argument
            if len(values) > 1:
                name = f"{argument}[{index}]"
            if value is None:
                yield SentField(argument, name, None)
                continue
            renderer = _ValueRenderer(self._file, self._task, argument, is_returned=is_returned)
            rendered = renderer.render_field(value)
            yield SentField(argument, name, rendered, renderer.not_rendered)


def texts_in(value: object) -> Iterator[str]:
    """Each string in a rendered value."""
    if isinstance(value, str):
        yield value
        return
    members: Iterable[object] = ()
    if isinstance(value, SentObject):
        members = value.attributes.values()
    elif isinstance(value, dict):
        members = value.values()
    elif isinstance(value, list | tuple | set):
        members = value
    elif pods.is_model(value):
        members = [member for member in vars(value).values() if isinstance(member, str)]
    for member in members:
        yield from texts_in(member)


def _parts_in(field: SentField, keys: list[str], kind: Kind) -> Iterator[SentPart]:
    value = field.value
    for key in keys:
        if not isinstance(value, dict):
            return
        value = value.get(key)
    name = ".".join([field.name, *keys])
    if kind is Kind.SQL and isinstance(value, list | tuple):
        for index, statement in enumerate(value):
            yield SentPart(f"{name}[{index}]", kind, statement, field)
    elif value is not None:
        yield SentPart(name, kind, value, field)


def _build_pod(task: Operator, values: dict[str, object]) -> BuiltPod:
    for argument in pods.LISTS_OF_WORDS:
        if isinstance(values.get(argument), UnknownValue):
            values[argument] = [values[argument]]
    # A mark is longer than a name may be.
    if isinstance(values.get("name"), str):
        values["name"] = UNKNOWN_WORD.sub("unknown", str(values["name"]))
    try:
        return BuiltPod(pod=pods.build(task, values))
    except Exception as error:
        if any(map(_may_be_of_any_type, values.values())):
            return BuiltPod(not_built="it is made from a value that only a run knows")
        return BuiltPod(error=error)


def _may_be_of_any_type(value: object) -> bool:
    """Whether the value, or a member of it, is not what it will be in a run."""
    if isinstance(value, dict):
        return any(map(_may_be_of_any_type, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_may_be_of_any_type, value))
    return isinstance(value, UnknownValue | SentObject)


class _ValueRenderer:
    """Makes a rendered copy of one field's value. The task's own value stays as it is."""

    def __init__(self, file: ParsedFile, task: Operator, argument: str, *, is_returned: bool) -> None:
        # Why a part of the value was not rendered. A limit comes before a fault, which has its own finding.
        self.not_rendered = ""
        self._file = file
        self._task = task
        self._cls = operators.class_of(task)
        self._argument = argument
        self._is_returned = is_returned
        self._depth = 0
        self._size = 0

    def render_field(self, value: object) -> object:
        argument = self._argument
        if callable(value) and not isinstance(value, type) and not operators.is_xcom(value):
            # Airflow calls it with the context.
            return UnknownValue(mark_of(f"{getattr(value, '__name__', argument)}(context)"))
        try:
            if isinstance(value, dict) and pods.renders_keys(self._cls, argument):
                return {self._render(key): self._render(member) for key, member in value.items()}
            return self._render(value)
        except render_limits.GivenUp as reason:
            self.not_rendered = str(reason)
            return UnknownValue(mark_of("a value past the limit"))

    def _render(self, value: Any) -> object:
        self._size += 1
        if isinstance(value, str):
            return self._render_text(value)
        if value is None or isinstance(value, int | float | FunctionType):
            return value
        if self._depth >= template_fields.DEEPEST_VALUE:
            raise render_limits.GivenUp(render_limits.TOO_DEEP)
        self._check_size()
        self._depth += 1
        rendered = self._render_object(value)
        self._depth -= 1
        return rendered

    def _check_size(self) -> None:
        if self._size > render_limits.LARGEST_VALUE:
            raise render_limits.GivenUp(render_limits.TOO_LARGE)

    def _render_object(self, value: Any) -> object:
        if rendering.is_literal(value):
            return _literal_text(value.value)
        if rendering.is_storage_path(value):
            return SentObject(type(value), {"path": self._render_string(str(value), may_name_file=False)})
        if template_fields.is_resolved_in_run(value):
            return UnknownValue(mark_of(rendering.source_of(value)))
        if isinstance(value, dict):
            return {key: self._render(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self._render(member) for member in value]
        if isinstance(value, tuple):
            return tuple(self._render(member) for member in value)
        if isinstance(value, set):
            texts = {member for member in value if isinstance(member, str)}
            return (value - texts) | {self._render_string(text) for text in texts}
        return self._render_attributes(value)

    def _render_attributes(self, value: object) -> object:
        attributes = {}
        for name, member in template_fields.rendered_attributes(self._cls, value).items():
            attributes[name] = self._render(member)
        if not attributes:
            return value
        if not pods.is_model(value):
            return SentObject(type(value), attributes)
        model = copy.copy(value)
        try:
            for name, member in attributes.items():
                setattr(model, name, member)
        except ValueError:
            # The client's newer models validate what they are given.
            return SentObject(type(value), attributes)
        return model

    def _render_text(self, written: str) -> object:
        text = self._render_string(written)
        if text.not_rendered or not rendering.is_native(self._task):
            return text
        if text.template and holds_placeholder(text) and _is_one_expression(text.template):
            return UnknownValue(text)
        native = native_concat([str(text)])
        if isinstance(native, str):
            return text
        return native

    def _render_string(self, written: str, *, may_name_file: bool = True) -> SentText:
        # Not `str`, which gives the name of an enum's member.
        text = self._sent_text(FieldText("", str.__str__(written), may_name_file))
        self._size += len(text)
        self._check_size()
        if text.not_rendered and self.not_rendered in ("", *render_limits.FAULTS):
            self.not_rendered = text.not_rendered
        return text

    def _sent_text(self, written: FieldText) -> SentText:
        text = SentText(written.text)
        text.path = self._file.template_files.get(written.text)
        if not rendering.renders_as_usual(self._cls, self._argument):
            if "{" in text or text.endswith(tuple(self._task.template_ext)):
                text.not_rendered = rendering.own_way(self._cls)
            return text
        templates = self._file.shared(TaskTemplates)
        template = templates.template_of(self._task, written, is_returned=self._is_returned)
        if template is None:
            return text
        result = self._file.shared(Renderings).of(self._task.dag, self._task, template)
        if result.not_rendered:
            text = SentText(template.text)
        else:
            text = SentText(result.text)
        text.template = template
        text.path = template.path
        text.other_text = result.other_text
        text.has_one_condition = result.has_one_condition
        text.not_rendered = result.not_rendered
        return text


def _literal_text(value: object) -> object:
    if isinstance(value, str):
        return SentText(value)
    return value


def _is_one_expression(template: Template) -> bool:
    """Whether the text may be nothing but a value, which native rendering then leaves of its own type."""
    return template.text.lstrip().startswith(("{", "[", "("))
