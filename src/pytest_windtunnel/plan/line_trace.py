"""In a file's child: which lines of the user's code its import runs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from pytest_windtunnel.parsing.parsed_file import ParsedFile


class LineTrace:
    """Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._user_code = file.user_code
        # By the path of a file.
        self.lines: dict[str, set[int]] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        other_tracer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(other_tracer)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        path = frame.f_code.co_filename
        if path not in self._user_code:
            return None
        self.lines.setdefault(path, set())
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            self.lines[frame.f_code.co_filename].add(frame.f_lineno)
        return self._on_line
