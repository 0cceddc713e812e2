"""Dags and producers that this folder lacks. They may live in another repository."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from pytest_windtunnel.checks import wording
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.masking import MASK
from pytest_windtunnel.corpus.placeholders import MARK
from pytest_windtunnel.corpus.records import DagCorpus, Observation
from pytest_windtunnel.settings import Settings

VERBS = {"sensor": "waits for", "marker": "marks", "trigger": "triggers"}


def dags(references: Sequence[Observation], corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    unknown = [
        (
            each,
            f"{wording.subject(each)} {VERBS[each.kind]} Dag {target!r}, which is not in this folder",
            target,
        )
        for each in references
        if (target := each.data["target"]) not in corpus.dags
        and not _is_listed([target], settings.external_dags)
    ]
    # A Dag whose id holds a placeholder may be the very one.
    is_sure = "external_dags" in settings.given and not any(MARK in dag_id for dag_id in corpus.dags)
    return _report(unknown, corpus.dags, "airflow_external_dags", is_sure=is_sure)


def assets(noted: Sequence[Observation], settings: Settings) -> Iterator[Finding]:
    made = [each for each in noted if each.kind == "updates" or each.data.get("watched")]
    aliases = {each.data["alias"] for each in made if "alias" in each.data}
    unknown = []
    for each in noted:
        names = [name for name in (*each.quotes, each.data.get("alias")) if name]
        if each.kind != "awaits" or any(MASK in name or MARK in name for name in names):
            continue
        is_made = each.data.get("alias") in aliases or any(
            _is_same(each.quotes, other.quotes) for other in made
        )
        if not is_made and not _is_listed(names, settings.external_assets):
            shown = " at ".join(map(repr, dict.fromkeys(name.rstrip("/") or name for name in names)))
            unknown.append(
                (
                    each,
                    f"{wording.subject(each)} waits for the asset {shown}, which no task here updates",
                    names[-1],
                )
            )
    known = {name for each in made for name in each.quotes if name} | aliases
    # Through an alias, a task may update assets that its code does not name.
    is_sure = "external_assets" in settings.given and not aliases and not any(MARK in name for name in known)
    return _report(unknown, known, "airflow_external_assets", is_sure=is_sure)


def _is_same(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """By name and URI, as far as both sides give them."""
    pairs = [(a, b) for a, b in zip(one, other, strict=True) if a and b]
    return bool(pairs) and all(a == b for a, b in pairs)


def _is_listed(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _report(
    unknown: list[tuple[Observation, str, str]], known: Iterable[str], option: str, *, is_sure: bool
) -> Iterator[Finding]:
    near = {name: wording.nearest(name, known, 0.8) for name in {name for _, _, name in unknown}}
    fix = f"List those that live elsewhere in {option}. Once it is set, any other fails."
    findings: dict[str, Finding] = {}
    # A near name is a likely typing error, and goes first.
    for each, message, name in sorted(unknown, key=lambda entry: not near[entry[2]]):
        hint = f"Did you mean {near[name]!r}?" if near[name] else ""
        if is_sure:
            yield Finding(
                each.location, message, f"Correct it, or add it to {option}.", cause=name, detail=hint
            )
        findings.setdefault(name, Finding(each.location, message, fix, warning=True, detail=hint))
    if findings and not is_sure:
        (_, first), *others = findings.items()
        lines = [
            f"Also {name!r} at {each.location.path}:{each.location.line}. {each.detail}".strip()
            for name, each in others
        ]
        detail = "\n".join(filter(None, [first.detail, *lines]))
        yield replace(first, detail=detail, parts=tuple(findings.values()))
