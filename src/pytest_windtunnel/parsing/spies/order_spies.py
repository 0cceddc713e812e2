"""Give the user's code the sets, hashes and addresses that another process might, without starting one.

Forks share their hash seed. So the user's modules are compiled with a call around each place that makes or walks a set.
"""

from __future__ import annotations

import ast
import builtins
import functools
import zipimport
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.records import Location
from pytest_windtunnel.parsing.user_code import UserCode

_SPY = "__order_spy__"
# The names of the functions and methods that may return a set, and of those that go through their argument.
_MAKING = {"set", "frozenset", "union", "intersection", "difference", "symmetric_difference", "copy"}
_WALKING = {"list", "tuple", "iter", "enumerate", "zip", "map", "filter", "str", "repr", "join", "extend"}
# A prime, so that it changes every remainder, and large enough to change the first digits too.
_OFFSET = 2**61 - 1


# Gets "order" or "address" and a place whose outcome may differ between processes, and says whether it is to differ.
IsMoved = Callable[[str, Location], bool]


@contextmanager
def watch_order(user_code: UserCode, is_moved: IsMoved) -> Iterator[None]:
    """Within it, the user's modules get their sets sorted, or in reverse at the places that are moved."""

    def get_code(
        real: Callable[..., CodeType | None], loader: SourceFileLoader, name: str
    ) -> CodeType | None:
        if loader.path in user_code:
            return _compile(loader.path, loader.get_data(loader.path))
        return real(loader, name)

    def compile_member(real: Callable[[str, bytes], CodeType], path: str, source: bytes) -> CodeType:
        if path in user_code:
            return _compile(path, source)
        return real(path, source)

    def compile_dag_file(
        real: Callable[..., CodeType], loader: object, source: bytes, path: str, *rest: object
    ) -> CodeType:
        return _compile(path, source)

    # It stays, since Airflow may call the user's code as it serializes.
    setattr(builtins, _SPY, functools.partial(_rig, is_moved))
    with ExitStack() as patches:
        patches.enter_context(wrapped(SourceFileLoader, "get_code", get_code))
        patches.enter_context(wrapped(zipimport, "_compile_source", compile_member))
        if names.SourceLoader:
            # Airflow 3.4 runs the Dag file itself through a loader of its own.
            patches.enter_context(wrapped(names.SourceLoader, "source_to_code", compile_dag_file))
        yield


def _rig(is_moved: IsMoved, value: Any, path: str, line: int) -> object:
    """What the user's code gets in place of a value that may be a set, `hash` or `id`."""
    if value is hash or value is id:
        return functools.partial(_number, value, is_moved, Location(path, line))
    rigged: _Ordered
    if type(value) is set:
        rigged = _OrderedSet(value)
    elif type(value) is frozenset:
        rigged = _OrderedFrozenSet(value)
    else:
        return value
    rigged.is_reversed = functools.partial(is_moved, "order", Location(path, line))
    return rigged


def _number(function: Callable[[object], int], is_moved: IsMoved, place: Location, thing: object) -> int:
    """The hash or the id of the thing, or another number where that place is moved."""
    number = function(thing)
    if function is id:
        must_differ = is_moved("address", place)
    else:
        must_differ = not _is_steady(thing) and is_moved("order", place)
    if not must_differ:
        return number
    if number < 0:
        return number - _OFFSET
    return number + _OFFSET


def _is_steady(thing: object) -> bool:
    """Whether its hash is the same in every process."""
    if type(thing) is tuple:
        return all(map(_is_steady, thing))
    return isinstance(thing, int | float)


class _Ordered:
    """Makes a set give its members sorted, or in reverse."""

    is_reversed: Callable[[], bool]

    def __iter__(self) -> Iterator[object]:
        members = list(super().__iter__())  # type: ignore[misc]
        if len(members) > 1 and not all(map(_is_steady, members)):
            members.sort(key=repr, reverse=self.is_reversed())
        return iter(members)

    def _members_as_text(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}"


class _OrderedSet(_Ordered, set[object]):
    def __repr__(self) -> str:
        if not self:
            return "set()"
        return self._members_as_text()

    def pop(self) -> object:
        for member in self:
            self.remove(member)
            return member
        return super().pop()


class _OrderedFrozenSet(_Ordered, frozenset[object]):
    def __repr__(self) -> str:
        if not self:
            return "frozenset()"
        return f"frozenset({self._members_as_text()})"


@functools.cache
def _compile(path: str, source: bytes) -> CodeType:
    """The module's code, with a call of the spy around each expression that may vary."""
    tree = ast.parse(source, path)
    # Not a NodeTransformer, which recurses, since generated code may nest deeper than the stack allows.
    for parent in list(ast.walk(tree)):
        for field, value in ast.iter_fields(parent):
            if isinstance(value, list):
                for index, node in enumerate(value):
                    if _may_vary(parent, field, node):
                        value[index] = _spied(node, path)
            elif _may_vary(parent, field, value):
                setattr(parent, field, _spied(value, path))
    return compile(tree, path, "exec", dont_inherit=True)


def _spied(node: ast.expr, path: str) -> ast.expr:
    name = ast.Name(_SPY, ast.Load())
    place = [ast.Constant(path), ast.Constant(node.lineno)]
    call = ast.Call(name, [node, *place], [])
    for part in (call, name, *place):
        ast.copy_location(part, node)
    return call


def _may_vary(parent: ast.AST, field: str, node: object) -> bool:
    if not isinstance(node, ast.expr) or isinstance(node, ast.Starred | ast.Constant):
        return False
    is_hash_or_id = field == "func" and isinstance(node, ast.Name) and node.id in ("hash", "id")
    return is_hash_or_id or _may_make_a_set(node) or _is_walked(parent, field)


def _may_make_a_set(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Sub | ast.BitAnd | ast.BitOr | ast.BitXor)
    return isinstance(node, ast.Set | ast.SetComp) or _called_name(node) in _MAKING


def _is_walked(parent: ast.AST, field: str) -> bool:
    """Whether the parent goes through the members of the expression in this field."""
    match parent:
        case ast.For() | ast.comprehension():
            return field == "iter"
        case ast.Starred(ctx=ast.Load()) | ast.FormattedValue():
            return field == "value"
    return field == "args" and _called_name(parent) in _WALKING


def _called_name(node: ast.AST) -> str:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return ""
