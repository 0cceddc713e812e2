"""A rendering of a template against Airflow's real context, with a stand-in for whatever only a run can know.

None of the user's functions is called, and nothing that would ask a database or a supervisor.
"""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import jinja2
from jinja2.runtime import Context, Macro
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import missing

from pytest_windtunnel.compat import names
from pytest_windtunnel.parsing.lookups.placeholder_values import MARK, holds_placeholder
from pytest_windtunnel.parsing.user_code import UserCode

# What a stand-in renders as. It has a placeholder's mark, so that text which is made from it is not judged either.
UNKNOWN_TEXT = f"{MARK}unknown__"
_PLAIN_TYPES = (str, int, float, date, timedelta)
# The functions of these packages only compute.
_HARMLESS_PACKAGES = {
    "builtins",
    "datetime",
    "dateutil",
    "jinja2",
    "json",
    "markupsafe",
    "operator",
    "pendulum",
    "random",
    "uuid",
    "yaml",
}
# The filters and tests that take an undefined value.
_ASKING_FOR_PRESENCE = ("default", "d", "defined", "undefined")
# Jinja adds these to a call within a loop or a block, and takes them out again in `Context.call`.
_JINJAS_OWN_KEYWORDS = ("_loop_vars", "_block_vars")
_DEEPEST_COPY = 8


class StandIn:
    """A value that only a run knows. It takes any attribute, item, call or comparison, and gives itself."""

    # What a condition takes it for in the rendering at hand, and whether a condition has asked.
    truth = True
    has_decided = False

    def __getattr__(self, name: str) -> StandIn:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        StandIn.has_decided = True
        return StandIn.truth

    def __iter__(self) -> Iterator[StandIn]:
        if self:
            return iter([self])
        return iter([])

    def __contains__(self, member: object) -> bool:
        return bool(self)

    def __str__(self) -> str:
        return UNKNOWN_TEXT

    def _itself(self, *args: object, **kwargs: object) -> Any:
        return self

    __repr__ = __str__
    __call__ = __getitem__ = __neg__ = __pos__ = _itself
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _itself
    __hash__ = object.__hash__


class _Undeclared(StandIn, jinja2.Undefined):
    """A name, a macro or a param that is not there. The check finds those in the outline, and has advice for them."""


STAND_IN = StandIn()


class Opaque:
    """A real object of the context. A template may ask what attributes it has, but none of its code is run."""

    def __init__(self, real: object, known: Mapping[str, object] | None = None) -> None:
        self.real = real
        # The attributes whose value is known.
        self.known = known or {}

    def __repr__(self) -> str:
        return UNKNOWN_TEXT


class SampleParams(dict[str, object]):
    """The params of a sample run. One that is missing is no error here, since a run's conf may add it."""


@dataclass
class RenderError:
    """An error that a real run would meet too."""

    error: BaseException
    line: int
    # Whether it came whichever way the stand-ins decided their conditions.
    is_sure: bool = True


class _RealError(Exception):
    """Wraps an error that real values caused. Any other error may be a stand-in's doing."""


class SampleEnvironment(SandboxedEnvironment):
    """A copy of a Dag's Jinja environment that decides whether to run each attribute, call, filter and operator.

    It is a sandbox only for the hooks that a sandbox has. What it does not run gives a stand-in.
    """

    intercepted_binops = frozenset(SandboxedEnvironment.default_binop_table)

    def __init__(self, own: jinja2.Environment, user_code: UserCode) -> None:
        vars(self).update(vars(own))
        self._user_code = user_code
        self._own_undefined = own.undefined
        self.sandboxed = True
        # The optimizer would run filters while it compiles, and `finalize` is the user's function.
        self.optimized = False
        self.finalize = None
        self.cache = None
        self.undefined = self._undefined  # type: ignore[assignment]
        # An included file is rendered by itself.
        self.loader = jinja2.FunctionLoader(lambda name: "")
        # The user's macros are left out, and so become stand-ins.
        jinjas_own = jinja2.defaults.DEFAULT_NAMESPACE
        self.globals = {name: value for name, value in own.globals.items() if value is jinjas_own.get(name)}
        self.filters = {name: _guarded(name, function) for name, function in own.filters.items()}
        self.tests = {name: _guarded(name, function) for name, function in own.tests.items()}
        self._compiled = functools.cache(self.from_string)

    def error_of(self, text: str, context: Mapping[str, object]) -> RenderError | None:
        """The error of rendering a template. If a stand-in decides a condition, it is rendered both ways."""
        StandIn.has_decided = False
        if_true = self._render(text, context, truth=True)
        if not StandIn.has_decided:
            return if_true
        if_false = self._render(text, context, truth=False)
        if if_true and if_false and str(if_true.error) == str(if_false.error):
            return if_true
        found = if_true or if_false
        if found:
            found.is_sure = False
        return found

    def _render(self, text: str, context: Mapping[str, object], *, truth: bool) -> RenderError | None:
        StandIn.truth = truth
        try:
            self._compiled(text).render(context)
        except (_RealError, jinja2.UndefinedError) as error:
            return RenderError(error.__cause__ or error, _template_line_of(error))
        except Exception:
            # A stand-in may have caused it.
            return None
        return None

    def _undefined(
        self, hint: str | None = None, obj: object = missing, name: str | None = None, **more: Any
    ) -> jinja2.Undefined:
        if obj is missing or obj is names.macros or type(obj) is SampleParams or holds_placeholder(name):
            return _Undeclared(hint, obj, name)
        return self._own_undefined(hint, _real(obj), name, **more)

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        return True

    def getattr(self, obj: object, attribute: str) -> object:
        if type(obj) is Opaque:
            return self._member(obj, attribute)
        if self._is_unknown(obj):
            return STAND_IN
        return super().getattr(obj, attribute)

    def getitem(self, obj: object, argument: str) -> object:
        if self._is_unknown(obj) or _is_unknown_text(obj) or holds_placeholder(argument):
            return STAND_IN
        if type(obj) is Opaque:
            return self._member(obj, argument)
        return super().getitem(obj, argument)

    def _member(self, owner: Opaque, name: str) -> object:
        if name in owner.known:
            return owner.known[name]
        member = inspect.getattr_static(owner.real, str(name), missing)
        if member is missing:
            if _makes_up_attributes(type(owner.real)):
                return STAND_IN
            return self.undefined(obj=owner, name=name)
        if inspect.isfunction(member) and not inspect.isclass(owner.real):
            return Opaque(member.__get__(owner.real))
        if isinstance(member, date):
            return member
        return STAND_IN

    def call(self, context: Context, callee: Any, /, *args: object, **kwargs: object) -> object:
        if isinstance(callee, jinja2.Undefined | Macro):
            return context.call(callee, *args, **kwargs)
        if self._is_unknown(callee):
            return STAND_IN
        keywords = {name: value for name, value in kwargs.items() if name not in _JINJAS_OWN_KEYWORDS}
        if _may_be_called(callee) and not holds_placeholder((args, keywords)):
            return _on_real_values(context.call, callee, *args, **kwargs)
        _check_arguments(_real(callee), args, keywords)
        return STAND_IN

    def call_binop(self, context: Context, operator: str, left: object, right: object) -> object:
        if holds_placeholder((left, right)):
            return STAND_IN
        return _on_real_values(self.default_binop_table[operator], left, right)

    def _is_unknown(self, thing: object) -> bool:
        """Whether it is a stand-in, or one of the user's functions."""
        if isinstance(thing, StandIn):
            return True
        return inspect.isfunction(thing) and thing.__code__.co_filename in self._user_code


