"""The format of an entry on disk: only a run that has the entry's inputs can open it, or learn what they are.

An entry is a random salt and a chain of encrypted blocks. Each block's key is derived from the one before it and
from the input that this one names. No fingerprint of a value is stored: a changed value shows as a block that
will not open.

1. The first block, under the run's secret, lists the environment variables by a hash of their names.
   All their values go into the next key together, so that none can be guessed alone.
2. Each further block lists inputs in the order of reading, up to one that has content, such as a file. So a path that
   was made from a value stands only in a block that needs this value.
3. The last block holds the record.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property

from pytest_windtunnel.parsing.records import Location, Miss
from pytest_windtunnel.parsing.spies.fingerprints import UNKNOWABLE, UNSET, Input, Snapshot, digest

Places = Mapping[str, tuple[str, int]]

DAMAGED = Miss("no entry")
# The entry was written under another secret.
LOCKED = Miss("the settings changed since it was parsed")

_SALT_BYTES = 16
_LENGTH_BYTES = 4
# Every key encrypts one block only.
_NONCE = bytes(12)
# The kinds of input that hand a parse something to show. The others, such as whether a path exists, are compared.
_WITH_CONTENT = ("data:", "environ:", "file:", "machine:", "members:", "names:", "run:", "tree:")
_WHOLE_ENVIRONMENT = "environ:"
_VARIABLES_NAMED = 8
_REASONS = {
    "day": "the day changed",
    "environ": "the environment changed",
    "data": "a data file changed that native code may read",
    "machine": "the machine changed",
    "names": "a folder changed",
    "members": "a folder changed",
    "tree": "a folder changed that native code may read",
    "edits": "an installed file was edited",
    "module": "a module came or went",
}


class Sealer:
    """Seals and opens the entries of one run. Entries share most of their inputs, so each list is compared once."""

    def __init__(self, secret: str, now: Snapshot) -> None:
        self._secret = secret
        self._now = now
        # Both by the JSON text of a list: its variables' joint fingerprint, and the first of its inputs that changed.
        self._joint_values: dict[bytes, str] = {}
        self._first_changes: dict[bytes, str | None] = {}

    def seal(self, name: str, value: bytes, inputs: Mapping[str, str], read_at: Places) -> bytes:
        salt = os.urandom(_SALT_BYTES)
        chain = _Chain(salt, self._secret, name)
        blocks = [salt, self._seal_variables(chain, inputs, read_at)]
        compared: dict[str, str] = {}
        for input_name, fingerprint in inputs.items():
            if input_name.startswith(_WITH_CONTENT):
                blocks.append(chain.encrypt(_block(compared, read_at, input_name)))
                chain.advance(fingerprint)
                compared = {}
            elif not input_name.startswith("env:"):
                compared[input_name] = fingerprint
        blocks.append(chain.encrypt(_block(compared, read_at, "") + value))
        return b"".join(blocks)

    def _seal_variables(self, chain: _Chain, inputs: Mapping[str, str], read_at: Places) -> bytes:
        is_set: dict[str, bool] = {}
        values = {}
        places = {}
        for name, fingerprint in inputs.items():
            if name.startswith("env:"):
                tag = self._tag(name)
                is_set[tag] = fingerprint != UNSET
                places[tag] = read_at.get(name)
                if is_set[tag]:
                    values[tag] = fingerprint
        if _WHOLE_ENVIRONMENT in inputs:
            places[_WHOLE_ENVIRONMENT] = read_at.get(_WHOLE_ENVIRONMENT)
        block = chain.encrypt(f"{json.dumps(is_set)}\n{json.dumps(places)}".encode())
        chain.advance(_joint(values))
        return block

    def open(self, name: str, entry: bytes) -> bytes | Miss:
        """The value, or else the first input that has changed."""
        chain = _Chain(entry[:_SALT_BYTES], self._secret, name)
        blocks = _split(entry[_SALT_BYTES:])
        if not blocks:
            return DAMAGED
        variables = chain.decrypt(blocks[0])
        if variables is None:
            return LOCKED
        listed, variable_places = variables.split(b"\n")
        chain.advance(self._joint_value(listed))

        last_content = ""
        last_places = b""
        for block in blocks[1:]:
            text = chain.decrypt(block)
            if text is None and last_content:
                return _changed(last_content, last_places)
            if text is None:
                return self._changed_variable(json.loads(listed), json.loads(variable_places))
            compared, last_places, content, value = text.split(b"\n", 3)
            changed = self._first_change(compared)
            if changed:
                return _changed(changed, last_places)
            last_content = json.loads(content)
            if not last_content:
                return value
            if self._now[last_content] == UNKNOWABLE:
                return _changed(last_content, last_places)
            chain.advance(self._now[last_content])
        return DAMAGED

    def _tag(self, name: str) -> str:
        """What stands for a variable's name, which may have been made from another's value."""
        return digest(self._secret + name)[:12]

    @cached_property
    def _variables_by_tag(self) -> dict[str, str]:
        """The variables that are set in this run."""
        return {self._tag(f"env:{name}"): name for name in self._now.prints.environ}

    def _joint_value(self, listed: bytes) -> str:
        if listed not in self._joint_values:
            tags = self._variables_by_tag.keys() & json.loads(listed).keys()
            values = {tag: self._now[f"env:{self._variables_by_tag[tag]}"] for tag in tags}
            self._joint_values[listed] = _joint(values)
        return self._joint_values[listed]

    def _first_change(self, compared: bytes) -> str | None:
        if compared not in self._first_changes:
            self._first_changes[compared] = next(self._changes_among(json.loads(compared)), None)
        return self._first_changes[compared]

    def _changes_among(self, inputs: Mapping[str, str]) -> Iterator[str]:
        for name, was in inputs.items():
            if self._now[name] != was:
                yield name

    def _changed_variable(self, was_set: Mapping[str, bool], places: Places) -> Miss:
        """The variable that came or went. If only a value changed, any of those that are set may be the one."""
        if _WHOLE_ENVIRONMENT in places:
            return Miss(_REASONS["environ"], location=_location(places, _WHOLE_ENVIRONMENT))
        suspects = [tag for tag in was_set if was_set[tag] != (tag in self._variables_by_tag)][:1]
        if not suspects:
            suspects = [tag for tag in was_set if was_set[tag]]
        names = sorted(self._variables_by_tag.get(tag, "one that is no longer set") for tag in suspects)
        if len(suspects) == 1:
            return Miss("a variable changed", names[0], _location(places, suspects[0]))
        if len(names) > _VARIABLES_NAMED:
            names = [*names[:_VARIABLES_NAMED], "another"]
        return Miss("a variable changed", " or ".join(names))


class _Chain:
    """The key of the next block."""

    def __init__(self, salt: bytes, secret: str, name: str) -> None:
        # Importing it takes a moment, which a run without the cache is spared.
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._cipher = AESGCM
        self._wrong_key = InvalidTag
        self._key = salt
        self.advance(secret + digest(name))

    def advance(self, fingerprint: str) -> None:
        self._key = hashlib.sha256(self._key + fingerprint.encode()).digest()

    def encrypt(self, text: bytes) -> bytes:
        """The block, after its length."""
        block = self._cipher(self._key).encrypt(_NONCE, text, None)
        return len(block).to_bytes(_LENGTH_BYTES, "big") + block

    def decrypt(self, block: bytes) -> bytes | None:
        try:
            return self._cipher(self._key).decrypt(_NONCE, block, None)
        except self._wrong_key:
            return None


def _block(compared: Mapping[str, str], read_at: Places, content: str) -> bytes:
    """Three lines: the inputs to compare, where all were read, and the input whose content gives the next key."""
    places = {name: read_at[name] for name in (*compared, content) if name in read_at}
    return f"{json.dumps(compared)}\n{json.dumps(places)}\n{json.dumps(content)}\n".encode()


def _split(blocks: bytes) -> list[bytes]:
    """Nothing, if they are cut short."""
    found = []
    position = 0
    while position < len(blocks):
        start = position + _LENGTH_BYTES
        position = start + int.from_bytes(blocks[position:start], "big")
        found.append(blocks[start:position])
    if position != len(blocks):
        return []
    return found


def _joint(values: Mapping[str, str]) -> str:
    return digest(repr(sorted(values.items())))


def _changed(name: str, places: bytes) -> Miss:
    kind, subject = Input.named(name)
    if kind == "run":
        return Miss(f"{subject} changed")
    return Miss(_REASONS.get(kind, "a file changed"), subject, _location(json.loads(places), name))


def _location(places: Places, name: str) -> Location | None:
    if places.get(name):
        return Location(*places[name])
    return None
