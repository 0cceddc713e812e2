"""Which variables can matter to code that walks or copies the whole environment.

The answer is a list of parts of names, in upper case: a variable matters if its name holds one of them. It is narrowed
only where the loop's own test, or knowledge of the library, proves that the other variables are passed over.
"""

from __future__ import annotations

import ast
import inspect
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, MemberDescriptorType

from pytest_windtunnel.parsing.user_code import read_source, shared_tree

# Every name holds the empty text.
EVERY_NAME = ("",)
# The walks whose purpose does not show in their loop, by module or package.
_KNOWN_WALKS = {
    # Its options are all part of the cache's key.
    "airflow": (),
    "pytest_windtunnel": (),
    # They copy the environment for a program that tells them about this machine, or to put it back later.
    "platform": (),
    "ctypes.util": (),
    "git.cmd": (),
    "unittest.mock": (),
    # Its copy is for the requests of a web server.
    "wsgiref.handlers": (),
    "fsspec.config": ("FSSPEC_",),
    "urllib.request": ("_PROXY",),
}
_COMPREHENSIONS = (ast.DictComp, ast.ListComp, ast.SetComp, ast.GeneratorExp)


class _CannotNarrow(Exception):
    """The source does not prove that any variable is passed over."""


@dataclass(frozen=True)
class _Loop:
    """A loop that does nothing for a member unless `test` holds."""

    node: ast.AST
    target: ast.expr
    walked: ast.expr
    test: ast.expr


def names_sought(frame: FrameType) -> tuple[str, ...]:
    """The parts of the names that can matter to the walk that this frame is making."""
    try:
        parts = _parts_sought(frame)
    except _CannotNarrow:
        return EVERY_NAME
    return tuple(part.upper() for part in parts)


def _parts_sought(frame: FrameType) -> list[str]:
    module = str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    if module in _KNOWN_WALKS:
        return list(_KNOWN_WALKS[module])
    if package in _KNOWN_WALKS and not module.startswith("airflow.providers."):
        return list(_KNOWN_WALKS[package])
    if package == "pydantic_settings":
        return _fields_of_settings(frame)
    if package == "dotenv":
        return _names_in_dotenv_file(frame)
    return _parts_in_source(frame)


def _object_at_work(frame: FrameType, class_name: str) -> dict[str, object]:
    """The attributes of the nearest `self` of that class on the stack."""
    caller: FrameType | None = frame
    while caller:
        owner = caller.f_locals.get("self")
        if type(owner).__name__ == class_name:
            return vars(owner)
        caller = caller.f_back
    raise _CannotNarrow


def _fields_of_settings(frame: FrameType) -> list[str]:
    source = _object_at_work(frame, "EnvSettingsSource")
    prefix = source.get("env_prefix")
    fields = getattr(source.get("settings_cls"), "model_fields", None)
    if not isinstance(prefix, str) or fields is None:
        raise _CannotNarrow
    parts = []
    for name, field in fields.items():
        parts.append(prefix + name)
        # An alias is a text, a path or a choice of those, and its repr quotes each name.
        parts += re.findall(r"'([^']*)'", repr(field.validation_alias or field.alias))
    return parts


def _names_in_dotenv_file(frame: FrameType) -> list[str]:
    """The names that the file's values refer to, as in `${NAME}`."""
    reader = _object_at_work(frame, "DotEnv")
    path = reader.get("dotenv_path")
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        raise _CannotNarrow
    text = read_source(os.fspath(path)).decode(str(reader.get("encoding") or "utf-8"), errors="replace")
    return re.findall(r"\$\{([^}:]*)", text)


def _parts_in_source(frame: FrameType) -> list[str]:
    """What the loops of the running statement test for. Any other use of the environment there may read anything."""
    statement = _statement_at(frame)
    parts: list[str] = []
    explained: set[ast.AST] = set()
    for loop in _loops_in(statement):
        key = _key_of(loop, frame)
        if key:
            parts += _parts_required(loop.test, key, _RunningLoop(frame, loop))
            explained.update(ast.walk(loop.walked))
            explained.update(_reads_of_key(loop, key))
    if not explained:
        raise _CannotNarrow
    for node in _own_nodes(statement):
        if node not in explained and _is_environment(node, frame):
            raise _CannotNarrow
    return parts


def _statement_at(frame: FrameType) -> ast.stmt:
    """The innermost statement at the frame's line. Statements that share a line cannot be told apart."""
    line = frame.f_lineno
    found = []
    for node in ast.walk(shared_tree(read_source(frame.f_code.co_filename))):
        if isinstance(node, ast.stmt) and _covers(node, line) and _is_on_own_line(node, line):
            found.append(node)
    if len(found) != 1:
        raise _CannotNarrow
    return found[0]


