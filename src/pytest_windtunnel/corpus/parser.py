"""Parse files in isolation, with second tries and the fallback for a broken template."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_windtunnel.corpus.jobs import Job, Setup
from pytest_windtunnel.corpus.placeholders import furthest
from pytest_windtunnel.corpus.processes.client import SpareTookOver, Template, TemplateLost
from pytest_windtunnel.corpus.records import Failure, FileRecord, Listing, Location


class Parser:
    def __init__(self, setup: Setup, *, use_placeholders: bool, fresh: bool = False) -> None:
        self.setup = setup
        # Why the parse had to fall back to one file at a time.
        self.notes: list[str] = []
        self._use_placeholders = use_placeholders
        self._template = Template(setup, fresh=fresh)

    def in_new_interpreter(self, environ: dict[str, str]) -> Parser:
        setup = replace(self.setup, environ={**self.setup.environ, **environ})
        return Parser(setup, use_placeholders=self._use_placeholders, fresh=True)

    @property
    def template(self) -> Template:
        if self._template.closed:
            # By now test modules have been imported, so another fork of pytest would not be clean.
            self._template = Template(self.setup, fresh=True)
        return self._template

    def close(self) -> None:
        self._template.close()

    def list_folder(self, folder: Path) -> Listing:
        return self.template.list_folder(folder)

    def parse(
        self,
        paths: Sequence[str],
        make_job: Callable[[str], Job],
        *,
        width: int | None = None,
        seconds: float | None = None,
    ) -> Iterator[FileRecord]:
        """Yields one record for each path, in no particular order."""
        todo = dict.fromkeys(paths)
        while todo:
            width = width or self.template.usual_width
            deadline = time.monotonic() + seconds if seconds else None
            try:
                if len(todo) == len(paths) > 1 and not self.notes:
                    self.template.expect(paths, make_job(paths[0]).root)
                for record in self._with_placeholders(list(todo), make_job, width, deadline):
                    del todo[record.path]
                    yield record
            except SpareTookOver:
                continue
            except TemplateLost as error:
                self.close()
                if width > 1 or seconds:
                    self.notes.append(
                        f"The parallel parse failed ({error}), so the rest went one file at a time."
                    )
                    width, seconds = 1, None
                else:
                    # Only one file was in flight.
                    del todo[path := next(iter(todo))]
                    failure = Failure(Location(path), "crash", "killed the process that supervises its parse")
                    yield FileRecord(path, failures=(failure,))

    def _with_placeholders(
        self, paths: list[str], make_job: Callable[[str], Job], width: int, deadline: float | None
    ) -> Iterator[FileRecord]:
        fresh, again = deque(paths), deque[Job]()
        best: dict[str, FileRecord] = {}

        def next_job() -> Job | None:
            return again.popleft() if again else make_job(fresh.popleft()) if fresh else None

        for job, record in self.template.parse(next_job, width, deadline):
            following = job.placeholders.after(record) if self._use_placeholders else None
            earlier = best.get(job.path)
            best[job.path] = furthest(earlier, record)
            if earlier:
                # Each try decided what came next, so the outcome rests on what all of them read.
                both = (
                    None
                    if earlier.inputs is None or record.inputs is None
                    else record.inputs | earlier.inputs
                )
                best[job.path] = replace(best[job.path], inputs=both)
            if following:
                again.append(replace(job, placeholders=following))
            else:
                yield best.pop(job.path)
