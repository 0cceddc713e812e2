"""Whether a field's rendered value is of a type that its operator takes, by the constructor's annotation."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import inspect
import re
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from pytest_windtunnel.analysis import own_methods
from pytest_windtunnel.analysis.sent_values import SentField, SentText, UnknownValue
from pytest_windtunnel.compat import operators, pods, rendering
from pytest_windtunnel.compat.dag_protocols import Operator


class Shape(enum.Enum):
    """The kinds of value that an operator must treat differently. Each value is how a message names it."""

    TEXT = "a text"
    NUMBER = "a number"
    LIST = "a list"
    DICT = "a dict"


_SHAPES_BY_ANNOTATION = {
    "str": {Shape.TEXT},
    # A template gives a text, which most operators convert.
    "int": {Shape.NUMBER, Shape.TEXT},
    "float": {Shape.NUMBER, Shape.TEXT},
    "bool": {Shape.NUMBER, Shape.TEXT},
    "list": {Shape.LIST},
    "List": {Shape.LIST},
    "tuple": {Shape.LIST},
    "set": {Shape.LIST},
    "Sequence": {Shape.LIST},
    "MutableSequence": {Shape.LIST},
    "Collection": {Shape.LIST, Shape.DICT},
    "Iterable": {Shape.LIST, Shape.DICT},
    "dict": {Shape.DICT},
    "Dict": {Shape.DICT},
    "Mapping": {Shape.DICT},
    "MutableMapping": {Shape.DICT},
    "None": set(),
    "ArgNotSet": set(),
    "XComArg": set(),
}


@dataclass(frozen=True)
class Mismatch:
    """A value of a type that its operator does not take."""

    # The path to it, such as `env['PORT']`.
    name: str
    value: object
    # Such as "a text or a list".
    wanted: str
    is_sure: bool

    @property
    def is_stray_comma(self) -> bool:
        return type(self.value) is tuple and len(self.value) == 1


def mismatch_of(task: Operator, field: SentField) -> Mismatch | None:
    if field.value is None or field.returned_at:
        return None
    mismatch = _mismatch_of_value(task, field)
    # This reads source, and so comes last.
    if mismatch is None or own_methods.may_change(task, field.argument):
        return None
    if _is_what_the_task_is_mapped_over(task, field.argument):
        return None
    return mismatch


def _mismatch_of_value(task: Operator, field: SentField) -> Mismatch | None:
    cls = operators.class_of(task)
    required = _required_shapes(task, field.argument)
    # A process takes a path for a text, and a database's driver does not.
    if required and field.argument == "sql" and isinstance(field.value, PurePath):
        return Mismatch(field.name, field.value, _in_words(required), is_sure=True)
    shape = _shape_of(task, field.value)
    if shape is None:
        return None
    if required and shape not in required:
        return Mismatch(field.name, field.value, _in_words(required), is_sure=True)
    if required:
        return _member_that_is_no_text(task, field)
    annotation = _annotation_of(cls, field.argument)
    if annotation is None or shape in annotation.shapes or _was_converted(task, field):
        return None
    mismatch = Mismatch(field.name, field.value, _in_words(annotation.shapes), is_sure=False)
    if not _asks_for_type(cls, field.argument):
        return replace(mismatch, is_sure=mismatch.is_stray_comma and annotation.is_airflows)
    if mismatch.is_stray_comma:
        return mismatch
    return None


def _is_what_the_task_is_mapped_over(task: Operator, argument: str) -> bool:
    """Whether the field's value is a dict or the like, of which each instance gets only a member."""
    if not operators.is_mapped(task):
        return False
    mapped_over = operators.expand_inputs(task)[-1]
    return isinstance(mapped_over, dict) and type(mapped_over.get(argument, ())) not in (list, tuple)


@functools.cache
def _asks_for_type(cls: Any, argument: str) -> bool:
    """Whether the operator's code tells the field's types apart, and so may take more than its annotation says."""
    for base in cls.__mro__:
        with contextlib.suppress(OSError, TypeError):
            if re.search(rf"isinstance\(\s*self\.{argument}\b", inspect.getsource(base)):
                return True
    return False


