"""Parse the metadata of each installed package once for all parsing processes.

A call such as `sentry_sdk.init()` reads that of every package, which takes longer than the rest of a Dag file.
"""

from __future__ import annotations

import email.parser
import functools
import importlib.metadata
from collections.abc import Callable
from contextlib import ExitStack, suppress
from email.message import Message

from pytest_windtunnel.compat.patching import wrapped


def install(patches: ExitStack) -> None:
    """`importlib.metadata` and its backport both hand a package's metadata to the parser of mails."""
    patches.enter_context(wrapped(email, "message_from_string", _message_from_string))


def parse_all() -> None:
    """For a fork server, whose children inherit the results."""
    for distribution in importlib.metadata.distributions():
        # A package that is badly installed is for the file that reads it to meet.
        with suppress(Exception):
            distribution.metadata  # noqa: B018


def number_parsed() -> int:
    """Of how many packages this process has parsed the metadata, or has inherited it."""
    return _headers_in.cache_info().currsize


def _message_from_string(real: Callable[..., Message], s: str, *args: object, **kwargs: object) -> Message:
    if args or kwargs or not isinstance(s, str) or not s.startswith("Metadata-Version:"):
        return real(s, *args, **kwargs)
    head, _, description = s.partition("\n\n")
    headers = _headers_in(head)
    if headers.get_payload() != "":
        # The headers ended before the first empty line.
        return real(s)
    message = Message()
    for name, value in headers.raw_items():
        message.set_raw(name, value)
    message.set_payload(description)
    return message


@functools.cache
def _headers_in(head: str) -> Message:
    return email.parser.Parser().parsestr(head)
