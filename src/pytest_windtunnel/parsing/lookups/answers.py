"""Answer and record the Variable and Connection lookups of one parse.

Every version of Airflow asks the environment backend on every lookup, so that is the one place to listen.
"""

from __future__ import annotations

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import takewhile
from types import FrameType
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.lookups.placeholder_values import Placeholder
from pytest_windtunnel.parsing.lookups.placeholders import PlaceholderPolicy
from pytest_windtunnel.parsing.records import SecretsLookup
from pytest_windtunnel.parsing.secret_parts import Secrets, environment_secrets, parts_of
from pytest_windtunnel.parsing.user_code import Locator, read_source
from pytest_windtunnel.sandbox.secret_lookups import type_as_written
from pytest_windtunnel.sandbox.seeds import PREFIXES, Seeds, variable_for

# Of the `Variable.get` in progress, which the backend is not told.
_GIVEN_DEFAULT: ContextVar[tuple[object, ...]] = ContextVar("given_default", default=())
_DEFAULT = "default" if AIRFLOW >= (3, 0) else "default_var"


class Lookups:
    """The environment answers first, then what the file itself wrote, then seeds, then placeholders."""

    def __init__(
        self, locator: Locator, seeds: Seeds, policy: PlaceholderPolicy | None = None, root: str = ""
    ) -> None:
        # Every value that was handed out, and a function to tell of each new one at once.
        self.secrets: Secrets = {}
        self.on_secrets: Callable[[Secrets], object] = lambda secrets: None
        # Whether anybody made a lookup, the Dag file or not.
        self.was_asked = False
        self._locator, self._root = locator, os.path.join(root, "")
        self._seeds = {"variable": seeds.variables, "connection": seeds.connections}
        self._policy = policy or PlaceholderPolicy()
        self._written: dict[str, str] = {}
        self._placeholders: dict[tuple[str, str], Placeholder] = {}
        self._seen: dict[SecretsLookup, None] = {}

    @property
    def seen(self) -> tuple[SecretsLookup, ...]:
        guesses = {name: tuple(sorted(made.guesses)) for name, made in self._placeholders.items()}
        return tuple(
            replace(lookup, guesses=guesses.get((lookup.kind, lookup.key), ())) for lookup in self._seen
        )

    def note_environment_read(self, name: str) -> None:
        if name.startswith(tuple(PREFIXES.values())) and (value := os.environb.get(os.fsencode(name))):
            self._keep(environment_secrets({name: os.fsdecode(value)}))

    @contextmanager
    def answering(self) -> Iterator[None]:
        """The database stays in reach."""

        def variable(real: Callable[..., Any], backend: Any, key: str, *args: Any, **kwargs: Any) -> Any:
            return self._answer("variable", key, real(backend, key, *args, **kwargs), _GIVEN_DEFAULT.get())

        def connection(
            real: Callable[..., Any], backend: Any, conn_id: str, *args: Any, **kwargs: Any
        ) -> Any:
            return self._answer("connection", conn_id, real(backend, conn_id, *args, **kwargs))

        def as_imported(
            real: Callable[..., Any], backend: Any, conn_id: str, *args: Any, **kwargs: Any
        ) -> Any:
            __tracebackhide__ = True
            found = real(backend, conn_id, *args, **kwargs)
            if found and not os.environ.get(variable_for("connection", conn_id)):
                found.conn_type = type_as_written(self._seeds["connection"], conn_id) or found.conn_type
            return found

        def decode(real: Callable[..., Any], decoder: Any, s: str, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            made = next((made for made in self._placeholders.values() if made.json_text == s), None)
            return made.decoded() if made else real(decoder, s, *args, **kwargs)

        def from_own_backend(
            kind: str, real: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any
        ) -> Any:
            found = real(backend, *args, **kwargs)
            if found is not None:
                key = args[0] if args else kwargs.get("key") or kwargs["conn_id"]
                self._answer(kind, key, found if kind == "variable" else found.as_json())
            return found

        patches: list[tuple[Any, str, Callable[..., Any]]] = [
            (names.EnvironmentBackend, "get_variable", variable),
            (names.EnvironmentBackend, "get_conn_value", connection),
            (names.EnvironmentBackend, "get_connection", as_imported),
            (names.Variable, "get", _noting_default),
            (json.JSONDecoder, "decode", decode),
        ]
        # A backend named by airflow_secrets_backend is asked first, and its hits go no further.
        backend = names.conf.getimport("secrets", "backend", fallback=None)
        for kind in ("variable", "connection"):
            if backend:
                patches.append((backend, f"get_{kind}", functools.partial(from_own_backend, kind)))
            if AIRFLOW == (3, 0):
                patches.append(
                    (
                        names.execution_context,
                        names.spelling(f"get_{kind}"),
                        functools.partial(_unsupervised, kind),
                    )
                )
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(wrapped(*patch))
            yield

    @contextmanager
    def without_database(self) -> Iterator[None]:
        """Keep what a file writes in its own process, where no other file can read it."""

        def write(real: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(real).bind(*args, **kwargs).arguments
            key, value = given["key"], given["value"]
            self._written[key] = json.dumps(value) if given.get("serialize_json") else str(value)

        with ExitStack() as patches:
            for name in ("get_variable", "get_connection"):
                patches.enter_context(wrapped(names.MetastoreBackend, name, lambda *args, **kwargs: None))
            patches.enter_context(wrapped(names.Variable, "set", write))
            if AIRFLOW >= (3, 3):
                get_keys = names.spelling("get_variable_keys")
                patches.enter_context(wrapped(names.execution_context, get_keys, self._keys))
            yield

    def _answer(self, kind: str, key: str, found: str | None, default: tuple[object, ...] = ()) -> str | None:
        key, value = str(key), found
        if value is None:
            written = self._written.get(key) if kind == "variable" else None
            value = self._seeds[kind].get(key) if written is None else written
        outcome = "missing" if value is None else "found"
        has_fallback = any(
            given is not None and not (isinstance(given, Sized) and len(given) == 0) for given in default
        )
        if value is not None:
            self._keep(parts_of(kind, key, value))
        elif self._policy.stands_in(kind, key, optional=bool(default), has_fallback=has_fallback):
            made = Placeholder(kind, key, self._policy.forms, self._locator.user_code)
            value, outcome = self._placeholders.setdefault((kind, key), made).text, "placeholder"
        is_one_of_many = outcome == "placeholder" and self._policy.is_one_of_many(
            kind, key, optional=bool(default)
        )
        self._note(kind, key, outcome, has_fallback=has_fallback, is_one_of_many=is_one_of_many)
        return value

    def _keep(self, secrets: Secrets) -> None:
        if not secrets.items() <= self.secrets.items():
            self.secrets |= secrets
            self.on_secrets(secrets)

    def _keys(self, real: Callable[..., Any], prefix: str | None = None) -> list[str]:
        self._note("variable", f"{prefix or ''}*", "found")
        # Airflow lists rows, never the environment.
        rows = {key for key in self._seeds["variable"] if not key.startswith(PREFIXES["variable"])}
        return sorted(key for key in {*rows, *self._written} if key.startswith(prefix or ""))

    def _note(self, kind: str, key: str, outcome: str, **traits: bool) -> None:
        self.was_asked = True
        frames = self._locator.stack()
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
        # With no frame of the file on the stack, Airflow or a policy is asking, not the file.
        if places:
            file, line = next((place for place in places if place[0].startswith(self._root)), (None, None))
            location = self._locator.locate(places, outermost=True)
            inner = takewhile(lambda frame: frame.f_code.co_filename not in self._locator.user_code, frames)
            by_library = _is_a_librarys_own(key, list(inner))
            lookup = SecretsLookup(
                kind, key, file, line, location, outcome, (), by_library=by_library, **traits
            )
            self._seen[lookup] = None


def _is_a_librarys_own(key: str, frames: list[FrameType]) -> bool:
    """`frames` lie between the lookup and the user's code, which may have handed the library the key or a hook."""
    packages = ((frame, str(frame.f_globals.get("__name__")).partition(".")[0]) for frame in reversed(frames))
    entry, package = next((pair for pair in packages if pair[1] not in sys.stdlib_module_names), (None, ""))
    # A package that looks a key up as it is imported is the team's own, installed.
    if not entry or package in ("airflow", "pytest_windtunnel") or entry.f_code.co_name == "<module>":
        return False
    named, spread, keywords, values = inspect.getargvalues(entry)
    given = [*map(values.get, named), *values.get(spread or "", ()), *values.get(keywords or "", {}).values()]
    if any(base.__name__ == "BaseHook" for value in given for base in type(value).__mro__):
        return False
    # One that the library spells out is the default of its parameter.
    source = read_source(entry.f_code.co_filename).decode(errors="replace")
    is_handed = any(isinstance(value, str) and key == str(value) for value in given)
    return not is_handed or f'"{key}"' in source or f"'{key}'" in source


def _noting_default(real: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    unset = _default_of_get()
    default = args[1] if len(args) > 1 else kwargs.get(_DEFAULT, unset)
    token = _GIVEN_DEFAULT.set(() if default is unset else (default,))
    try:
        return real(cls, *args, **kwargs)
    finally:
        _GIVEN_DEFAULT.reset(token)


@functools.cache
def _default_of_get() -> object:
    parameter = inspect.signature(names.Variable.get).parameters.get(_DEFAULT)
    # A test may have put a mock in its place.
    return parameter.default if parameter else object()


def _unsupervised(kind: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In pytest's own process, 3.0 answers an unknown key with an ImportError, and ignores the default."""
    __tracebackhide__ = True
    try:
        return real(*args, **kwargs)
    except ImportError as error:
        if "SUPERVISOR_COMMS" not in str(error):
            raise
    detail = {"key": next(iter((*args, *kwargs.values())))}
    missing = names.ErrorType[f"{kind.upper()}_NOT_FOUND"]
    raise names.AirflowRuntimeError(names.comms.ErrorResponse(error=missing, detail=detail))