def plain_copy(value: object, depth: int = 0) -> object:
    """A copy that a template may change, in which any object with behaviour of its own is a stand-in."""
    if depth < _DEEPEST_COPY:
        if type(value) is dict:
            return {key: plain_copy(member, depth + 1) for key, member in value.items()}
        if type(value) is list or type(value) is tuple:
            return [plain_copy(member, depth + 1) for member in value]
    package = type(value).__module__.partition(".")[0]
    if isinstance(value, _PLAIN_TYPES) and package in _HARMLESS_PACKAGES:
        return value
    return STAND_IN


def _real(thing: object) -> object:
    if type(thing) is Opaque:
        return thing.real
    return thing


def _is_unknown_text(thing: object) -> bool:
    return type(thing) is str and holds_placeholder(thing)


def _template_line_of(error: BaseException) -> int:
    """The innermost line of the template in the error's traceback."""
    innermost = 1
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == "<template>":
            innermost = line
    return innermost


def _makes_up_attributes(cls: type) -> bool:
    # Pydantic's own `__getattr__` gives only what a model declares.
    return any("__getattr__" in vars(base) and base.__module__ != "pydantic.main" for base in cls.__mro__)


def _guarded(name: str, function: Any) -> Callable[..., object]:
    """A filter or a test that runs only if it is harmless and its arguments are real."""
    is_airflows = str(getattr(function, "__module__", "")).startswith("airflow.")
    is_harmless = is_airflows or _is_harmless(function)
    # Jinja hands such a function its context or its environment first.
    takes_jinjas_argument = hasattr(function, "jinja_pass_arg")

    def guarded(*args: object, **kwargs: object) -> object:
        if name in _ASKING_FOR_PRESENCE and isinstance(args[0], jinja2.Undefined):
            return function(*args, **kwargs)
        from_template = args
        if takes_jinjas_argument:
            from_template = args[1:]
        if is_harmless and not holds_placeholder((from_template, kwargs)):
            return _on_real_values(function, *args, **kwargs)
        return STAND_IN

    if takes_jinjas_argument:
        vars(guarded).update(vars(function))
    return guarded


def _may_be_called(callee: object) -> bool:
    if type(callee) is Opaque or not _is_harmless(callee):
        return False
    return not _is_unknown_text(getattr(callee, "__self__", None))


def _is_harmless(function: object) -> bool:
    """Whether the function only computes: it is one of Airflow's macros, or from a package that is known to."""
    module = _module_of(function)
    if module.startswith("airflow.") and module.endswith(".macros"):
        return True
    # A part that is written in C has a name such as `_datetime`.
    return module.lstrip("_").partition(".")[0] in _HARMLESS_PACKAGES


def _module_of(function: object) -> str:
    """The module of a function, or for a method that of its object's class."""
    owner = getattr(function, "__self__", None)
    if owner is None or inspect.ismodule(owner):
        return str(getattr(function, "__module__", ""))
    if inspect.isclass(owner):
        return str(owner.__module__)
    return str(type(owner).__module__)


def _on_real_values(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Calls a function with arguments that a real run has too, so that its error counts."""
    try:
        return function(*args, **kwargs)
    except (_RealError, jinja2.UndefinedError):
        raise
    except Exception as error:
        raise _RealError from error


def _check_arguments(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Raises if the arguments of a call that is not made do not fit its function."""
    try:
        signature = inspect.signature(function)
    except (ValueError, TypeError):
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise _RealError from TypeError(f"{function.__name__}() {error}")
