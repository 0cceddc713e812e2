"""Answer and record the Variable and Connection lookups of one parse."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

from pytest_windtunnel.corpus.masking import secrets_in
from pytest_windtunnel.corpus.placeholders import AnyMapping, Placeholders
from pytest_windtunnel.corpus.records import SecretsLookup
from pytest_windtunnel.corpus.usercode import Locator
from pytest_windtunnel.sandbox.seeds import Seeds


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
        self._stood_in: dict[str, str] = {}
        self._seen: dict[SecretsLookup, None] = {}

    @property
    def seen(self) -> tuple[SecretsLookup, ...]:
        return tuple(self._seen)

    def answer(self, kind: str, key: str, found: str | None, *, optional: bool) -> str | None:
        key = str(key)
        value = found
        if value is None:
            written = self._written.get(key) if kind == "variable" else None
            value = self._seeds[kind].get(key) if written is None else written
        outcome = "missing" if value is None else "found"
        if value is not None:
            self._reveal(secrets_in(kind, value))
        elif (value := self._placeholders.value(kind, key, optional=optional)) is not None:
            outcome = "placeholder"
            if kind == "variable":
                self._stood_in[key] = value
        self._note(kind, key, outcome)
        return value

    def structure(self, key: str) -> Any:
        if key not in self._stood_in:
            return None
        value = self._stood_in[key]
        return json.loads(value) if value in ("{}", "[]") else AnyMapping(value)

    def write(self, key: str, value: str) -> None:
        self._written[key] = value
        self._reveal(secrets_in("variable", value))

    def keys(self, prefix: str) -> list[str]:
        self._note("variable", f"{prefix}*", "found")
        return sorted(key for key in {*self._seeds["variable"], *self._written} if key.startswith(prefix))

    def _note(self, kind: str, key: str, outcome: str) -> None:
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in self._locator.stack()]
        # With no frame of the file on the stack, Airflow or a policy is asking, not the file.
        if places:
            file, line = next((place for place in places if place[0].startswith(self._root)), (None, None))
            location = self._locator.locate(places, outermost=True)
            self._seen[SecretsLookup(kind, key, file, line, location, outcome)] = None
