"""What the Dag processor does with a folder: it starts, lists the files, loads each one and serializes its Dags."""

from __future__ import annotations

import ast
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from pytest_windtunnel.compat import names, storage
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.compat.version import AIRFLOW

_SECTION = "dag_processor" if AIRFLOW >= (3, 0) else "scheduler"
BUNDLE = "dags-folder"
# Airflow runs a Dag file as the module `unusual_prefix_<hash of its path>_<stem>`.
GENERATED = "unusual_prefix_"


def safe_mode() -> bool:
    return names.conf.getboolean("core", "dag_discovery_safe_mode")


def import_timeout(path: str) -> float:
    """0 or less means none. Local settings may answer differently for each file."""
    return float(names.settings.get_dagbag_import_timeout(path))


def processor_timeout() -> float:
    return names.conf.getfloat("dag_processor" if AIRFLOW >= (3, 0) else "core", "dag_file_processor_timeout")


def load_plugins() -> dict[str, str]:
    """The processor loads plugins before it forks, to find listeners. Returns the errors by source."""
    names.settings.configure_vars()  # A conftest may have imported Airflow with the tests' folders.
    manager = names.plugins_manager
    manager.ensure_plugins_loaded()
    return dict(manager.get_import_errors() if AIRFLOW >= (3, 2) else manager.import_errors)


