"""Makes the plan: has both sides parsed, as far as the change reaches, and puts their differences in order."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import pytest

from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing import codec, masking
from pytest_windtunnel.parsing.corpus import provider_of
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.parsing.secret_parts import LONG, environment_secrets, seeded_secrets
from pytest_windtunnel.plan import caveats, consequences, differences, needs
from pytest_windtunnel.plan.base_process import BaseAnswer, BaseProcess, BaseRequest
from pytest_windtunnel.plan.base_tree import BaseTree
from pytest_windtunnel.plan.consequences import GrownCatchup
from pytest_windtunnel.plan.dag_changes import DagComparer
from pytest_windtunnel.plan.facts import BACKLOG, BEHAVIOUR, Backlog, FileBacklogs, Viewpoint, usage_of
from pytest_windtunnel.plan.named_files import NamedFiles
from pytest_windtunnel.plan.outline import Phrases, Plan, PlanSection
from pytest_windtunnel.plan.parses import files_by_name, parse_for_plan
from pytest_windtunnel.plan.reach import Reach, only_reworded
from pytest_windtunnel.plan.repository import ChangedPaths, Repository
from pytest_windtunnel.plan.sides import Pairing, Side
from pytest_windtunnel.sandbox import directory
from pytest_windtunnel.sandbox.layout import bundle_root


class Planner:
    """`start` sets the base to work. `plan` waits for the catalog's parse, and for the base. `close` cleans up."""

    def __init__(self, config: pytest.Config, repository: Repository) -> None:
        self._config = config
        self._repository = repository
        self._provider = provider_of(config)
        self._settings = self._provider.settings
        self._phrases = Phrases(self._settings)
        self._moment = datetime.now(timezone.utc).replace(second=0, microsecond=0)
        self._scratch = Path(tempfile.mkdtemp(prefix="base-", dir=self._provider.sandbox.run_root))
        self._tree = BaseTree(repository, self._scratch, self._settings.root, self._provider.folder)
        self._changed = ChangedPaths()
        self._base_folder = self._tree.path_of(self._provider.folder)
        self._base: BaseProcess | None = None
        self._error: Exception | None = None

    def start(self) -> None:
        try:
            self._start()
        except Exception as error:
            self._error = error

    def plan(self) -> Plan:
        """It never raises, since the plan decides no run's outcome."""
        empty = Plan(self._repository.ref, self._repository.base)
        try:
            if self._error:
                raise self._error
            return self._filled(empty)
        except WindtunnelError as error:
            reason = str(error)
        except Exception as error:
            reason = f"pytest-windtunnel raised {type(error).__name__}: {error}. Please report this."
        return replace(empty, error=self._masker([]).text(self._in_working_tree(reason)))

    def close(self) -> None:
        if self._base:
            self._base.close()
        directory.remove(self._scratch)

    def _start(self) -> None:
        self._provider.require_folder()
        changed = self._repository.changed_paths(self._scratch)
        self._changed = changed.without(self._test_setup(changed))
        if not self._changed.files:
            return
        self._tree.make(self._changed, [self._settings.root, self._config.invocation_params.dir])
        self._base_folder = self._tree.path_of(self._old_dag_folder())
        self._base = BaseProcess(self._config, self._tree, self._base_folder, self._viewpoint_of_base())
        self._changed = self._changed.without(only_reworded(self._changed, self._tree))
        # These are reached for certain, so the base need not wait for the catalog.
        root = bundle_root(self._provider.folder).resolve()
        self._base.send(BaseRequest(tuple(os.path.relpath(path, root) for path in self._changed.modified)))

    def _test_setup(self, changed: ChangedPaths) -> Iterator[str]:
        """The files that stand in for production, and so serve both sides as they are now.

        A conftest that the base has stays the base's, since it may patch code that has changed.
        """
        settings = self._settings
        exports = (*settings.variables_files, *settings.connections_files, *settings.pools_files)
        for file in (self._config.inipath, *exports, *settings.astro_files):
            if file:
                yield os.path.realpath(file)
        for name in self._provider.conftest_inputs():
            path = os.path.realpath(name.removeprefix("file:"))
            is_for_dags = Path(path).is_relative_to(self._provider.folder.resolve())
            if path in changed.added and (path.endswith("/conftest.py") or not is_for_dags):
                yield path

    def _old_dag_folder(self) -> Path:
        """The Dag folder, or if the base has none there, the folder that its files were moved from."""
        folder = self._provider.folder
        if self._tree.path_of(folder).exists():
            return folder
        for added in sorted(self._changed.added):
            ending = added.removeprefix(str(folder.resolve()))
            for deleted in sorted(self._changed.deleted):
                if ending != added and ending.endswith(".py") and deleted.endswith(ending):
                    return Path(deleted.removesuffix(ending))
        return folder

    def _viewpoint_of_head(self) -> Viewpoint:
        labels = {str(self._tree.top): "<checkout>"}
        for folder, label in ((self._settings.root, "<project>"), (self._provider.folder, "<Dag folder>")):
            labels[str(bundle_root(folder))] = label
            labels[str(bundle_root(folder).resolve())] = label
        return Viewpoint(self._moment, tuple(sorted(labels.items(), key=lambda item: -len(item[0]))))

    def _viewpoint_of_base(self) -> Viewpoint:
        """Its paths first become the working tree's, since a Dag may also spell those out."""
        moves = (
            (str(self._base_folder), str(self._provider.folder)),
            (str(self._tree.copy), str(self._tree.original)),
        )
        return Viewpoint(self._moment, moves + self._viewpoint_of_head().labels, str(self._tree.copy))

    def _in_working_tree(self, text: str) -> str:
        return self._phrases.path(text.replace(str(self._tree.copy), str(self._tree.original)))

    def _filled(self, plan: Plan) -> Plan:
        by_path = {record.path: record for record in self._provider.corpus().folder.files}
        folder = {name: by_path[path] for name, path in files_by_name(self._provider, by_path).items()}
        reach = Reach(self._changed, self._tree, self._provider.sandbox.layout)
        pairing = self._pair(folder, reach)
        masker = self._masker(list(pairing.head.records.values()))
        files = NamedFiles(self._changed, self._tree, masker, self._phrases)
        comparer = DagComparer(masker, self._phrases, files)
        compared = [comparer.compare(pair) for pair in (*pairing.pairs, *pairing.renamed)]
        changes = [dag for dag in compared if not dag.is_empty]
        changed_ids = [dag.pair.after.dag_id for dag in changes if dag.pair in pairing.pairs]
        grown = list(consequences.grown_catchups(pairing))
        gravest_first = (
            *consequences.catchup_items(grown, self._backlogs(grown, pairing.head)),
            *caveats.broken_files(pairing, self._phrases),
            *consequences.schedule_items(changes, self._phrases),
            *consequences.loss_items(pairing, changes, self._phrases),
            *needs.need_items(pairing, self._phrases),
            *consequences.downstream_items(pairing.head, changed_ids, self._phrases),
        )
        sections = [PlanSection("Consequences", gravest_first, is_essential=True)]
        sections += differences.changed_sections(changes, comparer, self._phrases)
        for dag in pairing.added:
            if not any(pair.after is dag for pair in pairing.renamed):
                sections.append(differences.added_section(dag, comparer, self._phrases))
        unused = self._unused_files(reach, files, pairing)
        left_out = caveats.not_compared(pairing, folder, unused, self._changed.submodules, self._phrases)
        sections.append(PlanSection("Not compared", tuple(left_out), is_essential=True))
        return replace(
            plan,
            sections=tuple(section for section in sections if section.items),
            added=len(pairing.added),
            changed=len(changed_ids),
            removed=len(pairing.removed),
        )

    def _pair(self, folder: Mapping[str, FileRecord], reach: Reach) -> Pairing:
        """`folder` has the catalog's records, by the path in the Dag folder."""
        reached = {
            name for name, record in folder.items() if reach.reaches(record) and not record.is_left_out
        }
        answer = BaseAnswer(frozenset(folder), {})
        if self._base:
            self._base.send(BaseRequest(tuple(reached), frozenset(folder)))
        records = self._describe(folder, reached)
        if self._base:
            answer = self._base.answer()
        # As after a change of `.airflowignore`.
        newly_listed = {name for name in folder.keys() - answer.listing if not folder[name].is_left_out}
        records |= self._describe(folder, newly_listed - reached)

        head = Side(records, {name: usage_of(record) for name, record in folder.items()})
        old_records = {}
        for name, record in answer.records.items():
            if name in records or name not in folder:
                old_records[name] = record
        old_usages = {name: usage for name, usage in head.usages.items() if name not in records}
        base = Side(
            old_records, old_usages | {name: usage_of(record) for name, record in old_records.items()}
        )
        strays = []
        for side in (head, base):
            for name, record in side.records.items():
                doubt = caveats.doubt_about(record)
                if doubt:
                    side.doubts[name] = self._in_working_tree(doubt)
        for name, record in old_records.items():
            stray_reads = reach.stray_reads(record)
            if stray_reads:
                strays.append(name)
                base.doubts[name] = f"reads the working tree's {self._phrases.path(stray_reads[0])}"
        untouched = [dag.dag_id for name in folder.keys() - records.keys() for dag in folder[name].dags]
        return Pairing(base, head, untouched, strays)

    def _describe(self, folder: Mapping[str, FileRecord], names: set[str]) -> dict[str, FileRecord]:
        by_path = {folder[name].path: name for name in names}
        records = parse_for_plan(self._provider, by_path, (BEHAVIOUR,), self._viewpoint_of_head())
        return {by_path[record.path]: record for record in records}

    def _backlogs(self, grown: Sequence[GrownCatchup], head: Side) -> dict[str, Backlog]:
        ranges: dict[str, dict[str, object]] = {}
        for growth in grown:
            ranges.setdefault(head.records[growth.dag.file].path, {})[growth.dag.dag_id] = growth.covered
        job = Job("", str(bundle_root(self._provider.folder)), (BACKLOG,), moment=self._moment)
        backlogs = {}
        for record in self._provider.pool.parse(
            list(ranges), lambda path: replace(job, path=path, argument=ranges[path])
        ):
            if BACKLOG.name in record.facts:
                for backlog in codec.decode(FileBacklogs, record.facts[BACKLOG.name]).backlogs:
                    backlogs[backlog.dag_id] = backlog
        return backlogs

    def _unused_files(self, reach: Reach, files: NamedFiles, pairing: Pairing) -> list[str]:
        """The changed files in Airflow's folders that no Dag file reads and no task names."""
        layout = self._provider.sandbox.layout
        folders = [
            path.resolve() for path in (layout.dags, layout.plugins, layout.config, layout.include) if path
        ]
        unused = []
        for path in sorted((self._changed.added | self._changed.modified) - files.named):
            is_deployed = any(Path(path).is_relative_to(folder) for folder in folders)
            if is_deployed and not reach.was_read(path) and not files.was_only_moved(path):
                unused.append(path)
        return unused

    def _masker(self, records: Sequence[FileRecord]) -> masking.Masker:
        """Each side has masked what it read. This masks what only the other read, as a password moved to a Variable."""
        secrets = environment_secrets(os.environ) | seeded_secrets(self._provider.sandbox.seeds)
        sources = {path for record in records for path in (record.path, *record.sources)}
        dags = [dag for record in records for dag in record.dags]
        long_secrets = {text: label for text, label in secrets.items() if len(text) >= LONG}
        return masking.Masker(long_secrets, lambda: masking.public_text(sources, dags))
