"""No Dag or task argument comes from the clock or from chance."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_windtunnel.analysis.at_import import (
    Call,
    Computed,
    Member,
    dotted_name,
    is_dag,
    kind_of,
    own_calls,
)
from pytest_windtunnel.analysis.values import Function, Made, Many, Table
from pytest_windtunnel.checks.shared.wording import subject
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding, Location

_CLOCKS = {
    *(f"datetime.datetime.{name}" for name in ("now", "today", "utcnow")),
    "datetime.date.today",
    *(f"time.{name}" for name in ("time", "time_ns", "monotonic", "perf_counter")),
    *(f"pendulum.{name}" for name in ("now", "today", "yesterday", "tomorrow")),
    *(f"pendulum.DateTime.{name}" for name in ("now", "today", "utcnow")),
    "pendulum.Date.today",
    "airflow.utils.timezone.utcnow",
    "airflow.sdk.timezone.utcnow",
    "airflow.utils.dates.days_ago",
}
# With more arguments than this, they convert a given time and read no clock.
_CLOCKS_BY_DEFAULT = {"time.localtime": 0, "time.gmtime": 0, "time.ctime": 0, "time.strftime": 1}
_CHANCE = {"uuid.uuid1", "uuid.uuid4", "uuid.uuid7", "os.urandom", "os.getpid"}
# A task imports the file again to get these, so the scheduler never sees them change.
_NEVER_SERIALIZED = ("user_defined_macros", "user_defined_filters")
# Their result is sure to vary when an argument does. Of any other function nothing is known.
_CONVERTING_BUILTINS = (int, float, repr, format, round, abs, dict)
_CONVERTING_MODULES = ("datetime.", "pendulum.", "json.dumps", "os.path.join", "textwrap.", "dateutil.")
_DEEPEST = 20


def check_file(file: ParsedFile) -> Iterator[Finding]:
    calls = own_calls(file)
    is_seeded = any(call.name == "random.seed" and call.arguments for call in calls)
    origins = (file.origin(task) for dag in file.made for task in getattr(dag, "task_dict", {}).values())
    task_places = {(origin.path, origin.line) for origin in origins if not origin.via}
    for call in calls:
        if not (owner := "Dag" if _makes_dag(call) else _makes_task(call, task_places) and "task"):
            continue
        for argument, node, value in call.arguments:
            sources = (made for choice in value for made in _sources(choice, is_seeded))
            # What a helper returns is left to test_dag_version_is_stable, which sees whether it really varies.
            source = next((made for made in sources if _is_in_reach(made, call)), None)
            if source and argument not in _NEVER_SERIALIZED:
                path, line = source.places[0]
                name, who = dotted_name(source), _made_by(call, file.shared(_makers)[owner]) or f"a {owner}"
                yield Finding(
                    Location(path, node.lineno, Location(path, line) if line != node.lineno else None),
                    f"{argument} of {who} comes from {name}, which differs from parse to parse",
                    "Use a fixed value, or compute it when the task runs, for example with a template.",
                    cause=f"{path}:{line} {name}",
                    # Without the ids, which may be what varies.
                    subject=(argument, name),
                )


def _makers(file: ParsedFile) -> dict[str, dict[Location, str]]:
    """For "Dag" and for "task": the first that each line made, in words."""
    makers: dict[str, dict[Location, str]] = {"Dag": {}, "task": {}}
    for dag in file.made:
        makers["Dag"].setdefault(file.origin(dag), subject(dag.dag_id))
        for task in getattr(dag, "task_dict", {}).values():
            makers["task"].setdefault(file.origin(task), subject(dag.dag_id, task.task_id))
    return makers


def _made_by(call: Call, makers: dict[Location, str]) -> str | None:
    path, first = call.places[0]
    lines = range(first, (call.node.end_lineno or first) + 1)
    return next(filter(None, (makers.get(Location(path, line)) for line in lines)), None)


def _makes_dag(call: Call) -> bool:
    return call.name.startswith("airflow.") and call.name.endswith((".DAG", ".dag"))


def _makes_task(call: Call, task_places: set[tuple[str, int | None]]) -> bool:
    last = getattr(call.node.func, "attr", None) or getattr(call.node.func, "id", "")
    if last.endswith(("Operator", "task", "Sensor")) or kind_of(call.callee) == "task":
        return True
    if type(call.callee) is Function or _converts(call.callee) or call.callee is str:
        return False
    is_likely = call.places[0] in task_places or any(label == "task_id" for label, _, _ in call.arguments)
    return is_likely and (call.is_in_dag or any(is_dag(value[0]) for _, _, value in call.arguments))


def _sources(thing: Any, is_seeded: bool, depth: int = 0) -> Iterator[Made]:
    """The readings of the clock and of chance that the thing is made from."""
    parts: tuple[Any, ...] = ()
    if type(thing) is Made and _varies(thing, is_seeded):
        yield thing
    elif type(thing) is Made:
        parts = (thing.maker, *(thing.arguments.everything() if _converts(thing.maker) else ()))
    elif type(thing) is Member:
        parts = (thing.owner,)
    elif type(thing) is Computed:
        parts = thing.operands
    elif type(thing) in (Many, Table):
        parts = tuple(
            choice
            for value in (thing.items if type(thing) is Many else thing.items.values())
            for choice in value
        )
    for part in parts if depth < _DEEPEST else ():
        yield from _sources(part, is_seeded, depth + 1)


def _is_in_reach(source: Made, call: Call) -> bool:
    """Whether it was read in the function that makes the call, or in one that this is called from."""
    ours, theirs = source.places[:0:-1], call.places[:0:-1]
    return source.places[0][0] == call.places[0][0] and theirs[: len(ours)] == ours


def _varies(made: Made, is_seeded: bool) -> bool:
    name = dotted_name(made.maker)
    if name.startswith("random.") and name.count(".") == 1:
        return not is_seeded and name not in ("random.seed", "random.Random", "random.SystemRandom")
    if name in _CLOCKS_BY_DEFAULT:
        return len(made.arguments.positional) <= _CLOCKS_BY_DEFAULT[name]
    return name in _CLOCKS or name in _CHANCE or name.startswith(("secrets.token_", "random.SystemRandom()."))


def _converts(callee: Any) -> bool:
    name = dotted_name(callee)
    is_param = name.startswith("airflow.") and name.endswith(".Param")
    return (
        is_param
        or name.startswith(_CONVERTING_MODULES)
        or any(callee is known for known in _CONVERTING_BUILTINS)
    )
