"""What a Dag asks of other Dags is there to be had. Each child notes what its Dags ask and offer."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone, tzinfo
from fnmatch import fnmatchcase
from typing import Any
from zoneinfo import ZoneInfo

from pytest_windtunnel.analysis.interpreter import Interpreter
from pytest_windtunnel.analysis.operations import compute_call
from pytest_windtunnel.analysis.task_code import Call, TaskCode, live_program
from pytest_windtunnel.analysis.task_templates import pulls_of
from pytest_windtunnel.analysis.values import UNKNOWN, Arguments, Method, Table, Value, only, texts
from pytest_windtunnel.checks.catalog import CROSS_DAG
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.compat import library, operators, timetables
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.lookups import placeholders
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.masking import written_in
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import DagCorpus, Finding, Location
from pytest_windtunnel.settings import Settings

# The logical dates of a schedule, as `timetables.logical_dates` gives them.
Series = Sequence[Mapping[str, Any]]
_PULLS = "pulls from"
_VERBS = {
    "ExternalTaskSensor": "waits for",
    "ExternalTaskMarker": "marks",
    "TriggerDagRunOperator": "triggers",
}
_LOOKING = ("execute", "poke", "_get_dttm_filter", "pre_execute")
# Each month of one year, so that a match which holds only in summer time is found too.
_STARTS = [datetime(2028, month, 1, tzinfo=timezone.utc).timestamp() for month in range(1, 13)]
_STEPS = 40


@dataclass(frozen=True)
class Offer:
    dag_id: str
    groups: tuple[str, ...]
    dates: list[dict[str, Any]] | None
    is_undated: bool
    # The JSON schema of each param, and the params that have no valid default.
    schemas: dict[str, Any]
    required: tuple[str, ...]


@dataclass(frozen=True)
class Reference:
    """A task that names another Dag."""

    location: Location
    dag_id: str
    task_id: str | None
    verb: str
    target: str
    tasks: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    # How far back a sensor looks, in seconds, where that is a fixed time.
    deltas: tuple[float, ...] = ()
    # What a trigger passes: the values that are known before a run, and every key if all are known.
    conf: dict[str, Any] | None = None
    conf_keys: tuple[str, ...] | None = None

    @property
    def start(self) -> str:
        return f"{wording.subject(self.dag_id, self.task_id)} {self.verb}"

    def names(self, *more: str) -> tuple[str, ...]:
        return tuple(filter(None, (self.dag_id, self.task_id, self.target, *more)))


@dataclass(frozen=True)
class AssetUse:
    """An asset has a name, a URI or both, or else is an alias."""

    location: Location
    dag_id: str
    name: str = ""
    uri: str = ""
    alias: str = ""
    is_watched: bool = False


@dataclass(frozen=True)
class FileLinks:
    offers: tuple[Offer, ...]
    references: tuple[Reference, ...]
    awaited: tuple[AssetUse, ...]
    updated: tuple[AssetUse, ...]
    read: tuple[AssetUse, ...]


def describe_file(file: ParsedFile) -> FileLinks:
    offers, references = list[Offer](), list[Reference]()
    awaited, updated, read = list[AssetUse](), list[AssetUse](), list[AssetUse]()
    for dag in file.dags:
        offers.append(_offer(dag))
        awaited += _uses(file, dag, None, timetables.asset_conditions(dag))
        for task in (None, *dag.tasks):
            with file.guarded():
                if task:
                    references += _references(file, dag, task)
                    read += _uses(file, dag, task, task.inlets)
                    updated += _updates(file, dag, task)
                references += _pulls(file, dag, task)
    return FileLinks(tuple(offers), tuple(references), tuple(awaited), tuple(updated), tuple(read))


def _offer(dag: Any) -> Offer:
    params = {name: dag.params.get_param(name) for name in dag.params}
    schemas = {name: param.schema for name, param in params.items() if param.schema}
    # Without a default it is None, unless the schema refuses that.
    required = tuple(
        name for name, param in params.items() if not param.has_value and _refusal(None, param.schema)
    )
    is_undated = timetables.undated_runs(dag) == "all"
    return Offer(
        dag.dag_id,
        tuple(sorted(dag.task_group_dict)),
        timetables.logical_dates(dag),
        is_undated,
        schemas,
        required,
    )


def _uses(file: ParsedFile, dag: Any, task: Any, things: Any) -> Iterator[AssetUse]:
    for asset in timetables.assets(things):
        use = AssetUse(file.origin(task or dag), dag.dag_id)
        name, uri = (str(getattr(asset, key, None) or "") for key in ("name", "uri"))
        is_watched = bool(getattr(asset, "watchers", None))
        yield (
            replace(use, alias=name)
            if timetables.is_alias(asset)
            else replace(use, name=name, uri=uri, is_watched=is_watched)
        )


def _updates(file: ParsedFile, dag: Any, task: Any) -> list[AssetUse]:
    outlets = list(_uses(file, dag, task, task.outlets))
    if any(outlet.alias for outlet in outlets):
        # Through an alias a task may update any asset. Those that its code names are known.
        for call in file.shared(TaskCode).of(task).all(Call):
            if library.name_of(call.callee) in ("Asset", "Dataset"):
                named = [
                    text
                    for key in ("name", "uri")
                    for text in texts(call.arguments.get(0, key, UNKNOWN)) or ()
                ]
                outlets += [
                    AssetUse(file.origin(task), dag.dag_id, *pair)
                    for text in named
                    for pair in ((text, ""), ("", text))
                ]
    return outlets


def _pulls(file: ParsedFile, dag: Any, task: Any) -> Iterator[Reference]:
    for pull, _ in pulls_of(file, dag, task):
        if pull.source and pull.dag_id and pull.dag_id != dag.dag_id and not file.is_placeholder(pull.source):
            place = file.place(task or dag, pull.site.places)
            yield Reference(place, dag.dag_id, task and task.task_id, _PULLS, pull.dag_id, (pull.source,))


def _references(file: ParsedFile, dag: Any, task: Any) -> Iterator[Reference]:
    def literals(*arguments: str) -> tuple[str, ...]:
        given = [value for argument in arguments for value in values.get(argument, ())]
        flat = [name for value in given for name in (value if type(value) in (list, tuple, set) else [value])]
        names = {name for name in flat if isinstance(name, str) and "{" not in name}
        return tuple(sorted(name for name in names if not file.is_placeholder(name)))

    cls = operators.class_of(task)
    for kind in sorted(_VERBS.keys() & operators.lineage(cls)):
        sets = operators.expansions(task)
        # A subclass may look for other dates than its arguments say.
        has_dates = (
            kind == "ExternalTaskSensor" and sets is not None and not operators.overrides(cls, *_LOOKING)
        )
        shared = operators.given(task) if operators.is_mapped(task) else vars(task)
        for mapped in sets or [{}]:
            values = {name: [value] for name, value in shared.items() if value is not None} | mapped
            named = literals("external_task_id", "external_task_ids"), literals("external_task_group_id")
            deltas = _deltas(file, values) if has_dates else ()
            is_plain_trigger = (
                kind == "TriggerDagRunOperator"
                and sets is not None
                and not operators.overrides(cls, *_LOOKING)
            )
            conf = _conf(file, task, values.get("conf", [{}])) if is_plain_trigger else (None, None)
            for target in literals(
                "trigger_dag_id" if kind == "TriggerDagRunOperator" else "external_dag_id"
            ):
                yield Reference(
                    file.origin(task), dag.dag_id, task.task_id, _VERBS[kind], target, *named, deltas, *conf
                )


def _conf(
    file: ParsedFile, task: Any, given: list[Any]
) -> tuple[dict[str, Any] | None, tuple[str, ...] | None]:
    conf = given[0] if len(given) == 1 else None
    with suppress(ValueError):
        conf = json.loads(conf) if isinstance(conf, str) and "{{" not in conf and "{%" not in conf else conf
    if type(conf) is not dict or file.is_placeholder(list(conf)):
        return None, None
    known = {}
    for key, value in conf.items():
        # Whatever is no JSON, such as a task's output, is resolved in the run.
        with suppress(TypeError, ValueError):
            if not re.search(r"\{[{%]", json.dumps(value)) and not file.is_placeholder(value):
                known[str(key)] = value
    return known, tuple(map(str, conf))


def _deltas(file: ParsedFile, values: dict[str, list[Any]]) -> tuple[float, ...]:
    deltas = values.get("execution_delta", [timedelta()])
    if functions := values.get("execution_date_fn"):
        arguments = Arguments([(_MovedDate(timedelta()),)], Table({}, is_open=True))
        results = (
            only(_DateWalker(file.shared(live_program)).call(function, arguments)) for function in functions
        )
        deltas = [-result.by for result in results if type(result) is _MovedDate]
    return tuple(delta.total_seconds() for delta in deltas if isinstance(delta, timedelta))


@dataclass(frozen=True)
class _MovedDate:
    by: timedelta


class _DateWalker(Interpreter):
    """Tells whether a function of a date only moves it by a fixed time."""

    trusts_conditions = False

    def attribute(self, owner: Any, name: str) -> Value:
        if type(owner) is _MovedDate:
            return (Method(owner, name),) if name in ("add", "subtract") else UNKNOWN
        return super().attribute(owner, name)

    def call(self, callee: Any, arguments: Arguments) -> Value:
        if callee is timedelta:
            return compute_call(timedelta, arguments)
        if type(callee) is Method and type(callee.owner) is _MovedDate:
            duration = UNKNOWN if arguments.positional else compute_call(timedelta, arguments)
            return self.combine(ast.Add() if callee.name == "add" else ast.Sub(), (callee.owner,), duration)
        return super().call(callee, arguments)

    def combine(self, kind: ast.operator, left: Value, right: Value) -> Value:
        date, duration = only(left), only(right)
        if type(date) is _MovedDate and type(duration) is timedelta and isinstance(kind, ast.Add | ast.Sub):
            return (_MovedDate(date.by + (duration if isinstance(kind, ast.Add) else -duration)),)
        return super().combine(kind, left, right)


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    records = [record for record in corpus.folder.files if CROSS_DAG in record.facts]
    links = [codec.decode(FileLinks, record.facts[CROSS_DAG]) for record in records]
    lookups = {dag.location.path: record.lookups for record in records for dag in record.dags}
    references = [reference for file in links for reference in file.references]
    # These may have other tasks and dates in production.
    unsure = {
        dag.dag_id for record in records if placeholders.lacks_values(record.lookups) for dag in record.dags
    }
    for finding in (
        *_within_folder(
            corpus, references, {offer.dag_id: offer for file in links[::-1] for offer in file.offers}, unsure
        ),
        *_unknown_dags(corpus, references, settings),
        *_unproduced_assets(
            links, settings, is_whole=not any(record.may_hide_dags for record in corpus.folder.files)
        ),
        *_clashing_assets(links),
    ):
        yield placeholders.unless_guessed(finding, lookups.get(finding.location.path, ()))


def _within_folder(
    corpus: DagCorpus, references: list[Reference], offers: dict[str, Offer], unsure: set[str]
) -> Iterator[Finding]:
    # Such a Dag's runs may have any date.
    triggered = {reference.target for reference in references if reference.verb == "triggers"}
    task_ids = {name: {task.task_id for task in corpus.dags[name].tasks} for name in offers}
    for reference in references:
        if (target := reference.target) not in offers:
            continue
        for what, named, known in (
            ("task", reference.tasks, task_ids[target]),
            ("task group", reference.groups, set(offers[target].groups)),
        ):
            for name in set(named) - known:
                yield Finding(
                    reference.location,
                    f"{reference.start} {what} {name!r}, which Dag {target!r} does not have",
                    wording.suggestion(name, known) + "An id includes those of the groups around it.",
                    warning=target in unsure,
                    subject=reference.names(name),
                )
        yield from (
            replace(finding, warning=target in unsure) for finding in _refused_conf(reference, offers[target])
        )
        if reference.deltas and target not in triggered:
            for finding in _dates(corpus, reference, offers[reference.dag_id].dates, offers[target]):
                yield replace(finding, warning=bool({target, reference.dag_id} & unsure))


def _refused_conf(trigger: Reference, target: Offer) -> Iterator[Finding]:
    start = f"{trigger.start} Dag {target.dag_id!r}"
    for name, value in (trigger.conf or {}).items():
        if problem := _refusal(value, target.schemas.get(name)):
            message = f"{start} with a value that its param {name!r} refuses: {problem}"
            yield Finding(
                trigger.location,
                message,
                "No run is made. Correct the conf, or widen the param.",
                subject=trigger.names(name),
            )
    for name in (
        sorted(set(target.required) - set(trigger.conf_keys)) if trigger.conf_keys is not None else ()
    ):
        message = f"{start} without its param {name!r}, which has no default"
        fix = f"{wording.suggestion(name, trigger.conf_keys or ())}No run is made. Pass it in conf."
        yield Finding(trigger.location, message, fix, subject=trigger.names(name))


def _refusal(value: Any, schema: Any) -> str | None:
    """By the validator that Airflow's `Param` uses."""
    if not schema or holds_placeholder(schema):
        return None
    import jsonschema

    try:
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    except jsonschema.ValidationError as error:
        return error.message
    return None


