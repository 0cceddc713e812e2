"""Wait for files to change. This is the only module that knows the watching library."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable

import pytest

from pytest_windtunnel.sandbox.copies import TOOL_FOLDERS, TOOL_MARKS

# An editor's save is several events. They count as one until this many milliseconds pass without another.
_QUIET = 20
# After so many milliseconds without a change, the caller gets a turn.
_TICK = 100


def changes_in(folders: Iterable[str]) -> Generator[set[str]]:
    """The paths that changed directly in the folders, or an empty set when nothing has for a moment.

    The library's thread lives from the first step until the generator is closed. Do not fork meanwhile.
    """
    import watchfiles

    # Its own filter judges the whole path, and would hide a project that lies below a folder such as .tox.
    is_wanted = watchfiles.DefaultFilter()
    folders = sorted(folders)
    while True:
        folders = list(filter(os.path.isdir, folders))
        try:
            for changes in watchfiles.watch(
                *folders,
                watch_filter=lambda change, path: is_wanted(change, os.path.basename(path)),
                step=_QUIET,
                rust_timeout=_TICK,
                yield_on_timeout=True,
                recursive=False,
                ignore_permission_denied=True,
            ):
                yield {path for _, path in changes}
        except (OSError, RuntimeError) as error:
            # A folder may be removed just as it is added.
            if all(map(os.path.isdir, folders)):
                raise pytest.UsageError(
                    f"--airflow-watch cannot watch the project: {error}. "
                    "WATCHFILES_FORCE_POLLING=1 needs nothing of the system."
                ) from None


def folders_of(inputs: Iterable[str]) -> set[str]:
    """The folders in which a change to one of the inputs would show."""
    paths = set()
    for name in inputs:
        kind, _, path = name.partition(":")
        # The folders of installed packages are thousands, and the system grants only so many watches.
        if kind == "edits" or not os.path.isabs(path):
            continue
        paths.add(os.path.dirname(path))
        if kind in ("names", "members"):
            paths.add(path)
        if kind in ("file", "tree") and os.path.isdir(path):
            paths |= folders_below([path])
        if os.path.islink(path):
            paths.add(os.path.dirname(os.path.realpath(path)))
    return set(map(_nearest_folder, paths))


def folders_below(tops: Iterable[str]) -> set[str]:
    """The folders and all within them, through links too. Hidden folders, logs and those of tools are left out."""
    found = set()
    for top in tops:
        for path, folders, files in os.walk(top, followlinks=True):
            real = os.path.realpath(path)
            if real in found or not TOOL_MARKS.isdisjoint(files):
                folders.clear()
                continue
            found.add(real)
            folders[:] = filter(_is_worth_watching, folders)
    return found


def _is_worth_watching(folder_name: str) -> bool:
    return not folder_name.startswith(".") and folder_name not in (*TOOL_FOLDERS, "logs")


def _nearest_folder(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return os.path.realpath(path)
