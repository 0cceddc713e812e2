"""No Dag or task argument comes from the clock or from chance."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from pytest_windtunnel.analysis.at_import import ImportCall, WrittenArgument, own_calls
from pytest_windtunnel.analysis.callees import Computed, FunctionKind, Member, dotted_name, is_dag, kind_of
from pytest_windtunnel.analysis.syntax import last_name, lines_of
from pytest_windtunnel.analysis.values import Function, KnownDict, KnownList, Made, Value
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding, Location

_CLOCKS = {
    "datetime.datetime.now",
    "datetime.datetime.today",
    "datetime.datetime.utcnow",
    "datetime.date.today",
    "time.time",
    "time.time_ns",
    "time.monotonic",
    "time.perf_counter",
    "pendulum.now",
    "pendulum.today",
    "pendulum.yesterday",
    "pendulum.tomorrow",
    "pendulum.DateTime.now",
    "pendulum.DateTime.today",
    "pendulum.DateTime.utcnow",
    "pendulum.Date.today",
    "airflow.utils.timezone.utcnow",
    "airflow.sdk.timezone.utcnow",
    "airflow.utils.dates.days_ago",
}
# With more arguments than this, each converts a given time and reads no clock.
_CLOCKS_BY_DEFAULT = {"time.localtime": 0, "time.gmtime": 0, "time.ctime": 0, "time.strftime": 1}
_CHANCE = {"uuid.uuid1", "uuid.uuid4", "uuid.uuid7", "os.urandom", "os.getpid"}
_CHANCE_PREFIXES = ("secrets.token_", "random.SystemRandom().")
# A task imports the file again to get these, so the scheduler never sees them change.
_NEVER_SERIALIZED = ("user_defined_macros", "user_defined_filters")
# Their result is sure to vary when an argument does. Of any other function nothing is known.
_CONVERTING_BUILTINS = (int, float, repr, format, round, abs, dict)
_CONVERTING_PREFIXES = ("datetime.", "pendulum.", "json.dumps", "os.path.join", "textwrap.", "dateutil.")
_DEEPEST_TRACE = 20


def check_file(file: ParsedFile) -> Iterator[Finding]:
    calls = own_calls(file)
    is_seeded = any(call.name == "random.seed" and call.arguments for call in calls)
    dags = _dags_by_line(file)
    tasks = _tasks_by_line(file)
    for call in calls:
        if _makes_dag(call):
            who = _made_by(call, dags) or "a Dag"
        elif _makes_task(call, tasks):
            who = _made_by(call, tasks) or "a task"
        else:
            continue
        for argument in call.arguments:
            source = _varying_source(call, argument, is_seeded=is_seeded)
            if source:
                yield _finding(who, argument, source)


def _finding(who: str, argument: WrittenArgument, source: Made) -> Finding:
    read_at = source.places[0]
    via = None
    if read_at.line != argument.node.lineno:
        via = Location(read_at.path, read_at.line)
    name = dotted_name(source)
    return Finding(
        Location(read_at.path, argument.node.lineno, via),
        f"{argument.label} of {who} comes from {name}, which differs from parse to parse",
        "Use a fixed value, or compute it when the task runs, for example with a template.",
        cause=f"{read_at.path}:{read_at.line} {name}",
        # Without the ids, which may be what varies.
        subject=(argument.label, name),
    )


# Which calls make a Dag or a task.


def _dags_by_line(file: ParsedFile) -> dict[Location, str]:
    """The first Dag that each line made, in words."""
    made: dict[Location, str] = {}
    for dag in file.made:
        # One whose constructor raised may have no id.
        made.setdefault(file.origin(dag), wording.subject(getattr(dag, "dag_id", "")))
    return made


def _tasks_by_line(file: ParsedFile) -> dict[Location, str]:
    """The first task that each line made, in words."""
    made: dict[Location, str] = {}
    for dag in file.made:
        for task in getattr(dag, "task_dict", {}).values():
            made.setdefault(file.origin(task), wording.subject(dag.dag_id, task.task_id))
    return made


def _made_by(call: ImportCall, by_line: dict[Location, str]) -> str | None:
    for line in lines_of(call.node):
        made = by_line.get(Location(call.place.path, line))
        if made:
            return made
    return None


def _makes_dag(call: ImportCall) -> bool:
    return call.name.startswith("airflow.") and call.name.endswith((".DAG", ".dag"))


def _makes_task(call: ImportCall, tasks_by_line: dict[Location, str]) -> bool:
    if last_name(call.node.func).endswith(("Operator", "task", "Sensor")):
        return True
    if kind_of(call.callee) is FunctionKind.TASK:
        return True
    # The user's own function is followed to the calls within it.
    if type(call.callee) is Function or call.callee is str or _converts(call.callee):
        return False
    line_made_task = Location(call.place.path, call.place.line) in tasks_by_line
    has_task_id = any(argument.label == "task_id" for argument in call.arguments)
    if not line_made_task and not has_task_id:
        return False
    return call.is_in_dag or any(is_dag(argument.value[0]) for argument in call.arguments)


# Where an argument comes from.


def _varying_source(call: ImportCall, argument: WrittenArgument, *, is_seeded: bool) -> Made | None:
    """The first reading of the clock or of chance that the argument is made from."""
    if argument.label in _NEVER_SERIALIZED:
        return None
    for source in _varying_sources(argument.value, is_seeded=is_seeded):
        # What a helper returns is left to test_dag_version_is_stable, which sees whether it really varies.
        if not _is_from_helper(source, call):
            return source
    return None


def _varying_sources(value: Value, *, is_seeded: bool, depth: int = 0) -> Iterator[Made]:
    for thing in value:
        if type(thing) is Made and _varies(thing, is_seeded=is_seeded):
            yield thing
        elif depth < _DEEPEST_TRACE:
            yield from _varying_sources(_ingredients(thing), is_seeded=is_seeded, depth=depth + 1)


def _ingredients(thing: object) -> Value:
    """The things that it is made from, as far as it is sure to vary with them."""
    if type(thing) is Made:
        if _converts(thing.maker):
            return (thing.maker, *thing.arguments.everything())
        return (thing.maker,)
    if type(thing) is Member:
        return (thing.owner,)
    if type(thing) is Computed:
        return thing.operands
    if type(thing) is KnownList:
        return tuple(chain.from_iterable(thing.items))
    if type(thing) is KnownDict:
        return tuple(chain.from_iterable(thing.items.values()))
    return ()


def _is_from_helper(source: Made, call: ImportCall) -> bool:
    """Whether it was read in another file, or in a function that had returned by the time of the call."""
    if source.places[0].path != call.place.path:
        return True
    callers_of_source = source.places[1:]
    if not callers_of_source:
        return False
    callers_of_call = call.places[1:]
    return callers_of_call[-len(callers_of_source) :] != callers_of_source


def _varies(made: Made, *, is_seeded: bool) -> bool:
    name = dotted_name(made.maker)
    module, _, function = name.rpartition(".")
    if module == "random":
        return not is_seeded and function not in ("seed", "Random", "SystemRandom")
    if name in _CLOCKS_BY_DEFAULT:
        return len(made.arguments.positional) <= _CLOCKS_BY_DEFAULT[name]
    return name in _CLOCKS or name in _CHANCE or name.startswith(_CHANCE_PREFIXES)


def _converts(callee: object) -> bool:
    name = dotted_name(callee)
    if name.startswith("airflow.") and name.endswith(".Param"):
        return True
    return name.startswith(_CONVERTING_PREFIXES) or any(callee is known for known in _CONVERTING_BUILTINS)
