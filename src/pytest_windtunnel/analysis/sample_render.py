"""Render a template against Airflow's real context, with a stand-in for whatever only a run can know.

None of the user's functions is called, and nothing that would ask a database or a supervisor.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import missing

from pytest_windtunnel.compat import names
from pytest_windtunnel.parsing.lookups.placeholder_values import MARK, holds_placeholder
from pytest_windtunnel.parsing.user_code import UserCode

# Text that is made from it cannot be judged either.
UNKNOWN_TEXT = f"{MARK}unknown__"
_PLAIN = (str, int, float, date, timedelta)
# Their functions only compute.
_HARMLESS = {
    "builtins",
    "datetime",
    "pendulum",
    "dateutil",
    "jinja2",
    "markupsafe",
    "json",
    "uuid",
    "random",
    "yaml",
}


class StandIn:
    """Takes any attribute, item, call or operation, and gives itself."""

    # What a condition takes it for in the rendering at hand, and whether one has asked.
    truth = True
    has_decided = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        StandIn.has_decided = True
        return StandIn.truth

    def __iter__(self) -> Iterator[Any]:
        return iter([self] if self else [])

    def __contains__(self, member: object) -> bool:
        return bool(self)

    def __str__(self) -> str:
        return UNKNOWN_TEXT

    def _itself(self, *args: Any, **kwargs: Any) -> Any:
        return self

    __repr__ = __str__
    __call__ = __getitem__ = __neg__ = __pos__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _itself
    __hash__ = object.__hash__


class _Undeclared(StandIn, jinja2.Undefined):
    """A name, a macro or a param that is not there. The static check reports those, with advice of its own."""


STAND_IN = StandIn()


class Opaque:
    """An object of the context whose attributes can be told apart, but whose methods and properties must not run."""

    def __init__(self, real: Any, known: Mapping[str, Any] | None = None) -> None:
        self.real, self.known = real, known or {}

    def __repr__(self) -> str:
        return UNKNOWN_TEXT


class Params(dict[str, Any]):
    """A run's conf may add to them."""


@dataclass
class RenderError:
    error: BaseException
    line: int
    # Whether it came whichever way the stand-ins decided their conditions.
    is_sure: bool = True


class _Fault(Exception):
    """Wraps an error that real values caused. Any other may be a stand-in's doing."""


