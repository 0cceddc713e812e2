"""What the Dag processor does with a file: it starts, loads the file and serializes its Dags."""

from __future__ import annotations

import ast
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from pytest_windtunnel.compat import names, storage
from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.compat.version import AIRFLOW

BUNDLE = "dags-folder"
# Airflow runs a Dag file as the module `unusual_prefix_<hash of its path>_<stem>`.
GENERATED = "unusual_prefix_"


def safe_mode() -> bool:
    return names.conf.getboolean("core", "dag_discovery_safe_mode")


def import_timeout(path: str) -> float:
    """The seconds that this file may take to import, which local settings may decide. 0 or less means no limit."""
    return float(names.settings.get_dagbag_import_timeout(path))


def processor_timeout() -> float:
    """The seconds after which production kills the process that parses a file."""
    if AIRFLOW >= (3, 0):
        return names.conf.getfloat("dag_processor", "dag_file_processor_timeout")
    return names.conf.getfloat("core", "dag_file_processor_timeout")


def load_plugins() -> dict[str, str]:
    """Load the plugins, as the processor does before it forks, and return their errors by source."""
    names.settings.configure_vars()  # A conftest may have imported Airflow with the tests' folders.
    manager = names.plugins_manager
    manager.ensure_plugins_loaded()
    if AIRFLOW >= (3, 2):
        return dict(manager.get_import_errors())
    return dict(manager.import_errors)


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
    def connect(dialect: object, record: object, args: list[str], params: object) -> None:
        path = _own_database()
        if not path.exists():
            fill(path)
        args[0] = str(path)


def has_used_database() -> bool:
    """Whether this parsing process has opened its database, which lacks production's rows."""
    return AIRFLOW < (3, 0) and _own_database().exists()


def _own_database() -> Path:
    return Path(names.settings.AIRFLOW_HOME, f"parse-{os.getpid()}.db")


def become_parser() -> None:
    """Act as a parsing process, which runs no code of operator links. On Airflow 3 it has no database either."""
    names.write(names.DagSerialization, "loads_operator_links", False)
    if AIRFLOW >= (3, 0):
        os.environ[names.PROCESS_CONTEXT] = "client"
        names.task_runner.SUPERVISOR_COMMS = _EmptyDeployment()
        names.block_orm_access()


class _EmptyDeployment:
    """The supervisor of a deployment without any data. Seeds answer before it is asked."""

    def send(self, msg: Any) -> object:
        comms = names.comms
        match type(msg).__name__:
            case "GetVariable":
                return comms.ErrorResponse(error=names.ErrorType.VARIABLE_NOT_FOUND, detail={"key": msg.key})
            case "GetConnection":
                detail = {"conn_id": msg.conn_id}
                return comms.ErrorResponse(error=names.ErrorType.CONNECTION_NOT_FOUND, detail=detail)
            case "GetTICount":
                return comms.TICount(count=0)
            case "GetTaskStates":
                return comms.TaskStatesResult(task_states={})
            case "GetPreviousDagRun":
                return comms.PreviousDagRunResult(dag_run=None)
            case "GetXCom":
                return comms.XComResult(key=msg.key, value=None)
        return comms.OKResponse(ok=True)

    async def asend(self, msg: object) -> object:
        return self.send(msg)


def imported_ahead(tree: ast.Module) -> list[str]:
    """The modules of a Dag file that the processor imports before it forks, outside the file's timeout."""
    section = "scheduler"
    if AIRFLOW >= (3, 0):
        section = "dag_processor"
    if not names.conf.getboolean(section, "parsing_pre_import_modules", fallback=True):
        return []
    return [name for name in names.find_imported_modules(tree) if name.startswith("airflow.")]


class LoadError(NamedTuple):
    """An exception that makes Airflow record an import error."""

    # The Dag file, or the member of a zip.
    path: str
    error: BaseException
    # The Dag that was rejected, if the import itself went through.
    dag: Dag | None = None


class Refused(Exception):
    """Airflow records an import error for which it raised nothing."""


class _ErrorLog:
    """Takes the place of the bag's logger, whose `exception` is called wherever the bag catches one."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.errors: list[LoadError] = []

    def exception(self, *args: object, **kwargs: object) -> None:
        _, error, _ = sys.exc_info()
        catcher = sys._getframe(1)
        if error is None or _is_reported_elsewhere(catcher):
            return
        variables = catcher.f_locals
        path = variables.get("fileloc", self._path)
        if "definition" in variables:
            path = repr(variables["definition"])
        self.errors.append(LoadError(path, error, variables.get("dag")))

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def _is_reported_elsewhere(catcher: FrameType) -> bool:
    """Whether this function of the bag logs an error that we also learn of in another way."""
    function = catcher.f_code.co_name
    # These raise the error again, and their caller logs it too.
    if function.endswith("bag_dag") or function == names.spelling("add_to_bag"):
        return True
    # It could not read the source, which `_source_errors` judges.
    return function == names.spelling("process_definition")


def empty_bag(folder: Path, root: Path | None = None) -> Any:
    """A `DagBag` that has loaded nothing. With `root`, it is the processor's, for the bundle at that path."""
    options: dict[str, object] = {}
    if AIRFLOW < (3, 2):
        options["include_examples"] = False
    if root and AIRFLOW >= (3, 0):
        options["bundle_path"] = root
        options["load_op_links"] = False
    if root and AIRFLOW >= (3, 2):
        options["bundle_name"] = BUNDLE
    return names.DagBag(dag_folder=str(folder), collect_dags=False, **options)


