"""What stops the functions of tasks, and callbacks, from doing their work."""

from __future__ import annotations
import __future__

import ast
import builtins
import copy
import dis
from collections.abc import Iterator
from inspect import unwrap
from types import FunctionType
from typing import Any

from pytest_windtunnel.compat.probing import library, operators
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import Bodies, program_of
from pytest_windtunnel.corpus.observers.tasks.facts import Fact
from pytest_windtunnel.corpus.records import Observation
from pytest_windtunnel.corpus.source.bytecode import line_of, within

_FAULTS = {"unbound", "callback", "key", "param", "attribute", "operator", "orm"}
_ISOLATED = ("_BasePythonVirtualenvOperator", "_DockerDecoratedOperator", "_KubernetesDecoratedOperator")


def inspect(scene: Scene) -> Iterator[Observation]:
    bodies = scene.shared(Bodies)
    for dag in scene.dags:
        for task in (None, *dag.tasks):
            facts = [each for each in bodies.of(task or dag).facts if each[0].kind in _FAULTS]
            if task and operators.is_a(task, *_ISOLATED):
                # Another interpreter may have another Airflow, or none.
                facts = [
                    each
                    for each in facts
                    if each[0].kind in ("unbound", "callback") or each[2] != "python_callable"
                ]
                for function in operators.values_of(task, "python_callable"):
                    facts += [
                        (fact, function.__name__, "python_callable")
                        for fact in _outer_names(scene, task, function)
                    ]
            for fact, function, argument in facts:
                yield fact.observation("callables", scene, dag, task, function=function, argument=argument)


def _outer_names(scene: Scene, task: Any, live: Any) -> Iterator[Fact]:
    """Only the function's own source is sent, so compiling that alone shows which names it will lack."""
    function = scene.shared(program_of).function(unwrap(live)) if type(live) is FunctionType else None
    if not function or isinstance(function.node, ast.Lambda):
        return
    if operators.overrides(operators.class_of(task), "get_python_source"):
        return
    node = copy.copy(function.node)
    node.decorator_list = []
    try:
        code = compile(
            ast.Module([node], []), "<isolated>", "exec", __future__.annotations.compiler_flag, True
        )
    except SyntaxError:
        return
    steps = [(each, step) for each in within(code) for step in dis.get_instructions(each)]
    known = {*vars(builtins), *library.script_globals(), "__file__", "__annotations__"}
    known |= {step.argval for _, step in steps if step.opname in ("STORE_GLOBAL", "STORE_NAME")}
    for each, step in steps:
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval not in known:
            known.add(step.argval)
            yield Fact("outer", ((function.scope.path, line_of(each, step)),), {"name": step.argval})


OBSERVER = Observer(inspect=inspect)
