"""Which unseeded lookups get a placeholder in the next try at a file, and what a placeholder excuses."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from pytest_windtunnel.parsing.lookups.placeholder_values import FORMS, holds_placeholder, name_of, names_in
from pytest_windtunnel.parsing.records import Failure, FileRecord, Finding, SecretsLookup, placeholder_lookups

_NOT_FOUND = re.compile(
    r"VARIABLE_NOT_FOUND|CONNECTION_NOT_FOUND|Variable .* does not exist|conn_id .* isn't defined"
)
# No other value would cure these.
_NOT_ABOUT_VALUES = {"timeout", "crash", "exit", "SyntaxError", "IndentationError", "WrapParseError"}
# No form of a placeholder names a service that answers.
UNREACHABLE = re.compile("Connect|OperationalError|gaierror|URLError|UnsupportedProtocol|MissingSchema")
_MOST_TRIES = 40
# So many keys that the file might do without get a try each. The rest then share one.
_MOST_SINGLES = 3


@dataclass(frozen=True)
class PlaceholderPolicy:
    """The first try gives none, so a file that gets by without a key is parsed as it is.

    Further tries give one to the keys that must exist, then to those with an empty default, and at last to all.
    """

    tries: int = 0
    # By "kind key": whether it gets one.
    chosen: dict[str, bool] = field(default_factory=dict)
    # By placeholder name: its place in FORMS.
    forms: dict[str, int] = field(default_factory=dict)
    # The keys that the latest try gave one on purpose, and the error that they were to cure.
    latest: tuple[str, ...] = ()
    to_cure: Failure | None = None
    # How many lookups the last try got to. In a loop, only that tells one error from the next.
    lookups: int = 0
    tried: frozenset[tuple[str, ...]] = frozenset()
    singles: int = 0
    # The error that made it override the file's own defaults.
    excused: Failure | None = None
    # The placeholder whose form was changed last.
    suspect: str = ""

    def stands_in(self, kind: str, key: str, *, optional: bool, has_fallback: bool) -> bool:
        by_default = not optional or (self.singles > _MOST_SINGLES and not has_fallback)
        return self.chosen.get(f"{kind} {key}", bool(self.tries) and by_default)

    def is_one_of_many(self, kind: str, key: str, *, optional: bool) -> bool:
        name = f"{kind} {key}"
        return any(name in group and group[1:] for group in self.tried) if name in self.chosen else optional

    def after(self, record: FileRecord) -> PlaceholderPolicy | None:
        """What to try next, or None if the file is done or no placeholder could help it."""
        trouble = _trouble(record)
        if not trouble or not _is_about_values(trouble) or self.tries >= _MOST_TRIES:
            return None
        if self.excused and record.failures and _reach(trouble) < _reach(self.excused):
            # The defaults got further.
            return None
        is_uncured = self.to_cure and _signature(trouble) == _signature(self.to_cure)
        in_vain = self.latest if is_uncured and len(record.lookups) <= self.lookups else ()
        # By key, whether it has a fallback.
        unanswered = {
            key: lookup.has_fallback
            for lookup in (record.lookups if record.failures and not names_in(trouble.message) else ())
            if (key := f"{lookup.kind} {lookup.key}") in in_vain or lookup.outcome == "missing"
        }
        chosen = dict.fromkeys(unanswered, False) | self.chosen | dict.fromkeys(in_vain, False)
        policy = replace(
            self,
            chosen=chosen,
            latest=(),
            lookups=len(record.lookups),
            excused=None if in_vain and self.excused is self.to_cure else self.excused,
        )
        empty = tuple(key for key, has_fallback in unanswered.items() if not has_fallback)
        return (
            policy._with_empty_keys(empty, trouble)
            or policy._with_another_form(record, trouble)
            or replace(policy, excused=trouble)._with_keys(
                [tuple(key for key in unanswered if key not in empty)], trouble
            )
        )

    def _with_empty_keys(self, keys: tuple[str, ...], trouble: Failure) -> PlaceholderPolicy | None:
        if _NOT_FOUND.search(trouble.message) and (policy := self._with_keys([keys[-1:]], trouble)):
            return policy
        alone = [(key,) for key in reversed(keys) if self.singles < _MOST_SINGLES]
        return replace(self, singles=self.singles + 1)._with_keys([*alone, keys], trouble)

    def _with_keys(self, groups: list[tuple[str, ...]], trouble: Failure) -> PlaceholderPolicy | None:
        """With the first of the groups that has not had its try."""
        if not (keys := next((group for group in groups if group and group not in self.tried), None)):
            return None
        chosen = self.chosen | dict.fromkeys(keys, True)
        return replace(
            self, tries=self.tries + 1, chosen=chosen, latest=keys, to_cure=trouble, tried=self.tried | {keys}
        )

    def _with_another_form(self, record: FileRecord, trouble: Failure) -> PlaceholderPolicy | None:
        if UNREACHABLE.search(trouble.kind):
            return None
        if trouble.message.endswith("default_args must be a dict"):
            # Airflow 2 does not say what it got: a member of that name, or else a whole JSON Variable.
            wholes = [name_of("json", name_of(lookup.key)) for lookup in reversed(record.placeholders)]
            for name in [*(name_of("default_args", whole) for whole in wholes), *wholes]:
                if name not in self.forms:
                    return replace(
                        self, tries=self.tries + 1, forms={**self.forms, name: FORMS.index("mapping")}
                    )
        # Most forms cannot be told in a message, so an error after a change is put down to that change.
        for name in names_in(trouble.message) or filter(None, [self.suspect]):
            if record.placeholders and (form := self.forms.get(name, 0) + 1) < len(FORMS):
                return replace(self, tries=self.tries + 1, forms={**self.forms, name: form}, suspect=name)
        return None


def furthest(earlier: FileRecord, later: FileRecord) -> FileRecord:
    """The try to report. The errors of wrong guesses, which stop the file no later, would only confuse."""
    return later if _progress(later) > _progress(earlier) else earlier


def keys_to_seed(record: FileRecord, failure: Failure) -> list[str]:
    """The unseeded keys that may be to blame for a failure: those that it quotes, or else all, the likeliest first."""
    if not _is_about_values(failure) or failure.kind == "NameError":
        return []
    stems = [name.removesuffix("_") for name in names_in(failure.message)]
    lookups = sorted(unseeded_lookups(record), key=lambda lookup: not lookup.has_fallback)[::-1]
    quoted = [
        lookup for lookup in lookups if any(stem.startswith(name_of(lookup.key)[:-1]) for stem in stems)
    ]
    return [f"{lookup.kind.capitalize()} {lookup.key!r}" for lookup in quoted or lookups]


def unseeded_lookups(record: FileRecord) -> list[SecretsLookup]:
    """One for each key that got a placeholder, or whose lack may be why the file fails."""
    may_be_why = any(map(_is_about_values, record.failures))
    missing = {
        (lookup.kind, lookup.key): lookup
        for lookup in record.lookups
        if may_be_why and lookup.outcome == "missing" and not lookup.by_library
    }
    return [*missing.values(), *record.placeholders]


def lacks_values(lookups: tuple[SecretsLookup, ...]) -> bool:
    """Whether the file may make other tasks in production, where its Variables have values."""
    return any(lookup.outcome != "found" for lookup in lookups)


def guesses(lookups: tuple[SecretsLookup, ...]) -> set[str]:
    return {guess for lookup in lookups for guess in lookup.guesses}


def unless_guessed(finding: Finding, lookups: tuple[SecretsLookup, ...], *kinds: str) -> Finding:
    """For a finding that rests on what the file built: a warning if a placeholder chose a branch, or gave `kinds`."""
    return in_doubt(finding, lookups) if guesses(lookups) & {"branch", *kinds} else finding


def in_doubt(finding: Finding, lookups: tuple[SecretsLookup, ...]) -> Finding:
    """The finding as a warning, which names the keys that would settle it."""
    keys = ", ".join(f"{lookup.kind.capitalize()} {lookup.key!r}" for lookup in placeholder_lookups(lookups))
    fix = f"A placeholder may be the cause. Seed {keys} to be sure."
    return finding if finding.warning else replace(finding, warning=True, fix=fix)


def fields_rest_on_placeholders(record: FileRecord) -> bool:
    """Whether real values could change any field of the record's Dags and tasks."""
    if not record.placeholders:
        return False
    fields = [replace(dag, serialized=None) for dag in record.dags]
    return bool(guesses(record.lookups) & {"branch", "value"}) or holds_placeholder((fields, record.facts))


