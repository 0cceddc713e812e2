"""The live DagBag, parsed in pytest's own process so that tests get Airflow's real objects.

It lends nothing to the corpus: what this process has imported cannot be known to be harmless.
"""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_windtunnel.compat import processor
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing.corpus import CorpusProvider
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.placeholders import furthest
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.parsing.user_code import forget_module, read_source
from pytest_windtunnel.sandbox.layout import bundle_root

# A file that mentions one of these could end pytest, so a child tries it first. Trying all would double the time.
_RISKY = re.compile(rb"\b(ctypes|cffi|faulthandler|_exit|abort|kill|killpg|raise_signal|execv\w*)\b")


def fill_bag(provider: CorpusProvider) -> Any:
    provider.require_folder()
    try:
        paths = processor.list_files(provider.folder)[0]
    except RuntimeError as error:
        raise WindtunnelError(
            f"Airflow cannot list the Dag folder, and neither will production: {error}"
        ) from None
    paths = [path for path in paths if not provider.settings.reason_to_skip(path)]
    root, bag, stats = str(bundle_root(provider.folder)), processor.empty_bag(provider.folder), []
    if root not in sys.path:
        sys.path.append(root)
    risky = [path for path in paths if path.endswith(".py") and _RISKY.search(read_source(path))]
    for record in provider.pool.parse(risky, lambda path: Job(path, root)):
        for failure in record.failures:
            if failure.kind in ("crash", "exit", "timeout"):
                bag.import_errors[record.path] = str(failure)
    # As in production, a deprecation must not become an import error through pytest's `filterwarnings`.
    with warnings.catch_warnings(), wrapped(os, "_exit", partial(_refuse_to_exit, os.getpid())):
        warnings.simplefilter("ignore")
        for path in [path for path in paths if path not in bag.import_errors]:
            file = _load(provider, bag, Job(path, root))
            stats.append((path.removeprefix(f"{root}/"), file.seconds, file.dags))
    processor.set_stats(bag, stats)
    if not bag.dags and not bag.import_errors:
        raise provider.emptiness(len(paths))
    return bag


def _refuse_to_exit(pid: int, real: Callable[[int], None], status: int) -> None:
    """For an exit in a helper, where no look at the Dag file's text finds it."""
    if os.getpid() == pid:
        raise SystemExit(status)
    real(status)


def _load(provider: CorpusProvider, bag: Any, job: Job) -> ParsedFile:
    """Adds one file to the bag, on placeholders if it needs them."""
    earlier_errors = set(bag.import_errors)

    def attempt(job: Job, earlier: ParsedFile | None) -> tuple[ParsedFile, FileRecord]:
        if earlier:
            _undo(earlier, bag)
        file = ParsedFile(job, provider.pool.state, provider.pool.user_code)
        file.load(bag)
        return file, FileRecord(job.path, failures=tuple(file.failures), lookups=file.lookups.seen)

    file, record = attempt(job, None)
    best_job, best = job, record
    while provider.settings.parse_secrets != "off" and (policy := job.placeholders.after(record)):
        file, record = attempt(job := replace(job, placeholders=policy), file)
        if furthest(best, record) is record:
            best_job, best = job, record
    if best is not record:
        file, record = attempt(best_job, file)
    provider.on_placeholders += [record] if record.placeholders else []
    for name in bag.import_errors.keys() - earlier_errors:
        bag.import_errors[name] = file.masker.text(bag.import_errors[name])
    return file


def _undo(file: ParsedFile, bag: Any) -> None:
    """The next try must run the helpers again, which hold the values of this one."""
    bag.import_errors.pop(file.path, None)
    for dag in file.dags:
        bag.dags.pop(dag.dag_id, None)
    for name in sorted(file.modules.keys() & sys.modules.keys(), reverse=True):
        forget_module(name)
