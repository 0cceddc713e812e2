"""Keep the values of Variables and the secrets of Connections out of everything that is printed or stored."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus

from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.parsing import codec, own_wording
from pytest_windtunnel.parsing.records import CorpusDag, Failure, FileRecord, Finding, Gap
from pytest_windtunnel.parsing.secret_parts import LONG, Secrets, environment_secrets
from pytest_windtunnel.parsing.user_code import read_source

LABEL = re.compile(r"<(?:Variable|Connection) [^<>\n]+>(?:\[[^\[\]\n]*\])*")
# Masking "1" or "eu" would wreck a message and protect nothing.
_SHORTEST = 4
# Airflow's own field names are lower-case words, and must survive a Variable that spells one.
_FIELD_NAME = re.compile("[a-z_]+")


class _Spelling(NamedTuple):
    """One way to write a secret."""

    text: str
    label: str


class _Found(NamedTuple):
    """A secret, or the beginning of one, in a text."""

    start: int
    text: str
    label: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Masker:
    """Rewrites each secret, and a quoted beginning of it, as its label."""

    def __init__(
        self,
        secrets: Mapping[str, str],
        public: Callable[[], str] = str,
        names: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        """A value that stands in the `public` text, such as the user's source, is no secret anywhere.

        The `names`, such as ids and paths, stay whole in a message, although a part of one may be masked elsewhere.
        Both are asked for only when a secret turns up.
        """
        self._public = functools.cache(public)
        self._names = names
        # By their first characters, the longest first.
        self._spellings: dict[str, list[_Spelling]] = {}
        for spelling in _spellings_of(secrets):
            self._spellings.setdefault(spelling.text[:LONG], []).append(spelling)

    def text(self, text: str) -> str:
        """For text that is a value of the run, all of it."""
        return _with_labels(text, self._secrets_in(text))

    def message(self, text: str) -> str:
        """For text that mixes values with our own sentences, and with names."""
        found = [secret for secret in self._secrets_in(text) if not self._is_in_a_phrase(secret, text)]
        return _with_labels(text, found)

    def data(self, value: Any) -> Any:
        """For any JSON value, such as a serialized Dag."""
        if isinstance(value, dict):
            return self._mapping(value)
        if isinstance(value, list):
            return [self.data(member) for member in value]
        if isinstance(value, str):
            return self.text(value)
        if type(value) is int:
            masked = self.text(str(value))
            if LABEL.fullmatch(masked):
                return masked
        return value

    def _mapping(self, mapping: dict[str, Any]) -> dict[str, Any]:
        masked = {}
        for key, member in mapping.items():
            if key == "__type":
                masked[key] = member
            elif _FIELD_NAME.fullmatch(key):
                masked[key] = self.data(member)
            else:
                masked[self.text(key)] = self.data(member)
        return masked

    def finding(self, finding: Finding) -> Finding:
        return replace(
            finding,
            message=self.message(finding.message),
            fix=self.message(finding.fix),
            detail=self.message(finding.detail),
            cause=finding.cause and self.message(finding.cause),
            subject=tuple(map(self.text, finding.subject)),
            subject_at_helper=tuple(map(self.text, finding.subject_at_helper)),
            parts=tuple(map(self.finding, finding.parts)),
        )

    def gap(self, gap: Gap) -> Gap:
        return replace(gap, subject=self.message(gap.subject), reason=self.message(gap.reason))

    def failure(self, failure: Failure) -> Failure:
        missing = failure.missing_module and self.text(failure.missing_module)
        return replace(failure, message=self.message(failure.message), missing_module=missing)

    def dag(self, dag: CorpusDag) -> CorpusDag:
        error = dag.serialization_error and self.message(dag.serialization_error)
        return replace(dag, serialized=self.data(dag.serialized), serialization_error=error)

    def _secrets_in(self, text: str) -> Iterator[_Found]:
        # A pattern of all the beginnings would be slow on a long text.
        present = [beginning for beginning in self._spellings if beginning in text]
        if not present:
            return
        beginnings = re.compile("|".join(map(_pattern, present)))
        match = beginnings.search(text)
        while match:
            found = _longest_at(text, match.start(), self._spellings[match[0]])
            if found and not stands_in(found.text, self._public()):
                yield found
                match = beginnings.search(text, found.end)
            else:
                match = beginnings.search(text, match.start() + 1)

    def _is_in_a_phrase(self, found: _Found, text: str) -> bool:
        """Whether it lies within a name, or within one of our own phrases, that stands whole in the text."""
        names = [name for name in self._names() if found.text in name]
        for phrase in (*names, *own_wording.phrases_with(found.text)):
            earliest = max(0, found.end - len(phrase))
            if phrase in text[earliest : found.start + len(phrase)]:
                return True
        return False


def _spellings_of(secrets: Mapping[str, str]) -> list[_Spelling]:
    """The longest first."""
    labels = {}
    for secret, label in secrets.items():
        if len(secret) < _SHORTEST:
            continue
        labels[secret] = label
        labels[repr(secret)[1:-1]] = label
        labels[json.dumps(secret)[1:-1]] = label
        labels[quote(secret, "", errors="replace")] = label
        # `Connection.get_uri` writes the extra as a query.
        labels[quote_plus(secret, errors="replace")] = label
    return [_Spelling(text, labels[text]) for text in sorted(labels, key=lambda text: (-len(text), text))]


def _longest_at(text: str, start: int, spellings: Iterable[_Spelling]) -> _Found | None:
    longest = None
    for spelling in spellings:
        shared = os.path.commonprefix([spelling.text, text[start : start + len(spelling.text)]])
        found = _Found(start, shared, spelling.label)
        if shared != spelling.text and not _is_cut_off(found, text):
            continue
        if not longest or found.end > longest.end:
            longest = found
    return longest


def _is_cut_off(beginning: _Found, text: str) -> bool:
    """Whether a secret's beginning ends with a word. That of a URL is common to many, whose parts are masked too."""
    following = text[beginning.end : beginning.end + 1]
    return not following.isalnum() and "://" not in beginning.text


