"""Tell whether a function of a date only moves it by a fixed time."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pytest_windtunnel.corpus.source.flow.operations import compute_call
from pytest_windtunnel.corpus.source.flow.program import Program
from pytest_windtunnel.corpus.source.flow.values import UNKNOWN, Arguments, Method, Table, Value, only
from pytest_windtunnel.corpus.source.flow.walker import Walker


@dataclass(frozen=True)
class _Moved:
    by: timedelta


def offset_of(function: Any, program: Program) -> timedelta | None:
    result = only(
        _Offsets(program).call(function, Arguments([(_Moved(timedelta()),)], Table({}, is_open=True)))
    )
    return result.by if type(result) is _Moved else None


class _Offsets(Walker):
    trusts_conditions = False

    def attribute(self, owner: Any, name: str) -> Value:
        if type(owner) is _Moved:
            return (Method(owner, name),) if name in ("add", "subtract") else UNKNOWN
        return super().attribute(owner, name)

    def call(self, callee: Any, arguments: Arguments) -> Value:
        if callee is timedelta:
            return compute_call(timedelta, arguments)
        if type(callee) is Method and type(callee.owner) is _Moved:
            kind = ast.Add() if callee.name == "add" else ast.Sub()
            if arguments.positional:
                return UNKNOWN
            return self.combine(kind, (callee.owner,), compute_call(timedelta, arguments))
        return super().call(callee, arguments)

    def combine(self, kind: ast.operator, left: Value, right: Value) -> Value:
        date, duration = only(left), only(right)
        if type(date) is _Moved and type(duration) is timedelta and isinstance(kind, ast.Add | ast.Sub):
            return (_Moved(date.by + (duration if isinstance(kind, ast.Add) else -duration)),)
        return super().combine(kind, left, right)
