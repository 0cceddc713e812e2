"""The door to the project's files: a task creates, changes, moves and deletes only those that the test allows."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from os.path import abspath, basename, dirname, isdir, join, lexists, realpath, relpath
from typing import Any

from pytest_windtunnel.compat.library_patches import LibraryWrappers
from pytest_windtunnel.running.guard import blame
from pytest_windtunnel.running.guard.guards import current_guard
from pytest_windtunnel.running.guard.project_folders import ProjectFolders, is_within

__tracebackhide__ = True

# As the functions of `os` take it: a path, or the descriptor of an open file.
FileName = str | bytes | os.PathLike[str] | int

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_COVERAGE_DATA = re.compile(r"\.coverage([.-].*)?")


def judge_write(name: FileName, dir_fd: int | None = None) -> None:
    """Judge a change to a file's contents or attributes. It acts on what a link leads to."""
    if current_guard():
        path = _absolute(name, dir_fd)
        _judge("write to", path, realpath(path))


def judge_entry(verb: str, name: FileName, dir_fd: int | None = None) -> None:
    """Judge the creation, move or removal of a name in a folder. It acts on a link itself."""
    if current_guard() is None:
        return
    path = _absolute(name, dir_fd).rstrip(os.sep) or os.sep
    # Such a call changes nothing, as with `makedirs(exist_ok=True)` or `unlink(missing_ok=True)`.
    if verb == "create" and lexists(path):
        return
    if verb in ("delete", "move") and not lexists(path):
        return
    _judge(verb, path, abspath(join(realpath(dirname(path)), basename(path))))


def is_guarded_file(name: FileName) -> bool:
    """Whether a write to this file would be refused."""
    path = _absolute(name, None)
    return _refused_name("write to", path, realpath(path)) is not None


def _absolute(name: FileName, dir_fd: int | None) -> str:
    if isinstance(name, int):
        return realpath(f"/dev/fd/{name}")
    path = os.fsdecode(name)
    if path.startswith(os.sep):
        return path
    if dir_fd is None or dir_fd < 0:
        return join(os.getcwd(), path)
    return join(realpath(f"/dev/fd/{dir_fd}"), path)


def _judge(verb: str, path: str, real_path: str) -> None:
    guard = current_guard()
    name = _refused_name(verb, path, real_path)
    if guard and name:
        guard.refuse(
            f"{verb} {name}, which is in the project",
            "Point the task at tmp_path or stub it, or allow it with "
            f'@pytest.mark.allow_writes("{name}") or the ini key airflow_allowed_writes.',
        )


def _refused_name(verb: str, path: str, real_path: str) -> str | None:
    """The file's name as a glob would give it, if the act must be refused."""
    guard = current_guard()
    if guard is None or guard.folders is None:
        return None
    protected = _protected_spellings(verb, abspath(path), real_path, guard.folders)
    if not protected or _is_tool_data(real_path):
        return None
    root = guard.folders.root
    for glob in guard.allowed.writes:
        if any(_covers(glob, verb, spelling, root) for spelling in protected):
            return None
    if is_within(protected[0], root):
        return relpath(protected[0], root)
    return protected[0]


def _protected_spellings(verb: str, path: str, real_path: str, folders: ProjectFolders) -> list[str]:
    """Those of the two paths that are the team's. A link in the project may lead to files that they keep elsewhere."""
    if verb in ("delete", "move") and folders.holds_protected(real_path):
        return [real_path]
    if folders.is_scratch(real_path):
        return []
    return [spelling for spelling in (real_path, path) if folders.is_protected(spelling)]


def _is_tool_data(path: str) -> bool:
    """Whether this is bytecode or coverage data."""
    if "__pycache__" in path.split(os.sep) or _COVERAGE_DATA.fullmatch(basename(path)):
        return True
    # Its data file may have any name.
    return "coverage.sqldata" in blame.library_modules()


