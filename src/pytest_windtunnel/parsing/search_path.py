"""Where a Dag's template files are on this machine, when its `template_searchpath` names the servers' folders."""

from __future__ import annotations

import os
from pathlib import Path, PurePath

import jinja2


class ProjectLoader(jinja2.FileSystemLoader):
    """A Dag's own loader, with a folder of the project in place of each folder that is not on this machine."""

    def __init__(self, own: jinja2.FileSystemLoader, dag_folder: Path, root: Path) -> None:
        """`root` is the project's."""
        # The folders as the Dag names them.
        self.given = list(own.searchpath)
        # The servers' folder that each of the project's stands for.
        self.stand_ins: dict[str, str] = {}
        folders = []
        for folder in self.given:
            ours = _counterpart(folder, dag_folder, root)
            if ours:
                self.stand_ins[ours] = folder
            folders.append(ours or folder)
        super().__init__(folders, own.encoding, own.followlinks)


def _counterpart(folder: str, dag_folder: Path, root: Path) -> str | None:
    """The folder of the project whose path ends most like that of an absent one, such as `/opt/airflow/include`."""
    if not os.path.isabs(folder) or os.path.isdir(folder):
        return None
    # A path within the project is no path of the servers.
    if Path(folder).is_relative_to(dag_folder) or Path(folder).is_relative_to(root):
        return None
    _, *parts = PurePath(folder).parts
    for start in range(len(parts)):
        for home in (dag_folder, dag_folder.parent, root):
            candidate = home.joinpath(*parts[start:])
            if candidate.is_dir():
                return str(candidate)
    return None