def _dates(corpus: DagCorpus, sensor: Reference, ours: Series | None, target: Offer) -> Iterator[Finding]:
    start, theirs = f"{sensor.start} Dag {target.dag_id!r}", target.dates
    if ours and target.is_undated:
        message = f"{start}, whose runs have no logical date for it to match"
        yield Finding(
            sensor.location,
            message,
            "Schedule this Dag on an asset that the other one updates.",
            subject=sensor.names(),
        )
    elif ours and theirs and not all(ever_meet(ours, theirs, delta) for delta in sensor.deltas):
        schedules = " and ".join(repr(corpus.dags[name].schedule) for name in (sensor.dag_id, target.dag_id))
        yield Finding(
            sensor.location,
            f"{start} on a logical date that it never has",
            "Set execution_delta to the time between their dates, "
            f"such as timedelta(minutes={_usual_gap(ours, theirs) / 60:g}), or use execution_date_fn.",
            detail=f"The schedules are {schedules}.",
            subject=sensor.names(),
        )


def _unknown_dags(corpus: DagCorpus, references: list[Reference], settings: Settings) -> Iterator[Finding]:
    # Their Dags are not known, and each is reported for that.
    unparsed = [record for record in corpus.folder.files if record.may_hide_dags]
    written = written_in(path for record in unparsed for path in record.sources or [record.path])
    unknown = [
        (
            target,
            Finding(
                reference.location,
                f"{reference.start} Dag {target!r}, which is not in this folder",
                subject=reference.names(),
            ),
        )
        for reference in references
        if reference.verb != _PULLS and (target := reference.target) not in corpus.dags
        if not _is_listed([target], settings.external_dags)
        and not re.search(rf"\b{re.escape(target)}\b", written)
    ]
    # A Dag whose id holds a placeholder, or whose file does not import, may be the very one.
    is_sure = (
        "external_dags" in settings.given and not unparsed and not any(map(holds_placeholder, corpus.dags))
    )
    return _outside(unknown, corpus.dags, "airflow_external_dags", is_sure=is_sure)


