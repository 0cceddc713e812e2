"""Share one survey between xdist workers: the first to ask builds it, and the others read it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import filelock

from pytest_windtunnel.corpus import codec
from pytest_windtunnel.corpus.files import write_atomically
from pytest_windtunnel.corpus.records import Survey

VERSION = 1


def shared(path: Path, identity: str, build: Callable[[], Survey]) -> Survey:
    """`identity` says which run, folder and facts the survey must be of."""
    # The kernel frees the lock of a producer that is killed, and the next worker builds.
    with filelock.FileLock(f"{path}.lock"):
        try:
            text = path.read_bytes()
        except FileNotFoundError:
            text = b""
        if not (payload := _verified(text, identity)):
            survey = build()
            write_atomically(path, encode(survey, identity))
            return survey
    return codec.loads(Survey, payload)


def encode(survey: Survey, identity: str) -> bytes:
    payload = codec.dumps(survey).encode()
    return _head(payload, identity) + payload + b"}"


def _verified(text: bytes, identity: str) -> bytes | None:
    payload = text[len(_head(b"", identity)) : -1]
    return payload if text == _head(payload, identity) + payload + b"}" else None


def _head(payload: bytes, identity: str) -> bytes:
    fields = {"version": VERSION, "identity": identity, "sha256": hashlib.sha256(payload).hexdigest()}
    return json.dumps(fields).encode()[:-1] + b', "survey": '
