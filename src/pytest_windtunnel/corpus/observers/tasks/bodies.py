"""Find the functions that each task will run, bind their arguments as Airflow will, and walk them."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass, field
from itertools import islice, product
from types import FunctionType
from typing import Any

from pytest_windtunnel.compat.probing import context, library, operators
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.observers.tasks.facts import Fact, absence
from pytest_windtunnel.corpus.observers.tasks.inputs import arguments_of, bind_error, context_of
from pytest_windtunnel.corpus.observers.tasks.walker import TaskWalker
from pytest_windtunnel.corpus.observers.tasks.walker.base import Effects
from pytest_windtunnel.corpus.source.flow.program import Program
from pytest_windtunnel.corpus.source.flow.values import (
    UNKNOWN,
    Arguments,
    Bound,
    Made,
    Places,
    Table,
    Value,
    either,
)

_PYTHON = ("PythonOperator", "PythonSensor", "_BashDecoratedOperator")
_CALLING = ("execute", "execute_callable", "determine_kwargs", "poke", "choose_branch")
_BEFORE = ("pre_execute", "on_execute_callback")
_MOST_VARIANTS = 8
# Keeps a file of thousands of tasks with deep helpers within the parse timeout.
_MOST_CALLS = 20_000


@dataclass
class Body:
    """What is known of the code of one task, or of a Dag's own callbacks."""

    # Each with the name of the function that Airflow calls, and the argument that names it.
    facts: list[tuple[Fact, str, str]] = field(default_factory=list)
    returns: Value = UNKNOWN
    # Where the function that returns them starts.
    definition: Places = ()
    # Those of all its functions together, without their facts.
    effects: Effects = field(default_factory=Effects)
    # What the callbacks that follow it may push.
    late_pushes: set[str | None] = field(default_factory=set)
    # The keys that its arguments add to the context, or None if they may be any.
    extra_keys: set[str] | None = field(default_factory=set)


def program_of(scene: Scene) -> Program:
    return Program(scene.locator.user_code, sys.path, load=library.load, trees=scene.trees)


def name_of(function: Any) -> str:
    inner = getattr(function, "func", function) if type(function).__name__ == "partial" else function
    return inner.__name__ if inspect.isroutine(inner) or inspect.isclass(inner) else type(inner).__name__