def use_private_database(fill: Callable[[Path], None]) -> None:
    """On Airflow 2 a Dag file may query the database. Each process that does gets a SQLite file of its own."""
    if AIRFLOW >= (3, 0):
        return
    from sqlalchemy import event

    settings = names.settings
    home = Path(settings.AIRFLOW_HOME)
    os.environ["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = f"sqlite:///{home / 'parse.db'}"
    settings.configure_vars()
    settings.configure_orm(disable_connection_pool=True)

    @event.listens_for(settings.engine, "do_connect")
    def connect(dialect: Any, record: Any, args: list[str], params: Any) -> None:
        path = home / f"parse-{os.getpid()}.db"
        if not path.exists():
            fill(path)
        args[0] = str(path)


def mend_encryption() -> None:
    """Before 3.2 a Connection cannot even be built from the environment without it."""
    if AIRFLOW < (3, 2):
        from pytest_windtunnel.compat.encryption import load_encryption_key

        load_encryption_key()


def become_parser() -> None:
    """A parsing process runs no code of operator links. On Airflow 3 it has a supervisor and no database."""
    names.DagSerialization._load_operator_extra_links = False
    if AIRFLOW >= (3, 0):
        os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "client"
        names.task_runner.SUPERVISOR_COMMS = _EmptyDeployment()
        names.block_orm_access()


class _EmptyDeployment:
    """The supervisor of a deployment without any data. Seeds answer before it is asked."""

    def send(self, msg: Any) -> Any:
        comms, errors = names.comms, names.ErrorType
        match type(msg).__name__:
            case "GetVariable":
                return comms.ErrorResponse(error=errors.VARIABLE_NOT_FOUND, detail={"key": msg.key})
            case "GetConnection":
                return comms.ErrorResponse(error=errors.CONNECTION_NOT_FOUND, detail={"conn_id": msg.conn_id})
            case "GetTICount":
                return comms.TICount(count=0)
            case "GetTaskStates":
                return comms.TaskStatesResult(task_states={})
            case "GetPreviousDagRun":
                return comms.PreviousDagRunResult(dag_run=None)
            case "GetXCom":
                return comms.XComResult(key=msg.key, value=None)
        return comms.OKResponse(ok=True)

    async def asend(self, msg: Any) -> Any:
        return self.send(msg)


def list_files(folder: Path) -> tuple[list[str], list[str]]:
    """The files that production imports, and those that it passes over only because of safe mode."""
    extra: dict[str, Any] = {} if AIRFLOW >= (3, 0) else {"include_examples": False}
    candidates = sorted(names.file_utils.list_py_file_paths(str(folder), safe_mode=False, **extra))
    safe = safe_mode()
    wanted = {path for path in candidates if _might_hold_dag(path, safe)}
    return sorted(wanted), [path for path in candidates if path not in wanted]


def _might_hold_dag(path: str, safe: bool) -> bool:
    try:
        return names.file_utils.might_contain_dag(path, safe)
    except OSError:
        # Production only logs an unreadable file. Parsing it reports the cause.
        return True


def imported_ahead(tree: ast.Module) -> list[str]:
    """The modules of a Dag file that the processor imports before it forks, outside the file's timeout."""
    if not names.conf.getboolean(_SECTION, "parsing_pre_import_modules", fallback=True):
        return []
    return [name for name in names.find_imported_modules(tree) if name.startswith("airflow.")]


class LoadError(NamedTuple):
    # The Dag file, or the member of a zip.
    path: str
    error: BaseException
    # The Dag that was rejected, if the import itself went through.
    dag: Any = None


class Refused(Exception):
    """Airflow records an import error for which it raised nothing."""


class _ErrorLog:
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
        options["bundle_name"] = BUNDLE
    return names.DagBag(dag_folder=str(folder), collect_dags=False, **options)


def refusal(path: str, root: Path) -> LoadError | None:
    """Airflow can be set to refuse a file with runtime-varying arguments before it imports it."""
    level = names.conf.get("dag_processor", "dag_version_inflation_check_level", fallback="")
    if level != "error" or not names.check_dag_file_stability:
        return None
    errors = names.check_dag_file_stability(path).get_error_format_dict(path, root)
    return LoadError(path, Refused(*errors.values())) if errors else None


def load_file(bag: Any, path: str) -> tuple[list[Any], list[LoadError]]:
    """The Dags that Airflow accepts, by id, and the exceptions that the bag reduces to text."""

    def keep_segv(real: Callable[..., Any], number: int, handler: Any) -> Any:
        # Airflow's handler returns to the faulting instruction, which turns a crash into a hang.
        return signal.SIG_DFL if number == signal.SIGSEGV else real(number, handler)

    log, known = _ErrorLog(path), dict(bag.import_errors)
    with ExitStack() as patches:
        patches.enter_context(wrapped(signal, "signal", keep_segv))
        patches.enter_context(replaced(bag, "_log", log))
        if names.python_importer:
            patches.enter_context(replaced(names.python_importer, "log", log))
        try:
            # The listing has applied safe mode already, except to the members of a zip.
            is_safe = not path.endswith(".py") and safe_mode()
            dags = bag.process_file(path, only_if_updated=False, safe_mode=is_safe)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # Airflow 2 lets SystemExit end the parsing process, and the file's Dags never appear.
            bag.import_errors[path] = f"{type(error).__name__}: {error}"
            return [], [LoadError(path, error)]
    texts = [text for name, text in bag.import_errors.items() if known.get(name) != text]
    errors = log.errors or [LoadError(path, Refused(text)) for text in texts]
    # Airflow 2 lists a SubDag twice when the file also holds it in a variable.
    bagged = {dag.dag_id: dag for dag in dags if bag.dags.get(dag.dag_id) is dag}
    return [bagged[dag_id] for dag_id in sorted(bagged)], [*errors, *_source_errors(list(bagged.values()))]


def _source_errors(dags: list[Any]) -> Iterator[LoadError]:
    """The processor stores each Dag's source as text, whatever encoding the file declares."""
    for fileloc in sorted({dag.fileloc for dag in dags}):
        try:
            with names.file_utils.open_maybe_zipped(fileloc, "r") as file:
                file.read()
        except UnicodeDecodeError as error:
            yield LoadError(fileloc, error.with_traceback(None))


def set_stats(bag: Any, files: list[tuple[str, float, list[Any]]]) -> None:
    """What `collect_dags` would have left, from each file's name, seconds and Dags."""
    bag.dagbag_stats = []
    for name, seconds, dags in sorted(files, key=lambda file: -file[1]):
        values = name, timedelta(seconds=seconds), len(dags), sum(len(dag.tasks) for dag in dags)
        padded = (*values, str([dag.dag_id for dag in dags]), 0, None, None)
        bag.dagbag_stats.append(names.FileLoadStat(*padded[: len(names.FileLoadStat._fields)]))


def as_dict(dag: Any) -> dict[str, Any]:
    """`to_dict` checks the schema; `serialize_dag` alone would not."""
    return names.DagSerialization.to_dict(dag)


def serialize(dag: Any) -> str:
    """JSON text, as the database would get it."""
    return json.dumps(storage.as_sent(as_dict(dag)), sort_keys=True)


def deserialize(text: str) -> Any:
    return names.DagSerialization.from_dict(json.loads(text))
