"""Answer and record the Variable and Connection lookups of one parse."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_windtunnel.corpus.masking import secrets_in
from pytest_windtunnel.corpus.placeholders import Placeholders
from pytest_windtunnel.corpus.records import SecretsLookup
from pytest_windtunnel.corpus.standins import StandIn
from pytest_windtunnel.corpus.usercode import Locator
from pytest_windtunnel.sandbox.seeds import PREFIXES, Seeds


class Lookups:
    """The environment answers first, then what the file itself wrote, then seeds, then placeholders."""

    def __init__(
        self,
        locator: Locator,
        root: str,
        seeds: Seeds,
        placeholders: Placeholders,
        reveal: Callable[[set[str]], None],
    ) -> None:
        self._locator, self._root = locator, os.path.join(root, "")
        self._seeds = {"variable": seeds.variables, "connection": seeds.connections}
        self._placeholders = placeholders
        self._reveal = reveal
        self._written: dict[str, str] = {}
        self._stand_ins: dict[tuple[str, str], StandIn] = {}
        self._seen: dict[SecretsLookup, None] = {}

    @property
    def seen(self) -> tuple[SecretsLookup, ...]:
        guesses = {name: stand_in.guess for name, stand_in in self._stand_ins.items()}
        return tuple(replace(each, guess=guesses.get((each.kind, each.key), "")) for each in self._seen)

    def answer(self, kind: str, key: str, found: str | None, *, optional: bool) -> str | None:
        key = str(key)
        value = found
        if value is None:
            written = self._written.get(key) if kind == "variable" else None
            value = self._seeds[kind].get(key) if written is None else written
        outcome = "missing" if value is None else "found"
        if value is not None:
            self._reveal(secrets_in(kind, value))
        elif self._placeholders.stands_in(kind, key, optional=optional):
            made = StandIn(kind, key, self._placeholders.forms, self._locator.user_code)
            value, outcome = self._stand_ins.setdefault((kind, key), made).text, "placeholder"
        self._note(kind, key, outcome)
        return value

    def decoded(self, text: str) -> Any:
        return next((each.decoded() for each in self._stand_ins.values() if each.json_text == text), None)

    def write(self, key: str, value: str) -> None:
        self._written[key] = value
        self._reveal(secrets_in("variable", value))

    def keys(self, prefix: str) -> list[str]:
        self._note("variable", f"{prefix}*", "found")
        # Airflow lists rows, never the environment.
        rows = {key for key in self._seeds["variable"] if not key.startswith(PREFIXES["variable"])}
        return sorted(key for key in {*rows, *self._written} if key.startswith(prefix))

    def _note(self, kind: str, key: str, outcome: str) -> None:
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in self._locator.stack()]
        # With no frame of the file on the stack, Airflow or a policy is asking, not the file.
        if places:
            file, line = next((place for place in places if place[0].startswith(self._root)), (None, None))
            location = self._locator.locate(places, outermost=True)
            self._seen[SecretsLookup(kind, key, file, line, location, outcome)] = None
