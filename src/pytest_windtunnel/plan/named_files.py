"""The changed files that a task names, such as a script that it runs or a query that its code reads."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from pytest_windtunnel.checks.shared import text_diff
from pytest_windtunnel.checks.shared.dag_diff import Difference
from pytest_windtunnel.parsing.masking import Masker
from pytest_windtunnel.parsing.user_code import read_source
from pytest_windtunnel.plan import source_forms
from pytest_windtunnel.plan.base_tree import BaseTree
from pytest_windtunnel.plan.notes import CodePart, TaskBehaviour
from pytest_windtunnel.plan.outline import Phrases
from pytest_windtunnel.plan.repository import ChangedPaths
from pytest_windtunnel.plan.sent_text import essence_of_template, file_names_in

# The files whose lines are shown, by their ending. Any other may be data, or hold secrets.
_KINDS = {".sql": "sql", ".hql": "sql", ".sh": "command", ".bash": "command"}
_SETTINGS = (".toml", ".ini", ".cfg")
_LARGEST_TEXT = 1_000_000


class NamedFiles:
    """Knows the changed files by their names, and remembers which of them some task named."""

    def __init__(self, changed: ChangedPaths, tree: BaseTree, masker: Masker, phrases: Phrases) -> None:
        self.named: set[str] = set()
        self._changed = changed
        self._tree = tree
        self._masker = masker
        self._phrases = phrases
        self._by_name: dict[str, list[str]] = {}
        for path in sorted(changed.files):
            self._by_name.setdefault(os.path.basename(path), []).append(path)
        self._differences: dict[str, Difference | None] = {}

    def named_by(self, task: TaskBehaviour, code: list[CodePart], dag_file: str) -> Iterator[Difference]:
        texts = [json.dumps(task.arguments), *(field.text for field in task.rendered)]
        mentions = set(file_names_in("\n".join(texts)))
        for part in code:
            mentions.update(part.file_names)
        paths = set()
        for mention in mentions:
            folder, _, name = mention.rpartition("/")
            for path in self._by_name.get(name, ()):
                if folder in ("", ".", "..", Path(path).parent.name):
                    paths.add(path)
        # A task may name its own Dag file, whose changes are compared as Dags.
        paths.discard(os.path.realpath(dag_file))
        for path in sorted(paths):
            self.named.add(path)
            if path not in self._differences:
                self._differences[path] = self._difference_of(path)
            difference = self._differences[path]
            if difference:
                yield difference

    def has_new_meaning(self, path: str) -> bool:
        """False if it was only moved, or if only its comments and layout changed."""
        # An empty `__init__.py` that came or went has none either.
        if path in self._changed.modified or os.path.basename(path) == "__init__.py":
            return _meaning_of(self._before(path), path) != _meaning_of(self._after(path), path)
        return not self._was_only_moved(path)

    def _was_only_moved(self, path: str) -> bool:
        """Whether it came or went, and a file of the same name and content did the opposite."""
        namesakes = self._by_name[os.path.basename(path)]
        went = {self._before(other) for other in namesakes if other in self._changed.deleted}
        came = {self._after(other) for other in namesakes if other in self._changed.added}
        if path in self._changed.added:
            return self._after(path) in went
        return path in self._changed.deleted and self._before(path) in came

    def _difference_of(self, path: str) -> Difference | None:
        name = self._phrases.path(path)
        if not self.has_new_meaning(path):
            return None
        if path in self._changed.deleted:
            return Difference(f"names the file {name}, which is removed")
        before = self._before(path)
        after = self._after(path)
        lines: tuple[str, ...] = ()
        if Path(path).suffix in _KINDS and len(before) + len(after) <= _LARGEST_TEXT:
            lines = text_diff.changed_lines(self._masker.text(before), self._masker.text(after))
        if path in self._changed.added:
            return Difference(f"names the file {name}, which is new", lines)
        return Difference(f"names the file {name}, which changed", lines)

    def _before(self, path: str) -> str:
        return _text_of(str(self._tree.path_of(path)))

    def _after(self, path: str) -> str:
        return _text_of(path)


def _meaning_of(text: str, path: str) -> object:
    """The file's content without comments and layout, where its ending tells what those are."""
    suffix = Path(path).suffix
    if len(text) > _LARGEST_TEXT:
        return text
    if suffix in _KINDS:
        return essence_of_template(text, _KINDS[suffix])
    if suffix in _SETTINGS:
        return [
            line for line in text.splitlines() if line.strip() and not line.lstrip().startswith(("#", ";"))
        ]
    with suppress(ValueError, yaml.YAMLError, RecursionError):
        if suffix == ".py":
            return source_forms.text_of_script(text)
        if suffix == ".json":
            return json.dumps(json.loads(text))
        if suffix in (".yaml", ".yml"):
            # Events, since loading would expand aliases without limit.
            return list(map(repr, yaml.parse(text, Loader=yaml.SafeLoader)))
    return text


def _text_of(path: str) -> str:
    return read_source(path).decode("utf-8-sig", errors="backslashreplace").replace("\r\n", "\n")