def _covers(glob: str, verb: str, path: str, root: str) -> bool:
    """Whether a glob names the path or a folder above it. It also lets the folders on the way to it be created."""
    if glob == "*":
        return True
    parts = path.split(os.sep)
    glob_parts = _absolute_glob(glob, root).split(os.sep)
    if verb == "create" and len(parts) < len(glob_parts):
        return all(map(fnmatchcase, parts, glob_parts))
    whole = os.sep.join(glob_parts)
    # As in a shell, `**/` also stands for no folder at all.
    for pattern in (whole, whole.replace("**/", "")):
        if fnmatchcase(path, pattern) or fnmatchcase(path + os.sep, pattern):
            return True
        if fnmatchcase(path, join(pattern, "*")):
            return True
    return False


def _absolute_glob(glob: str, root: str) -> str:
    # The root's own name may hold a character that has a meaning in globs.
    literal_root = re.sub(r"([*?[])", r"[\1]", root)
    return abspath(join(literal_root, glob))


def _on_open(name: FileName, mode: str | None, flags: int) -> None:
    # A descriptor was judged when it was opened. `tempfile` opens a folder in place of the file that it makes there.
    if flags & _WRITING and not isinstance(name, int) and current_guard() and not isdir(name):
        judge_write(name)


def _on_os_open(
    real: Callable[..., int], path: FileName, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
) -> int:
    """The audit event leaves `dir_fd` out, so it is given the whole path."""
    if dir_fd is not None and flags & _WRITING and current_guard():
        whole = _absolute(path, dir_fd)
        # Only Linux tells the path of a descriptor.
        if not whole.startswith("/dev/fd/"):
            path = whole
    return real(path, flags, mode, dir_fd=dir_fd)


def _on_make_node(real: Callable[..., None], path: FileName, *args: Any, **kwargs: Any) -> None:
    judge_entry("create", path, kwargs.get("dir_fd"))
    real(path, *args, **kwargs)


def _on_mkdir(name: FileName, mode: int, dir_fd: int) -> None:
    judge_entry("create", name, dir_fd)


def _on_remove(name: FileName, dir_fd: int | None = None) -> None:
    judge_entry("delete", name, dir_fd)


def _on_rename(source: FileName, target: FileName, source_dir_fd: int, target_dir_fd: int) -> None:
    judge_entry("move", source, source_dir_fd)
    judge_entry("write to", target, target_dir_fd)


def _on_link(source: FileName, target: FileName, source_dir_fd: int, target_dir_fd: int) -> None:
    judge_entry("create", target, target_dir_fd)
    # Through a hard link the file could be changed under a name that is not the project's.
    judge_entry("make a hard link to", source, source_dir_fd)


def _on_symlink(source: FileName, target: FileName, dir_fd: int) -> None:
    judge_entry("create", target, dir_fd)


def _on_change(name: FileName, *_: object) -> None:
    judge_write(name)


def _on_change_in_folder(name: FileName, *args: Any) -> None:
    judge_write(name, dir_fd=args[-1])


def _on_temporary_name(name: FileName) -> None:
    """What `tempfile` makes in the temporary folder is free, even where that folder is the project's root."""
    guard = current_guard()
    if guard and guard.folders:
        path = realpath(_absolute(name, None))
        if dirname(path) == guard.folders.temporary:
            guard.folders.add_scratch(path)


AUDIT_EVENTS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.mkdir": _on_mkdir,
    "os.remove": _on_remove,
    "os.rmdir": _on_remove,
    "shutil.rmtree": _on_remove,
    "os.rename": _on_rename,
    "os.link": _on_link,
    "os.symlink": _on_symlink,
    "os.truncate": _on_change,
    "os.chflags": _on_change,
    "os.setxattr": _on_change,
    "os.removexattr": _on_change,
    "os.chmod": _on_change_in_folder,
    "os.chown": _on_change_in_folder,
    "os.utime": _on_change_in_folder,
    "tempfile.mkstemp": _on_temporary_name,
    "tempfile.mkdtemp": _on_temporary_name,
}
WRAPPERS: LibraryWrappers = {"os": {"open": _on_os_open, "mkfifo": _on_make_node, "mknod": _on_make_node}}
