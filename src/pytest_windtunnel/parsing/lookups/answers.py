"""Answer and record the Variable and Connection lookups of one parse.

Every version of Airflow asks the environment backend on every lookup, so that is the one place to listen.
"""

from __future__ import annotations

import functools
import inspect
import json
import os
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.lookups.library_keys import is_a_librarys_own
from pytest_windtunnel.parsing.lookups.placeholder_values import Placeholder
from pytest_windtunnel.parsing.lookups.placeholders import PlaceholderPolicy
from pytest_windtunnel.parsing.records import SecretsLookup
from pytest_windtunnel.parsing.secret_parts import Secrets, environment_secrets, parts_of
from pytest_windtunnel.parsing.user_code import CodeLine, Locator
from pytest_windtunnel.sandbox.secret_lookups import type_as_written
from pytest_windtunnel.sandbox.seeds import PREFIXES, Seeds, variable_for

_KINDS = ("variable", "connection")


class _Default(NamedTuple):
    """What a lookup is to give if it finds nothing."""

    is_given: bool = False
    # It is more than None or an empty value.
    is_fallback: bool = False


_NO_DEFAULT = _Default()
# That of the `Variable.get` in progress, which the backend is not told.
_CURRENT_DEFAULT = ContextVar("current_default", default=_NO_DEFAULT)