def refusal(path: str, root: Path) -> LoadError | None:
    """The error of an Airflow that is set to refuse a file with runtime-varying arguments before it imports it."""
    level = names.conf.get("dag_processor", "dag_version_inflation_check_level", fallback="")
    if level != "error" or not names.check_dag_file_stability:
        return None
    errors = names.check_dag_file_stability(path).get_error_format_dict(path, root)
    if not errors:
        return None
    return LoadError(path, Refused(*errors.values()))


def load_file(bag: Any, path: str) -> tuple[list[Dag], list[LoadError]]:
    """The Dags that Airflow accepts, in the order of their ids, and the exceptions that the bag reduces to text."""
    log = _ErrorLog(path)
    earlier_errors = dict(bag.import_errors)
    # The listing has applied safe mode already, except to the members of a zip.
    is_safe = not path.endswith(".py") and safe_mode()
    with ExitStack() as patches:
        patches.enter_context(wrapped(signal, "signal", _keep_segfaults_fatal))
        patches.callback(names.write, bag, "own_logger", names.read(bag, "own_logger"))
        names.write(bag, "own_logger", log)
        if names.python_importer:
            patches.enter_context(replaced(names.python_importer, "log", log))
        try:
            found = bag.process_file(path, only_if_updated=False, safe_mode=is_safe)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # Airflow 2 lets SystemExit end the parsing process, and the file's Dags never appear.
            bag.import_errors[path] = f"{type(error).__name__}: {error}"
            return [], [LoadError(path, error)]
    errors = log.errors
    if not errors:
        for name, text in bag.import_errors.items():
            if earlier_errors.get(name) != text:
                errors.append(LoadError(path, Refused(text)))
    # Airflow 2 lists a SubDag twice when the file also holds it in a variable.
    by_id = {dag.dag_id: dag for dag in found if bag.dags.get(dag.dag_id) is dag}
    dags = [by_id[dag_id] for dag_id in sorted(by_id)]
    errors.extend(_source_errors(bag, dags))
    return dags, errors


def _keep_segfaults_fatal(real: Callable[..., object], number: int, handler: object) -> object:
    # Airflow's handler returns to the faulting instruction, which turns a crash into a hang.
    if number == signal.SIGSEGV:
        return signal.SIG_DFL
    return real(number, handler)


def _source_errors(bag: Any, dags: list[Dag]) -> Iterator[LoadError]:
    """The errors of storing each Dag's source as text, which Airflow does whatever encoding the file declares."""
    if AIRFLOW >= (3, 4):
        dags = [dag for dag in dags if dag.dag_id not in bag.dag_source_codes]
    for fileloc in sorted({dag.fileloc for dag in dags}):
        try:
            with names.open_maybe_zipped(fileloc, "r") as file:
                file.read()
        except UnicodeDecodeError as error:
            yield LoadError(fileloc, error.with_traceback(None))


def set_stats(bag: Any, files: Sequence[tuple[str, float, Sequence[Dag]]]) -> None:
    """Give the bag the statistics that `collect_dags` would have left, from each file's name, seconds and Dags."""
    stats = []
    for name, seconds, dags in files:
        # Later versions have more fields.
        fields: dict[str, object] = dict.fromkeys(names.FileLoadStat._fields)
        fields["file"] = name
        fields["duration"] = timedelta(seconds=seconds)
        fields["dag_num"] = len(dags)
        fields["task_num"] = sum(len(dag.tasks) for dag in dags)
        fields["dags"] = str([dag.dag_id for dag in dags])
        fields["warning_num"] = 0
        stats.append(names.FileLoadStat(**fields))
    bag.dagbag_stats = sorted(stats, key=lambda stat: stat.duration, reverse=True)


def as_dict(dag: Dag) -> dict[str, Any]:
    """The serialized Dag. `to_dict` checks it against the schema, which `serialize_dag` alone would not."""
    return names.DagSerialization.to_dict(dag)


def serialize(dag: Dag) -> str:
    """The Dag as the JSON text that the database would get. It raises where the processor would refuse the Dag."""
    if AIRFLOW >= (3, 4):
        names.check_backend_supports_loops(dag)
    data = storage.as_sent(as_dict(dag))
    if AIRFLOW >= (3, 4):
        _refuse_other_teams_classes(data)
    return json.dumps(data, sort_keys=True)


def _refuse_other_teams_classes(data: dict[str, Any]) -> None:
    """Raise if the serialized Dag uses a timetable or the like from another team's plugin."""
    team = names.team_of_bundle(BUNDLE)
    if team is None:
        return
    errors: dict[object, str] = {}
    dag = names.LazyDeserializedDAG(data=data)
    # Production reads the bundle's team from the database.
    with wrapped(names.DagBundleModel, "get_team_name", lambda *args, **kwargs: team):
        names.reject_other_teams_classes(BUNDLE, [dag], errors, session=None)
    if errors:
        raise Refused(*errors.values())


def deserialize(text: str) -> Any:
    """The scheduler's form of a Dag, from the text that `serialize` gave."""
    return names.DagSerialization.from_dict(json.loads(text))
