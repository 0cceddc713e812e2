"""What an export file of any format is read into."""

from __future__ import annotations

from typing import Any


class Malformed(Exception):
    """A file is wrong at a line. The message follows the file's name."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"{line}: {reason}")


class Table(dict[str, Any]):
    """A mapping from a file, with the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}
        # Whether the keys are names of environment variables.
        self.is_environment = False

    def add(self, key: str, value: object, line: int) -> None:
        self[key] = value
        self.lines[key] = line

    def line(self, key: str) -> int:
        return self.lines.get(key, 1)


def require_mapping(data: object) -> None:
    if not isinstance(data, dict):
        raise Malformed(1, "must hold a mapping by name, as Airflow's export commands write it")
