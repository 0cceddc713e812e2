"""Load one file with Airflow's own DagBag, and keep the exceptions that it reduces to text."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from airflow.configuration import conf
from airflow.utils.file import open_maybe_zipped

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 2):
    from airflow.dag_processing.dagbag import DagBag, FileLoadStat
    from airflow.dag_processing.importers import python_importer
else:
    from airflow.models.dagbag import DagBag, FileLoadStat

_BUNDLE = "dags-folder"


class LoadError(NamedTuple):
    # The Dag file, or the member of a zip.
    path: str
    error: BaseException
    # The Dag that was rejected, if the import itself went through.
    dag: Any = None


class Loaded(NamedTuple):
    dags: list[Any]
    errors: list[LoadError]


class Refused(Exception):
    """Airflow records an import error for which it raised nothing."""


class _Log:
    """Takes the place of the bag's logger, whose `exception` is called wherever the bag catches one."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.errors: list[LoadError] = []

    def exception(self, *args: Any, **kwargs: Any) -> None:
        error, scope = sys.exc_info()[1], sys._getframe(1).f_locals
        # The inner `bag_dag` raises again, and its caller logs the same fault.
        if error and not sys._getframe(1).f_code.co_name.endswith("bag_dag"):
            self.errors.append(LoadError(scope.get("fileloc", self._path), error, scope.get("dag")))

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def empty_bag(folder: Path, root: Path | None = None) -> Any:
    options: dict[str, Any] = {"include_examples": False} if AIRFLOW < (3, 2) else {}
    if root and AIRFLOW >= (3, 0):
        options |= {"bundle_path": root, "load_op_links": False}
    if root and AIRFLOW >= (3, 2):
        options["bundle_name"] = _BUNDLE
    return DagBag(dag_folder=str(folder), collect_dags=False, **options)


def load_file(bag: Any, path: str, *, safe_mode: bool) -> Loaded:
    log = _Log(path)
    known = dict(bag.import_errors)
    with _quietly(bag, log):
        try:
            dags = bag.process_file(path, only_if_updated=False, safe_mode=safe_mode)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # Airflow 2 lets SystemExit end the parsing process, and the file's Dags never appear.
            bag.import_errors[path] = f"{type(error).__name__}: {error}"
            return Loaded([], [LoadError(path, error)])
    texts = [text for name, text in bag.import_errors.items() if known.get(name) != text]
    errors = log.errors or [LoadError(path, Refused(text)) for text in texts]
    # Airflow 2 lists a SubDag twice when the file also holds it in a variable.
    bagged = {dag.dag_id: dag for dag in dags if bag.dags.get(dag.dag_id) is dag}
    return Loaded([bagged[dag_id] for dag_id in sorted(bagged)], errors)


@contextmanager
def _quietly(bag: Any, log: _Log) -> Iterator[None]:
    def keep_segv(real: Callable[..., Any], number: int, handler: Any) -> Any:
        # Airflow's handler returns to the faulting instruction, which turns a crash into a hang.
        return signal.SIG_DFL if number == signal.SIGSEGV else real(number, handler)

    with ExitStack() as patches:
        patches.enter_context(wrapped(signal, "signal", keep_segv))
        patches.callback(setattr, bag, "_log", bag._log)
        bag._log = log
        if AIRFLOW >= (3, 2):
            patches.callback(setattr, python_importer, "log", python_importer.log)
            python_importer.log = log
        yield


def set_stats(bag: Any, files: list[tuple[str, float, list[Any]]]) -> None:
    """What `collect_dags` would have left, from each file's name, seconds and Dags."""
    bag.dagbag_stats = []
    for name, seconds, dags in sorted(files, key=lambda file: -file[1]):
        values = name, timedelta(seconds=seconds), len(dags), sum(len(dag.tasks) for dag in dags)
        padded = (*values, str([dag.dag_id for dag in dags]), 0, None, None)
        bag.dagbag_stats.append(FileLoadStat(*padded[: len(FileLoadStat._fields)]))


def refusal(path: str, root: Path) -> LoadError | None:
    """Airflow can be set to refuse a file with runtime-varying arguments before it imports it."""
    if conf.get("dag_processor", "dag_version_inflation_check_level", fallback="") != "error" or AIRFLOW < (
        3,
        2,
    ):
        return None
    from airflow.utils.dag_version_inflation_checker import check_dag_file_stability

    errors = check_dag_file_stability(path).get_error_format_dict(path, root)
    return LoadError(path, Refused(*errors.values())) if errors else None


def storage_errors(dags: list[Any]) -> Iterator[LoadError]:
    """The processor stores each Dag's source as text, whatever encoding the file declares."""
    for fileloc in sorted({dag.fileloc for dag in dags}):
        try:
            with open_maybe_zipped(fileloc, "r") as file:
                file.read()
        except UnicodeDecodeError as error:
            yield LoadError(fileloc, error.with_traceback(None))


def is_timeout(error: BaseException) -> bool:
    return type(error).__name__ == "AirflowTaskTimeout"
