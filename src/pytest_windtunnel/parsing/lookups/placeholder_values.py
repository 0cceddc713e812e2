"""The values that stand in for Variables and Connections that nobody seeded."""

from __future__ import annotations

import dis
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from pytest_windtunnel.parsing.user_code import UserCode

MARK = "placeholder__"
# Also as code may have left it: in capitals, or with hyphens.
_QUOTED = re.compile(r"placeholder[_-]{2}", re.IGNORECASE)
NAME = re.compile(rf"{MARK}\w+?__", re.IGNORECASE)
# Tried in this order. No text or list is empty, since a loop that does not run could hide a true error.
FORMS = ("name", 1, "@daily", "2024-01-01", "2024-01-01T00:00:00", "UTC", True, "list", "mapping")


def holds_placeholder(value: object) -> bool:
    """Whether a value of the user's, or a member of it, was made from a placeholder."""
    if not isinstance(value, str):
        value = repr(value)
    return bool(_QUOTED.search(value))


def names_in(text: str) -> list[str]:
    """The names of the placeholders that a text quotes."""
    return [name.lower() for name in NAME.findall(text)]


def name_of(key: object, parent: str = "") -> str:
    """The name of a key's placeholder, or of a member of the placeholder `parent`.

    It is valid as a Dag id, a task id and a Python name, and differs for different keys.
    """
    text = str(key).lower()
    stem = re.sub("[^a-z0-9]+", "_", text).strip("_")[:40].rstrip("_")
    if stem != text or not stem:
        checksum = zlib.crc32(text.encode(errors="replace")) % 4096
        stem = f"{stem}_{checksum:03x}".lstrip("_")
    prefix = parent.removesuffix("_") or MARK
    return f"{prefix}{stem}__"


def connection_text(name: str) -> str:
    """A Connection as JSON, made of a placeholder's name. That is also the one key of its extra."""
    fields = {
        "conn_type": "generic",
        "host": f"{name}.invalid",
        "login": name,
        "password": name,
        "schema": name,
        "port": 1,
        "extra": json.dumps({name: None}),
    }
    return json.dumps(fields)


class Placeholder:
    """Makes the values for one key, and notes how far the file came to rest on them."""

    def __init__(self, kind: str, key: str, forms: Mapping[str, int], user_code: UserCode) -> None:
        """`forms` holds the place in FORMS of each placeholder that is not to have the first."""
        # What the file took from it beyond its text: a "value", a "branch" or its "members".
        self.guesses: set[str] = set()
        self._forms = forms
        self._user_code = user_code
        self._name = name_of(key)
        # `text` answers the lookup. `json_text` is the part of it that a file may decode as JSON.
        if kind == "connection":
            self.json_text = json.dumps({self._name: None})
            self.text = connection_text(self._name)
        else:
            self.json_text = self._name
            self.text = self._variable()

    def _variable(self) -> str:
        form = self._form_of(self._name)
        if form in ("name", "list", "mapping"):
            return self._make(Text, self._name)
        return str(self._guessed(form))

    def decoded(self) -> Any:
        """What `json_text` decodes to: anything for a Variable, and a mapping for a Connection's extra."""
        name = name_of("json", self._name)
        if self.json_text == self._name:
            return self.member(name)
        return self._make(AnyMapping, name)

    def member(self, name: str) -> Any:
        form = self._form_of(name)
        if form == "name":
            return self._make(Anything, name)
        if form == "list":
            return [self.member(name_of(0, name))]
        if form == "mapping":
            return self._make(AnyMapping, name)
        return self._guessed(form)

    def _form_of(self, name: str) -> object:
        return FORMS[self._forms.get(name, 0)]

    def note(self, guess: str) -> None:
        self.guesses.add(guess)

    def is_asked_by_user(self) -> bool:
        """Whether the method that calls this was called by the user's code, and not by Airflow's."""
        return sys._getframe(2).f_code.co_filename in self._user_code

    def _guessed(self, value: object) -> object:
        self.note("value")
        return value

    def _make(self, base: type, name: str) -> Any:
        if base is AnyMapping and name in self._forms:
            # The file or Airflow wanted a real dict, and finds it empty.
            self.note("members")
        # A class of its own, so that a TypeError says which placeholder it is about.
        made = type(name, (base,), {"_maker": self, "_name": name})
        if issubclass(base, str):
            return made(name)
        return made()


