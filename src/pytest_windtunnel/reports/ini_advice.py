"""The ini lines that a run lacked, made from the Dag folder and the export files that the repository has."""

from __future__ import annotations

import json
import os
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.analysis.dag_files import makes_dag
from pytest_windtunnel.parsing.user_code import read_source
from pytest_windtunnel.sandbox.seeds import Seeds, read_seeds
from pytest_windtunnel.settings import OPTIONS, Settings

# pytest's root may be a home folder.
_MOST_FILES = 20_000
_LARGEST_FILE = 1 << 20
_NOT_THE_PROJECTS = re.compile(r"\..*|__pycache__|node_modules|site-packages|logs|build|dist")
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_OF_TESTS = re.compile(r"tests?|test_.*|conftest\.py")
_MEANT_FOR_TESTS = re.compile(r"dev|test|local|\bci\b")
_FORMAT = r".*\.(json|ya?ml|env)(\..*)?"
# By setting: the names of the files that are tried for it.
_EXPORTS = {
    "astro_files": re.compile(r"airflow_settings.*\.ya?ml(\..*)?"),
    "variables_files": re.compile(rf"\.env(\..*)?|(.*[^a-z])?var(iable)?s?(?![a-z]){_FORMAT}"),
    "connections_files": re.compile(rf"\.env(\..*)?|(.*[^a-z])?conn(ection)?s?(?![a-z]){_FORMAT}"),
    "pools_files": re.compile(rf"(.*[^a-z])?pools?(?![a-z]){_FORMAT}"),
}
# The size of Airflow's default pool.
_ANY_SIZE = 128
# By kind of key: what a new export file looks like.
_EXAMPLES = {"Variable": '{"key": "value"}', "Connection": '{"id": "postgres://host/db"}'}


def lines(ini: Path | None, settings: Settings, keys: Collection[str], *, lacks_folder: bool) -> list[str]:
    """What to add to pytest's configuration. `keys` are what is missing, as "Variable region" or "Pool etl"."""
    advice = _IniAdvice(settings, keys)
    if lacks_folder:
        advice.find_dag_folder()
    elif settings.dag_folder and not settings.configured_dag_folder:
        advice.wanted["dag_folder"] = [settings.dag_folder]
    for option in _EXPORTS:
        advice.find_export_file(option)
    for kind in _EXAMPLES:
        advice.name_file_for_missing(kind)
    pasted = []
    for option, paths in advice.wanted.items():
        names = [os.path.relpath(path, settings.root) for path in paths]
        pasted.extend(_setting_lines(option, names, ini))
    pools = advice.list_missing_pools()
    if pools:
        pasted.extend(_setting_lines("pools", pools, ini))
    if not pasted:
        return advice.notes
    if not ini:
        return [*advice.notes, f"Write this to {settings.root / 'pytest.ini'}:", "[pytest]", *pasted]
    return [*advice.notes, f"Set this in pytest's section of {ini.name}:", *pasted]


class _IniAdvice:
    """The settings to advise, and the notes that go with them, as the project is searched."""

    def __init__(self, settings: Settings, keys: Collection[str]) -> None:
        # The paths that each setting should have, by its name in `Settings`.
        self.wanted: dict[str, list[Path]] = {}
        self.notes: list[str] = []
        self._settings = settings
        self._files = list(_project_files(settings.root))
        self._missing_keys = set(keys)

    def find_dag_folder(self) -> None:
        folder = _likeliest_dag_folder(self._files, self._settings.root)
        if folder is None or folder == self._settings.dag_folder:
            self.notes.append(
                "No other folder here holds a Dag file, so put the name of yours in place of `dags`."
            )
            folder = self._settings.root / "dags"
        self.wanted["dag_folder"] = [folder]

    def find_export_file(self, option: str) -> None:
        """Add the project's best export file to this setting, if the setting is empty or the file has a missing key."""
        configured = getattr(self._settings, option)
        answers: dict[Path, set[str]] = {}
        for path in self._files:
            if path in configured or not _EXPORTS[option].fullmatch(path.name.lower()):
                continue
            seeds = _read_export(option, path)
            if seeds:
                answers[path] = _keys_in(seeds, self._missing_keys)
        if not answers:
            return

        def merit(path: Path) -> tuple[int, bool]:
            # A project may have one file for each of its environments.
            return len(answers[path]), bool(_MEANT_FOR_TESTS.search(path.name))

        best = max(answers, key=merit)
        if answers[best] or not configured:
            self.wanted[option] = [*configured, best]
            self._missing_keys -= answers[best]

    def name_file_for_missing(self, kind: str) -> None:
        """Say where to put the Variables, or the Connections, that no file of the project has."""
        if not any(key.startswith(f"{kind} ") for key in self._missing_keys):
            return
        option = f"{kind.lower()}s_files"
        paths = self.wanted.get(option) or getattr(self._settings, option)
        if not paths:
            paths = [self._settings.root / f"{kind.lower()}s.json"]
            self.wanted[option] = paths
        note = f"Put the missing {kind}s in {os.path.relpath(paths[-1], self._settings.root)}"
        if not paths[-1].exists():
            note += f", a new file of the form {_EXAMPLES[kind]}"
        self.notes.append(f"{note}.")

    def list_missing_pools(self) -> list[str]:
        """The lines of `airflow_pools`, if it lacks a pool that no file of the project has."""
        missing = [key.removeprefix("Pool ") for key in self._missing_keys if key.startswith("Pool ")]
        if not missing:
            return []
        self.notes.append(
            f"List only the pools that production has, each with its size in place of {_ANY_SIZE}."
        )
        sizes = {**self._settings.pools, **dict.fromkeys(sorted(missing), _ANY_SIZE)}
        return [f"{name} = {size:g}" for name, size in sizes.items()]


