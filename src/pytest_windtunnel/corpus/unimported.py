"""Look for lost Dags in what no parse can see: the files that safe mode skips, and other files' calls."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pytest_windtunnel.corpus.jobs import Setup
from pytest_windtunnel.corpus.records import FileRecord, Listing, Location, Observation
from pytest_windtunnel.corpus.source.dagfunctions import may_call
from pytest_windtunnel.corpus.source.flow.building import Building
from pytest_windtunnel.corpus.source.flow.program import Program, statements
from pytest_windtunnel.corpus.source.flow.values import Scope
from pytest_windtunnel.corpus.usercode import UserCode

# A line that does something at import: most helpers have none, and need not be read further.
_ACTS = re.compile(
    rb"(?m)^(?!def |class |async |from |import |[\s#)\]}])(.*[(\[{]|(for|if|try|while|with)\b|@)"
)
_TEST = re.compile(r"test_.*|.*_test\.py|conftest\.py")


def observe(
    listing: Listing, records: Sequence[FileRecord], setup: Setup, root: str
) -> Iterator[Observation]:
    program = Program(UserCode([*setup.folders, root]), [*setup.path, *setup.folders, root])
    lost = [each for record in records for each in record.observations if each.topic == "lost"]
    imported = {path for each in lost if each.kind == "imports" for path in each.data["paths"]}
    for path in listing.skipped:
        if path not in imported and _ACTS.search(_text(path)) and (tree := program.tree(path)):
            yield from _skipped(program, path, tree, root)
    if uncalled := [each for each in lost if each.kind == "uncalled"]:
        texts = {path: _text(path) for path in (*listing.files, *listing.skipped)}
        for each in uncalled:
            name = each.data["name"]
            others = (
                path for path, text in texts.items() if path != each.location.path and name.encode() in text
            )
            if any(_borrows(program.tree(path), name) for path in others):
                yield Observation("lost", "borrowed", each.location)


def _text(path: str) -> bytes:
    with suppress(OSError):
        if path.endswith(".py") and not _TEST.fullmatch(os.path.basename(path)):
            return Path(path).read_bytes()
    return b""


def _skipped(program: Program, path: str, tree: ast.Module, root: str) -> Iterator[Observation]:
    package = ".".join(Path(os.path.relpath(path, root)).parts[:-1])
    walker = Building(program)
    with suppress(RecursionError):
        walker.walk(tree.body, Scope(path, names={"__name__": (Path(path).stem,)}, package=package))
    if places := walker.found.get("dag") or walker.found.get("maybe"):
        via = Location(*places[0]) if places[0][0] != path else None
        yield Observation("lost", "skipped", Location(*places[-1], via), data={"sure": "dag" in walker.found})


def _borrows(tree: ast.Module | None, name: str) -> bool:
    if not tree:
        return False
    has_own = any(isinstance(node, ast.FunctionDef) and node.name == name for node in statements(tree.body))
    return not has_own and may_call(tree, name, imported=True)
