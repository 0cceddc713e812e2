"""The live DagBag, and single Dags by their id, parsed in pytest's own process so that tests get real objects.

It lends nothing to the corpus: what this process has imported cannot be known to be harmless.
"""

from __future__ import annotations

import ast
import difflib
import os
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

from pytest_windtunnel.compat import names, processor
from pytest_windtunnel.compat.alarm import alarm_kept
from pytest_windtunnel.compat.listing import list_files
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing.corpus import CorpusProvider
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.lookups.placeholders import furthest
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.parsing.user_code import forget_module, parse_source, read_source
from pytest_windtunnel.sandbox.layout import bundle_root

# A file that mentions one of these could end pytest, so a child tries it first. Trying all would double the time.
_RISKY = re.compile(rb"\b(ctypes|cffi|faulthandler|_exit|abort|kill|killpg|raise_signal|execv\w*)\b")
_MOST_ERRORS = 5


def fill_bag(provider: CorpusProvider) -> Any:
    paths = _list_files(provider)
    bag = _bag_of(provider, paths)
    if not bag.dags and not bag.import_errors:
        raise provider.emptiness(len(paths))
    return bag


class DagFinder:
    """Imports the one file that holds a Dag. Where the files' text does not say which, child processes find out."""

    def __init__(self, provider: CorpusProvider) -> None:
        provider.sandbox.copies.mend()
        self._provider = provider
        self._paths: dict[str, str | None] = {}
        self._given: WeakValueDictionary[int, Any] = WeakValueDictionary()

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        return {path: read_source(path) for path in _list_files(self._provider)}

    def require(self, dag_id: str) -> Any:
        __tracebackhide__ = True
        if (dag := self.find(dag_id)) is not None:
            return dag
        corpus = self._provider.nonempty_corpus()
        nearest = difflib.get_close_matches(dag_id, corpus.dags, cutoff=0)
        lines = [
            f"No Dag {dag_id!r} is in {self._provider.folder}. The nearest ids: {', '.join(nearest) or 'none'}."
        ]
        lines += [
            f"{path} does not import: {text.splitlines()[-1]}" for path, text in corpus.import_errors.items()
        ]
        raise WindtunnelError("\n".join(lines[: 1 + _MOST_ERRORS]))

    def find(self, dag_id: str) -> Any:
        """A new Dag object at each call, or None."""
        __tracebackhide__ = True
        if dag_id not in self._paths:
            self._paths[dag_id] = self._declaring_file(dag_id) or self._parsed_file(dag_id)
        dag = self._import(dag_id)
        if dag is None and self._paths[dag_id] and (path := self._parsed_file(dag_id)) != self._paths[dag_id]:
            # The file only looked as if it made the Dag.
            self._paths[dag_id] = path
            return self._import(dag_id)
        return dag

    def has_given(self, dag: Any) -> bool:
        return id(dag) in self._given

    def started_by_assets(self) -> list[Any]:
        """Each Dag that may be. A record names a timetable's class, and not the assets that it waits for."""
        __tracebackhide__ = True
        parsed = self._provider.corpus().dags.values()
        wanted = {dag.dag_id: dag.fileloc for dag in parsed if re.search("Asset|Dataset", dag.schedule or "")}
        bag = _bag_of(self._provider, sorted({self._listed(file) for file in wanted.values()}))
        return [self._give(dag) for dag_id, dag in bag.dags.items() if dag_id in wanted]

    def _import(self, dag_id: str) -> Any:
        __tracebackhide__ = True
        if (path := self._paths[dag_id]) is None:
            return None
        # As on a worker, where a factory may build only the Dag that is asked for.
        with names.parsing_context(dag_id=dag_id):
            bag = _bag_of(self._provider, [path])
        if dag_id not in bag.dags and bag.import_errors:
            errors = "\n".join(bag.import_errors.values())
            raise WindtunnelError(f"{path}, the file of Dag {dag_id!r}, does not import:\n{errors}")
        return self._give(bag.dags[dag_id]) if dag_id in bag.dags else None

    def _give(self, dag: Any) -> Any:
        self._given[id(dag)] = dag
        return dag

    def _spelling(self, dag_id: str) -> list[str]:
        text = dag_id.encode()
        word = re.compile(rb"(?<![\w.-])%s(?![\w.-])" % re.escape(text))
        return [path for path, source in self._sources.items() if text in source and word.search(source)]

    def _declaring_file(self, dag_id: str) -> str | None:
        found = [path for path in self._spelling(dag_id) if dag_id in _declared_ids(self._sources[path])]
        return found[0] if len(found) == 1 else None

    def _parsed_file(self, dag_id: str) -> str | None:
        """The files that spell the id are tried before the whole folder."""
        __tracebackhide__ = True
        provider, root = self._provider, str(bundle_root(self._provider.folder))
        records = provider.pool.parse(self._spelling(dag_id), lambda path: Job(path, root))
        found = sorted(record.path for record in records if any(dag.dag_id == dag_id for dag in record.dags))
        if len(found) > 1:
            raise WindtunnelError(f"Dag {dag_id!r} is defined in each of {', '.join(found)}.")
        if found:
            return found[0]
        dag = provider.corpus().dags.get(dag_id)
        return self._listed(dag.fileloc) if dag else None

    def _listed(self, fileloc: str) -> str:
        """The file that was parsed to make a Dag with this location, which may be a zip or a factory's caller."""
        files = self._provider.corpus().folder.files
        return next(file.path for file in files if any(dag.fileloc == fileloc for dag in file.dags))


