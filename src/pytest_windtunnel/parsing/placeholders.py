"""Which unseeded lookups get a placeholder in the next try at a file, and what a placeholder excuses."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from pytest_windtunnel.parsing.placeholder_values import FORMS, holds_placeholder, name_of, names_in
from pytest_windtunnel.parsing.records import Failure, FileRecord, Finding, SecretsLookup, placeholder_lookups

_NOT_FOUND = re.compile(
    r"VARIABLE_NOT_FOUND|CONNECTION_NOT_FOUND|Variable .* does not exist|conn_id .* isn't defined"
)
# No other value would cure these.
_NOT_ABOUT_VALUES = {
    "timeout",
    "crash",
    "exit",
    "NameError",
    "SyntaxError",
    "IndentationError",
    "ImportError",
}
# No form of a placeholder names a service that answers.
_UNREACHABLE = re.compile("Connect|OperationalError|gaierror|URLError|UnsupportedProtocol|MissingSchema")
_MOST_TRIES = 40


@dataclass(frozen=True)
class PlaceholderPolicy:
    """The first try gives none, so a file that gets by without a key is parsed as it is."""

    tries: int = 0
    # By "kind key": whether it gets one. Of keys not met yet, those that have no default do.
    chosen: dict[str, bool] = field(default_factory=dict)
    # By placeholder name: its place in FORMS.
    forms: dict[str, int] = field(default_factory=dict)
    # The keys that were given one on purpose, in order, and the error that the latest was to cure.
    tried: tuple[str, ...] = ()
    to_cure: str = ""
    # The placeholder whose form was changed last.
    suspect: str = ""

    def stands_in(self, kind: str, key: str, *, optional: bool) -> bool:
        return self.chosen.get(f"{kind} {key}", bool(self.tries) and not optional)

    def after(self, record: FileRecord) -> PlaceholderPolicy | None:
        """What to try next, or None if the file is done or no placeholder could help it."""
        trouble = _trouble(record)
        if not trouble or not _is_about_values(trouble) or self.tries >= _MOST_TRIES:
            return None
        return self._with_another_key(record, trouble) or self._with_another_form(record, trouble)

    def _with_another_key(self, record: FileRecord, trouble: Failure) -> PlaceholderPolicy | None:
        missing = [f"{each.kind} {each.key}" for each in record.lookups if each.outcome == "missing"]
        untried = [key for key in missing if key not in self.tried]
        if not (record.failures and untried and _lacks_a_value(trouble)) or names_in(trouble.message):
            return None
        chosen = {**dict.fromkeys(missing, False), **self.chosen, untried[-1]: True}
        if self.tried and _signature(trouble) == self.to_cure:
            chosen[self.tried[-1]] = False
        return PlaceholderPolicy(
            self.tries + 1, chosen, self.forms, (*self.tried, untried[-1]), _signature(trouble)
        )

    def _with_another_form(self, record: FileRecord, trouble: Failure) -> PlaceholderPolicy | None:
        if _UNREACHABLE.search(trouble.kind):
            return None
        if trouble.message.endswith("default_args must be a dict"):
            # Airflow 2 does not say what it got: a member of that name, or else a whole JSON Variable.
            wholes = [name_of("json", name_of(each.key)) for each in reversed(record.placeholders)]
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


def furthest(earlier: FileRecord | None, later: FileRecord) -> FileRecord:
    """The try to report. The errors of wrong guesses, which stop the file no later, would only confuse."""
    return later if earlier is None or _progress(later) > _progress(earlier) else earlier


def keys_to_seed(record: FileRecord, failure: Failure) -> list[str]:
    """The unseeded keys that may be to blame for a failure: those that it quotes, or else all."""
    if not _is_about_values(failure):
        return []
    stems = [name.removesuffix("_") for name in names_in(failure.message)]
    lookups = record.placeholders
    quoted = [each for each in lookups if any(s.startswith(name_of(each.key)[:-1]) for s in stems)]
    return [f"{each.kind.capitalize()} {each.key!r}" for each in quoted or lookups]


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
    return holds_placeholder(failure.message) or not (
        failure.kind in _NOT_ABOUT_VALUES or failure.missing_module
    )


def _lacks_a_value(failure: Failure) -> bool:
    """Airflow says so, or the file chokes on an empty default, or it complains in its own words."""
    own_words = failure.frames and re.search(r"\b(raise|assert|exit)\b", failure.frames[-1].source)
    return bool(own_words or _NOT_FOUND.search(failure.message) or re.search("None|''", failure.message))


def _signature(failure: Failure) -> str:
    return f"{[frame.line for frame in failure.frames]} {failure.message}"
