"""What a Dag asks of other Dags is there to be had. Each child notes what its Dags ask and offer."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pytest_windtunnel.analysis import logical_dates
from pytest_windtunnel.analysis.pulls import pulls_of
from pytest_windtunnel.analysis.task_code import TaskCode
from pytest_windtunnel.analysis.task_events import Call
from pytest_windtunnel.analysis.users_modules import live_program
from pytest_windtunnel.analysis.values import UNKNOWN, texts
from pytest_windtunnel.analysis.wait_circles import endless_circles
from pytest_windtunnel.checks.catalog import CROSS_DAG
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.checks.shared.facts import facts_of
from pytest_windtunnel.compat import library, names, operators, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.lookups.placeholders import lacks_values
from pytest_windtunnel.parsing.masking import written_in
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, CorpusTask, DagCorpus, Finding, Location
from pytest_windtunnel.settings import Settings

# What a task does to another Dag, as a message says it.
_PULLS = "pulls from"
_WAITS = "waits for"
_MARKS = "marks"
_TRIGGERS = "triggers"
_VERBS_OF_OPERATORS = {
    "ExternalTaskMarker": _MARKS,
    "ExternalTaskSensor": _WAITS,
    "TriggerDagRunOperator": _TRIGGERS,
}
_OWN_DAG = re.compile(r"\{\{\s*(dag|dag_run|ti|task|task_instance)\.dag_id\s*\}\}")
# A sensor that accepts one of these does not wait for an end.
_UNFINISHED_STATES = {None, "scheduled", "queued", "running", "deferred", "up_for_retry", "up_for_reschedule"}
# The trigger rules under which one upstream task is enough.
_RULES_NEEDING_ONE = ("one_success", "one_failed", "one_done")

# The arguments of a task, each with the values that it may have.
_PossibleArguments = dict[str, list[Any]]


@dataclass(frozen=True)
class Offer:
    """What one Dag has for others, beyond the tasks that its record lists."""

    dag_id: str
    # The ids of the tasks in each group.
    groups: dict[str, tuple[str, ...]]
    # The series of its logical dates, if they are known, and whether its runs have none.
    dates: Sequence[logical_dates.Series] | None
    is_undated: bool
    # The JSON schema of each param that has one, and the params that have no valid default.
    schemas: dict[str, object]
    required: tuple[str, ...]


@dataclass(frozen=True)
class Reference:
    """A task, or a Dag's callback, that names another Dag."""

    location: Location
    dag_id: str
    task_id: str | None
    verb: str
    # The other Dag, and the tasks and groups that are named in it.
    target: str
    tasks: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    # How far back a sensor looks, in seconds, where that is a fixed time.
    deltas: tuple[float, ...] = ()
    # Whether a sensor is sure to wait until all that it names has ended, and whether a branch may skip it.
    waits_for_end: bool = False
    may_be_skipped: bool = False
    # The keys of a trigger's conf if they are known, and those of its values that are known before a run.
    conf_keys: tuple[str, ...] | None = None
    conf: dict[str, object] | None = None

    @property
    def opening(self) -> str:
        """The first words of a message about it, such as "task 'a' of Dag 'b' waits for"."""
        return f"{wording.subject(self.dag_id, self.task_id)} {self.verb}"

    def names(self, *more: str) -> tuple[str, ...]:
        """The `subject` of a finding about it."""
        return (self.dag_id, self.task_id or "", self.target, *more)


@dataclass(frozen=True)
class AssetUse:
    """A Dag's use of an asset, which has a name, a URI or both; or else of an alias."""

    location: Location
    dag_id: str
    name: str = ""
    uri: str = ""
    alias: str = ""
    # Whether a watcher updates it from outside any task.
    is_watched: bool = False


@dataclass(frozen=True)
class FileLinks:
    """What this check notes of one file."""

    offers: tuple[Offer, ...]
    references: tuple[Reference, ...]
    # The assets in the schedules of its Dags, and in the outlets and the inlets of their tasks.
    awaited: tuple[AssetUse, ...]
    updated: tuple[AssetUse, ...]
    read: tuple[AssetUse, ...]


