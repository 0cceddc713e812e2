"""`cap_structlog`."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytest_windtunnel.compat import running as airflow


class StructlogCapture(logging.Handler):
    """Every log event of a test as a dict, from structlog and from `logging` alike."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[dict[str, Any]] = []

    def emit(self, record: logging.LogRecord) -> None:
        entry = getattr(record, "structlog_event", None)
        if entry is None:
            entry = {"event": airflow.logs.redact(record.getMessage()), "logger": record.name}
            if record.exc_info:
                entry["exc_info"] = record.exc_info
        self.entries.append({**entry, "log_level": record.levelname.lower()})

    @property
    def text(self) -> str:
        """The events, one to a line."""
        return "\n".join(str(entry.get("event")) for entry in self.entries)

    def clear(self) -> None:
        self.entries.clear()

    def __contains__(self, wanted: str | Mapping[str, Any]) -> bool:
        """A string is one event, exactly; a dict is some of one entry's fields."""
        if not isinstance(wanted, str | Mapping):
            raise TypeError(f"Look for an event's text or a dict of fields, not {wanted!r}.")
        fields = {"event": wanted} if isinstance(wanted, str) else wanted
        return any(
            all(name in entry and value == entry[name] for name, value in fields.items())
            for entry in self.entries
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.entries)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.entries[index]

    def __repr__(self) -> str:
        return f"<StructlogCapture {[entry.get('event') for entry in self.entries]}>"


@contextmanager
def capturing() -> Iterator[StructlogCapture]:
    capture = StructlogCapture()
    logging.getLogger().addHandler(capture)
    try:
        yield capture
    finally:
        logging.getLogger().removeHandler(capture)
