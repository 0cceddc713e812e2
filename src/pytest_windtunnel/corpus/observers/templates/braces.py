"""Templates that render without an error, and leave their braces in the result."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from pytest_windtunnel.compat.probing import context, operators
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import Bodies
from pytest_windtunnel.corpus.observers.tasks.facts import Fact, airflow_template_in
from pytest_windtunnel.corpus.observers.tasks.fields import Fields

_SINGLE = re.compile(r"(?<!\{)\{( ?)(\w+)((?:[.\[(]|\s*\|)[^{};\n]{0,80}?)?\1\}")
_JINJA = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_NOT_FOR_RENDERING = re.compile(
    r"doc(_\w+)?|default_args|params|map_index_template|.*display_name|_.*|kwargs_to_upstream"
)


def suspects(
    scene: Scene, dag: Any, task: Any, fields: Fields, facts: list[tuple[str, Fact]]
) -> Iterator[tuple[str, Fact]]:
    for path, fact in facts:
        if fact.kind == "text" and not fact.places:
            yield from ((path, Fact("eaten", quotes=(each,))) for each in _eaten(fact.quotes[0], scene))
    body = scene.shared(Bodies).of(task)
    candidates = [*fields.passed_over, *_outside_fields(task, fields)]
    read = {fact.quotes[0] for _, fact in facts if fact.kind == "param_read"} | body.effects.params_read
    for name in sorted(read) if "params" not in task.template_fields else ():
        owner = next((each for each in (task.params, dag.params) if each and name in each), None)
        if owner is not None and hasattr(owner, "get_param"):
            candidates += _texts(f"params[{name!r}]", owner.get_param(name).value)
    for name in sorted({fact.quotes[0] for _, fact in facts if fact.kind == "macro_read"}):
        candidates += _texts(f"user_defined_macros[{name!r}]", (dag.user_defined_macros or {}).get(name))
    found = [(path, text) for path, whole in candidates if (text := airflow_template_in(whole))]
    if found and not body.effects.renders and not _renders_for_itself(operators.class_of(task)):
        yield from ((path, Fact("unrendered", quotes=(text,))) for path, text in found)
    if not operators.is_a(task, "_BashDecoratedOperator"):
        for fact, function, argument in body.facts:
            if fact.kind == "jinja" and argument != "operator":
                yield f"the body of {function}()", Fact("unrendered", fact.places, {}, fact.quotes)


def _eaten(text: str, scene: Scene) -> Iterator[str]:
    for match in _SINGLE.finditer(_JINJA.sub("", text)):
        if match[2] in context.ANY_KEY:
            # `{ds}` may well be meant for str.format, so it takes two signs of three.
            source = scene.shared(_source)
            was_doubled = f"{{{match[0]}}}" in source
            is_as_written = re.search(rf"(?<!\{{){re.escape(match[0])}", source)
            if was_doubled + bool(match[1]) + (not is_as_written) >= 2:
                yield match[0]


def _source(scene: Scene) -> str:
    own = [each.decode(errors="replace") for each in scene.sources.values()]
    return "".join([*own, *(line for path in scene.modules.values() for line in linecache.getlines(path))])


def _outside_fields(task: Any, fields: Fields) -> Iterator[tuple[str, str]]:
    given = dict(operators.given(task))
    if operators.is_mapped(task) and not operators.expands_callable(task):
        given |= {name: values for each in operators.expansions(task) or () for name, values in each.items()}
    for name, value in given.items():
        if type(value) in (str, list, tuple, dict) and name not in task.template_fields:
            for path, text in _texts(name, value):
                # A constructor may have copied it into a templated field.
                is_copied = any(text in each for _, each in fields.texts if _is_custom(task) or text == each)
                if not _NOT_FOR_RENDERING.fullmatch(name) and not is_copied:
                    yield path, text


def _is_custom(task: Any) -> bool:
    return operators.overrides(operators.class_of(task), "__init__")


def _texts(path: str, value: Any, depth: int = 0) -> list[tuple[str, str]]:
    if isinstance(value, str):
        return [(path, value)] if "{{" in value else []
    inner = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return [found for each in inner for found in _texts(path, each, depth + 1)] if depth < 6 else []


def _renders_for_itself(cls: type) -> bool:
    if operators.overrides(cls, "_render_nested_template_fields"):
        return True
    own = [base for base in cls.__mro__ if operators.overrides(base, "__module__")]
    functions = [each for base in own for each in vars(base).values() if type(each) is FunctionType]
    names = (name for each in functions for name in getattr(each, "__wrapped__", each).__code__.co_names)
    return any("render" in name or name in ("Template", "from_string", "jinja2") for name in names)
