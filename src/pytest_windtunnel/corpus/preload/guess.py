"""Guess from the text of the files which libraries several of them will import. A wrong guess costs only time."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pytest_windtunnel.corpus.usercode import UserCode

# At the left margin only: an indented import is usually a task's.
_IMPORT = re.compile(rb"^(?:import +([\w.]+)|from +([\w.]+) +import +(\([^)]*\)|.*))", re.MULTILINE)
_NAME = re.compile(rb"(?:^|[(,])\s*([a-z_]\w*)")


def shared_imports(paths: Iterable[str], root: str, user_code: UserCode) -> tuple[list[str], list[str]]:
    """The names of library modules, and the paths of the user's own helpers."""
    folders = [folder for folder in (*sys.path, root) if os.path.join(folder, "") in user_code]

    @functools.cache
    def own_files(module: str) -> list[str] | None:
        """None for a library."""
        parts = module.split(".")
        for folder in folders:
            if os.path.exists(top := os.path.join(folder, parts[0])) or os.path.exists(f"{top}.py"):
                stems = [os.path.join(folder, *parts[:end]) for end in range(1, len(parts) + 1)]
                files = [file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py")]
                return None if parts[0] == "airflow" else [file for file in files if os.path.isfile(file)]
        return None

    imports = functools.cache(_imports)
    users: Counter[str] = Counter()
    helpers: Counter[str] = Counter()
    for path in paths:
        libraries: dict[str, None] = {}
        files = [path] if path.endswith(".py") else []
        for file in files:
            for module in imports(file):
                if (own := own_files(module)) is None:
                    libraries[module] = None
                else:
                    files += [each for each in own if each not in files]
        users.update(list(libraries))
        helpers.update(files[1:])
    return _repeated(users), _repeated(helpers)


def _repeated(counts: Counter[str]) -> list[str]:
    return [name for name, count in counts.most_common() if count > 1]


def _imports(path: str) -> list[str]:
    try:
        source = Path(path).read_bytes()
    except OSError:
        return []
    modules = []
    for plain, package, names in _IMPORT.findall(source):
        # A lower-case name after `from package import` may be a module too.
        modules += [plain or package, *(b"%s.%s" % (package, name) for name in _NAME.findall(names))]
    return [module.decode() for module in modules if not module.startswith(b".")]
