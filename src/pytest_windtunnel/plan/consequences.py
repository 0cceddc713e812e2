"""What follows from a change in production: runs that start, history that is lost, and Dags that depend on it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.plan.dag_changes import DagChanges
from pytest_windtunnel.plan.notes import AssetLink, Backlog, DateRange, TaskLink
from pytest_windtunnel.plan.outline import Phrases, PlanItem
from pytest_windtunnel.plan.sides import DagPair, DescribedDag, Pairing, Side

# With more changed Dags than this, those downstream of all of them are told together.
_FEW_DAGS = 3

# Catch-up.


class GrownCatchup(NamedTuple):
    """A Dag that catches up over dates which the base did not."""

    dag: DescribedDag
    covered: DateRange | None
    # Such as "has catchup turned on".
    cause: str


def grown_catchups(pairing: Pairing) -> Iterator[GrownCatchup]:
    for dag in pairing.added:
        if dag.behaviour.catches_up:
            yield GrownCatchup(dag, None, "is new and has catchup on")
    for pair in pairing.pairs:
        cause = _cause_of_growth(pair)
        if cause:
            yield GrownCatchup(pair.after, pair.before.behaviour.catches_up, cause)


def _cause_of_growth(pair: DagPair) -> str:
    old = pair.before.behaviour.catches_up
    new = pair.after.behaviour.catches_up
    if not new:
        return ""
    if not old and pair.before.behaviour.arguments["catchup"]:
        return "gets a schedule and has catchup on"
    if not old:
        return "has catchup turned on"
    if old.earliest and new.earliest and new.earliest < old.earliest:
        return "gets an earlier start date and has catchup on"
    if old.latest and (not new.latest or new.latest > old.latest):
        return "gets a later end and has catchup on"
    return ""


def catchup_items(grown: Iterable[GrownCatchup], backlogs: Mapping[str, Backlog]) -> Iterator[PlanItem]:
    """The largest backlog first."""
    counted = []
    for growth in grown:
        backlog = backlogs.get(growth.dag.dag_id)
        if backlog is None:
            yield PlanItem(f"Dag {growth.dag.dag_id!r} {growth.cause}, and its runs could not be counted")
        elif backlog.new:
            counted.append((growth, backlog))
    for growth, backlog in sorted(counted, key=lambda entry: -entry[1].new):
        yield _catchup_item(growth, backlog)


def _catchup_item(growth: GrownCatchup, backlog: Backlog) -> PlanItem:
    runs = f"up to {backlog.new:,} runs start at once"
    if backlog.new == 1:
        runs = "1 past run starts at once"
    notes = []
    if backlog.first_day:
        notes.append(f"The first is for {backlog.first_day}.")
    if backlog.is_estimate:
        notes.append("The count is estimated from the first runs.")
    if backlog.due != backlog.new:
        notes.append(f"Its whole span has {backlog.due:,} runs.")
    limit = growth.dag.behaviour.arguments.get("max_active_runs")
    if isinstance(limit, int) and limit < backlog.new:
        notes.append(f"max_active_runs lets {limit} run at a time.")
    return PlanItem(f"Dag {growth.dag.dag_id!r} {growth.cause}: {runs}", (" ".join(notes),))


# Schedules.


def schedule_items(changes: Iterable[DagChanges], phrases: Phrases) -> Iterator[PlanItem]:
    """Dags whose schedule changes in the same way share an item."""
    dags_by_item: dict[PlanItem, list[str]] = {}
    for dag in changes:
        old = dag.pair.before.behaviour
        new = dag.pair.after.behaviour
        if old.schedule == new.schedule and old.next_runs == new.next_runs:
            continue
        sentence = f"the schedule changes from {old.schedule} to {new.schedule}"
        if old.schedule == new.schedule:
            sentence = "the next runs change"
        notes = [f"before: {run}" for run in old.next_runs or ["no run by the clock"]]
        notes += [f"after:  {run}" for run in new.next_runs or ["no run by the clock"]]
        if not old.next_runs and not new.next_runs:
            notes = []
        dags_by_item.setdefault(PlanItem(sentence, tuple(notes)), []).append(new.dag_id)
    for item, dag_ids in dags_by_item.items():
        yield PlanItem(f"{phrases.dags(dag_ids)}: {item.sentence}", item.notes)


# Lost history.


def loss_items(pairing: Pairing, changes: Iterable[DagChanges], phrases: Phrases) -> Iterator[PlanItem]:
    links = _links_of(pairing.head)
    new_ids = {pair.before.dag_id: pair.after.dag_id for pair in pairing.renamed}
    for dag in pairing.removed:
        fate = "is removed"
        if dag.dag_id in new_ids:
            fate = f"is removed, and seems renamed to {new_ids[dag.dag_id]!r}"
        notes = [_still_refers(link, "it", phrases) for link in links if link.target == dag.dag_id]
        notes += _assets_left_without_producer(pairing, dag.dag_id)
        yield PlanItem(f"Dag {dag.dag_id!r} {fate}: its history is lost", tuple(notes))
    for dag_changes in changes:
        yield from _lost_tasks(pairing, dag_changes, links, phrases)


def _lost_tasks(
    pairing: Pairing, changes: DagChanges, links: Sequence[TaskLink], phrases: Phrases
) -> Iterator[PlanItem]:
    dag_id = changes.pair.after.dag_id
    lost = changes.diff.removed_tasks
    gone = _tasks_and_groups_of(changes.pair.before) - _tasks_and_groups_of(changes.pair.after)
    notes = []
    for link in links:
        if link.target == dag_id:
            notes += [_still_refers(link, repr(name), phrases) for name in link.target_tasks if name in gone]
    if lost:
        fate = _fate_of_tasks(lost, changes.renamed_tasks)
        yield PlanItem(f"Dag {dag_id!r}: {phrases.tasks(lost)} {fate}", tuple(notes))
    starved = _assets_left_without_producer(pairing, dag_id)
    if starved:
        yield PlanItem(f"Dag {dag_id!r} no longer updates an asset", tuple(starved))


def _tasks_and_groups_of(dag: DescribedDag) -> set[str]:
    return {*dag.tasks, *dag.behaviour.group_ids}


def _fate_of_tasks(lost: Sequence[str], renamed: Mapping[str, str]) -> str:
    if len(lost) > 1 and renamed:
        return "are removed or renamed: their history is lost"
    if len(lost) > 1:
        return "are removed: their history is lost"
    if renamed:
        return f"is removed, and seems renamed to {renamed[lost[0]]!r}: its history is lost"
    return "is removed: its history is lost"


def _still_refers(link: TaskLink, target: str, phrases: Phrases) -> str:
    who = wording.subject(link.dag_id, link.task_id)
    return f"{who} still {link.verb} {target} ({phrases.place(link.location)})"


def _assets_left_without_producer(pairing: Pairing, dag_id: str) -> list[str]:
    produced: set[str] = set()
    for asset in _updated_assets(pairing.head):
        produced.update(asset.names)
    notes = []
    for asset in _updated_assets(pairing.base):
        if asset.dag_id == dag_id and produced.isdisjoint(asset.names):
            for consumer in _consumers_of(asset, pairing.head):
                notes.append(
                    f"Dag {consumer!r} still waits for the asset {asset.names[0]!r}, which no task updates"
                )
    return notes


# Downstream.


def downstream_items(pairing: Pairing, changed: Sequence[str], phrases: Phrases) -> Iterator[PlanItem]:
    """The Dags that depend on a changed one, at any distance."""
    followers = _followers_in(pairing.head)
    # A task may still trigger a Dag that is gone.
    for dag in pairing.removed:
        for of_one_dag in followers.values():
            of_one_dag.pop(dag.dag_id, None)
    leaders = [dag_id for dag_id in changed if dag_id in followers]
    groups = [[dag_id] for dag_id in leaders]
    if len(leaders) > _FEW_DAGS:
        groups = [leaders]
    for group in groups:
        downstream = _downstream_of(group, followers)
        if downstream:
            sentence = f"Downstream of {phrases.dags(group)}: {phrases.dags(list(downstream))}"
            yield PlanItem(sentence, tuple(downstream.values()))


def _downstream_of(dag_ids: list[str], followers: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """The nearest first, each with a sentence that says how it follows."""
    found: dict[str, str] = {}
    waiting = list(dag_ids)
    for upstream in waiting:
        for follower, how in sorted(followers.get(upstream, {}).items()):
            if follower not in found and follower != upstream and [follower] != dag_ids:
                found[follower] = how
                waiting.append(follower)
    return found


def _followers_in(side: Side) -> dict[str, dict[str, str]]:
    """For each Dag, those that follow it directly, each with a sentence that says how."""
    followers: dict[str, dict[str, str]] = {}
    for link in _links_of(side):
        how = f"{wording.subject(link.dag_id, link.task_id)} {link.verb} Dag {link.target!r}"
        if link.verb in ("triggers", "marks"):
            followers.setdefault(link.dag_id, {}).setdefault(link.target, how)
        else:
            followers.setdefault(link.target, {}).setdefault(link.dag_id, how)
    for asset in _updated_assets(side):
        for consumer in _consumers_of(asset, side):
            how = f"Dag {consumer!r} runs on the asset {asset.names[0]!r} of Dag {asset.dag_id!r}"
            followers.setdefault(asset.dag_id, {}).setdefault(consumer, how)
    return followers


def _links_of(side: Side) -> list[TaskLink]:
    return [link for usage in side.usages.values() for link in usage.links]


def _updated_assets(side: Side) -> list[AssetLink]:
    return [asset for usage in side.usages.values() for asset in usage.updated_assets]


def _consumers_of(asset: AssetLink, side: Side) -> list[str]:
    consumers: set[str] = set()
    for name in asset.names:
        consumers.update(side.consumers.get(name, ()))
    return sorted(consumers)