def _noting_branch(name: str) -> Any:
    """The method of `str` of that name, which also notes that the user's code has chosen a branch by it."""

    def method(self: Text, *args: Any) -> Any:
        if self._maker.is_asked_by_user():
            self._maker.note("branch")
        return getattr(str, name)(self, *args)

    return method


class Text(str):
    """A Variable's value: its own name, which `int` and `float` take for 1."""

    stands_for_text = True
    _maker: ClassVar[Placeholder]
    _name: ClassVar[str]

    __eq__ = _noting_branch("__eq__")
    __ne__ = _noting_branch("__ne__")
    __hash__ = _noting_branch("__hash__")
    __contains__ = _noting_branch("__contains__")
    startswith = _noting_branch("startswith")
    endswith = _noting_branch("endswith")

    def __int__(self) -> int:
        self._maker.note("value")
        return 1

    def __float__(self) -> float:
        return float(int(self))

    def __getitem__(self, key: Any) -> Any:
        if self._maker.is_asked_by_user():
            # A part of the name cannot be told from the user's own text.
            self._maker.note("branch")
        return super().__getitem__(key)

    def lower(self) -> Any:
        return self

    def upper(self) -> Any:
        return type(self)(super().upper())

    def strip(self, characters: str | None = None) -> Any:
        return self

    def __deepcopy__(self, memo: object = None) -> Text:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (self._name,)


class _AnyMembers:
    """Gives a placeholder a member for any key."""

    _maker: ClassVar[Placeholder]
    _name: ClassVar[str]

    def _member(self, key: object) -> Any:
        return self._maker.member(name_of(key, self._name))

    def get(self, key: object, default: object = None) -> Any:
        if not self._maker.is_asked_by_user():
            return default
        if default is None:
            return self._member(key)
        # Production's value may well have the key.
        self._maker.note("value")
        return default


class Anything(_AnyMembers, Text):
    """JSON of unknown shape: text, a number, a list of one, or a mapping that has every key."""

    __index__ = Text.__int__

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._member(key)
        if not self._maker.is_asked_by_user():
            return str(self)[key]
        if isinstance(key, slice):
            return self
        return self._member(key)

    def __iter__(self) -> Iterator[Any]:
        return iter([self._member(0)])

    def __add__(self, other: object) -> str:
        if not isinstance(other, str):
            raise TypeError(f"cannot add {type(other).__name__} to {self._name}")
        return f"{self}{other}"

    def __bool__(self) -> bool:
        if self._maker.is_asked_by_user():
            self._maker.note("branch")
        return True

    @property
    def keys(self) -> Callable[[], list[Any]]:
        """The method, which gives no key to `**value`, since a made-up keyword would be refused."""
        caller = sys._getframe(1)
        instruction = dis.opname[caller.f_code.co_code[caller.f_lasti]]
        if instruction in ("LOAD_ATTR", "LOAD_METHOD"):
            return self._made_up_keys
        return self._no_keys

    def _made_up_keys(self) -> list[Any]:
        self._maker.note("members")
        return list(self)

    def _no_keys(self) -> list[Any]:
        self._maker.note("members")
        return []

    def values(self) -> list[Any]:
        return [self._member("value")]

    def items(self) -> list[tuple[Any, Any]]:
        self._maker.note("members")
        return [(self._member(0), self._member("value"))]


class AnyMapping(_AnyMembers, dict[Any, Any]):
    """A mapping that has every key, for code that takes only a real dict."""

    def __missing__(self, key: object) -> Any:
        return self._member(key)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[type, tuple[dict[Any, Any]]]:
        return dict, ({**self},)
