"""In a child of the base: keeps the old code from changing the working tree.

It could get there by a path that is spelt out, or through a folder that the copy only links.
"""

from __future__ import annotations

import errno
import os
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from pytest_windtunnel.compat.audit_events import Listener, listening
from pytest_windtunnel.sandbox.directory import is_run_directory

_REFUSAL = "the plan does not let the base change the working tree"


def writes_refused(checkout: Path) -> AbstractContextManager[object]:
    # These are not the user's work, though they may lie in the checkout.
    open_folders = [
        folder for folder in (sys.prefix, tempfile.gettempdir()) if checkout in Path(folder).parents
    ]

    def refuse(path: Path) -> None:
        if any(map(path.is_relative_to, open_folders)) or any(map(is_run_directory, path.parts)):
            return
        if path.is_relative_to(checkout):
            raise PermissionError(errno.EACCES, _REFUSAL, str(path))

    def before_open(path: object, mode: str | None, flags: int) -> None:
        # A line that is added to a log loses nothing.
        can_overwrite = flags & os.O_ACCMODE != os.O_RDONLY and not flags & os.O_APPEND
        if can_overwrite and isinstance(path, str | bytes | os.PathLike):
            refuse(Path(os.fsdecode(path)).resolve())

    def before_removal(path: str, *others: object) -> None:
        # A link of the copy may go, wherever it leads.
        entry = Path(os.fsdecode(path))
        refuse(entry.parent.resolve() / entry.name)

    def before_rename(source: str, target: str, *others: object) -> None:
        before_removal(source)
        before_removal(target)

    listeners: dict[str, Listener] = {
        "open": before_open,
        "os.remove": before_removal,
        "shutil.rmtree": before_removal,
        "os.rename": before_rename,
    }
    return listening(listeners)