class SampleEnvironment(SandboxedEnvironment):
    """A Dag's own Jinja environment, with a hand on every attribute, call, filter and operator."""

    intercepted_binops = frozenset(SandboxedEnvironment.default_binop_table)

    def __init__(self, own: jinja2.Environment, user_code: UserCode) -> None:
        vars(self).update(vars(own))
        self._user_code, self._own_undefined = user_code, own.undefined
        self.sandboxed, self.optimized, self.cache, self.finalize = True, False, None, None
        self.undefined = self._undefined  # type: ignore[assignment]
        # An included file is rendered by itself.
        self.loader = jinja2.FunctionLoader(lambda name: "")
        self.globals = {
            name: value
            for name, value in own.globals.items()
            if value is jinja2.defaults.DEFAULT_NAMESPACE.get(name)
        }
        self.filters = {name: self._guarded(name, function) for name, function in own.filters.items()}
        self.tests = {name: self._guarded(name, function) for name, function in own.tests.items()}
        self._compiled = functools.cache(self.from_string)

    def error_of(self, text: str, context: Mapping[str, Any]) -> RenderError | None:
        StandIn.has_decided = False
        first = self._render(text, context, truth=True)
        if not StandIn.has_decided:
            return first
        second = self._render(text, context, truth=False)
        if (found := first or second) and not (first and second and str(first.error) == str(second.error)):
            found.is_sure = False
        return found

    def _render(self, text: str, context: Mapping[str, Any], *, truth: bool) -> RenderError | None:
        StandIn.truth = truth
        try:
            self._compiled(text).render(context)
        except (_Fault, jinja2.UndefinedError) as error:
            lines = [
                line
                for frame, line in traceback.walk_tb(error.__traceback__)
                if frame.f_code.co_filename == "<template>"
            ]
            return RenderError(error.__cause__ or error, lines[-1] if lines else 1)
        except Exception:
            return None
        return None

    def _undefined(
        self, hint: str | None = None, obj: Any = missing, name: str | None = None, **more: Any
    ) -> Any:
        if obj is missing or obj is names.macros or type(obj) is Params or holds_placeholder(name):
            return _Undeclared(hint, obj, name)
        return self._own_undefined(hint, obj.real if type(obj) is Opaque else obj, name, **more)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is Opaque:
            return self._member(obj, attribute)
        return STAND_IN if self._is_unknown(obj) else super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if self._is_unknown(obj) or holds_placeholder((obj if type(obj) is str else "", argument)):
            return STAND_IN
        return self._member(obj, argument) if type(obj) is Opaque else super().getitem(obj, argument)

    def _is_unknown(self, thing: Any) -> bool:
        return isinstance(thing, StandIn) or self._is_the_users(thing)

    def _member(self, owner: Opaque, name: Any) -> Any:
        if name in owner.known:
            return owner.known[name]
        if (member := inspect.getattr_static(owner.real, str(name), missing)) is missing:
            is_dynamic = any(
                "__getattr__" in vars(base) and base.__module__ != "pydantic.main"
                for base in type(owner.real).__mro__
            )
            return STAND_IN if is_dynamic else self.undefined(obj=owner, name=name)
        if inspect.isfunction(member) and not inspect.isclass(owner.real):
            return Opaque(member.__get__(owner.real))
        return member if isinstance(member, date) else STAND_IN

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return True

    def call(__self, __context: Any, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")}
        if isinstance(__obj, jinja2.Undefined | jinja2.runtime.Macro):
            return __context.call(__obj, *args, **kwargs)
        if __self._is_unknown(__obj):
            return STAND_IN
        owner = getattr(__obj, "__self__", None)
        if (
            type(__obj) is not Opaque
            and _is_harmless(__obj)
            and not _is_tainted(owner if type(owner) is str else "", args, given)
        ):
            return _judged(__context.call, __obj, *args, **kwargs)
        _bind(__obj.real if type(__obj) is Opaque else __obj, args, given)
        return STAND_IN

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        return (
            STAND_IN if _is_tainted(left, right) else _judged(self.default_binop_table[operator], left, right)
        )

    def _guarded(self, name: str, function: Any) -> Callable[..., Any]:
        asks_for_presence = name in ("default", "d", "defined", "undefined")
        is_harmless = _is_harmless(function) or str(getattr(function, "__module__", "")).startswith(
            "airflow."
        )
        # Jinja hands these its context or itself first.
        own = int(hasattr(function, "jinja_pass_arg"))

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if asks_for_presence and isinstance(args[0], jinja2.Undefined):
                return function(*args, **kwargs)
            return (
                _judged(function, *args, **kwargs)
                if is_harmless and not _is_tainted(args[own:], kwargs)
                else STAND_IN
            )

        return functools.update_wrapper(guarded, function, assigned=(), updated=("__dict__",) if own else ())

    def _is_the_users(self, thing: Any) -> bool:
        return inspect.isfunction(thing) and thing.__code__.co_filename in self._user_code


def plain(value: Any, depth: int = 0) -> Any:
    """A copy that a template may change, in which any object with behaviour of its own is a stand-in."""
    if type(value) is dict and depth < 8:
        return {key: plain(member, depth + 1) for key, member in value.items()}
    if type(value) in (list, tuple) and depth < 8:
        return [plain(member, depth + 1) for member in value]
    is_plain = isinstance(value, _PLAIN) and type(value).__module__.partition(".")[0] in _HARMLESS
    return value if is_plain else STAND_IN


def _is_harmless(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    defined = (
        function
        if owner is None or inspect.ismodule(owner)
        else owner
        if inspect.isclass(owner)
        else type(owner)
    )
    module = str(getattr(defined, "__module__", ""))
    is_macro = module.startswith("airflow.") and module.endswith(".macros")
    return is_macro or module.lstrip("_").partition(".")[0] in {*_HARMLESS, "operator"}


def _is_tainted(*values: Any) -> bool:
    return holds_placeholder(values)


def _judged(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (_Fault, jinja2.UndefinedError):
        raise
    except Exception as error:
        raise _Fault from error


def _bind(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For a call that is not made: whether its arguments fit."""
    with contextlib.suppress(ValueError, TypeError):
        signature = inspect.signature(function)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise _Fault from TypeError(f"{function.__name__}() {error}")
