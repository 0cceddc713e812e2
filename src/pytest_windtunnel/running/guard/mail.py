"""Mail that a task sends over SMTP. Each is put in the outbox, and only an allowed server also gets it."""

from __future__ import annotations

import email
import email.policy
from collections.abc import Callable, Iterable
from email.utils import parseaddr
from typing import TYPE_CHECKING, Any

from pytest_windtunnel.compat.library_patches import LibraryWrappers
from pytest_windtunnel.parsing.spies.network_spies import Attempt
from pytest_windtunnel.running import outbox
from pytest_windtunnel.running.guard import hosts
from pytest_windtunnel.running.guard.guards import current_guard

if TYPE_CHECKING:
    from email.message import EmailMessage
    from smtplib import SMTP

__tracebackhide__ = True

# A server on one of these ports of this machine is its own mail system, which delivers to real people.
_MAIL_PORTS = (25, 465, 587)
_COMMANDS = ("ehlo", "helo", "starttls", "login", "auth", "noop", "rset", "quit")
_ACCEPTED = (250, b"OK")
_KEPT_IN = "_windtunnel_kept_in"


def _on_connect(
    real: Callable[..., object],
    client: SMTP,
    host: str = "localhost",
    port: int = 0,
    *args: Any,
    **kwargs: Any,
) -> object:
    if not _must_stay_in(host, port or client.default_port):
        return real(client, host, port, *args, **kwargs)
    vars(client)[_KEPT_IN] = True
    for command in _COMMANDS:
        vars(client)[command] = lambda *args, **kwargs: _ACCEPTED
    return 220, b"Ready"


def _must_stay_in(host: str, port: int) -> bool:
    guard = current_guard()
    box = outbox.current()
    if guard is None or box is None:
        return False
    # A test's failure must never mail the people on call.
    if box.is_alerting:
        return True
    # smtplib also takes the port after a colon.
    if host.count(":") == 1:
        host, _, number = host.partition(":")
        port = int(number)
    attempt = Attempt("connect", host, str(port))
    if hosts.is_allowed(attempt, guard):
        return False
    return port in _MAIL_PORTS or not hosts.is_local(attempt)


def _on_sendmail(
    real: Callable[..., object],
    client: SMTP,
    from_addr: str,
    to_addrs: str | Iterable[str],
    msg: str | bytes,
    *args: object,
    **kwargs: object,
) -> object:
    if isinstance(to_addrs, str):
        to_addrs = [to_addrs]
    recipients = list(to_addrs)
    refused: object = {}
    if _KEPT_IN not in vars(client):
        refused = real(client, from_addr, recipients, msg, *args, **kwargs)
    box = outbox.current()
    if box is not None:
        box.emails.append(_as_message(msg, recipients))
    return refused


def _as_message(text: str | bytes, recipients: list[str]) -> EmailMessage:
    """The mail, with a `Bcc` header for the recipients that no other header names."""
    if isinstance(text, str):
        text = text.encode()
    message = email.message_from_bytes(text, policy=email.policy.default)
    named: set[str] = set()
    for header in (*message.get_all("To", []), *message.get_all("Cc", [])):
        named.update(address.addr_spec for address in header.addresses)
    hidden = [recipient for recipient in recipients if parseaddr(recipient)[1] not in named]
    if hidden and "Bcc" not in message:
        message["Bcc"] = ", ".join(hidden)
    return message


WRAPPERS: LibraryWrappers = {"smtplib": {"SMTP.connect": _on_connect, "SMTP.sendmail": _on_sendmail}}
