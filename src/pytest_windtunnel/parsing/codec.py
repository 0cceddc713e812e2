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
# Makes a field's value from its JSON value.
_Decoder = Callable[[Any], object]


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
    """A record of the dataclass `kind`. It raises ValueError if the data has other fields."""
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
    """The name and the decoder of each field that needs one."""
    decoders = []
    for name, hint in typing.get_type_hints(kind).items():
        decoder = _decoder(hint)
        if decoder:
            decoders.append((name, decoder))
    return decoders


def _decoder(hint: object) -> _Decoder | None:
    """The decoder for an annotation, or None where JSON's own value is the right one."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        # Every union in a record is `X | None`.
        return _decoder(arguments[0])
    if origin is tuple or origin is frozenset:
        return _collection_decoder(origin, _decoder(arguments[0]))
    if hint is timedelta:
        return lambda parts: timedelta(*parts)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return functools.partial(decode, hint)
    return None


def _collection_decoder(collection: _Decoder, member: _Decoder | None) -> _Decoder:
    if member is None:
        return collection
    return lambda items: collection(map(member, items))


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Writes a file so that a reader, or a crash, sees all of it or none."""
    draft = path.with_name(f".{os.getpid()}-{os.urandom(4).hex()}.tmp")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            file.write(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
