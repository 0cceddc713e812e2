"""The changed files that a task names, such as a script that it runs or a query that its code reads."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_windtunnel.checks.shared import text_diff
from pytest_windtunnel.checks.shared.dag_diff import Difference
from pytest_windtunnel.parsing.masking import Masker
from pytest_windtunnel.parsing.user_code import read_source
from pytest_windtunnel.plan.base_tree import BaseTree
from pytest_windtunnel.plan.code_layout import STRING
from pytest_windtunnel.plan.facts import CodePart, TaskBehaviour
from pytest_windtunnel.plan.outline import Phrases
from pytest_windtunnel.plan.repository import ChangedPaths
from pytest_windtunnel.plan.sent_text import essence_of_template

# The files whose lines are shown, by their ending. Any other may be data, or hold secrets.
_KINDS = {".sql": "sql", ".hql": "sql", ".sh": "command", ".bash": "command"}
_PATH = re.compile(
    r"(?:(?<![\w}»>.-])(?P<folder>[\w.-]+)/)?(?<![\w.-])(?P<name>[\w-]+(?:\.[\w-]+)+)(?![\w/-])"
)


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

    def named_by(self, task: TaskBehaviour, code: list[CodePart]) -> Iterator[Difference]:
        texts = [json.dumps(task.arguments), *(field.text for field in task.rendered)]
        for part in code:
            texts += STRING.findall(part.text)
        paths = set()
        for mention in _PATH.finditer("\n".join(texts)):
            for path in self._by_name.get(mention["name"], ()):
                if mention["folder"] in (None, ".", "..", Path(path).parent.name):
                    paths.add(path)
        for path in sorted(paths):
            self.named.add(path)
            if path not in self._differences:
                self._differences[path] = self._difference_of(path)
            difference = self._differences[path]
            if difference:
                yield difference

    def was_only_moved(self, path: str) -> bool:
        """Whether it came or went, and a file of the same name and content did the opposite."""
        namesakes = self._by_name[os.path.basename(path)]
        went = {self._before(other) for other in namesakes if other in self._changed.deleted}
        came = {self._after(other) for other in namesakes if other in self._changed.added}
        if path in self._changed.added:
            return self._after(path) in went
        return path in self._changed.deleted and self._before(path) in came

    def _difference_of(self, path: str) -> Difference | None:
        name = self._phrases.path(path)
        if self.was_only_moved(path):
            return None
        if path in self._changed.deleted:
            return Difference(f"names the file {name}, which is removed")
        before = self._before(path)
        after = self._after(path)
        kind = _KINDS.get(Path(path).suffix, "other")
        if essence_of_template(before, kind) == essence_of_template(after, kind):
            return None
        lines: tuple[str, ...] = ()
        if kind != "other":
            lines = text_diff.changed_lines(self._masker.text(before), self._masker.text(after))
        if path in self._changed.added:
            return Difference(f"names the file {name}, which is new", lines)
        return Difference(f"names the file {name}, which changed", lines)

    def _before(self, path: str) -> str:
        return _text_of(str(self._tree.path_of(path)))

    def _after(self, path: str) -> str:
        return _text_of(path)


def _text_of(path: str) -> str:
    return read_source(path).decode("utf-8-sig", errors="backslashreplace").replace("\r\n", "\n")