def _clashing_assets(links: list[FileLinks]) -> Iterator[Finding]:
    """The scheduler activates one asset for each name and for each URI."""
    uses = [
        use for file in links for use in (*file.updated, *file.read, *file.awaited) if use.name and use.uri
    ]
    firsts: dict[tuple[str, str], AssetUse] = {}
    told = set()
    for use in uses:
        for part, text in (("name", use.name), ("URI", use.uri)):
            first, pair = firsts.setdefault((part, text), use), (use.name, use.uri)
            if (
                pair != (first.name, first.uri)
                and pair not in told
                and not holds_placeholder((pair, first.name, first.uri))
            ):
                told.add(pair)
                yield Finding(
                    use.location,
                    f"the asset {use.name!r} at {use.uri!r} of Dag {use.dag_id!r} "
                    f"shares its {part} with {first.name!r} at {first.uri!r}",
                    "Airflow activates only one, and the other's tasks fail or never start. "
                    "Define the asset once and import it, or use Asset.ref.",
                    detail=f"The other is at {first.location.path}:{first.location.line}.",
                    subject=(use.dag_id, *pair),
                )


def _unproduced_assets(links: list[FileLinks], settings: Settings, *, is_whole: bool) -> Iterator[Finding]:
    awaited = [asset for file in links for asset in file.awaited]
    made = [asset for file in links for asset in file.updated] + [
        asset for asset in awaited if asset.is_watched
    ]
    aliases = {asset.alias for asset in made if asset.alias}
    pairs = {(asset.name, asset.uri) for asset in made}
    unknown = []
    for asset in awaited:
        names = [name for name in (asset.name, asset.uri, asset.alias) if name]
        is_made = asset.alias in aliases or any(_is_same((asset.name, asset.uri), pair) for pair in pairs)
        if not (is_made or holds_placeholder(names) or _is_listed(names, settings.external_assets)):
            shown = " at ".join(map(repr, dict.fromkeys(name.rstrip("/") or name for name in names)))
            message = f"Dag {asset.dag_id!r} waits for the asset {shown}, which no task here updates"
            unknown.append(
                (names[-1], Finding(asset.location, message, subject=(asset.dag_id, names[-1].rstrip("/"))))
            )
    known = {name for pair in pairs for name in pair if name} | aliases
    # Through an alias, a task may update assets that its code does not name.
    is_sure = (
        "external_assets" in settings.given and is_whole and not aliases and not holds_placeholder(known)
    )
    return _outside(unknown, known, "airflow_external_assets", is_sure=is_sure)


