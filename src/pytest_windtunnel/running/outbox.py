"""What tasks and callbacks have sent to people: mail, and the messages of notifiers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_windtunnel.compat.run_protocols import AirflowObject

if TYPE_CHECKING:
    from email.message import EmailMessage


@dataclass
class Outbox:
    """What one run, or one call of `run_task`, has sent."""

    emails: list[EmailMessage] = field(default_factory=list)
    # A copy of each notifier as it was rendered.
    notifications: list[AirflowObject] = field(default_factory=list)
    # True while Airflow sends its own mail for `email_on_failure` or `email_on_retry`.
    is_alerting: bool = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make this the outbox of whatever is sent within the block, from any thread."""
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.pop()


_in_use: list[Outbox] = []


def current() -> Outbox | None:
    """None where there is no result to show what was sent, as under `run_ti`."""
    if not _in_use:
        return None
    return _in_use[-1]
