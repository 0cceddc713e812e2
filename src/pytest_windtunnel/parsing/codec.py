"""Records to JSON and back, guided by their type annotations, and whole files to keep them in."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import types
import typing
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_Decoder = Callable[[Any], Any]


def dumps(record: object) -> str:
    return json.dumps(record, default=_plain, separators=(",", ":"))


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, timedelta):
        return [value.days, value.seconds, value.microseconds]
    if isinstance(value, frozenset):
        return sorted(value)
    # Airflow lets users put any object where it expects a number.
    return str(value)


def loads(kind: type[T], text: str | bytes) -> T:
    return decode(kind, json.loads(text))


def decode(kind: type[T], data: dict[str, Any]) -> T:
    if data.keys() != kind.__dataclass_fields__.keys():  # type: ignore[attr-defined]
        raise ValueError(f"not a {kind.__name__}")
    # A frozen dataclass's own __init__ is three times slower, and a large folder has 100,000 records.
    record = object.__new__(kind)
    values = vars(record)
    values.update(data)
    for name, decoder in _field_decoders(kind):  # type: ignore[arg-type]
        if data[name] is not None:
            values[name] = decoder(data[name])
    return record


@functools.cache
def _field_decoders(kind: type) -> list[tuple[str, _Decoder]]:
    decoders = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
    return [(name, decoder) for name, decoder in decoders.items() if decoder]


def _decoder(hint: Any) -> _Decoder | None:
    """None where JSON's own value is the right one."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _decoder(arguments[0])
    if origin in (tuple, frozenset):
        member = _decoder(arguments[0])
        return (lambda items: origin(map(member, items))) if member else origin
    if hint is timedelta:
        return lambda parts: timedelta(*parts)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return functools.partial(decode, hint)
    return None


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A reader, or a crash, sees all of the file or none."""
    draft = path.with_name(f".{os.getpid()}-{os.urandom(4).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
