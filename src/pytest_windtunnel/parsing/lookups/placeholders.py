"""Which unseeded lookups get a placeholder in the next try at a file, and which findings a placeholder excuses.

A check says what each finding rests on, in its `Basis`. `_Excuses` is the one place that decides what follows.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from pytest_windtunnel.parsing.lookups.placeholder_values import FORMS, holds_placeholder, name_of, names_in
from pytest_windtunnel.parsing.records import Basis, Failure, FileRecord, Finding, SecretsLookup

# The kinds of error of a client that was given a placeholder, no form of which names a service that answers.
UNREACHABLE = re.compile("Connect|OperationalError|gaierror|URLError|UnsupportedProtocol|MissingSchema")
_NOT_FOUND = re.compile(
    r"VARIABLE_NOT_FOUND|CONNECTION_NOT_FOUND|Variable .* does not exist|conn_id .* isn't defined"
)
# No other value would cure a failure of these kinds.
_NOT_ABOUT_VALUES = {"timeout", "crash", "exit", "SyntaxError", "IndentationError", "WrapParseError"}
_MOST_TRIES = 40
# So many keys that the file might do without get a try each. The rest then share one.
_MOST_SINGLES = 3

# Some keys, each as "kind key", that get their placeholders in the same try.
_KeyGroup = tuple[str, ...]


@dataclass(frozen=True)
class PlaceholderPolicy:
    """Which keys get a placeholder in one try at a file, and in what form.

    The first try gives none, so a file that gets by without a key is parsed as it is. `after` gives the policy for
    each further try: first for the keys that must exist, then for those with an empty default, and at last for all.
    """

    tries: int = 0
    # Whether a key gets one, by "kind key". `stands_in` decides for the others.
    chosen: dict[str, bool] = field(default_factory=dict)
    # The index in FORMS of each placeholder whose form was changed, by its name.
    forms: dict[str, int] = field(default_factory=dict)
    # The keys that the latest try gave one on purpose, and the error that they were to cure.
    latest: _KeyGroup = ()
    to_cure: Failure | None = None
    # How many lookups the last try got to. In a loop, only that tells one error from the next.
    lookups: int = 0
    tried: frozenset[_KeyGroup] = frozenset()
    # How many tries went to keys that the file might do without.
    singles: int = 0
    # The error that made it override the file's own defaults.
    excused: Failure | None = None
    # The placeholder whose form was changed last.
    suspect: str = ""

    def stands_in(self, kind: str, key: str, *, optional: bool, has_fallback: bool) -> bool:
        """Whether a lookup gets a placeholder. Any default makes it `optional`, and one not empty is a fallback."""
        name = f"{kind} {key}"
        if name in self.chosen:
            return self.chosen[name]
        if not self.tries:
            return False
        if not optional:
            return True
        return self.singles > _MOST_SINGLES and not has_fallback

    def is_one_of_many(self, kind: str, key: str, *, optional: bool) -> bool:
        """Whether the key got its placeholder along with others, so that it may not be the one that was needed."""
        name = f"{kind} {key}"
        if name not in self.chosen:
            return optional
        return any(name in group and len(group) > 1 for group in self.tried)

    def after(self, record: FileRecord) -> PlaceholderPolicy | None:
        """The policy for the next try, or None if the file is done or no placeholder could help it."""
        trouble = _trouble(record)
        if not trouble or not _is_about_values(trouble) or self.tries >= _MOST_TRIES:
            return None
        # The file's own defaults got it further than placeholders do.
        if self.excused and record.failures and _extent(trouble) < _extent(self.excused):
            return None
        in_vain = self._keys_given_in_vain(record, trouble)
        unanswered = _unanswered(record, trouble, in_vain)
        empty = tuple(key for key, lookup in unanswered.items() if not lookup.has_fallback)
        with_fallback = tuple(key for key, lookup in unanswered.items() if lookup.has_fallback)
        chosen = dict.fromkeys(unanswered, False) | self.chosen | dict.fromkeys(in_vain, False)
        policy = replace(self, chosen=chosen, latest=(), lookups=len(record.lookups))
        if in_vain and self.excused is self.to_cure:
            policy = replace(policy, excused=None)
        return (
            policy._with_empty_keys(empty, trouble)
            or policy._with_another_form(record, trouble)
            or replace(policy, excused=trouble)._with_keys([with_fallback], trouble)
        )

    def _keys_given_in_vain(self, record: FileRecord, trouble: Failure) -> _KeyGroup:
        """The keys of the latest try, if it ended just as the one before did."""
        earlier = self.to_cure
        if not earlier or len(record.lookups) > self.lookups:
            return ()
        if _extent(trouble) == _extent(earlier) and trouble.message == earlier.message:
            return self.latest
        return ()

    def _with_empty_keys(self, keys: _KeyGroup, trouble: Failure) -> PlaceholderPolicy | None:
        """The next try among the keys that have no default or an empty one. The latest is the likeliest cause."""
        if _NOT_FOUND.search(trouble.message):
            policy = self._with_keys([keys[-1:]], trouble)
            if policy:
                return policy
        groups: list[_KeyGroup] = []
        if self.singles < _MOST_SINGLES:
            groups = [(key,) for key in reversed(keys)]
        groups.append(keys)
        return replace(self, singles=self.singles + 1)._with_keys(groups, trouble)

    def _with_keys(self, groups: list[_KeyGroup], trouble: Failure) -> PlaceholderPolicy | None:
        """The next try, with placeholders for the first of the groups that has not had its try."""
        for keys in groups:
            if keys and keys not in self.tried:
                return replace(
                    self,
                    tries=self.tries + 1,
                    chosen=self.chosen | dict.fromkeys(keys, True),
                    latest=keys,
                    to_cure=trouble,
                    tried=self.tried | {keys},
                )
        return None

    def _with_another_form(self, record: FileRecord, trouble: Failure) -> PlaceholderPolicy | None:
        """The next try, with the next form for the placeholder that the error is about."""
        if UNREACHABLE.search(trouble.kind) or not record.placeholders:
            return None
        if trouble.message.endswith("default_args must be a dict"):
            for name in _possible_default_args(record):
                if name not in self.forms:
                    return self._with_form(name, FORMS.index("mapping"))
        names = names_in(trouble.message)
        # Most forms cannot be told in a message, so an error after a change is put down to that change.
        if not names and self.suspect:
            names = [self.suspect]
        for name in names:
            form = self.forms.get(name, 0) + 1
            if form < len(FORMS):
                return replace(self._with_form(name, form), suspect=name)
        return None

    def _with_form(self, name: str, form: int) -> PlaceholderPolicy:
        return replace(self, tries=self.tries + 1, forms=self.forms | {name: form})


def _unanswered(record: FileRecord, trouble: Failure, in_vain: _KeyGroup) -> dict[str, SecretsLookup]:
    """The lookups that a placeholder might yet help, by "kind key"."""
    # An error that quotes a placeholder is about its form.
    if not record.failures or names_in(trouble.message):
        return {}
    unanswered = {}
    for lookup in record.lookups:
        key = f"{lookup.kind} {lookup.key}"
        if key in in_vain or lookup.outcome == "missing":
            unanswered[key] = lookup
    return unanswered


def _possible_default_args(record: FileRecord) -> list[str]:
    """The placeholders that Airflow 2 may have refused as `default_args`, since it does not say what it got."""
    wholes = [name_of("json", name_of(lookup.key)) for lookup in reversed(record.placeholders)]
    members = [name_of("default_args", whole) for whole in wholes]
    return members + wholes


def _trouble(record: FileRecord) -> Failure | None:
    """The first failure of the file, or else the first error in serializing a Dag that quotes a placeholder."""
    if record.failures:
        return record.failures[0]
    for dag in record.dags:
        if dag.serialization_error and names_in(dag.serialization_error):
            return Failure(dag.location, "", dag.serialization_error)
    return None


def _is_about_values(failure: Failure) -> bool:
    """Whether another value of a Variable or a Connection could cure the failure."""
    if holds_placeholder(failure.message):
        return True
    if failure.kind in _NOT_ABOUT_VALUES:
        return False
    if failure.missing_module or failure.kind == "ImportError":
        # Only a module whose name is computed can come from a value.
        return bool(failure.frames and re.search(r"import_module|__import__", failure.frames[-1].source))
    return True


class _Extent(NamedTuple):
    """How far an import got before it failed. A greater one got further."""

    # A Dag is refused only once the whole file has run.
    ran_whole_file: bool
    lines: list[int]


def _extent(failure: Failure) -> _Extent:
    return _Extent(bool(failure.dag_id), [frame.line for frame in failure.frames])


def furthest(earlier: FileRecord, later: FileRecord) -> FileRecord:
    """The try to report. The errors of wrong guesses, which stop the file no later, would only confuse."""
    if _progress(later) > _progress(earlier):
        return later
    return earlier


def _progress(record: FileRecord) -> tuple[int, object]:
    """A key that orders tries by how far they got: a stage, and then a measure within that stage."""
    if not record.failures:
        return 3, _trouble(record) is None
    failure = record.failures[0]
    if _NOT_FOUND.search(failure.message):
        return 0, len(record.lookups)
    if failure.dag_id:
        return 2, -len(record.failures)
    return 1, _extent(failure).lines


def unseeded_lookups(record: FileRecord) -> list[SecretsLookup]:
    """One lookup for each key whose lack may be why the file fails, and one for each that got a placeholder."""
    missing = {}
    if any(map(_is_about_values, record.failures)):
        for lookup in record.lookups:
            if lookup.outcome == "missing" and not lookup.by_library:
                missing[lookup.kind, lookup.key] = lookup
    return [*missing.values(), *record.placeholders]


def keys_to_seed(record: FileRecord, failure: Failure) -> list[str]:
    """The unseeded keys that may be to blame for a failure: those that it quotes, or else all, the likeliest first."""
    if not _is_about_values(failure) or failure.kind == "NameError":
        return []
    # Those without a fallback first, and of those the latest.
    lookups = unseeded_lookups(record)
    lookups.reverse()
    lookups.sort(key=lambda lookup: lookup.has_fallback)
    quoted = [lookup for lookup in lookups if _is_quoted(lookup, failure)]
    return [key_in_words(lookup) for lookup in quoted or lookups]


def _is_quoted(lookup: SecretsLookup, failure: Failure) -> bool:
    """Whether the failure names the lookup's placeholder, or that of one of its members."""
    stem = name_of(lookup.key).removesuffix("_")
    return any(name.startswith(stem) for name in names_in(failure.message))


