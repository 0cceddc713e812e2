"""Which texts are secret: a Variable's value, a Connection's password and extra, and what code may take out of them."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from pytest_windtunnel.sandbox.seeds import PREFIXES, Seeds

# Each secret text, and the label that stands for it.
Secrets = dict[str, str]
# From this length on, a text is unlikely to be a common word.
LONG = 8
_URL = re.compile(r"[\w+.-]+://\S+")
# Makes a URL of a path.
_ANY_HOST = "//host/"


class _Part(NamedTuple):
    text: str
    label: str


def label_of(kind: str, key: str) -> str:
    return f"<{kind.capitalize()} {key}>"


def parts_of(kind: str, key: str, value: str) -> Secrets:
    """The value and its parts. A text that occurs twice has the label of its first place."""
    label = label_of(kind, key)
    parts = [_Part(value, label)]
    with contextlib.suppress(ValueError):
        if kind == "variable":
            parts += _leaves(value, label)
        else:
            for field in _secret_fields(value):
                parts += [_Part(leaf.text, label) for leaf in _leaves(field, label)]
    return dict(reversed(parts))


def environment_secrets(environ: Mapping[str, str]) -> Secrets:
    secrets: Secrets = {}
    for name, value in environ.items():
        for kind, prefix in PREFIXES.items():
            if name.startswith(prefix):
                secrets |= parts_of(kind, name.removeprefix(prefix).lower(), value)
    return secrets


def seeded_secrets(seeds: Seeds) -> Secrets:
    secrets: Secrets = {}
    for key, value in seeds.variables.items():
        secrets |= parts_of("variable", key, value)
    for key, value in seeds.connections.items():
        secrets |= parts_of("connection", key, value)
    return secrets


def _secret_fields(connection: str) -> list[object]:
    """Those of a Connection that is written as a URI or as JSON."""
    if not connection.lstrip().startswith("{"):
        uri = urlsplit(connection)
        return [unquote(uri.password or ""), *_query_values(uri.query)]
    fields = json.loads(connection)
    secret = [fields.get("password"), fields.get("extra")]
    # A webhook's address is often kept as the host.
    address = str(fields.get("host")).rpartition("://")[2]
    path = address.partition("/")[2]
    if path:
        secret.append(_ANY_HOST + path)
    return secret


def _leaves(value: object, label: str) -> Iterator[_Part]:
    """The texts in a JSON value. Each member has a label of its own, so that a snapshot tells one from another."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(member, f"{label}[{key}]")
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from _leaves(member, f"{label}[{index}]")
    elif isinstance(value, str):
        yield from _parts_of_text(value, label)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield _Part(str(value), label)


def _parts_of_text(text: str, label: str) -> Iterator[_Part]:
    yield _Part(text, label)
    for line in map(str.strip, text.splitlines()):
        if len(line) >= LONG:
            yield _Part(line, label)
    stripped = text.strip()
    with contextlib.suppress(ValueError):
        if stripped.startswith(("{", "[", '"')):
            yield from _leaves(json.loads(text), label)
        elif _URL.fullmatch(stripped) or text.startswith(_ANY_HOST):
            for part in _parts_of_url(stripped):
                yield _Part(part, label)


def _parts_of_url(text: str) -> set[str]:
    """Its password, and any other part that is long, both as written and decoded."""
    url = urlsplit(text)
    others = [url.hostname, url.username, url.path, *url.path.split("/"), *_query_values(url.query)]
    parts = {part for part in others if part and len(part) >= LONG}
    if url.password:
        parts.add(url.password)
    return parts | set(map(unquote, parts))


def _query_values(query: str) -> list[str]:
    return [value for _, value in parse_qsl(query)]
