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

from pytest_windtunnel.parsing.user_code import read_source
from pytest_windtunnel.sandbox.seeds import Seeds, read_seeds
from pytest_windtunnel.settings import OPTIONS, Settings

# pytest's root may be a home folder.
_MOST_FILES = 20_000
_LARGEST_FILE = 1 << 20
_NOT_THE_PROJECTS = re.compile(r"\..*|__pycache__|node_modules|site-packages|logs|build|dist")
_MAKES_DAG = re.compile(rb"\bDAG\(|@dag\b|\bDbtDag\(|\bload_yaml_dags\(")
_FOR_TESTS = re.compile(r"dev|test|local|\bci\b")
_FORMAT = r".*\.(json|ya?ml|env)(\..*)?"
# By setting: the names of the files that are tried for it.
_EXPORTS = {
    "astro_files": re.compile(r"airflow_settings.*\.ya?ml(\..*)?"),
    "variables_files": re.compile(rf"\.env(\..*)?|(.*[^a-z])?var(iable)?s?(?![a-z]){_FORMAT}"),
    "connections_files": re.compile(rf"\.env(\..*)?|(.*[^a-z])?conn(ection)?s?(?![a-z]){_FORMAT}"),
    "pools_files": re.compile(rf"(.*[^a-z])?pools?(?![a-z]){_FORMAT}"),
}


def lines(ini: Path | None, settings: Settings, keys: Collection[str], *, lacks_folder: bool) -> list[str]:
    """`keys` are those that nobody seeded, such as "Variable region"."""
    files = list(_project_files(settings.root))
    wanted: dict[str, list[Path]] = {}
    notes = []
    if lacks_folder and not (folder := _dag_folder(files, settings)):
        notes.append("No other folder here holds a Dag file, so put the name of yours in place of `dags`.")
        wanted["dag_folder"] = [settings.root / "dags"]
    elif lacks_folder or not settings.configured_dag_folder:
        wanted["dag_folder"] = [path for path in [folder if lacks_folder else settings.dag_folder] if path]
    lacking = set(keys)
    for option, pattern in _EXPORTS.items():
        candidates = (path for path in files if pattern.fullmatch(path.name.lower()))
        found = {
            path: seeds
            for path in candidates
            if path not in getattr(settings, option) and (seeds := _read(option, path))
        }
        if found:
            # Of one for each environment, the one that answers most, or else the one that is meant for tests.
            best = max(
                found,
                key=lambda path: (len(_answered(found[path], lacking)), bool(_FOR_TESTS.search(path.name))),
            )
            if (answered := _answered(found[best], lacking)) or not getattr(settings, option):
                wanted[option] = [*getattr(settings, option), best]
                lacking -= answered
    for kind in sorted({key.partition(" ")[0].lower() for key in lacking}, reverse=True):
        option = f"{kind}s_files"
        if not (paths := wanted.get(option) or getattr(settings, option)):
            paths = wanted[option] = [settings.root / f"{kind}s.json"]
        example = '{"key": "value"}' if kind == "variable" else '{"id": "postgres://host/db"}'
        how = "" if paths[-1].exists() else f", a new file of the form {example}"
        notes.append(
            f"Put the missing {kind.capitalize()}s in {os.path.relpath(paths[-1], settings.root)}{how}."
        )
    pasted = [
        line for option, paths in wanted.items() if paths for line in _setting(option, paths, ini, settings)
    ]
    if not pasted:
        return notes
    if not ini:
        return [*notes, f"Write this to {settings.root / 'pytest.ini'}:", "[pytest]", *pasted]
    return [*notes, f"Set this in pytest's section of {ini.name}:", *pasted]


def _setting(option: str, paths: list[Path], ini: Path | None, settings: Settings) -> list[str]:
    """Not indented, since that would make an ini line a part of the one above."""
    names, key = [os.path.relpath(path, settings.root) for path in paths], OPTIONS[option].key
    if ini and ini.suffix == ".toml":
        return [
            f"{key} = {json.dumps(names if OPTIONS[option].kind == 'paths' else names[0], ensure_ascii=False)}"
        ]
    return [f"{key} = {names[0]}", *(f"    {name}" for name in names[1:])]


def _project_files(root: Path) -> Iterator[Path]:
    """The shallowest first."""
    folders, seen = deque([root]), 0
    while folders and seen < _MOST_FILES:
        with suppress(OSError):
            entries = sorted(os.scandir(folders.popleft()), key=lambda entry: entry.name)
            seen += len(entries)
            for entry in (
                entries if not {"pyvenv.cfg", "conda-meta"} & {entry.name for entry in entries} else ()
            ):
                if entry.is_dir(follow_symlinks=False) and not _NOT_THE_PROJECTS.fullmatch(entry.name):
                    folders.append(Path(entry.path))
                elif entry.is_file() and entry.stat().st_size < _LARGEST_FILE:
                    yield Path(entry.path)


def _dag_folder(files: list[Path], settings: Settings) -> Path | None:
    """The folder called `dags` that holds most Dag files, or else the one that holds them all."""
    paths = [
        path.relative_to(settings.root).parent
        for path in files
        if path.suffix == ".py"
        and not any(
            re.fullmatch(r"tests?|test_.*|conftest\.py", part)
            for part in path.relative_to(settings.root).parts
        )
        and _MAKES_DAG.search(read_source(str(path)))
    ]
    named = Counter(
        Path(*path.parts[: path.parts.index("dags") + 1]) for path in paths if "dags" in path.parts
    )
    if not paths:
        return None
    folder = settings.root / (named.most_common(1)[0][0] if named else os.path.commonpath(paths))
    return None if folder == settings.dag_folder else folder


def _read(option: str, path: Path) -> Seeds | None:
    """None unless it is an export file of that kind."""
    given: dict[str, Any] = {option: (path,)}
    try:
        seeds = read_seeds(Settings(**given))
    except pytest.UsageError:
        return None
    # A project's own .env is about Airflow only where its names say so.
    is_unrelated = path.name.startswith(".env") and not re.search(
        rb"AIRFLOW_(VAR|CONN)_", read_source(str(path))
    )
    return seeds if (seeds.variables or seeds.connections or seeds.pools) and not is_unrelated else None


def _answered(seeds: Seeds, keys: Collection[str]) -> set[str]:
    values = {"Variable": seeds.variables, "Connection": seeds.connections}
    return {key for key in keys if key.partition(" ")[2] in values[key.partition(" ")[0]]}
