"""Makes the plan: has both sides parsed, as far as the change reaches, and puts their differences in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pytest

from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.corpus import provider_of
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.plan import caveats, consequences, differences, needs
from pytest_windtunnel.plan.base_checkout import BaseCheckout
from pytest_windtunnel.plan.base_process import BaseAnswer
from pytest_windtunnel.plan.consequences import GrownCatchup
from pytest_windtunnel.plan.dag_changes import DagChanges, DagComparer
from pytest_windtunnel.plan.last_mask import LastMask
from pytest_windtunnel.plan.named_files import NamedFiles
from pytest_windtunnel.plan.notes import BACKLOG, BEHAVIOUR, Backlog, DateRange, FileBacklogs, usage_of
from pytest_windtunnel.plan.outline import Phrases, Plan, PlanItem, PlanSection
from pytest_windtunnel.plan.parses import files_by_name, parse_for_plan
from pytest_windtunnel.plan.reach import ChangeReach
from pytest_windtunnel.plan.repository import Repository
from pytest_windtunnel.plan.sides import Pairing, Side
from pytest_windtunnel.plan.unseen import Unseen


class Planner:
    """`start` sets the base to work, and `plan` waits for it and for the catalog's parse. Neither ever raises."""

    def __init__(self, config: pytest.Config, repository: Repository) -> None:
        self._provider = provider_of(config)
        self._phrases = Phrases(self._provider.settings, repository.top)
        self._empty = Plan(repository.ref, repository.base)
        self._base = BaseCheckout(config, repository)
        self._provider.sandbox.on_close(self._base.close)
        self._error: Exception | None = None

    def start(self) -> None:
        try:
            self._base.open()
        except Exception as error:
            self._error = error

    def plan(self) -> Plan:
        try:
            if self._error:
                raise self._error
            return self._whole_plan()
        except WindtunnelError as error:
            reason = str(error)
        except Exception as error:
            reason = f"pytest-windtunnel raised {type(error).__name__}: {error}. Please report this."
        finally:
            self._base.close()
        return replace(self._empty, error=self._shown(reason, LastMask(self._provider.sandbox.seeds)))

    def _shown(self, text: str, mask: LastMask) -> str:
        return mask.text(self._phrases.path(self._base.in_working_tree(text)))

    def _whole_plan(self) -> Plan:
        folder = self._catalogs_records()
        reach = ChangeReach(self._base.changed, self._base.tree, self._provider.sandbox.layout)
        head, base = self._both_sides(folder, reach)
        mask = LastMask(self._provider.sandbox.seeds, list(head.records.values()), base.records.values())
        pairing = self._pair(folder, head, base, reach, mask)
        files = NamedFiles(self._base.changed, self._base.tree, mask, self._phrases)
        comparer = DagComparer(mask, self._phrases, files)
        changed = [dag for dag in map(comparer.compare, pairing.pairs) if not dag.is_empty]
        renamed = [dag for dag in map(comparer.compare, pairing.renamed) if not dag.is_empty]

        gravest_first = tuple(self._consequences(pairing, changed, renamed))
        sections = [PlanSection("Consequences", gravest_first, is_essential=True)]
        sections += differences.changed_sections([*changed, *renamed], comparer, self._phrases)
        for dag in pairing.added:
            if not any(pair.after is dag for pair in pairing.renamed):
                sections.append(differences.added_section(dag, comparer, self._phrases))
        unseen = Unseen(self._base, folder, pairing, reach, files)
        left_out = (
            *caveats.uncompared_dags(pairing, folder, self._phrases),
            *caveats.unshown_changes(list(unseen.in_loaded_files(changed)), self._phrases),
            *caveats.files_left_out(
                pairing,
                folder,
                list(unseen.unused_files(self._provider.sandbox.layout)),
                sorted(self._base.changed.submodules),
                self._phrases,
            ),
        )
        sections.append(PlanSection("Not compared", left_out, is_essential=True))
        return replace(
            self._empty,
            sections=tuple(section for section in sections if section.items),
            added=len(pairing.added),
            changed=len(changed),
            removed=len(pairing.removed),
        )

    def _consequences(
        self, pairing: Pairing, changed: Sequence[DagChanges], renamed: Sequence[DagChanges]
    ) -> Iterator[PlanItem]:
        grown = list(consequences.grown_catchups(pairing))
        yield from consequences.catchup_items(grown, self._backlogs(grown, pairing.head))
        yield from caveats.broken_and_mended_files(pairing, self._phrases)
        yield from consequences.schedule_items([*changed, *renamed], self._phrases)
        yield from consequences.loss_items(pairing, changed, self._phrases)
        yield from needs.need_items(pairing, self._phrases)
        changed_ids = [dag.pair.after.dag_id for dag in changed]
        yield from consequences.downstream_items(pairing, changed_ids, self._phrases)

    # The parses.

    def _catalogs_records(self) -> dict[str, FileRecord]:
        """By the path in the Dag folder."""
        if not self._provider.settings.dag_folder:
            raise self._provider.emptiness(0)
        # A Dag folder that only the base has is no error: git removes a folder with its last file.
        if not self._base.tree.path_of(self._provider.folder).exists():
            self._provider.require_folder()
        records = {record.path: record for record in self._provider.corpus().folder.files}
        return {name: records[path] for name, path in files_by_name(self._provider, records).items()}

    def _both_sides(self, folder: Mapping[str, FileRecord], reach: ChangeReach) -> tuple[Side, Side]:
        """The working tree and the base."""
        checked = {name for name, record in folder.items() if not record.is_left_out}
        reached = frozenset(name for name, record in folder.items() if reach.reaches(record)) & checked
        self._base.ask(reached, frozenset(folder))
        records = self._describe(folder, reached)
        answer = self._base.answer() or BaseAnswer(frozenset(folder), {})
        # A change of `.airflowignore` brings files in that no changed path reaches.
        newly_listed = frozenset(checked - answer.listing - reached)
        records |= self._describe(folder, newly_listed)

        usages = {name: usage_of(record) for name, record in folder.items()}
        old_usages = {name: usage for name, usage in usages.items() if name not in records}
        old_records = {}
        for name, record in answer.records.items():
            if name in records or name not in folder:
                old_records[name] = record
                old_usages[name] = usage_of(record)
        return Side(records, usages), Side(old_records, old_usages)

    def _describe(self, folder: Mapping[str, FileRecord], names: frozenset[str]) -> dict[str, FileRecord]:
        # A file that failed and made no Dag would only fail again, and perhaps slowly.
        records = {name: folder[name] for name in names if folder[name].failures and not folder[name].dags}
        by_path = {folder[name].path: name for name in names - records.keys()}
        viewpoints = dict.fromkeys(by_path, self._base.viewpoint_of_head)
        for record in parse_for_plan(self._provider, (BEHAVIOUR,), self._base.moment, viewpoints):
            records[by_path[record.path]] = record
        return records

    def _pair(
        self, folder: Mapping[str, FileRecord], head: Side, base: Side, reach: ChangeReach, mask: LastMask
    ) -> Pairing:
        for side in (head, base):
            for name, record in side.records.items():
                doubt = caveats.doubt_about(record)
                if doubt:
                    side.doubts[name] = self._shown(doubt, mask)
        strays = []
        for name, record in base.records.items():
            stray_reads = reach.stray_reads(record)
            if stray_reads:
                strays.append(name)
                base.doubts[name] = f"reads the working tree's {self._phrases.path(stray_reads[0])}"
        untouched = [dag.dag_id for name in folder.keys() - head.records.keys() for dag in folder[name].dags]
        return Pairing(base, head, untouched, strays)

    def _backlogs(self, grown: Sequence[GrownCatchup], head: Side) -> dict[str, Backlog]:
        ranges: dict[str, dict[str, DateRange | None]] = {}
        for growth in grown:
            ranges.setdefault(head.records[growth.dag.file].path, {})[growth.dag.dag_id] = growth.covered
        backlogs = {}
        for record in parse_for_plan(self._provider, (BACKLOG,), self._base.moment, ranges):
            if BACKLOG.name in record.facts:
                for backlog in codec.decode(FileBacklogs, record.facts[BACKLOG.name]).backlogs:
                    backlogs[backlog.dag_id] = backlog
        return backlogs
