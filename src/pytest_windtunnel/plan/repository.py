"""What the plan asks of git. Nothing here writes to the repository: git gets an index of our own."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_windtunnel.errors import WindtunnelError

# Each of these would start a program of the user's, or leave a file in the repository.
_QUIET_GIT = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false")
_SUBMODULE = "160000"
_ABSENT = "000000"


class GitError(WindtunnelError):
    """A command of git's failed. The message is what it printed."""


@dataclass(frozen=True)
class ChangedPaths:
    """The files that differ between the base commit and the working tree, by their paths in the working tree."""

    added: frozenset[str] = frozenset()
    modified: frozenset[str] = frozenset()
    deleted: frozenset[str] = frozenset()
    submodules: frozenset[str] = frozenset()

    @property
    def files(self) -> frozenset[str]:
        return self.added | self.modified | self.deleted

    def without(self, paths: Iterable[str]) -> ChangedPaths:
        left_out = frozenset(paths)
        return ChangedPaths(
            self.added - left_out, self.modified - left_out, self.deleted - left_out, self.submodules
        )


@dataclass(frozen=True)
class Repository:
    """A checkout, and the commit that its working tree is compared with."""

    top: Path
    ref: str
    base: str

    def changed_paths(self, scratch: Path) -> ChangedPaths:
        """Uncommitted and untracked files count. Those that git ignores do not."""
        # `git diff` refreshes the index that it reads.
        index = scratch / "index"
        own_index = self.top / _git(self.top, ["rev-parse", "--git-path", "index"]).rstrip("\n")
        if own_index.exists():
            shutil.copy2(own_index, index)
        options = [
            "--raw",
            "-z",
            "--no-renames",
            "--no-relative",
            "--no-ext-diff",
            "--ignore-submodules=dirty",
        ]
        words = _git(self.top, ["diff", *options, self.base, "--"], index).split("\0")
        added = set()
        modified = set()
        deleted = set()
        submodules = set()
        for modes, name in zip(words[::2], words[1::2], strict=False):
            old_mode, new_mode, *_ = modes.removeprefix(":").split()
            path = str(self.top / name)
            if _SUBMODULE in (old_mode, new_mode):
                submodules.add(path)
            elif old_mode == _ABSENT:
                added.add(path)
            elif new_mode == _ABSENT and not os.path.lexists(path):
                deleted.add(path)
            else:
                modified.add(path)
        untracked = _git(self.top, ["ls-files", "--others", "--exclude-standard", "-z"], index)
        for name in untracked.split("\0"):
            # A repository within this one is listed as a folder, and serves both sides.
            if name and not name.endswith("/"):
                added.add(str(self.top / name))
        return ChangedPaths(
            frozenset(added - modified), frozenset(modified), frozenset(deleted), frozenset(submodules)
        )

    def write_as_at_base(self, paths: Iterable[str], folder: Path, scratch: Path) -> None:
        """Writes these files of the base commit, with `folder` in place of the top of the checkout."""
        names = "".join(f"{os.path.relpath(path, self.top)}\0" for path in paths)
        if not names:
            return
        index = scratch / "base-index"
        whole = ["-c", "core.sparseCheckout=false"]
        _git(self.top, [*whole, "read-tree", self.base], index)
        checkout = ["checkout-index", "--force", "-z", "--stdin", f"--prefix={folder}{os.sep}"]
        _git(self.top, [*whole, *checkout], index, names)


def find_repository(ref: str, places: Sequence[Path]) -> Repository:
    """The repository around the first of the places that lies in one. What is amiss is a usage error."""
    if not shutil.which("git"):
        raise pytest.UsageError("--airflow-plan needs git, and there is none on the PATH. Install it.")
    top = _top_of(places)
    is_shallow = _git(top, ["rev-parse", "--is-shallow-repository"]).strip() == "true"
    try:
        commit = _git(top, ["rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"]).strip()
    except GitError:
        cure = _cure_for_unknown(ref, top, is_shallow=is_shallow)
        raise pytest.UsageError(f"--airflow-plan: git knows no commit {ref!r}. {cure}") from None
    try:
        base = _git(top, ["merge-base", commit, "HEAD"]).strip()
    except GitError:
        cure = "Name a branch that this one started from, such as origin/main."
        if is_shallow:
            cure = "The clone is shallow: run `git fetch --unshallow`, or check out with `fetch-depth: 0`."
        raise pytest.UsageError(f"--airflow-plan: HEAD and {ref!r} have no merge base. {cure}") from None
    return Repository(top, ref, base)


def _top_of(places: Sequence[Path]) -> Path:
    reason = ""
    for place in filter(Path.is_dir, places):
        try:
            return Path(_git(place, ["rev-parse", "--show-toplevel"]).rstrip("\n")).resolve()
        except GitError as error:
            reason = reason or str(error)
    raise pytest.UsageError(
        f"--airflow-plan needs a git repository, and finds none at {places[0]}. "
        f"Run it in a clone, with its .git folder. git said: {reason}"
    )


def _cure_for_unknown(ref: str, top: Path, *, is_shallow: bool) -> str:
    remote, _, branch = ref.partition("/")
    deepen = ""
    if is_shallow:
        deepen = " --unshallow"
    if branch and remote in ("origin", *_git(top, ["remote"]).split()):
        return f"Check its spelling, or run `git fetch{deepen} {remote} {branch}:refs/remotes/{ref}`."
    return (
        f"Check its spelling, or run `git fetch{deepen}`. A branch of the remote is written as origin/main."
    )


def _git(folder: Path, arguments: Sequence[str], index: Path | None = None, text: str = "") -> str:
    """The output of one command, which gets `text` as its input."""
    environ = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"}
    if index:
        environ["GIT_INDEX_FILE"] = str(index)
    command = ["git"]
    for setting in _QUIET_GIT:
        command += ["-c", setting]
    done = subprocess.run(
        [*command, *arguments], cwd=folder, env=environ, input=os.fsencode(text), capture_output=True
    )
    if done.returncode:
        raise GitError(" ".join(os.fsdecode(done.stderr).split()))
    return os.fsdecode(done.stdout)