class Lookups:
    """The environment answers first, then what the file itself wrote, then seeds, then placeholders."""

    def __init__(
        self, locator: Locator, seeds: Seeds, policy: PlaceholderPolicy | None = None, root: str = ""
    ) -> None:
        """`root` is the Dag folder."""
        # Every value that was handed out, and a function to tell of each new one at once.
        self.secrets: Secrets = {}
        self.on_secrets: Callable[[Secrets], object] = lambda secrets: None
        # Whether anybody made a lookup, the Dag file or not.
        self.was_asked = False
        self._locator = locator
        self._root = os.path.join(root, "")
        self._seeds = {"variable": seeds.variables, "connection": seeds.connections}
        self._policy = policy or PlaceholderPolicy()
        # The Variables that the file has set.
        self._written: dict[str, str] = {}
        # By kind and key.
        self._placeholders: dict[tuple[str, str], Placeholder] = {}
        self._seen: dict[SecretsLookup, None] = {}

    @property
    def seen(self) -> tuple[SecretsLookup, ...]:
        """The file's lookups so far, each with what the file took from its placeholder."""
        lookups = []
        for lookup in self._seen:
            placeholder = self._placeholders.get((lookup.kind, lookup.key))
            if placeholder:
                lookup = replace(lookup, guesses=tuple(sorted(placeholder.guesses)))
            lookups.append(lookup)
        return tuple(lookups)

    def note_environment_read(self, name: str) -> None:
        """Keeps the value of an `AIRFLOW_VAR_*` or `AIRFLOW_CONN_*` variable that was read without a lookup."""
        if not name.startswith(tuple(PREFIXES.values())):
            return
        # By bytes, which the spy that calls this does not count.
        value = os.environb.get(os.fsencode(name))
        if value:
            self._keep(environment_secrets({name: os.fsdecode(value)}))

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Answers and records lookups. The database stays in reach."""
        environment = names.EnvironmentBackend
        # A backend named by airflow_secrets_backend is asked first, and its hits go no further.
        own_backend = names.conf.getimport("secrets", "backend", fallback=None)
        with ExitStack() as patches:
            patches.enter_context(wrapped(environment, "get_variable", self._get_variable))
            patches.enter_context(wrapped(environment, "get_conn_value", self._get_connection_text))
            patches.enter_context(wrapped(environment, "get_connection", self._get_connection))
            patches.enter_context(wrapped(names.Variable, "get", _noting_default))
            patches.enter_context(wrapped(json.JSONDecoder, "decode", self._decode))
            for kind in _KINDS:
                method = f"get_{kind}"
                if own_backend:
                    patches.enter_context(wrapped(own_backend, method, partial(self._from_own_backend, kind)))
                if AIRFLOW == (3, 0):
                    wrapper = partial(_without_supervisor, kind)
                    patches.enter_context(wrapped(names.execution_context, names.spelling(method), wrapper))
            yield

    @contextmanager
    def without_database(self) -> Iterator[None]:
        """Keeps what a file writes in its own process, where no other file can read it."""
        with ExitStack() as patches:
            for name in ("get_variable", "get_connection"):
                patches.enter_context(wrapped(names.MetastoreBackend, name, lambda *args, **kwargs: None))
            patches.enter_context(wrapped(names.Variable, "set", self._set_variable))
            if AIRFLOW >= (3, 3):
                get_keys = names.spelling("get_variable_keys")
                patches.enter_context(wrapped(names.execution_context, get_keys, self._variable_keys))
            yield

    def _get_variable(
        self, real: Callable[..., str | None], backend: object, key: str, *args: object, **kwargs: object
    ) -> str | None:
        found = real(backend, key, *args, **kwargs)
        return self._answer("variable", str(key), found, _CURRENT_DEFAULT.get())

    def _get_connection_text(
        self, real: Callable[..., str | None], backend: object, conn_id: str, *args: object, **kwargs: object
    ) -> str | None:
        found = real(backend, conn_id, *args, **kwargs)
        return self._answer("connection", str(conn_id), found)

    def _get_connection(
        self, real: Callable[..., Any], backend: object, conn_id: str, *args: object, **kwargs: object
    ) -> object:
        """Gives a seeded Connection the type that its export file spells."""
        __tracebackhide__ = True
        found = real(backend, conn_id, *args, **kwargs)
        if found and not os.environ.get(variable_for("connection", conn_id)):
            found.conn_type = type_as_written(self._seeds["connection"], conn_id) or found.conn_type
        return found

    def _decode(
        self, real: Callable[..., object], decoder: object, s: str, *args: object, **kwargs: object
    ) -> object:
        """Decodes a placeholder, which is no JSON, to an object that has every member."""
        __tracebackhide__ = True
        for placeholder in self._placeholders.values():
            if placeholder.json_text == s:
                return placeholder.decoded()
        return real(decoder, s, *args, **kwargs)

    def _from_own_backend(
        self, kind: str, real: Callable[..., Any], backend: object, *args: object, **kwargs: object
    ) -> object:
        found = real(backend, *args, **kwargs)
        if found is None:
            return None
        key = str(next(iter(args), None) or kwargs.get("key") or kwargs.get("conn_id"))
        if kind == "variable":
            self._answer(kind, key, found)
        else:
            self._answer(kind, key, found.as_json())
        return found

    def _set_variable(self, real: Callable[..., object], *args: object, **kwargs: object) -> None:
        given = inspect.signature(real).bind(*args, **kwargs).arguments
        if given.get("serialize_json"):
            self._written[given["key"]] = json.dumps(given["value"])
        else:
            self._written[given["key"]] = str(given["value"])

    def _variable_keys(self, real: object, prefix: str | None = None) -> list[str]:
        prefix = prefix or ""
        self._record(SecretsLookup("variable", f"{prefix}*", None, None))
        # Airflow lists rows, never the environment.
        rows = {key for key in self._seeds["variable"] if not key.startswith(PREFIXES["variable"])}
        return sorted(key for key in {*rows, *self._written} if key.startswith(prefix))

    def _answer(self, kind: str, key: str, found: str | None, default: _Default = _NO_DEFAULT) -> str | None:
        """`found` is what the backend has."""
        lookup = SecretsLookup(kind, key, None, None, has_fallback=default.is_fallback)
        value = found
        if value is None:
            value = self._written_or_seeded(kind, key)
        if value is not None:
            self._keep(parts_of(kind, key, value))
            self._record(lookup)
            return value
        if not self._policy.stands_in(kind, key, optional=default.is_given, has_fallback=default.is_fallback):
            self._record(replace(lookup, outcome="missing"))
            return None
        is_one_of_many = self._policy.is_one_of_many(kind, key, optional=default.is_given)
        self._record(replace(lookup, outcome="placeholder", is_one_of_many=is_one_of_many))
        return self._placeholder(kind, key).text

    def _written_or_seeded(self, kind: str, key: str) -> str | None:
        if kind == "variable" and key in self._written:
            return self._written[key]
        return self._seeds[kind].get(key)

    def _placeholder(self, kind: str, key: str) -> Placeholder:
        if (kind, key) not in self._placeholders:
            self._placeholders[kind, key] = Placeholder(
                kind, key, self._policy.forms, self._locator.user_code
            )
        return self._placeholders[kind, key]

    def _keep(self, secrets: Secrets) -> None:
        if not secrets.items() <= self.secrets.items():
            self.secrets |= secrets
            self.on_secrets(secrets)

    def _record(self, lookup: SecretsLookup) -> None:
        """Adds a lookup that is being made now, with its place."""
        self.was_asked = True
        frames = self._locator.stack()
        if not frames:
            # With no frame of the file on the stack, Airflow or a policy is asking, not the file.
            return
        places = [CodeLine.of(frame) for frame in frames]
        location = self._locator.locate(places, outermost=True)
        by_library = is_a_librarys_own(lookup.key, frames, self._locator.user_code)
        lookup = replace(lookup, location=location, by_library=by_library)
        for place in places:
            if place.path.startswith(self._root):
                lookup = replace(lookup, file=place.path, line=place.line)
                break
        self._seen[lookup] = None


def _noting_default(real: Callable[..., object], cls: type, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    token = _CURRENT_DEFAULT.set(_default_in(args, kwargs))
    try:
        return real(cls, *args, **kwargs)
    finally:
        _CURRENT_DEFAULT.reset(token)


def _default_in(args: tuple[object, ...], kwargs: dict[str, object]) -> _Default:
    """The default among the arguments of `Variable.get`."""
    value = kwargs.get(_name_of_default(), _unset_default())
    if len(args) > 1:
        value = args[1]
    if value is _unset_default():
        return _NO_DEFAULT
    is_empty = value is None or (isinstance(value, Sized) and len(value) == 0)
    return _Default(is_given=True, is_fallback=not is_empty)


def _name_of_default() -> str:
    if AIRFLOW >= (3, 0):
        return "default"
    return "default_var"


@functools.cache
def _unset_default() -> object:
    """The value by which `Variable.get` knows that it was given no default."""
    parameter = inspect.signature(names.Variable.get).parameters.get(_name_of_default())
    if not parameter:
        # A test has put a mock in its place.
        return object()
    return parameter.default


def _without_supervisor(kind: str, real: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Raises "not found" where Airflow 3.0, in pytest's own process, raises an ImportError and ignores the default."""
    __tracebackhide__ = True
    try:
        return real(*args, **kwargs)
    except ImportError as error:
        if "SUPERVISOR_COMMS" not in str(error):
            raise
    key, *_ = (*args, *kwargs.values())
    missing = names.ErrorType[f"{kind.upper()}_NOT_FOUND"]
    raise names.AirflowRuntimeError(names.comms.ErrorResponse(error=missing, detail={"key": key}))
