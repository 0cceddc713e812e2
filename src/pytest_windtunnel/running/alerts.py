"""Airflow's alerts in a test: notifiers, and the mail for `email_on_failure` and `email_on_retry`."""

from __future__ import annotations

import copy
import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.compat.run_protocols import AirflowObject, TemplateContext
from pytest_windtunnel.errors import CallbackErrorWarning
from pytest_windtunnel.running import outbox, user_modules
from pytest_windtunnel.running.isolation import unshared
from pytest_windtunnel.running.outbox import Outbox
from pytest_windtunnel.sandbox.secret_lookups import parse_connection

# Given a notifier: what to call in place of its `notify`, or None to let it send.
NotifierStubs = Callable[[AirflowObject], Callable[[TemplateContext], object] | None]

_SMTP_CONNECTION_ID = "smtp_default"
_SMTP_CONNECTION = {
    "conn_type": "smtp",
    "host": "smtp.invalid",
    "port": 25,
    "extra": {"from_email": "airflow@example.com", "disable_ssl": True, "disable_tls": True},
}


@contextmanager
def collected(box: Outbox, stub_for: NotifierStubs = lambda notifier: None) -> Iterator[None]:
    """Put the mail and the notifications of the block in the outbox."""

    def on_call(real: Callable[..., None], notifier: AirflowObject, *args: object) -> None:
        __tracebackhide__ = True
        # From Airflow 3.2 its own mail goes through a notifier, which is none of the user's.
        if box.is_alerting:
            real(notifier, *args)
            return
        with _noted(notifier, box, stub_for(notifier) or notifier.notify):
            real(notifier, *args)

    with (
        box.in_use(),
        wrapped(names.BaseNotifier, "__call__", on_call),
        wrapped(names.MetastoreBackend, "get_connection", _get_connection),
    ):
        yield


@contextmanager
def _noted(notifier: AirflowObject, box: Outbox, send: Callable[..., object]) -> Iterator[None]:
    """Note the notifier once it is rendered, and afterwards give it back its templates for the next call."""
    attributes = vars(notifier)
    templates = {name: attributes[name] for name in notifier.template_fields if name in attributes}

    def notify(context: TemplateContext) -> object:
        __tracebackhide__ = True
        rendered = copy.copy(notifier)
        del rendered.notify
        box.notifications.append(rendered)
        return send(context)

    with ExitStack() as patches:
        for name, template in templates.items():
            patches.enter_context(replaced(notifier, name, unshared(template)))
        patches.enter_context(replaced(notifier, "notify", notify))
        yield


def _get_connection(
    real: Callable[..., object], backend: object, conn_id: str, *args: object, **kwargs: object
) -> object:
    """Make up the mail server's Connection if the test has none, since the mail stays here anyway."""
    __tracebackhide__ = True
    found = real(backend, conn_id, *args, **kwargs)
    if found is not None or conn_id != _SMTP_CONNECTION_ID:
        return found
    sandbox = user_modules.open_sandbox()
    if sandbox:
        # A failure's report would otherwise advise the test to seed it.
        sandbox.lookups.missing.pop(("connection", conn_id), None)
    return parse_connection(conn_id, json.dumps(_SMTP_CONNECTION))


def send_failure_email(real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Wraps Airflow's function that mails a failure or a retry. The mail reaches the outbox and no server."""
    box = outbox.current()
    if box is None:
        return
    # Another backend would not use SMTP, and its mail could not be kept in. The attempt's end undoes this.
    os.environ["AIRFLOW__EMAIL__EMAIL_BACKEND"] = "airflow.utils.email.send_email_smtp"
    try:
        # Airflow 2 warns that the Connection that we made up has no login.
        with replaced(box, "is_alerting", True), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            real(*args, **kwargs)
    except Exception as error:
        # Airflow 3.0 cannot render its own template. The task has ended by then, and nobody gets the mail.
        message = f"Airflow could not send its mail about a failed task: {type(error).__name__}: {error}"
        warnings.warn(message, CallbackErrorWarning, stacklevel=1)
