"""Give the user's code the sets, hashes and addresses that another process might, without starting one.

Forks share their hash seed. So the user's modules are compiled with a call around each place that makes or walks a set.
"""

from __future__ import annotations

import ast
import builtins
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
_MAKING = {"set", "frozenset", "union", "intersection", "difference", "symmetric_difference", "copy"}
_WALKING = {"list", "tuple", "iter", "enumerate", "zip", "map", "filter", "str", "repr", "join", "extend"}
# A prime, so that it changes every remainder, and large enough to change the first digits too.
_OFFSET = 2**61 - 1


@contextmanager
def watch_order(user_code: UserCode, note: Callable[[str, Location], bool]) -> Iterator[None]:
    """`note` gets "order" or "address" and a place whose outcome may differ between processes, and says if it is to."""

    def spy(value: Any, path: str, line: int) -> Any:
        def number(thing: object) -> int:
            real, kind = value(thing), "order" if value is hash else "address"
            is_moved = (value is id or not _is_steady(thing)) and note(kind, Location(path, line))
            return real + is_moved * (_OFFSET if real >= 0 else -_OFFSET)

        if type(value) in (set, frozenset):
            ordered = (_Set if type(value) is set else _FrozenSet)(value)
            ordered.is_reversed = lambda: note("order", Location(path, line))
            return ordered
        return number if value is hash or value is id else value

    def get_code(real: Callable[..., Any], loader: SourceFileLoader, name: str) -> CodeType | None:
        is_own = loader.path in user_code
        return _compile(loader.path, loader.get_data(loader.path)) if is_own else real(loader, name)

    def compile_member(real: Callable[..., CodeType], path: str, source: bytes) -> CodeType:
        return (_compile if path in user_code else real)(path, source)

    def compile_dag_file(
        real: Callable[..., CodeType], loader: object, source: bytes, path: str, *rest: object
    ) -> CodeType:
        return _compile(path, source)

    # It stays, since Airflow may call the user's code as it serializes.
    setattr(builtins, _SPY, spy)
    with ExitStack() as patches:
        patches.enter_context(wrapped(SourceFileLoader, "get_code", get_code))
        patches.enter_context(wrapped(zipimport, "_compile_source", compile_member))
        if names.SourceLoader:
            # Airflow 3.4 runs the Dag file itself through a loader of its own.
            patches.enter_context(wrapped(names.SourceLoader, "source_to_code", compile_dag_file))
        yield


def _is_steady(thing: object) -> bool:
    """Whether its hash is the same in every process."""
    return all(map(_is_steady, thing)) if type(thing) is tuple else isinstance(thing, int | float)


class _Ordered:
    is_reversed: Callable[[], bool]

    def __iter__(self) -> Iterator[Any]:
        members = list(super().__iter__())  # type: ignore[misc]
        if members[1:] and not all(map(_is_steady, members)):
            members.sort(key=repr, reverse=self.is_reversed())
        return iter(members)

    def __repr__(self) -> str:
        text = f"{{{', '.join(map(repr, self))}}}" if self else ""
        return f"frozenset({text})" if isinstance(self, frozenset) else text or "set()"


class _Set(_Ordered, set[Any]):
    def pop(self) -> Any:
        for member in self:
            self.remove(member)
            return member
        return super().pop()


class _FrozenSet(_Ordered, frozenset[Any]):
    pass


def _compile(path: str, source: bytes) -> CodeType:
    tree = ast.parse(source, path)

    def spied(node: ast.expr) -> ast.expr:
        name = ast.Name(_SPY, ast.Load())
        call = ast.Call(name, [node, ast.Constant(path), ast.Constant(node.lineno)], [])
        for part in (call, name, *call.args[1:]):
            ast.copy_location(part, node)
        return call

    # Not a NodeTransformer, which recurses, since generated code may nest deeper than the stack allows.
    for parent in list(ast.walk(tree)):
        for field, value in ast.iter_fields(parent):
            if isinstance(value, list):
                value[:] = [spied(node) if _may_vary(parent, field, node) else node for node in value]
            elif _may_vary(parent, field, value):
                setattr(parent, field, spied(value))
    return compile(tree, path, "exec", dont_inherit=True)


def _may_vary(parent: ast.AST, field: str, node: object) -> bool:
    if not isinstance(node, ast.expr) or isinstance(node, ast.Starred | ast.Constant):
        return False
    match parent, field, node:
        case (
            (
                _,
                _,
                ast.Set()
                | ast.SetComp()
                | ast.BinOp(op=ast.Sub() | ast.BitAnd() | ast.BitOr() | ast.BitXor()),
            )
            | (ast.For() | ast.comprehension(), "iter", _)
            | (ast.Starred(ctx=ast.Load()) | ast.FormattedValue(), "value", _)
            | (ast.Call(), "func", ast.Name("hash" | "id"))
        ):
            return True
    return _called(node) in _MAKING or (field == "args" and _called(parent) in _WALKING)


def _called(node: ast.AST) -> str:
    return (
        getattr(node.func, "id", "") or getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
    )
