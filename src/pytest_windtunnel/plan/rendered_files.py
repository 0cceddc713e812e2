"""`--airflow-render`: each task's rendered fields as files, in a folder for each Dag and task."""

from __future__ import annotations

import hashlib
import inspect
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pytest_windtunnel.parsing.codec import write_atomically
from pytest_windtunnel.parsing.records import FileRecord, RenderedField, RenderedTask
from pytest_windtunnel.plan.sent_text import as_plain_sql

# It has the digest of each file that a run wrote, so that a later run knows which are its own.
_LEDGER = ".windtunnel-render.json"
_ENDINGS = {"sql": ".sql", "command": ".sh", "pod": ".yaml", "other": ".txt"}
_UNSAFE = re.compile(r"[^\w.\[\]-]|^\.|\.$")
_LONGEST_NAME = 100


@dataclass
class RenderOutcome:
    """What became of the files."""

    written: int = 0
    # The fields that are written as their templates, or not at all, each with the reason.
    not_rendered: list[str] = field(default_factory=list)
    # The paths in the folder that hold something else than a run wrote, and were left alone.
    in_the_way: list[str] = field(default_factory=list)
    error: str = ""


def write_rendered(folder: Path, records: Iterable[FileRecord]) -> RenderOutcome:
    outcome = RenderOutcome()
    contents: dict[str, bytes] = {}
    names = _Names()
    for record in records:
        for task in record.rendered:
            for rendered in task.fields:
                if rendered.not_rendered:
                    outcome.not_rendered.append(
                        f"{task.dag_id}.{task.task_id}.{rendered.name}: {rendered.not_rendered}"
                    )
                for name, text in names.files_of(task, rendered).items():
                    if rendered.kind == "sql":
                        # Without the indentation of the Python around it, which a linter would report on every line.
                        text = as_plain_sql(inspect.cleandoc(text))
                    contents.setdefault(name, f"{text.rstrip()}\n".encode(errors="backslashreplace"))
    try:
        _update(folder, contents, outcome)
    except OSError as error:
        outcome.error = f"{error.strerror}: {error.filename}"
    return outcome


class _Names:
    """Gives each id a name that stays in its folder, and that no other has, even where case does not count."""

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}

    def files_of(self, task: RenderedTask, rendered: RenderedField) -> dict[str, str]:
        """The text of each of the field's files, by its path."""
        stem = ""
        for part in (task.dag_id, task.task_id, rendered.name):
            stem = self._below(stem, part)
        ending = _ENDINGS[rendered.kind]
        texts = {f"{stem}{ending}": rendered.text, f"{stem}.otherwise{ending}": rendered.other_text}
        return {name.removeprefix("/"): text for name, text in texts.items() if text}

    def _below(self, parent: str, name: str) -> str:
        safe = _UNSAFE.sub("_", name).encode()[:_LONGEST_NAME].decode(errors="ignore")
        path = f"{parent}/{safe}"
        if safe and safe == name and self._owners.setdefault(path.casefold(), name) == name:
            return path
        return f"{path}~{_digest(name.encode(errors='backslashreplace'))[:8]}"


def _update(folder: Path, contents: dict[str, bytes], outcome: RenderOutcome) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    digests = _read_ledger(folder / _LEDGER)
    for name in digests.keys() - contents.keys():
        if _is_as_written(folder, name, digests.pop(name)):
            (folder / name).unlink()
            _remove_empty_folders((folder / name).parent, folder)
    try:
        for name, content in contents.items():
            digest = _digest(content)
            path = folder / name
            is_ours = any(_is_as_written(folder, name, known) for known in (digests.get(name), digest))
            if not is_ours and (path.exists() or not _stays_in(folder, name)):
                outcome.in_the_way.append(name)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
            digests[name] = digest
            outcome.written += 1
    finally:
        write_atomically(folder / _LEDGER, json.dumps(digests, indent=2, sort_keys=True).encode())


def _read_ledger(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError):
        digests = json.loads(path.read_bytes())
        if isinstance(digests, dict):
            return digests
    return {}


def _stays_in(folder: Path, name: str) -> bool:
    """False for a path that goes up, or through a link."""
    path = folder / name
    return "\0" not in name and path.resolve() == path and path.is_relative_to(folder)


def _is_as_written(folder: Path, name: str, digest: str | None) -> bool:
    path = folder / name
    return _stays_in(folder, name) and path.is_file() and _digest(path.read_bytes()) == digest


def _remove_empty_folders(inner: Path, top: Path) -> None:
    with suppress(OSError):
        while inner != top:
            inner.rmdir()
            inner = inner.parent


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
