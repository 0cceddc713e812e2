"""Stand-in values for Variables and Connections that nobody seeded, so that the rest of a file is still checked."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from pytest_windtunnel.corpus.records import Failure, FileRecord

# A finding that quotes this is about our stand-in, not about the user's Dag.
MARK = "placeholder__"
# When the file chokes on one form, the next is tried: a name, a number, JSON, a schedule, a date.
_FORMS = ("{name}", "1", "{{}}", "[]", "@daily", "2024-01-01")
_NOT_FOUND = re.compile(
    r"VARIABLE_NOT_FOUND|CONNECTION_NOT_FOUND|Variable .* does not exist|conn_id .* isn't defined"
)
_MOST_TRIES = 25


@dataclass(frozen=True)
class Placeholders:
    """Which lookups get a stand-in in one try at a file. The first try gives none."""

    tries: int = 0
    # Keys that the file reads with a default of None, and then cannot do without.
    needed: frozenset[str] = frozenset()
    forms: dict[str, int] = field(default_factory=dict)

    def value(self, kind: str, key: str, *, optional: bool) -> str | None:
        if not self.tries or (optional and key not in self.needed):
            return None
        name = _name(key)
        if kind == "connection":
            fields = {"conn_type": "generic", "host": f"{name}.invalid", "login": name, "password": name}
            return json.dumps({**fields, "schema": name, "port": 1, "extra": "{}"})
        return _FORMS[self.forms.get(key, 0)].format(name=name)

    def after(self, record: FileRecord) -> Placeholders | None:
        """What to try next for a file that failed, or None if no stand-in could help."""
        if not record.failures or self.tries >= _MOST_TRIES:
            return None
        failure = record.failures[0]
        missing = [lookup.key for lookup in record.lookups if lookup.outcome == "missing"]
        if not self.tries and missing and _NOT_FOUND.search(failure.message):
            return Placeholders(1)
        if (key := self._culprit(record, failure)) and (form := self.forms.get(key, 0) + 1) < len(_FORMS):
            return Placeholders(self.tries + 1, self.needed, {**self.forms, key: form})
        if missing and "NoneType" in failure.message and missing[-1] not in self.needed:
            return Placeholders(self.tries + 1, self.needed | {missing[-1]}, self.forms)
        return None

    def _culprit(self, record: FileRecord, failure: Failure) -> str | None:
        if failure.kind in ("timeout", "crash", "exit") or failure.missing_module:
            return None
        keys = [lookup.key for lookup in record.placeholders if lookup.kind == "variable"]
        named = [key for key in keys if re.search(rf"{_name(key)}\b", failure.message)]
        if named:
            return named[0]
        if keys and (failure.kind == "JSONDecodeError" or not self.forms):
            return keys[-1] if failure.kind in ("JSONDecodeError", "AirflowTimetableInvalid") else None
        return next(reversed(self.forms), None)


def _name(key: str) -> str:
    return MARK + re.sub(r"\W", "_", key, flags=re.ASCII)


class AnyText(str):
    """A member of a JSON Variable of unknown shape: text, a number, or a mapping again."""

    def __getitem__(self, key: Any) -> Any:
        return self if isinstance(key, str) else str(self)[key]

    def __iter__(self) -> Any:
        return iter([self])

    def __index__(self) -> int:
        return 1

    def __float__(self) -> float:
        return 1.0

    def get(self, key: object, default: object = None) -> object:
        return self if default is None else default

    def items(self) -> list[tuple[str, AnyText]]:
        return [(str(self), self)]


class AnyMapping(dict[Any, Any]):
    """A JSON Variable that has whichever key it is asked for."""

    def __init__(self, text: str = "") -> None:
        super().__init__()
        self._text = text

    def __missing__(self, key: object) -> object:
        return 1 if self._text == "1" else AnyText(self._text)

    def get(self, key: object, default: object = None) -> object:
        return self[key] if default is None else default
