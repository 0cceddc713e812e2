"""Keep the values of Variables and the secrets of Connections out of everything that is printed or stored."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

MASK = "***"
# Masking "1" or "eu" would wreck a message and protect nothing.
_SHORTEST = 4
# Shorter values are masked only as whole words, so that "prod" leaves "product" alone.
_ANYWHERE = 8
_FREE_TEXT = {"message", "output", "notes", "quotes", "serialized", "serialization_error", "description"}
_FREE_TEXT |= {"missing_module"}
# Inside a serialized Dag these hold its structure, which Airflow's UI shows to everyone.
_STRUCTURE = {
    "__type",
    "dag_id",
    "_dag_id",
    "task_id",
    "fileloc",
    "relative_fileloc",
    "_processor_dags_folder",
}
_STRUCTURE |= {
    "downstream_task_ids",
    "upstream_task_ids",
    "children",
    "_task_module",
    "task_type",
    "_task_type",
}


def secrets_in(kind: str, value: str) -> set[str]:
    """The value, and the parts of it that code may have taken out."""
    parts = {value}
    if kind == "variable":
        parts.update(leaves(value))
    elif value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            fields = json.loads(value)
            parts.update(leaves([fields.get("password"), fields.get("extra")]))
    else:
        with contextlib.suppress(ValueError):
            uri = urlsplit(value)
            parts.update(leaves([unquote(uri.password or ""), [text for _, text in parse_qsl(uri.query)]]))
    return {part for part in parts if len(part) >= _SHORTEST}


def leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from leaves(member)
    elif isinstance(value, str):
        yield value
        yield from (line.strip() for line in value.splitlines() if len(line.strip()) >= _ANYWHERE)
        if value.lstrip().startswith(("{", "[", '"')):
            with contextlib.suppress(ValueError):
                yield from leaves(json.loads(value))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield str(value)


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {
            spelling
            for secret in secrets
            for spelling in (
                secret,
                repr(secret)[1:-1],
                json.dumps(secret)[1:-1],
                quote(secret, "", errors="replace"),
            )
        }
        patterns = [
            re.escape(text) if len(text) >= _ANYWHERE else rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
            for text in sorted(spellings, key=lambda text: (-len(text), text))
        ]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def text(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def record(self, data: Any, free: bool = False) -> Any:
        """Masks the free text of a record that is still plain JSON. Ids and paths stay whole."""
        if not self._pattern:
            return data
        if isinstance(data, dict):
            return {
                (self._key(key) if free else key): self.record(
                    value, key not in _STRUCTURE and (free or key in _FREE_TEXT)
                )
                for key, value in data.items()
            }
        if isinstance(data, list):
            return [self.record(value, free) for value in data]
        if free and type(data) is int and self._pattern.fullmatch(str(data)):
            return MASK
        return self.text(data) if free and isinstance(data, str) else data

    def _key(self, key: str) -> str:
        # Airflow's own field names are lower-case words, and must survive a Variable that spells one.
        return key if re.fullmatch("[a-z_]+", key) else self.text(key)
