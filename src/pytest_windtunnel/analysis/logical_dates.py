"""The logical date that a sensor looks for, and whether another Dag's schedule ever has it. Times are in seconds."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from pytest_windtunnel.analysis.interpreter import Interpreter
from pytest_windtunnel.analysis.operations import compute_call
from pytest_windtunnel.analysis.program import Program
from pytest_windtunnel.analysis.values import UNKNOWN, Arguments, KnownDict, Method, Value, only

# One series of logical dates, as `timetables.logical_dates` describes it. A schedule has one or more.
Series = Mapping[str, Any]
# A function from a time to the first date of a series that is not before it.
_NextDate = Callable[[float], float]

# A search starts in each month of one year, so that a match which holds only in summer time is found too.
_STARTS = [datetime(2028, month, 1, tzinfo=timezone.utc).timestamp() for month in range(1, 13)]
_LEAPS_FROM_EACH_START = 40
# More than the minutes of a day.
_MOST_DATES_IN_GAP = 1500


def fixed_shift(program: Program, function: object) -> timedelta | None:
    """The time by which a sensor's `execution_date_fn` moves its date forward, if that is all it does."""
    date = (_MovedDate(timedelta()),)
    arguments = Arguments([date], KnownDict({}, is_open=True))
    result = only(_DateWalker(program).call(function, arguments))
    if type(result) is _MovedDate:
        return result.by
    return None


@dataclass(frozen=True)
class _MovedDate:
    """The date that the function was given, plus a fixed time."""

    by: timedelta


class _DateWalker(Interpreter):
    """Walks a function of a date, and follows the date through sums with fixed times."""

    trusts_conditions = False

    def attribute(self, owner: object, name: str) -> Value:
        if type(owner) is not _MovedDate:
            return super().attribute(owner, name)
        # Pendulum's methods.
        if name in ("add", "subtract"):
            return (Method(owner, name),)
        return UNKNOWN

    def call(self, callee: object, arguments: Arguments) -> Value:
        if callee is timedelta:
            return compute_call(timedelta, arguments)
        if type(callee) is not Method or type(callee.owner) is not _MovedDate:
            return super().call(callee, arguments)
        # By position, pendulum takes years first and `timedelta` days.
        if arguments.positional:
            return UNKNOWN
        duration = compute_call(timedelta, arguments)
        if callee.name == "add":
            return self.combine(ast.Add(), (callee.owner,), duration)
        return self.combine(ast.Sub(), (callee.owner,), duration)

    def combine(self, kind: ast.operator, left: Value, right: Value) -> Value:
        date = only(left)
        duration = only(right)
        if type(date) is _MovedDate and type(duration) is timedelta:
            if isinstance(kind, ast.Add):
                return (_MovedDate(date.by + duration),)
            if isinstance(kind, ast.Sub):
                return (_MovedDate(date.by - duration),)
        return super().combine(kind, left, right)


def ever_meet(ours: Sequence[Series], theirs: Sequence[Series], delta: float) -> bool:
    """Whether one of our dates, less `delta`, is one of theirs. It is true where that cannot be told."""
    try:
        for our_series in ours:
            for their_series in theirs:
                if _meet(_next_date_of(our_series), _next_date_of(their_series), delta):
                    return True
    except (ValueError, LookupError):
        # A cron that never fires is reported by the check of schedules.
        return True
    return False


def _meet(our_next: _NextDate, their_next: _NextDate, delta: float) -> bool:
    for time in _STARTS:
        # Each side leaps to the other's next date, so the sparser one sets the pace.
        for _ in range(_LEAPS_FROM_EACH_START):
            wanted = our_next(time) - delta
            offered = their_next(wanted)
            if offered == wanted:
                return True
            time = offered + delta
    return False


def usual_gap(ours: Sequence[Series], theirs: Sequence[Series]) -> float:
    """The time from the latest of their dates to one of ours, as an example of a delta that would meet."""
    our_next = _next_date_of(ours[0])
    their_next = _next_date_of(theirs[0])
    their_date = their_next(_STARTS[0])
    our_date = our_next(their_date)
    for _ in range(_MOST_DATES_IN_GAP):
        following = their_next(their_date + 1)
        if following > our_date:
            break
        their_date = following
    return our_date - their_date


def _next_date_of(series: Series) -> _NextDate:
    if "every" in series:
        return _next_step(series["from"], series["every"])
    return _next_tick(series["cron"], _zone_named(series["zone"]), series["back"])


def _next_step(first: float, step: float) -> _NextDate:
    def next_date(time: float) -> float:
        steps = math.ceil((time - first) / step)
        return first + steps * step

    return next_date


def _next_tick(expression: str, zone: tzinfo, back: float) -> _NextDate:
    """For a cron schedule whose logical dates lie `back` before its ticks."""
    # Airflow's timetables use it too. It is imported late, since few folders have a sensor.
    from croniter import croniter

    cron = croniter(expression)

    def next_date(time: float) -> float:
        # A second earlier, since croniter gives the first tick after its start.
        start = datetime.fromtimestamp(math.ceil(time + back) - 1, zone)
        tick = cron.get_next(datetime, start_time=start.replace(tzinfo=None))
        return tick.replace(tzinfo=zone).timestamp() - back

    return next_date


def _zone_named(name: str) -> tzinfo:
    if name.upper() == "UTC":
        return timezone.utc
    match = re.fullmatch(r"([+-])(\d\d):(\d\d)", name)
    if not match:
        return ZoneInfo(name)
    sign, hours, minutes = match.groups()
    offset = timedelta(hours=int(hours), minutes=int(minutes))
    if sign == "-":
        offset = -offset
    return timezone(offset)
