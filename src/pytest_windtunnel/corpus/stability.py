"""Parse again the files that could vary, under other clocks and seeds, and note the values that do."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

from pytest_windtunnel.corpus import hashseeds
from pytest_windtunnel.corpus.jobs import Job
from pytest_windtunnel.corpus.observers import SEPARATOR
from pytest_windtunnel.corpus.parser import Parser
from pytest_windtunnel.corpus.records import FileRecord, Location, Observation

TOPIC = "stability"
_DAY = 86_400
# Now; the next day; and another year, quarter and weekday.
_SHIFTS = (0, _DAY + 3661, 492 * _DAY + 13 * 3661)
_AROUND = 30

_Snapshot = dict[str, Observation]


def with_second_parses(records: Sequence[FileRecord], parser: Parser, root: str) -> list[FileRecord]:
    """Trials are compared with each other and never with the first parse, which began in another state."""
    kinds = {record.path: _suspicions(record) for record in records}
    found: dict[str, list[Observation]] = {path: [] for path in kinds if kinds[path]}

    def run(paths: list[str], trials: Iterator[tuple[Parser, int, int]]) -> None:
        firsts: dict[str, _Snapshot] = {}
        while (paths := [path for path in paths if not found[path]]) and (trial := next(trials, None)):
            for record in _parse(paths, root, *trial):
                if not record.failures:
                    snapshot = {str(each.dag_id): each for each in record.observations if each.topic == TOPIC}
                    first = firsts.setdefault(record.path, snapshot)
                    found[record.path] += _differences(record, first, snapshot)

    forks = ((parser, shift, seed) for seed, shift in enumerate(_SHIFTS))
    run([path for path in found if kinds[path] & {"clock", "chance"}], forks)
    # Forks share their hash seed and their addresses.
    with closing(_interpreters(parser, hashseeds.USUAL)) as interpreters:
        run([path for path in found if kinds[path] & {"order", "address"}], interpreters)
    small = {
        record.path: {each.quotes for each in record.observations if each.topic == "small sets"}
        for record in records
        if record.path in found and not found[record.path]
    }
    further = hashseeds.further_seeds(set().union(*small.values()))
    for seed in sorted(set(further.values())):
        with closing(_interpreters(parser, (hashseeds.USUAL[0], seed))) as interpreters:
            run([path for path, sets in small.items() if seed in map(further.get, sets)], interpreters)
    for path, differences in found.items():
        # Also the mark of a record that needs no more trials.
        differences.append(Observation(TOPIC, "tried", Location(path)))
    return [
        replace(record, observations=(*record.observations, *found[record.path]))
        if record.path in found
        else record
        for record in records
    ]


def _suspicions(record: FileRecord) -> set[str]:
    # A file that connects to something is not made to do so again, and under a false clock.
    if record.failures or not record.dags or any(o.topic in (TOPIC, "network") for o in record.observations):
        return set()
    return {each.kind for each in record.observations if each.topic == "variance"}


def _interpreters(parser: Parser, seeds: Sequence[int]) -> Generator[tuple[Parser, int, int]]:
    # All start at once, since most of their time goes into importing Airflow.
    parsers = [parser.in_new_interpreter({"PYTHONHASHSEED": str(seed)}) for seed in seeds]
    try:
        for each in parsers:
            each.template.start()
        yield from ((each, 0, 0) for each in parsers)
    finally:
        for each in parsers:
            each.close()


def _parse(paths: list[str], root: str, parser: Parser, shift: int, seed: int) -> Iterator[FileRecord]:
    arguments = {TOPIC: {"shift": shift, "seed": seed}}
    wants = frozenset({"variance", TOPIC})
    return parser.parse(paths, lambda path: Job(path, root, wants, arguments=arguments))


def _differences(record: FileRecord, first: _Snapshot, second: _Snapshot) -> Iterator[Observation]:
    if first.keys() != second.keys():
        ids = [
            ", ".join(sorted(one.keys() - other.keys())) for one, other in ((first, second), (second, first))
        ]
        place = next(dag.location for dag in chain(second.values(), first.values()))
        yield Observation(TOPIC, "dag_ids", place, quotes=_excerpts(*ids))
    for dag in record.dags:
        one, other = first.get(dag.dag_id), second.get(dag.dag_id)
        if one and other and (one.data["hash"] != other.data["hash"] or not one.data["hash"]):
            places = {task.task_id: task.location for task in dag.tasks}
            for task_id, field, values in _changed_fields(_values(one), _values(other)):
                place = places.get(task_id, dag.location)
                task = task_id if task_id in places else None
                yield Observation(
                    TOPIC, "field", place, dag.dag_id, task, quotes=(field, *_excerpts(*values))
                )


def _values(snapshot: Observation) -> dict[tuple[str, ...], str]:
    paths, values = snapshot.quotes[::2], snapshot.quotes[1::2]
    return {tuple(path.split(SEPARATOR)): value for path, value in zip(paths, values, strict=True)}


def _changed_fields(
    first: dict[tuple[str, ...], str], second: dict[tuple[str, ...], str]
) -> Iterator[tuple[str, str, tuple[str, str]]]:
    """Each field once: what tasks inherit from their Dag, or share with each other, has one cause."""
    ours, theirs = ({path[0] for path in values} for values in (first, second))
    if ours != theirs:
        yield "", "the set of task ids", (", ".join(sorted(ours - theirs)), ", ".join(sorted(theirs - ours)))
        return
    seen = set()
    for path in sorted(first.keys() | second.keys()):
        values = first.get(path, "(not set)"), second.get(path, "(not set)")
        name = path[2:3] if path[1] in ("params", "default_args") else path[1:2]
        if values[0] != values[1] and name not in seen:
            seen.add(name)
            yield path[0], ".".join(path[1:3] if name != path[1:2] else name), values


def _excerpts(first: str, second: str) -> tuple[str, str]:
    """Only the part around the first difference, since the rest may be long or private."""
    at = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 0)
    start, end = max(0, at - _AROUND), at + 2 * _AROUND
    one, other = (
        "..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in (first, second)
    )
    return one, other