def _covers(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _is_on_own_line(statement: ast.stmt, line: int) -> bool:
    """Whether the line belongs to the statement itself, and not to one in its body."""
    if statement.lineno == line:
        return True
    return any(isinstance(node, ast.expr) and _covers(node, line) for node in _own_nodes(statement))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all below it, without the statements of its body."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from _own_nodes(child)


def _loops_in(statement: ast.stmt) -> Iterator[_Loop]:
    for node in _own_nodes(statement):
        match node:
            case ast.For(target, walked, [ast.If(test, _, [])]):
                yield _Loop(node, target, walked, test)
            case ast.For(target, walked, [ast.If(ast.UnaryOp(ast.Not(), test), [ast.Continue()], []), *_]):
                yield _Loop(node, target, walked, test)
            case ast.Call(ast.Name("filter"), [ast.Lambda(ast.arguments(args=[member]), test), walked]):
                yield _Loop(node, ast.Name(member.arg), walked, test)
            case ast.Call(
                ast.Name("any"),
                [ast.GeneratorExp(test, [only]) | ast.ListComp(test, [only])],
            ) if not only.ifs:
                yield _Loop(node, only.target, only.iter, test)
        if isinstance(node, _COMPREHENSIONS):
            for clause in node.generators:
                if clause.ifs:
                    yield _Loop(node, clause.target, clause.iter, clause.ifs[0])


def _key_of(loop: _Loop, frame: FrameType) -> str | None:
    """The source text that stands for a variable's name in the loop, if the loop walks the environment."""
    walked = loop.walked
    match walked:
        case ast.Call(ast.Name("sorted" | "list" | "tuple" | "set"), [inner], []):
            walked = inner
    match walked, loop.target:
        case ast.Call(ast.Attribute(mapping, "items"), []), ast.Tuple([ast.Name(name), _]):
            key = name
        case ast.Call(ast.Attribute(mapping, "items"), []), ast.Name(pair):
            key = f"{pair}[0]"
        case ast.Call(ast.Attribute(mapping, "keys"), []), ast.Name(name):
            key = name
        case mapping, ast.Name(name):
            key = name
        case _:
            return None
    if _is_environment(mapping, frame):
        return key
    return None


def _reads_of_key(loop: _Loop, key: str) -> Iterator[ast.AST]:
    """The nodes of each `os.environ[name]` in the loop, which reads only a variable that passed the test."""
    for node in ast.walk(loop.node):
        match node:
            case ast.Subscript(mapping, index) | ast.Call(ast.Attribute(mapping, "get"), [index, *_]):
                if ast.unparse(index) == key:
                    yield from ast.walk(mapping)


def _is_environment(node: ast.AST, frame: FrameType) -> bool:
    with suppress(_CannotNarrow):
        return _value_of(node, frame) is os.environ
    return False


@dataclass(frozen=True)
class _RunningLoop:
    frame: FrameType
    loop: _Loop

    def texts(self, node: ast.expr) -> list[str]:
        """The text, or the collection of texts, that an expression stands for all through the loop."""
        if not _names_in(node, ast.Load).isdisjoint(self._changing_names()):
            raise _CannotNarrow
        value = _value_of(node, self.frame)
        if isinstance(value, str):
            return [value]
        if not isinstance(value, tuple | list | set | frozenset | dict):
            raise _CannotNarrow
        if not all(isinstance(member, str) for member in value):
            raise _CannotNarrow
        return sorted(value)

    def members(self, node: ast.expr) -> list[str]:
        """The same for the right side of `in`, where a text would hold every piece of itself."""
        if isinstance(_value_of(node, self.frame), str):
            raise _CannotNarrow
        return self.texts(node)

    def _changing_names(self) -> set[str]:
        own = {node.id for node in ast.walk(self.loop.target) if isinstance(node, ast.Name)}
        return own | _names_in(self.loop.node, ast.Store)


def _names_in(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _parts_required(test: ast.expr, key: str, scope: _RunningLoop) -> list[str]:
    """The texts of which a name must hold one, if the test is to pass."""
    match test:
        case ast.BoolOp(ast.Or(), alternatives):
            parts = []
            for alternative in alternatives:
                parts += _parts_required(alternative, key, scope)
            return parts
        case ast.BoolOp(ast.And(), [ast.Name(), second, *_]):
            # As in `value and name.startswith(...)`. Any other first test might act on every variable.
            return _parts_required(second, key, scope)
        case ast.BoolOp(ast.And(), [first, *_]):
            return _parts_required(first, key, scope)
        case ast.Call(ast.Attribute(tested, "startswith" | "endswith"), [given]) if _is_key(tested, key):
            return scope.texts(given)
        case ast.Compare(tested, [ast.Eq()], [given]) if _is_key(tested, key):
            return scope.texts(given)
        case ast.Compare(tested, [ast.In()], [given]) if _is_key(tested, key):
            return scope.members(given)
        case ast.Compare(given, [ast.In()], [tested]) if _is_key(tested, key):
            return scope.texts(given)
    raise _CannotNarrow


def _is_key(node: ast.expr, key: str) -> bool:
    """Whether it is the variable's name, or a slice of it, in any case."""
    match node:
        case ast.Call(ast.Attribute(inner, "lower" | "upper"), []):
            return _is_key(inner, key)
        case ast.Subscript(inner, ast.Slice(step=None)):
            return _is_key(inner, key)
    return ast.unparse(node) == key


def _value_of(node: ast.AST, frame: FrameType) -> object:
    """The value of an expression that can be had without running any code."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            for scope in (frame.f_locals, frame.f_globals):
                if name in scope:
                    return scope[name]
        case ast.Attribute(owner, name):
            return _attribute(_value_of(owner, frame), name)
        case ast.Tuple(members) | ast.List(members) | ast.Set(members):
            return tuple(_value_of(member, frame) for member in members)
        case ast.JoinedStr(pieces):
            return "".join(_text_of(piece, frame) for piece in pieces)
        case ast.FormattedValue(inner, -1, None):
            return _text_of(inner, frame)
        case ast.BinOp(left, ast.Add(), right):
            return _text_of(left, frame) + _text_of(right, frame)
    raise _CannotNarrow


def _text_of(node: ast.AST, frame: FrameType) -> str:
    value = _value_of(node, frame)
    if type(value) is not str:
        raise _CannotNarrow
    return value


def _attribute(owner: object, name: str) -> object:
    """A property stays a property here, and so narrows nothing."""
    try:
        value = inspect.getattr_static(owner, name)
        if isinstance(value, MemberDescriptorType):
            return value.__get__(owner)
    except (AttributeError, TypeError):
        raise _CannotNarrow from None
    return value