def _shape_of(task: Operator, value: object) -> Shape | None:
    """None if it is of another class, or not known. None itself may come from a variable that only production sets."""
    if isinstance(value, UnknownValue):
        return None
    if isinstance(value, SentText) and value.template and rendering.is_native(task):
        return None
    if isinstance(value, str):
        return Shape.TEXT
    if isinstance(value, int | float):
        return Shape.NUMBER
    # Airflow leaves an empty value alone, and so do most operators.
    if isinstance(value, list | tuple | set) and value:
        return Shape.LIST
    if isinstance(value, dict) and value:
        return Shape.DICT
    return None


def _required_shapes(task: Operator, argument: str) -> set[Shape]:
    """For the fields that go straight to a process or a server, which refuses any other shape, or a member of one."""
    if operators.is_a(task, "BashOperator", "BashSensor"):
        return {"bash_command": {Shape.TEXT}, "env": {Shape.DICT}}.get(argument, set())
    if pods.starts_pod(task) and argument in pods.LISTS_OF_WORDS:
        return {Shape.LIST}
    if pods.starts_pod(task) and argument == "env_vars":
        return {Shape.LIST, Shape.DICT}
    if operators.is_a(task, "DockerOperator") and argument == "command":
        return {Shape.TEXT, Shape.LIST}
    if operators.is_a(task, "SQLExecuteQueryOperator") and argument == "sql":
        return {Shape.TEXT, Shape.LIST}
    return set()


def _member_that_is_no_text(task: Operator, field: SentField) -> Mismatch | None:
    members: dict[object, object] = {}
    if isinstance(field.value, dict):
        members = field.value
    elif isinstance(field.value, list) and field.argument == "env_vars":
        members = {variable.name: variable.value for variable in field.value if pods.is_model(variable)}
    elif isinstance(field.value, list | tuple):
        members = dict(enumerate(field.value))
    for key, member in members.items():
        if _shape_of(task, member) not in (None, Shape.TEXT):
            return Mismatch(f"{field.name}[{key!r}]", member, Shape.TEXT.value, is_sure=True)
    return None


def _was_converted(task: Operator, field: SentField) -> bool:
    """Whether the constructor made the field from something else, to which alone its annotation applies."""
    if operators.is_mapped(task):
        return False
    given = operators.given(task)
    return field.argument not in given or given[field.argument] is not getattr(task, field.argument)


def _in_words(shapes: set[Shape]) -> str:
    return " or ".join(shape.value for shape in Shape if shape in shapes)


@dataclass(frozen=True)
class _Annotation:
    shapes: set[Shape]
    # Whether Airflow or a provider wrote it.
    is_airflows: bool


@functools.cache
def _annotation_of(cls: Any, argument: str) -> _Annotation | None:
    """That of the nearest constructor which names the argument. None if it may allow anything."""
    for constructor in operators.constructors(cls):
        function = inspect.unwrap(constructor)
        annotation = getattr(function, "__annotations__", {}).get(argument)
        if annotation is None:
            continue
        # It is read as text, since the names in it are often imported for type checkers alone.
        if not isinstance(annotation, str):
            annotation = inspect.formatannotation(annotation)
        try:
            shapes = _shapes_in(ast.parse(annotation, mode="eval").body)
        except (SyntaxError, KeyError):
            return None
        if not shapes:
            return None
        return _Annotation(shapes, function.__module__.startswith("airflow."))
    return None


def _shapes_in(node: ast.expr) -> set[Shape]:
    """It raises KeyError for a name that is not known."""
    if isinstance(node, ast.BinOp):
        return _shapes_in(node.left) | _shapes_in(node.right)
    if isinstance(node, ast.Tuple):
        return set().union(*map(_shapes_in, node.elts))
    if isinstance(node, ast.Subscript):
        if _last_name(node.value) in ("Optional", "Union"):
            return _shapes_in(node.slice)
        return _shapes_in(node.value)
    return _SHAPES_BY_ANNOTATION[_last_name(node)]


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]
