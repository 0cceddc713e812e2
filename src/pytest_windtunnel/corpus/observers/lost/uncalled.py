"""Functions under `@dag` that nothing calls."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator

from pytest_windtunnel.compat.probing import library
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import program_of
from pytest_windtunnel.corpus.records import Location, Observation
from pytest_windtunnel.corpus.source.dagfunctions import may_call
from pytest_windtunnel.corpus.source.flow.building import Building, is_decorator
from pytest_windtunnel.corpus.source.flow.program import first_line, imported, statements
from pytest_windtunnel.corpus.source.flow.values import Scope

# Where it is defined, the name that it goes by, and the function that it stands in.
_Candidate = tuple[Location, str, ast.AST | None]


def observe(scene: Scene) -> Iterator[Observation]:
    ran = {origin.via or origin for origin in map(scene.origin, scene.made)}
    if elsewhere := sorted((each.path, each.line) for each in ran if not scene.locator.in_file(each.path)):
        yield Observation("lost", "ran", Location(scene.job.path), data={"places": elsewhere})
    for path, tree in scene.trees.items():
        told = set(ran)
        for defined, name, within in (*_in_source(scene, path, tree), *_in_globals(scene, path)):
            if defined not in told and not may_call(within or tree, name):
                told.add(defined)
                place = defined if defined.path == path else Location(path, None, defined)
                yield Observation("lost", "uncalled", place, data={"name": name})


def _in_source(scene: Scene, path: str, tree: ast.Module) -> Iterator[_Candidate]:
    """Also finds those that are defined in a function, and so leave no trace."""
    nodes = list(statements(tree.body))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    if not any(
        "dag" in ast.unparse(getattr(each, "func", each)) for f in functions for each in f.decorator_list
    ):
        return
    reader = Building(scene.shared(program_of))
    reader.scope = Scope(path)
    for node in reversed(nodes):
        reader.scope.names |= (
            imported(node, reader.scope) if isinstance(node, ast.Import | ast.ImportFrom) else {}
        )
    for node in functions:
        # A decorator above `@dag` may be what calls it.
        outermost = node.decorator_list[:1]
        if any(is_decorator(reader.value(getattr(each, "func", each))[0], "dag") for each in outermost):
            around = [each for each in functions if each.lineno < node.lineno <= (each.end_lineno or 0)]
            # Under `__main__` or a condition, it may not even have been defined.
            if around or node in tree.body:
                yield Location(path, first_line(node)), node.name, around[-1] if around else None


def _in_globals(scene: Scene, path: str) -> Iterator[_Candidate]:
    """Also finds those under the user's own decorators, and those that a factory returned."""
    for module in (sys.modules[name] for name, file in scene.modules.items() if file == path):
        for name, thing in vars(module).items():
            code = getattr(library.dag_function(thing), "__code__", None)
            if code and (code.co_filename == path or "<locals>" in thing.__qualname__):
                yield Location(code.co_filename, code.co_firstlineno), name, None
