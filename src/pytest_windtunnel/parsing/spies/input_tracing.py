"""Trace what running code reads from outside, with all the spies that the cache needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from pytest_windtunnel.parsing.spies import native_spies
from pytest_windtunnel.parsing.spies.callers import outer_caller
from pytest_windtunnel.parsing.spies.environment_spies import watch_environment
from pytest_windtunnel.parsing.spies.file_spies import watch_files
from pytest_windtunnel.parsing.spies.import_spies import watch_imports
from pytest_windtunnel.parsing.spies.input_log import InputLog
from pytest_windtunnel.parsing.spies.machine_spies import watch_machine
from pytest_windtunnel.parsing.user_code import UserCode


class InputTrace(InputLog):
    """The inputs that code reads within `watching()`."""

    def __init__(self, user_code: UserCode, environ: Mapping[str, str], *, only_user: bool = False) -> None:
        super().__init__(user_code, environ, only_user=only_user)
        # The values of the variables that the user's code has read itself.
        self._own_values: set[str] = set()

    @property
    def checkable(self) -> dict[str, str] | None:
        """The inputs, unless the code did something that a later run cannot check."""
        if self.unrepeatable:
            return None
        return self.inputs

    @contextmanager
    def watching(self) -> Iterator[InputTrace]:
        with (
            watch_machine(self),
            native_spies.watch_native_code(self),
            watch_environment(self.user_code, self._variable_read, self._environment_walked),
            watch_imports(self),
            watch_files(self),
        ):
            yield self

    def note_today(self) -> None:
        self.notice(self.note, "day:")

    def note_native_reads(
        self, sources: Iterable[str], values: Iterable[str], preloaded: Collection[str]
    ) -> None:
        """Call it after the parse, with the values of its Variables and the inputs of what was imported ahead."""
        if native_spies.has_native_code(self.inputs, preloaded):
            own_values = sorted({*self._own_values, *values})
            self.notice(native_spies.note_all_that_is_named, self, sources, own_values)

    def _variable_read(self, name: str) -> None:
        # Airflow's options are many, and all of them are part of the cache's key.
        if not name.startswith("AIRFLOW__"):
            self.notice(self._note_variable, name)

    def _note_variable(self, name: str) -> None:
        self.note(f"env:{name}")
        if outer_caller().frame.f_code.co_filename in self.user_code:
            self._own_values.add(self.prints.environ.get(name, ""))

    def _environment_walked(self, part: str) -> None:
        self.notice(self.note, f"environ:{part}")


def joined(*traced: dict[str, str] | None) -> dict[str, str] | None:
    """The inputs of several steps together, in the order of reading. The fingerprint that was taken first counts."""
    together: dict[str, str] = {}
    for inputs in traced:
        if inputs is None:
            return None
        together = together | inputs | together
    return together
