"""Keep the values of Variables and the secrets of Connections out of everything that is printed or stored."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.records import CorpusDag, Failure, FileRecord, Finding
from pytest_windtunnel.parsing.user_code import read_source
from pytest_windtunnel.sandbox.seeds import PREFIXES, Seeds

# Each secret text, and the label that stands for it.
Secrets = dict[str, str]
LABEL = re.compile(r"<(?:Variable|Connection) [^<>\n]+>(?:\[[^\[\]\n]*\])*")
# Masking "1" or "eu" would wreck a message and protect nothing.
_SHORTEST = 4
# Shorter values are masked only as whole words, so that "prod" leaves "product" alone.
_ANYWHERE = 8
_URL = re.compile(r"[\w+.-]+://\S+")


def label_of(kind: str, key: str) -> str:
    return f"<{kind.capitalize()} {key}>"


def parts_of(kind: str, key: str, value: str) -> Secrets:
    """The value, and the parts of it that code may have taken out."""
    label = label_of(kind, key)
    parts = [(value, label)]
    with contextlib.suppress(ValueError):
        if kind == "variable":
            parts += _leaves(value, label)
        elif value.lstrip().startswith("{"):
            fields = json.loads(value)
            # A webhook's address is often kept as the host.
            path = str(fields.get("host")).rpartition("://")[2].partition("/")[2]
            parts += _members(label, fields.get("password"), fields.get("extra"), path and f"//host/{path}")
        else:
            uri = urlsplit(value)
            parts += _members(label, unquote(uri.password or ""), *(text for _, text in parse_qsl(uri.query)))
    return dict(reversed(parts))


def _members(label: str, *values: Any) -> Iterator[tuple[str, str]]:
    return ((text, label) for value in values for text, _ in _leaves(value, label))


def _leaves(value: Any, label: str) -> Iterator[tuple[str, str]]:
    """Each member has a label of its own, so that a snapshot tells one from another."""
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(member, f"{label}[{key}]")
    elif isinstance(value, str):
        yield value, label
        yield from ((line.strip(), label) for line in value.splitlines() if len(line.strip()) >= _ANYWHERE)
        with contextlib.suppress(ValueError):
            if value.lstrip().startswith(("{", "[", '"')):
                yield from _leaves(json.loads(value), label)
            elif _URL.fullmatch(value.strip()) or value.startswith("//host/"):
                yield from ((part, label) for part in _url_parts(value.strip()))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield str(value), label


def _url_parts(text: str) -> set[str]:
    url = urlsplit(text)
    long = [url.hostname, url.path, *url.path.split("/"), *(value for _, value in parse_qsl(url.query))]
    parts = [url.password, *(part for part in (*long, url.username) if part and len(part) >= _ANYWHERE)]
    return {spelling for part in parts if part for spelling in (part, unquote(part))}


def environment_secrets(environ: Mapping[str, str]) -> Secrets:
    secrets: Secrets = {}
    for name, value in environ.items():
        for kind, prefix in PREFIXES.items():
            if name.startswith(prefix):
                secrets |= parts_of(kind, name.removeprefix(prefix).lower(), value)
    return secrets


def seeded_secrets(seeds: Seeds) -> Secrets:
    secrets: Secrets = {}
    for kind, values in (("variable", seeds.variables), ("connection", seeds.connections)):
        for key, value in values.items():
            secrets |= parts_of(kind, key, value)
    return secrets


class Masker:
    """Rewrites each secret, and a quoted beginning of it, as its label.

    `public` gives the text that is no secret: the user's source, paths and ids. What stands there stays whole.
    """

    def __init__(self, secrets: Mapping[str, str], public: Callable[[], str] = str) -> None:
        self._public = functools.cache(public)
        # By its first characters: each way to write a secret, the longest first, and its label.
        self._spellings: dict[str, list[tuple[str, str]]] = {}
        labels = {
            spelling: label
            for secret, label in secrets.items()
            if len(secret) >= _SHORTEST
            for spelling in (
                secret,
                repr(secret)[1:-1],
                json.dumps(secret)[1:-1],
                quote(secret, "", errors="replace"),
                # `Connection.get_uri` writes the extra as a query.
                quote_plus(secret, errors="replace"),
            )
        }
        for spelling in sorted(labels, key=lambda text: (-len(text), text)):
            self._spellings.setdefault(spelling[:_ANYWHERE], []).append((spelling, labels[spelling]))
        self._start = re.compile("|".join(map(_pattern, self._spellings)) or "(?!)")

    def text(self, text: str) -> str:
        pieces, done, position = [], 0, 0
        while match := self._start.search(text, position):
            start = match.start()
            found, label = max(
                (self._secret_at(text, start, *spelling) for spelling in self._spellings[match[0]]),
                key=_length,
            )
            if found and not re.search(_pattern(found), self._public()):
                pieces += [text[done:start], label]
                done = position = start + len(found)
            else:
                position = start + 1
        return "".join([*pieces, text[done:]])

    @staticmethod
    def _secret_at(text: str, start: int, spelling: str, label: str) -> tuple[str, str]:
        found = os.path.commonprefix([spelling, text[start : start + len(spelling)]])
        # A beginning is one that was cut off there. That of a URL is common to many, and its parts are masked too.
        is_cut = not text[start + len(found) :][:1].isalnum() and "://" not in found
        return found if found == spelling or is_cut else "", label

    def data(self, value: Any) -> Any:
        """Any JSON value, such as a serialized Dag."""
        if isinstance(value, dict):
            # Airflow's own field names are lower-case words, and must survive a Variable that spells one.
            return {
                key if re.fullmatch("[a-z_]+", key) else self.text(key): (
                    member if key == "__type" else self.data(member)
                )
                for key, member in value.items()
            }
        if isinstance(value, list):
            return [self.data(member) for member in value]
        if type(value) is int and LABEL.fullmatch(label := self.text(str(value))):
            return label
        return self.text(value) if isinstance(value, str) else value

    def finding(self, finding: Finding) -> Finding:
        return replace(
            finding,
            message=self.text(finding.message),
            fix=self.text(finding.fix),
            detail=self.text(finding.detail),
            cause=finding.cause and self.text(finding.cause),
            subject=tuple(map(self.text, finding.subject)),
            parts=tuple(map(self.finding, finding.parts)),
        )


def _length(found: tuple[str, str]) -> int:
    return len(found[0])


def _pattern(text: str) -> str:
    return re.escape(text) if len(text) >= _ANYWHERE else rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"


def written_in(paths: Iterable[str]) -> str:
    """The paths, and the text of their files."""
    return "\n".join(f"{path}\n{read_source(path).decode(errors='replace')}" for path in paths)


def ids_in(dags: Iterable[Any]) -> str:
    """Airflow shows them to everyone, and a finding is of no use without them."""
    return "\n".join(name for dag in dags for name in (dag.dag_id, *(task.task_id for task in dag.tasks)))


def masker_for(record: FileRecord, secrets: Secrets) -> Masker:
    return Masker(secrets, lambda: f"{written_in(record.sources or [record.path])}\n{ids_in(record.dags)}")


def mask_record(record: FileRecord, read: Secrets, environ: Mapping[str, str]) -> FileRecord:
    """Masks the text that came from the run. `read` holds the secrets that the file got.

    The fields of its Dags and tasks, and its facts, are yet to be judged, and so stay whole.
    """
    if record.output:
        # A program that the file started has read the environment unseen.
        unseen = {
            text: label for text, label in environment_secrets(environ).items() if len(text) >= _ANYWHERE
        }
        record = replace(record, output=masker_for(record, unseen | read).text(record.output))
    if not read:
        return record
    masker, source = (
        masker_for(record, read),
        functools.cache(lambda: written_in(record.sources or [record.path])),
    )

    def masked_failure(failure: Failure) -> Failure:
        missing = failure.missing_module and masker.text(failure.missing_module)
        return replace(failure, message=masker.text(failure.message), missing_module=missing)

    def masked_dag(dag: CorpusDag) -> CorpusDag:
        error = dag.serialization_error and masker.text(dag.serialization_error)
        return replace(dag, serialized=masker.data(dag.serialized), serialization_error=error)

    fields = codec.dumps(
        [record.facts, [replace(dag, serialized=None, serialization_error=None) for dag in record.dags]]
    )
    in_fields = Masker(read, source).text(fields)
    return replace(
        record,
        dags=tuple(map(masked_dag, record.dags)),
        failures=tuple(map(masked_failure, record.failures)),
        excused=record.excused and masked_failure(record.excused),
        lookups=tuple(replace(lookup, key=masker.text(lookup.key)) for lookup in record.lookups),
        findings=tuple(map(masker.finding, record.findings)),
        secrets={
            text: label
            for text, label in read.items()
            if label in in_fields and not re.search(_pattern(text), source())
        },
    )


def mask_findings(findings: Iterable[Finding], records: Iterable[FileRecord]) -> Iterator[Finding]:
    """For findings that may quote the fields that `mask_record` left whole in any record."""
    holders = [record for record in records if record.secrets]
    secrets = {text: label for record in holders for text, label in record.secrets.items()}

    @functools.cache
    def masker(path: str) -> Masker:
        sources = next((record.sources for record in holders if record.path == path), [path])
        return Masker(
            secrets, lambda: "\n".join([written_in(sources), *(ids_in(record.dags) for record in holders)])
        )

    return (masker(finding.location.path).finding(finding) for finding in findings)