def _is_same(one: tuple[str, str], other: tuple[str, str]) -> bool:
    """By name and URI, as far as both sides give them."""
    pairs = [(ours, theirs) for ours, theirs in zip(one, other, strict=True) if ours and theirs]
    return bool(pairs) and all(ours == theirs for ours, theirs in pairs)


def _is_listed(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _outside(
    unknown: list[tuple[str, Finding]], known: Iterable[str], option: str, *, is_sure: bool
) -> Iterator[Finding]:
    """Names that this folder lacks. They may live in another repository, and so share one warning until listed."""
    near = {name: wording.nearest(name, known, 0.8) for name in {name for name, _ in unknown}}
    fix = f"List those that live elsewhere in {option}. Once it is set, any other fails."
    firsts: dict[str, Finding] = {}
    # A near name is a likely typing error, and goes first.
    for name, finding in sorted(unknown, key=lambda entry: not near[entry[0]]):
        finding = replace(finding, detail=f"Did you mean {near[name]!r}?" if near[name] else "")
        if is_sure:
            yield replace(finding, fix=f"Correct it, or add it to {option}.", cause=name)
        firsts.setdefault(name, replace(finding, fix=fix, warning=True))
    if firsts and not is_sure:
        (_, first), *others = firsts.items()
        lines = [
            f"Also {name!r} at {at.location.path}:{at.location.line}. {at.detail}".strip()
            for name, at in others
        ]
        yield replace(
            first, detail="\n".join(filter(None, [first.detail, *lines])), parts=tuple(firsts.values())
        )


def ever_meet(ours: Series, theirs: Series, delta: float) -> bool:
    """Whether one of our dates, less `delta`, is one of theirs. True where that cannot be told. Times are seconds."""
    try:
        return any(_meet(_clock(one), _clock(other), delta) for one in ours for other in theirs)
    except (ValueError, LookupError):
        # A cron that never fires is the schedule check's finding.
        return True


def _usual_gap(ours: Series, theirs: Series) -> float:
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