def key_in_words(lookup: SecretsLookup) -> str:
    return f"{lookup.kind.capitalize()} {lookup.key!r}"


def lacks_values(record: FileRecord) -> bool:
    """Whether the file may make other tasks in production, where its Variables have values."""
    return any(lookup.outcome != "found" for lookup in record.lookups)


def chose_a_branch(record: FileRecord) -> bool:
    """Whether a placeholder decided a condition in the file."""
    return "branch" in _guesses(record)


def fields_rest_on_placeholders(record: FileRecord) -> bool:
    """Whether real values could change any field of the record's Dags and tasks."""
    if not record.placeholders:
        return False
    if _guesses(record) & {"branch", "value"}:
        return True
    fields = [replace(dag, serialized=None) for dag in record.dags]
    return holds_placeholder((fields, record.facts))


def _guesses(record: FileRecord) -> set[str]:
    guesses: set[str] = set()
    for lookup in record.lookups:
        guesses.update(lookup.guesses)
    return guesses


def excuse_record(record: FileRecord, *, gave_placeholders: bool) -> FileRecord:
    """The record of one parse with its findings weighed. A check that met a placeholder is added to `unsure`."""
    excuses = _Excuses(record, gave_placeholders=gave_placeholders)
    findings = []
    unsure = set(record.unsure)
    for finding in record.findings:
        if excuses.meets_placeholder(finding):
            unsure.add(finding.check)
        weighed = excuses.weigh(finding)
        if weighed:
            findings.append(weighed)
    return replace(record, findings=tuple(findings), unsure=tuple(sorted(unsure)))