def _with_labels(text: str, secrets: Iterable[_Found]) -> str:
    pieces = []
    done = 0
    for found in secrets:
        pieces += [text[done : found.start], found.label]
        done = found.end
    pieces.append(text[done:])
    return "".join(pieces)


def _pattern(text: str) -> str:
    """A short text matches only as a whole word, so that "prod" leaves "product" alone."""
    if len(text) >= LONG:
        return re.escape(text)
    return rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"


def stands_in(value: str, text: str) -> bool:
    return value in text and re.search(_pattern(value), text) is not None


def written_in(paths: Iterable[str]) -> str:
    """The paths, and the text of their files."""
    return "\n".join(f"{path}\n{read_source(path).decode(errors='replace')}" for path in paths)


def ids_of(dags: Iterable[Dag | CorpusDag]) -> list[str]:
    """The ids of the Dags and of their tasks. Airflow shows them to everyone, and a finding needs them."""
    ids = []
    for dag in dags:
        ids.append(dag.dag_id)
        ids += [task.task_id for task in dag.tasks]
    return ids


def public_text(paths: Iterable[str], dags: Iterable[Dag | CorpusDag]) -> str:
    """What is no secret of a parse: its source files and its ids."""
    return "\n".join([written_in(paths), *ids_of(dags)])


def masker_for(record: FileRecord, secrets: Secrets) -> Masker:
    return Masker(secrets, lambda: public_text(_sources_of(record), record.dags), lambda: _names_in([record]))


def _sources_of(record: FileRecord) -> Sequence[str]:
    return record.sources or [record.path]


def _names_in(records: Iterable[FileRecord]) -> list[str]:
    """The paths and ids in the records, also those of Dags that Airflow refused."""
    names = []
    for record in records:
        names += [record.path, *record.sources, *ids_of(record.dags)]
        names += [failure.dag_id for failure in record.failures if failure.dag_id]
    return names


def mask_record(record: FileRecord, read: Secrets, environ: Mapping[str, str]) -> FileRecord:
    """Masks the text that came from the run. `read` holds the secrets that the file got.

    The fields of its Dags and tasks, and its facts, are yet to be judged, and so stay whole.
    """
    if record.output:
        # A program that the file started has read the environment unseen.
        unseen = {text: label for text, label in environment_secrets(environ).items() if len(text) >= LONG}
        record = replace(record, output=masker_for(record, unseen | read).message(record.output))
    if not read:
        return record
    masker = masker_for(record, read)
    return replace(
        record,
        dags=tuple(map(masker.dag, record.dags)),
        failures=tuple(map(masker.failure, record.failures)),
        excused=record.excused and masker.failure(record.excused),
        lookups=tuple(replace(lookup, key=masker.text(lookup.key)) for lookup in record.lookups),
        findings=tuple(map(masker.finding, record.findings)),
        gaps=tuple(map(masker.gap, record.gaps)),
        secrets=_secrets_in_fields(record, read),
    )


def _secrets_in_fields(record: FileRecord, read: Secrets) -> Secrets:
    """Those that stay whole in the record's Dags and facts."""
    source = functools.cache(lambda: written_in(_sources_of(record)))
    dags = [replace(dag, serialized=None, serialization_error=None) for dag in record.dags]
    masked_fields = Masker(read, source).text(codec.dumps([record.facts, dags]))
    held = {}
    for text, label in read.items():
        if label in masked_fields and not stands_in(text, source()):
            held[text] = label
    return held


def mask_findings(findings: Iterable[Finding], records: Sequence[FileRecord]) -> Iterator[Finding]:
    """For findings that may quote the fields that `mask_record` left whole in any record."""
    holders = {record.path: record for record in records if record.secrets}
    secrets: Secrets = {}
    their_dags: list[CorpusDag] = []
    for record in holders.values():
        secrets |= record.secrets
        their_dags += record.dags
    names = functools.cache(lambda: _names_in(records))

    @functools.cache
    def masker_at(path: str) -> Masker:
        sources: Sequence[str] = [path]
        if path in holders:
            sources = holders[path].sources
        return Masker(secrets, lambda: public_text(sources, their_dags), names)

    for finding in findings:
        yield masker_at(finding.location.path).finding(finding)