# In a file's child.


def describe_file(file: ParsedFile) -> FileLinks:
    offers = []
    references: list[Reference] = []
    awaited: list[AssetUse] = []
    updated: list[AssetUse] = []
    read: list[AssetUse] = []
    for dag in file.dags:
        offers.append(_offer_of(dag))
        awaited += _asset_uses(file.origin(dag), dag, timetables.asset_conditions(dag))
        for task in (None, *dag.tasks):
            with file.guarded():
                if task:
                    references += _references_in_arguments(file, dag, task)
                    read += _asset_uses(file.origin(task), dag, task.inlets)
                    updated += _updated_assets(file, dag, task)
                references += _references_in_pulls(file, dag, task)
    return FileLinks(tuple(offers), tuple(references), tuple(awaited), tuple(updated), tuple(read))


def _offer_of(dag: Dag) -> Offer:
    schemas: dict[str, object] = {}
    required = []
    for name in dag.params:
        param = dag.params.get_param(name)
        if param.schema:
            schemas[name] = param.schema
        # Without a default it is None, unless the schema refuses that.
        if not param.has_value and _schema_error(None, param.schema):
            required.append(name)
    groups = {}
    for group_id, group in sorted(dag.task_group_dict.items()):
        groups[group_id] = tuple(sorted(task.task_id for task in group.iter_tasks()))
    return Offer(
        dag.dag_id,
        groups=groups,
        dates=timetables.logical_dates(dag),
        is_undated=timetables.undated_runs(dag) == "all",
        schemas=schemas,
        required=tuple(required),
    )


def _schema_error(value: object, schema: Any) -> str | None:
    """Why a param's schema refuses the value, in the words of the validator that Airflow uses."""
    if not schema or holds_placeholder(schema):
        return None
    import jsonschema

    try:
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    except jsonschema.ValidationError as error:
        return error.message
    return None


def _asset_uses(location: Location, dag: Dag, things: Iterable[object]) -> Iterator[AssetUse]:
    """The assets and aliases among inlets, outlets or the conditions of a schedule."""
    for asset in timetables.assets(things):
        name = str(getattr(asset, "name", None) or "")
        if timetables.is_alias(asset):
            yield AssetUse(location, dag.dag_id, alias=name)
        else:
            uri = str(getattr(asset, "uri", None) or "")
            is_watched = bool(getattr(asset, "watchers", None))
            yield AssetUse(location, dag.dag_id, name, uri, is_watched=is_watched)


def _updated_assets(file: ParsedFile, dag: Dag, task: Operator) -> list[AssetUse]:
    location = file.origin(task)
    outlets = list(_asset_uses(location, dag, task.outlets))
    # Through an alias a task may update any asset. Those that its code names are known.
    if any(outlet.alias for outlet in outlets):
        for text in _assets_named_in_code(file, task):
            outlets.append(AssetUse(location, dag.dag_id, name=text))
            outlets.append(AssetUse(location, dag.dag_id, uri=text))
    return outlets


def _assets_named_in_code(file: ParsedFile, task: Operator) -> Iterator[str]:
    """The names and URIs that the task's code makes assets with."""
    for call in file.shared(TaskCode).of(task).all(Call):
        if library.name_of(call.callee) in ("Asset", "Dataset"):
            yield from texts(call.arguments.get(0, "name", UNKNOWN))
            yield from texts(call.arguments.get(0, "uri", UNKNOWN))