def _declared_ids(source: bytes) -> set[object]:
    """The ids in `DAG("id")`, `DAG(dag_id=CONSTANT)` and `@dag`."""
    tree = parse_source(source)
    constants = {
        ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)
    }

    def makes_dag(node: ast.expr) -> bool:
        return ast.unparse(node.func if isinstance(node, ast.Call) else node).rpartition(".")[2] in (
            "DAG",
            "dag",
        )

    def given_id(node: ast.expr) -> ast.expr | None:
        if not isinstance(node, ast.Call):
            return None
        return next(iter([*node.args, *(word.value for word in node.keywords if word.arg == "dag_id")]), None)

    ids: set[object] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and makes_dag(node) and (given := given_id(node)):
            value = constants.get(ast.unparse(given), given)
            ids.add(value.value if isinstance(value, ast.Constant) else None)
        elif isinstance(node, ast.FunctionDef):
            ids.update(node.name for above in node.decorator_list if makes_dag(above) and not given_id(above))
    return ids


def _list_files(provider: CorpusProvider) -> list[str]:
    provider.require_folder()
    paths = list_files(provider.folder).imported
    return [path for path in paths if not provider.settings.reason_to_skip(path)]


def _bag_of(provider: CorpusProvider, paths: list[str]) -> Any:
    root, bag, stats = str(bundle_root(provider.folder)), processor.empty_bag(provider.folder), []
    if root not in sys.path:
        sys.path.append(root)
    risky = [path for path in paths if path.endswith(".py") and _RISKY.search(read_source(path))]
    for record in provider.pool.parse(risky, lambda path: Job(path, root)):
        for failure in record.failures:
            if failure.kind in ("crash", "exit", "timeout"):
                bag.import_errors[record.path] = str(failure)
    # As in production, a deprecation must not become an import error through pytest's `filterwarnings`.
    with warnings.catch_warnings(), wrapped(os, "_exit", partial(_refuse_to_exit, os.getpid())), alarm_kept():
        warnings.simplefilter("ignore")
        for path in [path for path in paths if path not in bag.import_errors]:
            file = _load(provider, bag, Job(path, root))
            stats.append((path.removeprefix(f"{root}/"), file.seconds, file.dags))
    processor.set_stats(bag, stats)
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
        file.load(bag, in_pytest=True)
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
        bag.import_errors[name] = file.masker.message(bag.import_errors[name])
    return file


def _undo(file: ParsedFile, bag: Any) -> None:
    """The next try must run the helpers again, which hold the values of this one."""
    bag.import_errors.pop(file.path, None)
    for dag in file.dags:
        bag.dags.pop(dag.dag_id, None)
    for name in sorted(file.modules.keys() & sys.modules.keys(), reverse=True):
        forget_module(name)
