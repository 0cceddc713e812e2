"""The calls that a file makes at import, and the varying values that it hands to Dags and tasks."""

import ast
from collections.abc import Iterator

from pytest_windtunnel.corpus.jobs import EVERY_CALL
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.records import Location, Observation
from pytest_windtunnel.corpus.source.importtime import trace
from pytest_windtunnel.corpus.source.vocabulary import may_matter

_LONGEST_CALL = 80
# These make up most calls in a Dag file, and no check has anything to say about them.
_DULL = ("datetime.", "pendulum.", "airflow.operators.", "airflow.providers.standard.operators.")


def inspect(scene: Scene) -> Iterator[Observation]:
    if EVERY_CALL not in scene.job.wants and not any(map(may_matter, scene.sources.values())):
        return
    origins = [scene.origin(task) for dag in scene.made for task in getattr(dag, "task_dict", {}).values()]
    for path, tree in scene.trees.items():
        found = trace(tree, {origin.line for origin in origins if origin.path == path and not origin.via})
        for name, call in found.calls:
            if not name.startswith(_DULL):
                data = {
                    "name": name,
                    "last_line": call.end_lineno,
                    "arguments": len(call.args) + len(call.keywords),
                }
                yield Observation(
                    "source", "call", Location(path, call.lineno), data=data, quotes=(_text(call),)
                )
        for use in found.varying:
            data = {"argument": use.argument, "owner": use.owner, "name": use.name, "line": use.source.lineno}
            yield Observation("source", "varying", Location(path, use.line), data=data)


def _text(call: ast.Call) -> str:
    """The callee and its first literal argument. Further ones are often passwords or default values."""
    first = call.args[0] if call.args else None
    shown = [repr(first.value)] if isinstance(first, ast.Constant) and "@" not in str(first.value) else []
    if sum(map(len, shown)) > _LONGEST_CALL:
        shown = []
    if len(call.args) + len(call.keywords) > len(shown):
        shown.append("...")
    return f"{_callee(call.func)}({', '.join(shown)})"


def _callee(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_callee(node.value)}.{node.attr}"
    if isinstance(node, ast.Call):
        return f"{_callee(node.func)}()"
    return node.id if isinstance(node, ast.Name) else "..."


OBSERVER = Observer(inspect=inspect)