def _setting_lines(option: str, values: list[str], ini: Path | None) -> list[str]:
    """One setting in the syntax of the configuration file. An indent would make it a part of the line above."""
    key = OPTIONS[option].key
    first, *others = values
    if not ini or ini.suffix != ".toml":
        return [f"{key} = {first}", *(f"    {value}" for value in others)]
    if OPTIONS[option].kind in ("paths", "lines"):
        return [f"{key} = {json.dumps(values, ensure_ascii=False)}"]
    return [f"{key} = {json.dumps(first, ensure_ascii=False)}"]


def _project_files(root: Path) -> Iterator[Path]:
    """The project's own small files, the shallowest first."""
    folders = deque([root])
    seen = 0
    while folders and seen < _MOST_FILES:
        with suppress(OSError):
            entries = sorted(os.scandir(folders.popleft()), key=lambda entry: entry.name)
            seen += len(entries)
            if any(entry.name in _MARKS_OF_AN_ENVIRONMENT for entry in entries):
                continue
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and not _NOT_THE_PROJECTS.fullmatch(entry.name):
                    folders.append(Path(entry.path))
                elif entry.is_file() and entry.stat().st_size < _LARGEST_FILE:
                    yield Path(entry.path)


def _likeliest_dag_folder(files: list[Path], root: Path) -> Path | None:
    """The folder called `dags` that holds most Dag files, or else the one that holds them all."""
    folders = [path.relative_to(root).parent for path in files if _seems_a_dag_file(path, root)]
    if not folders:
        return None
    called_dags: Counter[Path] = Counter()
    for folder in folders:
        if "dags" in folder.parts:
            depth = folder.parts.index("dags") + 1
            called_dags[Path(*folder.parts[:depth])] += 1
    if called_dags:
        return root / max(called_dags, key=lambda folder: called_dags[folder])
    return root / os.path.commonpath(folders)


def _seems_a_dag_file(path: Path, root: Path) -> bool:
    if path.suffix != ".py" or any(_OF_TESTS.fullmatch(part) for part in path.relative_to(root).parts):
        return False
    return makes_dag(read_source(str(path)))


def _read_export(option: str, path: Path) -> Seeds | None:
    """The file's contents, if it is an export file for that setting and is not empty."""
    # A project's own .env is about Airflow only where its names say so.
    if path.name.startswith(".env") and not re.search(rb"AIRFLOW_(VAR|CONN)_", read_source(str(path))):
        return None
    given: dict[str, Any] = {option: (path,)}
    try:
        seeds = read_seeds(Settings(**given))
    except pytest.UsageError:
        return None
    if seeds.variables or seeds.connections or seeds.pools:
        return seeds
    return None


def _keys_in(seeds: Seeds, keys: Collection[str]) -> set[str]:
    """Those of the keys, such as "Variable region", that the seeds have a value for."""
    by_kind = {"Variable": seeds.variables, "Connection": seeds.connections, "Pool": seeds.pools}
    found = set()
    for key in keys:
        kind, _, name = key.partition(" ")
        if name in by_kind[kind]:
            found.add(key)
    return found