class Bodies:
    def __init__(self, scene: Scene) -> None:
        self._program = scene.shared(program_of)
        self._bodies: dict[int, Body] = {}
        self._untrusting: dict[int, Body] = {}
        self._callbacks: dict[tuple[int, int], set[str | None]] = {}
        self._signatures: dict[int, tuple[inspect.Signature, inspect.Signature]] = {}
        self._calls = 0
        # In a fixed order, so that a shared callback is reported for the same task whoever asks first.
        for dag in scene.dags:
            self._bodies[id(dag)] = body = Body()
            for argument, callback, count in operators.callbacks(dag):
                self._callback(body, dag, argument, callback, count)
            self._bodies |= {
                id(task): self._read(dag, task) for task in sorted(dag.tasks, key=lambda t: t.task_id)
            }

    def of(self, dag_or_task: Any) -> Body:
        return self._bodies[id(dag_or_task)]

    def on_every_side(self, task: Any) -> Body:
        """Its own code with no condition taken as known, since production's settings may decide otherwise."""
        if id(task) not in self._untrusting:
            self._untrusting[id(task)] = self._read(task.dag, task, trusting=False)
        return self._untrusting[id(task)]

    def _read(self, dag: Any, task: Any, *, trusting: bool = True) -> Body:
        body, cls = Body(), operators.class_of(task)
        before = []
        for argument, callback, count in operators.callbacks(task):
            if trusting:
                self._callback(body, dag, argument, callback, count)
            before += [callback] if argument in _BEFORE else []
        functions = operators.values_of(task, "python_callable")
        is_plain = not operators.overrides(cls, *_CALLING, "pre_execute", "post_execute")
        if not functions and is_plain:
            return body
        table = context_of(dag, task)
        # These get the very context that the task will, and may add to it.
        for callback in before:
            with (walker := TaskWalker(self._program, dag, task, table)).doubting(muted=True):
                walker.call(callback, Arguments([(table,)]))
        if not is_plain:
            self._methods(body, dag, task, table, trusting)
        if functions and operators.is_a(task, *_PYTHON):
            table.is_open |= not is_plain or operators.is_a(task, "_AssetMainOperator")
            calls = product(functions, arguments_of(task))
            results = [
                self._callable(body, dag, task, table, function, given, trusting)
                for function, given in islice(calls, _MOST_VARIANTS)
            ]
            if next(calls, None):
                results.append(UNKNOWN)
                body.effects.pushes.add(None)
            body.returns = either(results) if is_plain else body.returns
        return body

    def _walk(self, body: Body, walker: TaskWalker, callee: Any, arguments: Arguments, *names: str) -> Value:
        if self._calls > _MOST_CALLS:
            body.effects.pushes.add(None)
            return UNKNOWN
        result = walker.call(callee, arguments)
        effects = walker.finish()
        self._calls += walker.calls
        body.facts += [(fact, names[0], names[1]) for fact in effects.facts]
        body.effects.pushes |= effects.pushes
        body.effects.params_read |= effects.params_read
        body.effects.renders |= effects.renders
        return result

    def _callback(self, body: Body, dag: Any, argument: str, callback: Any, count: int) -> None:
        if (key := (id(dag), id(callback))) not in self._callbacks:
            own, name = Body(), name_of(callback)
            if problem := self._callback_problem(callback, count):
                own.facts.append(
                    (Fact("callback", self._place(callback), {"count": count}, (problem,)), name, argument)
                )
            elif count < 3:
                table = context_of(dag, None)
                arguments = Arguments([(table,), UNKNOWN][:count])
                self._walk(
                    own, TaskWalker(self._program, dag, None, table), callback, arguments, name, argument
                )
            body.facts += own.facts
            self._callbacks[key] = own.effects.pushes
        (body.effects.pushes if argument in _BEFORE else body.late_pushes).update(self._callbacks[key])

    def _callback_problem(self, callback: Any, count: int) -> str | None:
        if not callable(callback):
            return f"it is a {type(callback).__name__}, not a function"
        if inspect.iscoroutinefunction(callback):
            return "it is async, and Airflow does not await it"
        signatures = self._signature(callback)
        return bind_error(signatures[1], count, ()) if signatures else None

    def _methods(self, body: Body, dag: Any, task: Any, table: Table, trusting: bool) -> None:
        cls = operators.class_of(task)
        owner = Made(cls, Arguments(is_open=True)) if operators.is_mapped(task) else task
        for name in ("pre_execute", "execute", "poke", "choose_branch"):
            method = vars(operators.definer(cls, name) or object).get(name)
            if type(method) is FunctionType and type(method := inspect.unwrap(method)) is FunctionType:
                if self._program.function(method):
                    walker = TaskWalker(self._program, dag, task, table)
                    walker.trusts_conditions = trusting
                    names = f"{cls.__name__}.{name}", "operator"
                    result = self._walk(body, walker, Bound(method, owner), Arguments([(table,)]), *names)
                    if name == "choose_branch" and not operators.overrides(cls, "execute"):
                        body.returns, body.definition = result, self._place(method)
                elif operators.overrides(cls, name):
                    table.is_open = True
                    body.effects.pushes.add(None)

    def _callable(
        self, body: Body, dag: Any, task: Any, table: Table, function: Any, given: Arguments, trusting: bool
    ) -> Value:
        if not (signatures := self._signature(function)):
            body.effects.pushes.add(None)
            return UNKNOWN
        declared, real = signatures
        name, place = name_of(function), self._place(function)
        body.definition = place
        certain = table.items.keys() - {"templates_dict", "asset_state_store"}
        items = table.items
        if operators.is_a(task, "_BasePythonVirtualenvOperator"):
            always, possible = context.isolated_keys(operators.class_of(task))
            certain, items = certain & always, {key: each for key, each in items.items() if key in possible}
        full = Table(items | given.named.items, table.is_open or given.named.is_open, "context")
        if body.extra_keys is not None:
            body.extra_keys = None if full.is_open else body.extra_keys | given.named.items.keys()
        named = full
        if not any(each.kind is each.VAR_KEYWORD for each in declared.parameters.values()):
            named = Table(
                {k: full.items[k] for k in declared.parameters if k in full.items}, full.is_open, "context"
            )
        count = len(given.positional)
        if not (full.is_open or given.is_open):
            taken = [
                p.name for p in islice(declared.parameters.values(), count) if p.kind <= p.VAR_POSITIONAL
            ]
            clashes = [key for key in taken if key in certain or key in given.named.items]
            keys = [key for key in named.items if key not in taken]
            problem = bind_error(real, count, keys)
            if clashes:
                problem = (
                    f"{clashes[0]!r} is given by position, but the context or op_kwargs has that name too"
                )
            if problem:
                key = problem.rpartition(": ")[2].strip("'")
                unused = sorted(given.named.items.keys() - declared.parameters.keys(), key=str)
                data = {"why": absence(key), "key": key, "conditional": False}
                body.facts.append(
                    (Fact("unbound", (), data, (problem, *map(str, unused))), name, "python_callable")
                )
                return UNKNOWN
        walker = TaskWalker(self._program, dag, task, full)
        walker.trusts_conditions = trusting
        arguments = Arguments(given.positional, named, given.is_open)
        return self._walk(body, walker, function, arguments, name, "python_callable")

    def _signature(self, function: Any) -> tuple[inspect.Signature, inspect.Signature] | None:
        """The one that Airflow reads, and the one of the outermost wrapper, which is what it calls."""
        if id(function) not in self._signatures:
            try:
                declared = inspect.signature(function)
                is_wrapped = hasattr(function, "__wrapped__") or type(function) is not FunctionType
                real = inspect.signature(function, follow_wrapped=False) if is_wrapped else declared
            except (TypeError, ValueError):
                return None
            self._signatures[id(function)] = declared, real
        return self._signatures[id(function)]

    def _place(self, function: Any) -> Places:
        code = getattr(inspect.unwrap(function), "__code__", None) if type(function) is FunctionType else None
        return (
            ((code.co_filename, code.co_firstlineno),)
            if code and code.co_filename in self._program.user_code
            else ()
        )
