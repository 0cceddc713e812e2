"""Which files of a folder the Dag processor imports. Airflow's own code lists them."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.processor import BUNDLE, safe_mode
from pytest_windtunnel.compat.version import AIRFLOW, IS_UNTESTED, UNTESTED_NOTE
from pytest_windtunnel.errors import WindtunnelError


class DagFiles(NamedTuple):
    """The files of a Dag folder that `.airflowignore` leaves, each list sorted by path."""

    imported: list[str]
    # Passed over only because of safe mode.
    skipped: list[str]
    # They define Dags in another language, which only that language's runtime can read.
    foreign: list[str]


def list_files(folder: Path) -> DagFiles:
    """The folder's files, sorted by what production does with them. Any failure is a `WindtunnelError`."""
    try:
        if AIRFLOW >= (3, 4):
            return _list_through_importers(folder)
        return _list_python_files(folder)
    except WindtunnelError:
        raise
    except (RuntimeError, OSError) as error:
        # These come from what is on disk, such as links that form a loop.
        problem = "Airflow cannot list the Dag folder, and neither will production"
        raise WindtunnelError(f"{problem}: {type(error).__name__}: {error}") from None
    except Exception as error:
        message = f"The Dag folder could not be listed here: {type(error).__name__}: {error}"
        if IS_UNTESTED:
            message += f"\n{UNTESTED_NOTE}"
        raise WindtunnelError(message) from None


def _list_python_files(folder: Path) -> DagFiles:
    options = {"safe_mode": False}
    if AIRFLOW < (3, 0):
        options["include_examples"] = False
    files = DagFiles(imported=[], skipped=[], foreign=[])
    is_safe = safe_mode()
    for path in sorted(names.list_py_file_paths(str(folder), **options)):
        if _might_hold_dag(path, is_safe):
            files.imported.append(path)
        else:
            files.skipped.append(path)
    return files


def _might_hold_dag(path: str, is_safe: bool) -> bool:
    try:
        return names.might_contain_dag(path, is_safe)
    except OSError:
        # Production only logs an unreadable file. Parsing it reports the cause.
        return True


def _list_through_importers(folder: Path) -> DagFiles:
    wanted = _definition_files(folder, is_safe=safe_mode())
    imported = set()
    foreign = set()
    for path, importer in wanted.items():
        if names.is_coordinator_importer(importer):
            foreign.add(path)
        else:
            imported.add(path)
    skipped = _definition_files(folder, is_safe=False).keys() - wanted.keys()
    return DagFiles(imported=sorted(imported), skipped=sorted(skipped), foreign=sorted(foreign))


def _definition_files(folder: Path, *, is_safe: bool) -> dict[str, object]:
    """Each file that holds a definition of Dags, with the importer that claims it. A zip counts once."""
    bundle = names.LocalDagBundle(name=BUNDLE, path=str(folder))
    registry = names.importer_registry(BUNDLE)
    files = {}
    for importer, definition in registry.list_dag_definitions(bundle, safe_mode=is_safe):
        if isinstance(definition, names.DagImportError):
            # The file is parsed all the same, which reports the error.
            location = definition.source_reference
        else:
            location = definition.get_relative_loc(folder)
        path = names.find_enclosing_file(folder / location)
        if path is not None:
            files[str(path)] = importer
    return files