def _progress(record: FileRecord) -> tuple[object, ...]:
    if not record.failures:
        return (3, not _trouble(record))
    failure = record.failures[0]
    if _NOT_FOUND.search(failure.message):
        return (0, len(record.lookups))
    if failure.dag_id:
        return (2, -len(record.failures))
    return (1, [frame.line for frame in failure.frames])


def _trouble(record: FileRecord) -> Failure | None:
    of_dags = (
        Failure(dag.location, "", dag.serialization_error)
        for dag in record.dags
        if dag.serialization_error and names_in(dag.serialization_error)
    )
    return next(iter((*record.failures, *of_dags)), None)


def _is_about_values(failure: Failure) -> bool:
    last_line = failure.frames[-1].source if failure.frames else ""
    is_bad_import = failure.missing_module or failure.kind == "ImportError"
    is_computed = bool(re.search(r"import_module|__import__", last_line))
    return holds_placeholder(failure.message) or not (
        failure.kind in _NOT_ABOUT_VALUES or (is_bad_import and not is_computed)
    )


def _reach(failure: Failure) -> tuple[bool, list[int]]:
    """A Dag is refused only once the whole file has run."""
    return bool(failure.dag_id), [frame.line for frame in failure.frames]


def _signature(failure: Failure) -> tuple[object, ...]:
    return _reach(failure), failure.message
