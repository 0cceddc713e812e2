"""Templates in a function's own text, where Airflow does not look."""

from __future__ import annotations

import ast
import re
from types import FunctionType
from typing import Any

from pytest_windtunnel.corpus.observers.tasks.facts import airflow_template_in
from pytest_windtunnel.corpus.observers.tasks.walker.base import BaseWalker, Effects
from pytest_windtunnel.corpus.source.flow.values import Arguments, Value

_RENDERS = re.compile(r"(?i).*(render|template(?!s_dict)).*|from_string|format|replace|sub")


class BraceWalker(BaseWalker):
    def finish(self) -> Effects:
        effects = super().finish()
        # The first mention of each is enough.
        templates = {each.quotes: each for each in reversed(effects.facts) if each.kind == "jinja"}
        effects.facts = [each for each in effects.facts if each.kind != "jinja"]
        effects.facts += () if effects.renders else templates.values()
        return effects

    def value(self, node: ast.expr) -> Value:
        value = super().value(node)
        if type(text := value[0]) is str and "{{" in text and (template := airflow_template_in(text)):
            self.note("jinja", template)
        return value

    def attribute(self, owner: Any, name: str) -> Value:
        self.effects.renders |= name.islower() and bool(_RENDERS.fullmatch(name))
        return super().attribute(owner, name)

    def pass_out(self, callee: Any, arguments: Arguments) -> Value:
        is_named = type(callee) is FunctionType or issubclass(type(callee), type)
        # Whatever gets the context can render, as a notifier does.
        gets_context = any(value[0] is self.context for value in arguments.positional) and callee is not print
        self.effects.renders |= gets_context or (is_named and bool(_RENDERS.fullmatch(callee.__name__)))
        return super().pass_out(callee, arguments)
