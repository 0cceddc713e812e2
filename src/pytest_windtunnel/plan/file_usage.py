"""In a file's child: which files it reads, what it needs of production, and how it is tied to other Dags.

Every file of the folder is asked this, in the catalog's own parse, so the answer does not depend on the change.
"""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

from pytest_windtunnel.analysis.pulls import pulls_of
from pytest_windtunnel.analysis.rendered_record import FieldWriter
from pytest_windtunnel.analysis.task_templates import TaskTemplates
from pytest_windtunnel.checks import cross_dag_references, keys_exist
from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.audit_events import listening
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Location
from pytest_windtunnel.parsing.spies.file_spies import watch_files
from pytest_windtunnel.parsing.spies.fingerprints import Input
from pytest_windtunnel.parsing.spies.input_log import InputLog
from pytest_windtunnel.plan.module_finder import ModuleFinder
from pytest_windtunnel.plan.notes import AssetLink, FileUsage, Need, TaskLink

_PROGRAM_EVENTS = ("subprocess.Popen", "os.system", "os.posix_spawn")


class _ReadLog(InputLog):
    """The paths that an import reads. Unlike the cache, the plan needs no fingerprints."""

    def __init__(self, file: ParsedFile) -> None:
        super().__init__(file.user_code, {"AIRFLOW_HOME": os.environ["AIRFLOW_HOME"]})
        self.read: set[str] = set()
        self.listed: set[str] = set()
        self.starts_programs = False

    def note(self, name: str) -> None:
        kind, subject = Input.named(name)
        if kind in ("names", "members"):
            self.listed.add(subject)
        elif kind in ("file", "probe", "size", "stat"):
            self.read.add(subject)

    def note_program(self, *arguments: object) -> None:
        if self.callers.users_line() and not self.callers.is_library_loading():
            self.starts_programs = True


@contextmanager
def watch(file: ParsedFile) -> Iterator[None]:
    log = file.shared(_ReadLog)
    with watch_files(log), listening(dict.fromkeys(_PROGRAM_EVENTS, log.note_program)):
        yield


def describe_file(file: ParsedFile) -> FileUsage:
    log = file.shared(_ReadLog)
    writer = FieldWriter(file)
    modules = file.shared(ModuleFinder).files_reached_from(_imported_files(file))
    read = {*log.read, *file.sources, *modules}
    needs = [*_keys_at_import(file), *_libraries_in(file, modules)]
    ties = cross_dag_references.describe_file(file)
    links = [_link_of(reference) for reference in ties.references]
    for dag in file.dags:
        for task in (None, *dag.tasks):
            with file.guarded():
                needs += _needs_of(file, dag, task)
                links += _pulls_within_dag(file, dag, task)
                read.update(_template_files(file, dag, task))
    return FileUsage(
        read=tuple(sorted(read)),
        listed=tuple(sorted(log.listed)),
        starts_programs=log.starts_programs,
        needs=_first_of_each(needs, writer),
        links=tuple(dict.fromkeys(links)),
        updated_assets=_asset_links(ties.updated, writer),
        awaited_assets=_asset_links(ties.awaited, writer),
    )


def _first_of_each(needs: Iterable[Need], writer: FieldWriter) -> tuple[Need, ...]:
    first: dict[object, Need] = {}
    for need in needs:
        first.setdefault((need.kind, need.name, need.is_certain), need)
    masked = []
    for need in first.values():
        # A module's name is the user's source.
        if need.kind != "module":
            need = replace(need, name=writer.masked(need.name))
        masked.append(need)
    return tuple(masked)


def _imported_files(file: ParsedFile) -> list[str]:
    """The Python files that made its Dags. Cluster policies had a hand in that too."""
    paths = [path for path in file.sources if path.endswith(".py")]
    local_settings = file.shared(ModuleFinder).find("airflow_local_settings")
    if local_settings and local_settings.path:
        paths.append(local_settings.path)
    return paths


def _template_files(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[str]:
    for _, template in file.shared(TaskTemplates).of(dag, task):
        if template.path:
            yield os.path.abspath(template.path)


def _keys_at_import(file: ParsedFile) -> Iterator[Need]:
    for lookup in file.lookups.seen:
        can_do_without = lookup.outcome == "missing" or lookup.has_fallback
        is_certain = not can_do_without and not lookup.by_library
        yield Need(lookup.kind.capitalize(), lookup.key, lookup.location, is_certain)


def _needs_of(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[Need]:
    for use in keys_exist.keys_used_by(file, dag, task):
        if use.key and "{" not in use.key:
            yield Need(use.kind.capitalize(), use.key, use.location)
    if task is None:
        return
    for name, value in vars(task).items():
        if name.endswith("conn_id") and isinstance(value, str):
            yield Need("Connection", value, file.origin(task), is_certain=False)
    if task.pool and task.pool != "default_pool":
        yield Need("pool", str(task.pool), file.origin(task))
    if task.queue and task.queue != names.conf.get("operators", "default_queue"):
        yield Need("queue", str(task.queue), file.origin(task))


def _libraries_in(file: ParsedFile, paths: Iterable[str]) -> Iterator[Need]:
    """The modules that these files import from outside the project and the standard library."""
    modules = file.shared(ModuleFinder)
    for path in paths:
        for node in modules.imports_in(path):
            if isinstance(node, ast.Import):
                imported = [alias.name for alias in node.names]
            elif node.level:
                imported = []
            else:
                # In a namespace such as `google.cloud`, only the imported name tells the package.
                imported = [f"{node.module}.{alias.name}" for alias in node.names]
            for dotted in imported:
                top = dotted.partition(".")[0]
                if (
                    top not in sys.stdlib_module_names
                    and not modules.find(top)
                    and not _is_in_project(file, top)
                ):
                    yield Need("module", dotted, Location(path, node.lineno))


def _is_in_project(file: ParsedFile, name: str) -> bool:
    """Whether a module that no library has is a folder of the project's that is not on the import path."""
    return name not in sys.modules and (file.settings.root / name).is_dir() and not find_spec(name)


def _link_of(reference: cross_dag_references.Reference) -> TaskLink:
    named = (*reference.tasks, *reference.groups)
    task_id = reference.task_id or ""
    return TaskLink(reference.dag_id, task_id, reference.verb, reference.target, named, reference.location)


def _pulls_within_dag(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[TaskLink]:
    """The pulls from a task that the Dag does not have, as after that task was removed."""
    task_id = ""
    if task:
        task_id = task.task_id
    for pull, _ in pulls_of(file, dag, task):
        if pull.source and pull.source not in dag.task_dict and pull.dag_id in (None, dag.dag_id):
            place = file.place(task or dag, pull.site.places)
            yield TaskLink(dag.dag_id, task_id, "pulls from", dag.dag_id, (pull.source,), place)


def _asset_links(uses: Iterable[cross_dag_references.AssetUse], writer: FieldWriter) -> tuple[AssetLink, ...]:
    links = []
    for use in uses:
        spellings = [writer.masked(name) for name in (use.name, use.uri, use.alias) if name]
        links.append(AssetLink(use.dag_id, tuple(dict.fromkeys(spellings))))
    return tuple(dict.fromkeys(links))
