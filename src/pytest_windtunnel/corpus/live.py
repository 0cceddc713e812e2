"""The live DagBag, parsed in pytest's own process so that tests get Airflow's real objects."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_windtunnel.compat.parsing import loading, processor
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.corpus import codec, reusable
from pytest_windtunnel.corpus.inspection import Inspection
from pytest_windtunnel.corpus.jobs import Job
from pytest_windtunnel.corpus.masking import Masker
from pytest_windtunnel.corpus.placeholders import Placeholders, furthest
from pytest_windtunnel.corpus.provider import Provider
from pytest_windtunnel.corpus.records import FileRecord
from pytest_windtunnel.corpus.usercode import UserCode
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.sandbox.layout import bundle_root

# A file that mentions one of these could end pytest, so a child tries it first.
_RISKY = re.compile(rb"\b(ctypes|cffi|faulthandler|_exit|abort|kill|killpg|raise_signal|execv\w*)\b")


def fill_bag(provider: Provider) -> Any:
    provider.require_folder()
    try:
        paths = processor.list_files(provider.folder)[0]
    except RuntimeError as error:
        raise WindtunnelError(
            f"Airflow cannot list the Dag folder, and neither will production: {error}"
        ) from None
    filler = _Filler(provider)
    fatal = filler.fatal_files(paths)
    # As in production, a deprecation must not become an import error through pytest's `filterwarnings`.
    with warnings.catch_warnings(), wrapped(os, "_exit", partial(_refuse_to_exit, os.getpid())):
        warnings.simplefilter("ignore")
        for path in paths:
            if path in fatal:
                filler.bag.import_errors[path] = fatal[path]
            else:
                filler.load(path)
    loading.set_stats(filler.bag, filler.stats)
    if not filler.bag.dags and not filler.bag.import_errors:
        raise provider.emptiness(len(paths))
    return filler.bag


def _refuse_to_exit(pid: int, real: Callable[[int], None], status: int) -> None:
    """For an exit in a helper, where no look at the Dag file's text finds it."""
    if os.getpid() == pid:
        raise SystemExit(status)
    real(status)


class _Filler:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._setup = provider.parser.setup
        self._root = str(bundle_root(provider.folder))
        self._user_code = UserCode(self._setup.folders)
        self.bag = loading.empty_bag(provider.folder)
        self.stats: list[tuple[str, float, list[Any]]] = []
        # Once false it stays so: a change to this process may affect every later file.
        self._pristine = provider.is_wanted and not provider.is_built and reusable.starts_from(self._setup)
        if self._root not in sys.path:
            sys.path.append(self._root)

    def fatal_files(self, paths: list[str]) -> dict[str, str]:
        risky = [path for path in paths if path.endswith(".py") and _RISKY.search(Path(path).read_bytes())]
        records = list(self._provider.parser.parse(risky, self._job))
        self._provider.known.update((record.path, record) for record in records)
        return {
            record.path: str(failure)
            for record in records
            for failure in record.failures
            if failure.kind in ("crash", "exit", "timeout")
        }

    def load(self, path: str) -> None:
        secrets: set[str] = set()
        import_path = list(sys.path)
        job = self._job(path)
        inspection, so_far = self._try(job, secrets)
        best, best_job = so_far, job
        while following := self._following(job.placeholders, so_far):
            self._undo(inspection)
            inspection, so_far = self._try(job := replace(job, placeholders=following), secrets)
            if furthest(best, so_far) is so_far:
                best, best_job = so_far, job
        if best is not so_far:
            self._undo(inspection)
            inspection, so_far = self._try(best_job, secrets)
        scene = inspection.scene
        self._provider.on_placeholders += [so_far] if so_far.placeholders else []
        if secrets:
            self.bag.import_errors.update(
                {name: Masker(secrets).text(text) for name, text in self.bag.import_errors.items()}
            )
        self.stats.append((path.removeprefix(f"{self._root}/"), inspection.seconds, scene.dags))
        if self._pristine:
            unchanged = sys.path == import_path and reusable.starts_from(self._setup)
            self._pristine = unchanged and reusable.keeps_to_itself(scene)
        # Failures and lookups may come from this process's database, paths or other Dags.
        if self._pristine and not (so_far.failures or so_far.lookups or reusable.uses_patched_classes(scene)):
            self._provider.known[path] = codec.loads(FileRecord, codec.dumps(inspection.record()))

    def _try(self, job: Job, secrets: set[str]) -> tuple[Inspection, FileRecord]:
        inspection = Inspection(job, self._setup, self._user_code, secrets.update)
        inspection.load(self.bag)
        failures = tuple(inspection.scene.failures)
        return inspection, FileRecord(job.path, failures=failures, lookups=inspection.lookups.seen)

    def _undo(self, inspection: Inspection) -> None:
        """The next try must run the helpers again, which hold the values of this one."""
        self.bag.import_errors.pop(inspection.scene.locator.path, None)
        for dag in inspection.scene.dags:
            self.bag.dags.pop(dag.dag_id, None)
        for name in inspection.scene.modules:
            module = sys.modules.pop(name, None)
            parent, _, child = name.rpartition(".")
            if module and getattr(sys.modules.get(parent), child, None) is module:
                delattr(sys.modules[parent], child)

    def _following(self, placeholders: Placeholders, record: FileRecord) -> Placeholders | None:
        return None if self._provider.settings.parse_secrets == "off" else placeholders.after(record)

    def _job(self, path: str) -> Job:
        return Job(path, self._root, self._provider.wants)
