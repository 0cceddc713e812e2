"""What this process has asked the sandbox for, so that a report can mask it or say that it was missing."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple


class Secret(NamedTuple):
    # "variable" or "connection".
    kind: str
    key: str
    # A Variable's text, or a Connection as a URI or JSON.
    value: str


class Lookups:
    """Each collection grows until the part of the report that reads it empties it."""

    def __init__(self) -> None:
        # With the files whose code was running, which may spell the value out.
        self.found: dict[Secret, set[str]] = {}
        # Kinds and keys, in the order of asking.
        self.missing: dict[tuple[str, str], None] = {}
        self.statements: set[str] = set()

    def note(self, kind: str, key: str, value: str | Mapping[str, Any] | None) -> None:
        """`value` may be a Connection's fields."""
        if value is None:
            self.missing[kind, str(key)] = None
            return
        text = json.dumps(dict(value), default=str) if isinstance(value, Mapping) else str(value)
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
        self.found.setdefault(Secret(kind, str(key), text), set()).update(files)

    def note_all(self, kind: str, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            self.note(kind, key, value)