def _references_in_pulls(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[Reference]:
    task_id = None
    if task:
        task_id = task.task_id
    for pull, _ in pulls_of(file, dag, task):
        if not pull.source or not pull.dag_id or pull.dag_id == dag.dag_id:
            continue
        if not file.is_placeholder(pull.source):
            place = file.place(task or dag, pull.site.places)
            yield Reference(place, dag.dag_id, task_id, _PULLS, pull.dag_id, tasks=(pull.source,))


def _references_in_arguments(file: ParsedFile, dag: Dag, task: Operator) -> Iterator[Reference]:
    """The Dags that a sensor, a marker or a trigger names."""
    for class_name, verb in _VERBS_OF_OPERATORS.items():
        if not operators.is_a(task, class_name):
            continue
        target_argument = "external_dag_id"
        if verb == _TRIGGERS:
            target_argument = "trigger_dag_id"
        for arguments in _possible_arguments(task):
            reference = _reference_without_target(file, dag, task, verb, arguments)
            targets = _known_ids(file, arguments, target_argument)
            if any(_OWN_DAG.fullmatch(str(value)) for value in arguments.get(target_argument, ())):
                targets += (dag.dag_id,)
            for target in targets:
                yield replace(reference, target=target)


def _possible_arguments(task: Operator) -> Iterator[_PossibleArguments]:
    """The task's arguments, once for each set that it is mapped over. Those that are None are left out."""
    fixed = operators.given(task)
    if not operators.is_mapped(task):
        fixed = vars(task)
    shared = {name: [value] for name, value in fixed.items() if value is not None}
    for mapped in operators.expansions(task) or [{}]:
        yield shared | mapped


def _reference_without_target(
    file: ParsedFile, dag: Dag, task: Operator, verb: str, arguments: _PossibleArguments
) -> Reference:
    reference = Reference(
        file.origin(task),
        dag.dag_id,
        task.task_id,
        verb,
        target="",
        tasks=_known_ids(file, arguments, "external_task_id", "external_task_ids"),
        groups=_known_ids(file, arguments, "external_task_group_id"),
    )
    is_mapped_over_output = operators.expansions(task) is None
    if is_mapped_over_output or _decides_for_itself(task):
        return reference
    if verb == _WAITS:
        return replace(
            reference,
            deltas=_deltas(file, arguments),
            waits_for_end=_waits_for_end(reference, arguments),
            may_be_skipped=task.task_id in file.shared(_tasks_under_branches)[dag.dag_id],
        )
    if verb == _TRIGGERS:
        return _with_conf(file, reference, arguments)
    return reference


def _waits_for_end(sensor: Reference, arguments: _PossibleArguments) -> bool:
    names_part = any(map(arguments.get, ("external_task_id", "external_task_ids", "external_task_group_id")))
    if names_part and not sensor.tasks and not sensor.groups:
        # Only a run knows which part.
        return False
    for keyword in ("allowed_states", "skipped_states", "failed_states"):
        for states in arguments.get(keyword, ()):
            if type(states) not in (list, tuple, set) or not _UNFINISHED_STATES.isdisjoint(states):
                return False
    return True


def _tasks_under_branches(file: ParsedFile) -> dict[str, set[str]]:
    """For each Dag, the ids of the tasks that a branch or a short circuit may skip."""
    by_dag: dict[str, set[str]] = {}
    for dag in file.dags:
        by_dag[dag.dag_id] = set()
        for task in dag.tasks:
            # On Airflow 2 every sensor has that base.
            if operators.is_a(task, "SkipMixin") and not operators.is_a(task, "BaseSensorOperator"):
                by_dag[dag.dag_id] |= task.get_flat_relative_ids(upstream=False)
    return by_dag


def _decides_for_itself(task: Operator) -> bool:
    """Whether its class may look for other dates, or pass another conf, than its arguments say."""
    methods = ("pre_execute", "execute", "poke", names.spelling("dates_to_wait_for"))
    return operators.overrides(operators.class_of(task), *methods)


def _known_ids(file: ParsedFile, arguments: _PossibleArguments, *keywords: str) -> tuple[str, ...]:
    """The ids that these arguments hold, alone or in a list, less those that only a run knows."""
    given: list[object] = []
    for keyword in keywords:
        for value in arguments.get(keyword, ()):
            if type(value) in (list, tuple, set):
                given += value
            else:
                given.append(value)
    ids = {text for text in given if isinstance(text, str) and "{" not in text}
    return tuple(text for text in sorted(ids) if not file.is_placeholder(text))


def _deltas(file: ParsedFile, arguments: _PossibleArguments) -> tuple[float, ...]:
    """The fixed times, in seconds, by which a sensor may look back."""
    functions = arguments.get("execution_date_fn")
    if not functions:
        deltas = arguments.get("execution_delta", [timedelta()])
        return tuple(delta.total_seconds() for delta in deltas if isinstance(delta, timedelta))
    program = file.shared(live_program)
    shifts = [logical_dates.fixed_shift(program, function) for function in functions]
    return tuple(-shift.total_seconds() for shift in shifts if shift is not None)


def _with_conf(file: ParsedFile, trigger: Reference, arguments: _PossibleArguments) -> Reference:
    """The trigger with what is known of its conf."""
    confs = arguments.get("conf", [{}])
    if len(confs) != 1:
        return trigger
    conf = confs[0]
    if isinstance(conf, str) and not _holds_template(conf):
        try:
            conf = json.loads(conf)
        except ValueError:
            return trigger
    if type(conf) is not dict or file.is_placeholder(list(conf)):
        return trigger
    known = {}
    for key, value in conf.items():
        if _is_plain_json(value) and not file.is_placeholder(value):
            known[str(key)] = value
    return replace(trigger, conf_keys=tuple(map(str, conf)), conf=known)


def _is_plain_json(value: object) -> bool:
    """Whether a run passes the value on as it is. A template, or a task's output, is resolved first."""
    try:
        return not _holds_template(json.dumps(value))
    except (TypeError, ValueError):
        return False


def _holds_template(text: str) -> bool:
    return "{{" in text or "{%" in text


# In pytest.


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    folder = _LinkedFolder(corpus)
    findings: list[Finding] = []
    for reference in folder.references:
        if reference.target in folder.offers:
            findings += _missing_tasks_and_groups(folder, reference)
            findings += _refused_conf(folder, reference)
            findings += _dates_that_never_meet(folder, reference)
    findings += _endless_waits(folder)
    findings += _unknown_dags(folder, settings)
    findings += _unproduced_assets(folder, settings)
    findings += _clashing_assets(folder)
    for finding in findings:
        yield replace(finding, rests_on=Basis(structure=True))


class _LinkedFolder:
    """What all the files of the folder ask and offer."""

    def __init__(self, corpus: DagCorpus) -> None:
        self.dags = corpus.dags
        self.files = facts_of(corpus, CROSS_DAG, FileLinks)
        self.offers: dict[str, Offer] = {}
        self.references: list[Reference] = []
        for file in self.files:
            self.references += file.references
            for offer in file.offers:
                self.offers.setdefault(offer.dag_id, offer)
        self.tasks: dict[str, dict[str, CorpusTask]] = {}
        for dag_id in self.offers:
            self.tasks[dag_id] = {task.task_id: task for task in self.dags[dag_id].tasks}
        # The Dags whose runs may have any date.
        self.triggered = {reference.target for reference in self.references if reference.verb == _TRIGGERS}
        # The files whose Dags are not known. Each is reported for that.
        self.unparsed = [record for record in corpus.folder.files if record.may_hide_dags]
        # The Dags that may have other tasks and dates in production, where their Variables have values.
        self.unsure: set[str] = set()
        for record in corpus.folder.files:
            if lacks_values(record):
                self.unsure.update(dag.dag_id for dag in record.dags)


def _missing_tasks_and_groups(folder: _LinkedFolder, reference: Reference) -> Iterator[Finding]:
    target = reference.target
    yield from _missing_ids(folder, reference, "task", reference.tasks, folder.tasks[target])
    yield from _missing_ids(folder, reference, "task group", reference.groups, folder.offers[target].groups)


def _missing_ids(
    folder: _LinkedFolder, reference: Reference, kind: str, named: Iterable[str], known: Collection[str]
) -> Iterator[Finding]:
    for name in named:
        if name not in known:
            yield Finding(
                reference.location,
                f"{reference.opening} {kind} {name!r}, which Dag {reference.target!r} does not have",
                wording.suggestion(name, known) + "An id includes those of the groups around it.",
                warning=reference.target in folder.unsure,
                subject=reference.names(name),
            )


def _refused_conf(folder: _LinkedFolder, trigger: Reference) -> Iterator[Finding]:
    if trigger.conf is None or trigger.conf_keys is None:
        return
    target = folder.offers[trigger.target]
    opening = f"{trigger.opening} Dag {target.dag_id!r}"
    is_unsure = target.dag_id in folder.unsure
    for name, value in trigger.conf.items():
        error = _schema_error(value, target.schemas.get(name))
        if error:
            yield Finding(
                trigger.location,
                f"{opening} with a value that its param {name!r} refuses: {error}",
                "No run is made. Correct the conf, or widen the param.",
                warning=is_unsure,
                subject=trigger.names(name),
            )
    for name in sorted(target.required):
        if name not in trigger.conf_keys:
            yield Finding(
                trigger.location,
                f"{opening} without its param {name!r}, which has no default",
                wording.suggestion(name, trigger.conf_keys) + "No run is made. Pass it in conf.",
                warning=is_unsure,
                subject=trigger.names(name),
            )


def _dates_that_never_meet(folder: _LinkedFolder, sensor: Reference) -> Iterator[Finding]:
    if not sensor.deltas or sensor.target in folder.triggered:
        return
    ours = folder.offers[sensor.dag_id].dates
    if not ours:
        return
    target = folder.offers[sensor.target]
    opening = f"{sensor.opening} Dag {target.dag_id!r}"
    is_unsure = sensor.dag_id in folder.unsure or target.dag_id in folder.unsure
    if target.is_undated:
        yield Finding(
            sensor.location,
            f"{opening}, whose runs have no logical date for it to match",
            "Schedule this Dag on an asset that the other one updates.",
            warning=is_unsure,
            subject=sensor.names(),
        )
        return
    theirs = target.dates
    if not theirs or all(logical_dates.ever_meet(ours, theirs, delta) for delta in sensor.deltas):
        return
    minutes = logical_dates.usual_gap(ours, theirs) / 60
    our_schedule = folder.dags[sensor.dag_id].schedule
    their_schedule = folder.dags[target.dag_id].schedule
    yield Finding(
        sensor.location,
        f"{opening} on a logical date that it never has",
        "Set execution_delta to the time between their dates, "
        f"such as timedelta(minutes={minutes:g}), or use execution_date_fn.",
        warning=is_unsure,
        detail=f"The schedules are {our_schedule!r} and {their_schedule!r}.",
        subject=sensor.names(),
    )


def _endless_waits(folder: _LinkedFolder) -> Iterator[Finding]:
    """Finds the sensors that wait for their own run, directly or through other sensors."""
    sensors: list[Reference] = []
    # The numbers of each Dag's sensors.
    numbers: dict[str, list[int]] = {}
    for reference in folder.references:
        if reference.waits_for_end and reference.deltas and reference.target in folder.offers:
            numbers.setdefault(reference.dag_id, []).append(len(sensors))
            sensors.append(reference)
    needs: dict[int, dict[int, float]] = {}
    for number, sensor in enumerate(sensors):
        if sensor.target in numbers:
            awaited = _tasks_awaited_by(folder, sensor)
            needed = [other for other in numbers[sensor.target] if sensors[other].task_id in awaited]
            needs[number] = dict.fromkeys(needed, min(sensor.deltas))
    for circle in endless_circles(needs):
        yield _circle_of_sensors(folder, [sensors[number] for number in circle])


def _tasks_awaited_by(folder: _LinkedFolder, sensor: Reference) -> set[str]:
    """The ids of the target's tasks that must all have ended before the sensor can."""
    tasks = folder.tasks[sensor.target]
    if not sensor.tasks and not sensor.groups:
        return set(tasks)
    awaited = set(sensor.tasks)
    for group_id in sensor.groups:
        awaited.update(folder.offers[sensor.target].groups.get(group_id, ()))
    waiting = [tasks[task_id] for task_id in awaited if task_id in tasks]
    while waiting:
        task = waiting.pop()
        has_choice = task.trigger_rule in _RULES_NEEDING_ONE and len(task.upstream) > 1
        if has_choice or task.trigger_rule == "always":
            continue
        waiting += [tasks[parent] for parent in task.upstream if parent not in awaited]
        awaited.update(task.upstream)
    return awaited


def _circle_of_sensors(folder: _LinkedFolder, circle: list[Reference]) -> Finding:
    first, *others = circle
    is_unsure = any(sensor.dag_id in folder.unsure for sensor in circle)
    if not others:
        return Finding(
            first.location,
            f"{first.opening} a run of its own Dag that cannot get that far before it has ended",
            "For the previous run, set execution_delta to the schedule's interval. Within one run, use `>>`.",
            warning=is_unsure,
            subject=first.names("circle"),
        )
    way_round = ", which waits for ".join(f"Dag {sensor.target!r}" for sensor in circle)
    steps = []
    for sensor in others:
        steps.append(
            f"{sensor.opening} Dag {sensor.target!r} at {sensor.location.path}:{sensor.location.line}"
        )
    return Finding(
        first.location,
        f"{first.opening} {way_round}, so none of these sensors can succeed",
        "Remove one of them, have it name a task that does not come after the next sensor, "
        "or have it wait for an earlier run with execution_delta.",
        warning=is_unsure or any(sensor.may_be_skipped for sensor in circle),
        detail="\n".join(steps),
        subject=first.names("circle"),
    )


def _clashing_assets(folder: _LinkedFolder) -> Iterator[Finding]:
    """Finds different assets with one name or one URI. The scheduler activates only one of them."""
    uses: list[AssetUse] = []
    for file in folder.files:
        uses += file.updated + file.read + file.awaited
    first_by_name: dict[str, AssetUse] = {}
    first_by_uri: dict[str, AssetUse] = {}
    told = set()
    for use in uses:
        if not use.name or not use.uri or (use.name, use.uri) in told:
            continue
        firsts = {
            "name": first_by_name.setdefault(use.name, use),
            "URI": first_by_uri.setdefault(use.uri, use),
        }
        for shared_part, first in firsts.items():
            if _are_different_assets(use, first):
                told.add((use.name, use.uri))
                yield _clash(use, first, shared_part)
                break


def _are_different_assets(one: AssetUse, other: AssetUse) -> bool:
    if one.name == other.name and one.uri == other.uri:
        return False
    # With their real values they may be the same.
    return not holds_placeholder((one.name, one.uri, other.name, other.uri))


def _clash(use: AssetUse, first: AssetUse, shared_part: str) -> Finding:
    return Finding(
        use.location,
        f"the asset {use.name!r} at {use.uri!r} of Dag {use.dag_id!r} "
        f"shares its {shared_part} with {first.name!r} at {first.uri!r}",
        "Airflow activates only one, and the other's tasks fail or never start. "
        "Define the asset once and import it, or use Asset.ref.",
        detail=f"The other is at {first.location.path}:{first.location.line}.",
        subject=(use.dag_id, use.name, use.uri),
    )


# Dags and assets that the folder lacks, and that may live in another repository.


class _Outsider(NamedTuple):
    """The name of a Dag or an asset that the folder lacks, and a finding about one use of it."""

    name: str
    finding: Finding


def _unknown_dags(folder: _LinkedFolder, settings: Settings) -> Iterator[Finding]:
    unparsed_paths: list[str] = []
    for record in folder.unparsed:
        unparsed_paths += record.sources or [record.path]
    unparsed_text = written_in(unparsed_paths)
    outsiders = []
    for reference in folder.references:
        target = reference.target
        if reference.verb == _PULLS or target in folder.dags or _is_listed(target, settings.external_dags):
            continue
        # A file that does not import may be the one that makes it.
        if re.search(rf"\b{re.escape(target)}\b", unparsed_text):
            continue
        message = f"{reference.opening} Dag {target!r}, which is not in this folder"
        outsiders.append(_Outsider(target, Finding(reference.location, message, subject=reference.names())))
    knows_every_dag = not folder.unparsed and not holds_placeholder(list(folder.dags))
    is_sure = knows_every_dag and "external_dags" in settings.given
    return _report_outsiders(outsiders, folder.dags, "airflow_external_dags", is_sure=is_sure)


def _unproduced_assets(folder: _LinkedFolder, settings: Settings) -> Iterator[Finding]:
    awaited: list[AssetUse] = []
    produced: list[AssetUse] = []
    for file in folder.files:
        awaited += file.awaited
        produced += file.updated
    produced += [asset for asset in awaited if asset.is_watched]
    # Many tasks may update one asset.
    distinct = {(asset.name, asset.uri, asset.alias): asset for asset in produced}.values()
    outsiders = []
    for asset in awaited:
        spellings = _names_of_asset(asset)
        if any(_is_same_asset(asset, other) for other in distinct) or holds_placeholder(spellings):
            continue
        if not any(_is_listed(name, settings.external_assets) for name in spellings):
            outsiders.append(_Outsider(spellings[-1], _nothing_updates(asset)))
    known = set()
    for asset in distinct:
        known.update(_names_of_asset(asset))
    # Through an alias, a task may update assets that its code does not name.
    has_alias = any(asset.alias for asset in distinct)
    knows_every_asset = not folder.unparsed and not has_alias and not holds_placeholder(known)
    is_sure = knows_every_asset and "external_assets" in settings.given
    return _report_outsiders(outsiders, known, "airflow_external_assets", is_sure=is_sure)


def _names_of_asset(asset: AssetUse) -> list[str]:
    return [name for name in (asset.name, asset.uri, asset.alias) if name]


def _is_same_asset(one: AssetUse, other: AssetUse) -> bool:
    """Whether they are one alias, or agree in name and URI as far as both give them."""
    if one.alias or other.alias:
        return one.alias == other.alias
    both_have_name = bool(one.name and other.name)
    both_have_uri = bool(one.uri and other.uri)
    if both_have_name and one.name != other.name:
        return False
    if both_have_uri and one.uri != other.uri:
        return False
    return both_have_name or both_have_uri


def _nothing_updates(asset: AssetUse) -> Finding:
    spellings = _names_of_asset(asset)
    # Airflow may add a slash to a URI that is also the name.
    distinct = dict.fromkeys(name.rstrip("/") or name for name in spellings)
    shown = " at ".join(map(repr, distinct))
    return Finding(
        asset.location,
        f"Dag {asset.dag_id!r} waits for the asset {shown}, which no task here updates",
        subject=(asset.dag_id, spellings[-1].rstrip("/")),
    )


def _is_listed(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _report_outsiders(
    outsiders: list[_Outsider], known: Iterable[str], option: str, *, is_sure: bool
) -> Iterator[Finding]:
    """A failure for each, if the option lists all that live elsewhere. Otherwise one warning for them all."""
    outsiders = _with_suggestions(outsiders, known)
    if is_sure:
        for name, finding in outsiders:
            yield replace(finding, fix=f"Correct it, or add it to {option}.", cause=name)
    elif outsiders:
        yield _one_warning_for(outsiders, option)


def _with_suggestions(outsiders: list[_Outsider], known: Iterable[str]) -> list[_Outsider]:
    """The outsiders, led by those that are near a known name and so are likely typing errors."""
    distinct = {outsider.name for outsider in outsiders}
    nearest = {name: wording.nearest(name, known, likeness=0.8) for name in distinct}
    likely_typos = []
    others = []
    for name, finding in outsiders:
        if nearest[name]:
            likely_typos.append(_Outsider(name, replace(finding, detail=f"Did you mean {nearest[name]!r}?")))
        else:
            others.append(_Outsider(name, finding))
    return likely_typos + others


def _one_warning_for(outsiders: list[_Outsider], option: str) -> Finding:
    fix = f"List those that live elsewhere in {option}. Once it is set, any other fails."
    # One part for each name, at its first use.
    parts: dict[str, Finding] = {}
    for name, finding in outsiders:
        parts.setdefault(name, replace(finding, fix=fix, warning=True))
    first_name, *other_names = parts
    lines = [parts[first_name].detail]
    for name in other_names:
        place = parts[name].location
        lines.append(f"Also {name!r} at {place.path}:{place.line}. {parts[name].detail}".strip())
    return replace(parts[first_name], detail="\n".join(lines).lstrip("\n"), parts=tuple(parts.values()))
