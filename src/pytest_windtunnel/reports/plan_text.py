"""The plan, and what `--airflow-render` did, as the terminal shows them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pytest

from pytest_windtunnel.checks.shared.wording import count
from pytest_windtunnel.plan.outline import Plan, PlanItem, PlanSection
from pytest_windtunnel.plan.rendered_files import RenderOutcome
from pytest_windtunnel.reports.terminal import for_terminal, relative
from pytest_windtunnel.settings import Settings

# The run's plan, from the moment that the session finishes.
PLAN = pytest.StashKey[Plan]()

# Without -v, longer lists are cut.
_MOST_ITEMS = 30
_MOST_NOTES = 12
_MOST_DIFF_LINES = 30
_LONGEST_LINE = 500
_COLOURS = {"+": {"green": True}, "-": {"red": True}}


def title_of(plan: Plan) -> str:
    return f"What changes since {plan.ref} (merge base {plan.commit[:8]})"


def show(plan: Plan, reporter: pytest.TerminalReporter, *, is_verbose: bool) -> None:
    reporter.write_sep("=", for_terminal(title_of(plan)))
    for section in plan.sections:
        if not is_verbose:
            section = shortened(section)
        reporter.line(for_terminal(section.title), bold=True)
        for item in section.items:
            reporter.line(for_terminal(f"  {item.sentence}"))
            for note in item.notes:
                reporter.line(for_terminal(f"      {note}"))
            for line in item.diff:
                reporter.line(for_terminal(f"      {line}"), **_COLOURS.get(line[:1], {}))
        reporter.line("")
    reporter.line(for_terminal(plan.last_line), bold=True)


def shortened(section: PlanSection) -> PlanSection:
    """The section with its long lists cut, each with a count of what it lost. No consequence is left out."""
    items = [_shortened_item(item) for item in section.items]
    if len(items) > _MOST_ITEMS and not section.is_essential:
        items[_MOST_ITEMS:] = [PlanItem(_and_more(len(items) - _MOST_ITEMS, "more change"))]
    return PlanSection(section.title, tuple(items), section.graph, section.is_essential)


def _shortened_item(item: PlanItem) -> PlanItem:
    notes = _first(item.notes, _MOST_NOTES, "")
    diff = _first(item.diff, _MOST_DIFF_LINES, "  ")
    return PlanItem(_cut(item.sentence, 4 * _LONGEST_LINE), notes, diff)


def _first(lines: Sequence[str], most: int, indent: str) -> tuple[str, ...]:
    kept = [_cut(line, _LONGEST_LINE) for line in lines]
    if len(kept) > most + 1:
        kept[most:] = [indent + _and_more(len(kept) - most, "more line")]
    return tuple(kept)


def _cut(line: str, longest: int) -> str:
    if len(line) > longest:
        return f"{line[:longest]}… (-v shows all)"
    return line


def _and_more(number: int, noun: str) -> str:
    return f"and {count(number, noun)} (-v shows all)"


def rendering_lines(outcome: RenderOutcome, settings: Settings) -> Iterator[str]:
    folder = relative(str(settings.render_folder), settings)
    if outcome.error:
        yield f"The rendered files cannot be written to {folder}: {outcome.error}"
        return
    yield f"Rendered: {count(outcome.written, 'file')} in {folder}"
    if outcome.in_the_way:
        yield f"Left alone, since they are not as a run wrote them: {', '.join(outcome.in_the_way)}"
    if outcome.not_rendered and not settings.verbose:
        yield f"Not rendered in full: {count(len(outcome.not_rendered), 'field')} (-v names each)"
    elif outcome.not_rendered:
        yield "Not rendered in full:"
        yield from (f"    {line}" for line in outcome.not_rendered)