def excuse_findings(findings: Iterable[Finding], records: Sequence[FileRecord]) -> Iterator[Finding]:
    """The findings of a check of the whole folder, each weighed against the lookups of the file that it stands in."""
    by_path = {}
    for record in records:
        if record.lookups:
            excuses = _Excuses(record)
            by_path[record.path] = excuses
            for dag in record.dags:
                by_path[dag.fileloc] = excuses
    for finding in findings:
        weighed = _excuses_at(finding.location.path, by_path).weigh(finding)
        if weighed:
            yield weighed


def _excuses_at(path: str, by_path: dict[str, _Excuses]) -> _Excuses:
    if path in by_path:
        return by_path[path]
    # The members of a zip share its record.
    if ".zip" in path:
        for parent in PurePath(path).parents:
            if str(parent) in by_path:
                return by_path[str(parent)]
    return _Excuses(FileRecord(path))


class _Excuses:
    """Decides what the placeholders of one file excuse."""

    def __init__(self, record: FileRecord, *, gave_placeholders: bool = True) -> None:
        self._record = record
        self._gave_placeholders = gave_placeholders
        self._guesses = _guesses(record)
        self._lacks_values = lacks_values(record)

    def weigh(self, finding: Finding) -> Finding | None:
        """The finding without its basis: as it is, or as a warning. None if it is about a placeholder."""
        basis = finding.rests_on
        if basis is None:
            return finding
        if self._is_made_up(basis.about):
            return None
        finding = replace(finding, rests_on=None)
        if finding.warning:
            return finding
        if basis.complete_parse and self._lacks_values:
            return replace(finding, warning=True)
        if self._is_in_doubt(basis):
            keys = ", ".join(map(key_in_words, self._record.placeholders))
            return replace(
                finding, warning=True, fix=f"A placeholder may be the cause. Seed {keys} to be sure."
            )
        return finding

    def meets_placeholder(self, finding: Finding) -> bool:
        """Whether a placeholder made a value that the finding names, so that a real one may give other findings."""
        basis = finding.rests_on
        if basis is None:
            return False
        return self._is_made_up(basis.about) or self._is_made_up(basis.inputs)

    def _is_made_up(self, value: object) -> bool:
        return self._gave_placeholders and holds_placeholder(value)

    def _is_in_doubt(self, basis: Basis) -> bool:
        if self._is_made_up(basis.inputs):
            return True
        if basis.any_field and self._has_fields_in_doubt:
            return True
        if basis.plain_value and "value" in self._guesses:
            return True
        if basis.absence and "members" in self._guesses:
            return True
        rests_on_what_was_built = basis.structure or basis.plain_value or basis.absence
        return rests_on_what_was_built and "branch" in self._guesses

    @cached_property
    def _has_fields_in_doubt(self) -> bool:
        return fields_rest_on_placeholders(self._record)
