"""Whether two schedules ever give the same logical date. Times are seconds since the epoch."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

Series = Sequence[Mapping[str, Any]]
# Each month of one year, so that a match which holds only in summer time is found too.
_STARTS = [datetime(2028, month, 1, tzinfo=timezone.utc).timestamp() for month in range(1, 13)]
_STEPS = 40


def ever_meet(ours: Series, theirs: Series, delta: float) -> bool:
    """Whether one of our dates, less `delta`, is one of theirs. True where that cannot be told."""
    try:
        return any(_meet(_clock(one), _clock(other), delta) for one in ours for other in theirs)
    except (ValueError, LookupError):
        # A cron that never fires is the schedule check's finding.
        return True


def usual_gap(ours: Series, theirs: Series) -> float:
    """The time from one of their dates to the next of ours."""
    our_next, their_next = _clock(ours[0]), _clock(theirs[0])
    date = our_next(earlier := their_next(_STARTS[0]))
    for _ in range(1500):
        if (following := their_next(earlier + 1)) > date:
            break
        earlier = following
    return date - earlier


def _meet(ours: Callable[[float], float], theirs: Callable[[float], float], delta: float) -> bool:
    for time in _STARTS:
        # Each side leaps to the other's next date, so the sparser one sets the pace.
        for _ in range(_STEPS):
            wanted = ours(time) - delta
            if (offered := theirs(wanted)) == wanted:
                return True
            time = offered + delta
    return False


def _clock(series: Mapping[str, Any]) -> Callable[[float], float]:
    """A function from a time to the first logical date that is not before it."""
    if "every" in series:
        return lambda time: (
            series["from"] + math.ceil((time - series["from"]) / series["every"]) * series["every"]
        )
    # Airflow's timetables use it too. It is imported late, since few folders have a sensor.
    from croniter import croniter

    zone, cron = _zone(series["zone"]), croniter(series["cron"])

    def following(time: float) -> float:
        local = datetime.fromtimestamp(math.ceil(time + series["back"]) - 1, zone).replace(tzinfo=None)
        return cron.get_next(datetime, start_time=local).replace(tzinfo=zone).timestamp() - series["back"]

    return following


def _zone(name: str) -> tzinfo:
    if offset := re.fullmatch(r"([+-])(\d\d):(\d\d)", name):
        return timezone(int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3])))
    return timezone.utc if name.upper() == "UTC" else ZoneInfo(name)
