"""A rendering of a template against Airflow's real context, with a stand-in for whatever only a run can know.

None of the user's functions is called, and nothing that would ask a database or a supervisor.
"""

from __future__ import annotations

import functools
import inspect
import re
import traceback
from collections import ChainMap, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta, timezone
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment, safe_range
from jinja2.utils import missing

from pytest_windtunnel.analysis import render_limits
from pytest_windtunnel.analysis.render_limits import GivenUp
from pytest_windtunnel.analysis.stand_ins import Opaque, StandIn, arguments_text, expression_of
from pytest_windtunnel.analysis.values import Place
from pytest_windtunnel.compat import names
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.search_path import ProjectLoader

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
    "uuid",
    "yaml",
}
# These give another result each time, and so give a stand-in.
_UNSTEADY_FUNCTIONS = {
    "datetime_diff_for_humans",
    "diff_for_humans",
    "do_random",
    "generate_lorem_ipsum",
    "uuid1",
    "uuid4",
}
# These give the time at which the sample run starts.
_CLOCKS = ("now", "utcnow", "today")
# The filters and tests that take an undefined value.
_ASKING_FOR_PRESENCE = ("default", "d", "defined", "undefined")
# Jinja adds these to a call within a loop or a block, and takes them out again in `Context.call`.
_JINJAS_OWN_KEYWORDS = ("_loop_vars", "_block_vars")
_DEEPEST_COPY = 8
# What Jinja calls a template that comes from no file.
_NO_FILE = "<template>"
# The filters that `compile` puts in. No template can spell their names.
_COUNTED = "counted turns"
_MEASURED = "measured size"
_UNDECIDED = "undecided text"
# Says, in a rendering that is made to find a line, where the text that follows it was written.
_LINE_MARK = re.compile("\ue000([^\ue001]*):(\\d+)\ue001")


class _Undeclared(StandIn, jinja2.Undefined):
    """A name, a macro or a param that is not there. The check finds those in the outline, and has advice for them."""


class SampleParams(dict[str, object]):
    """The params of a sample run. One that is missing is no error here, since the outline shows it."""


class OpenParams(dict[str, object]):
    """The params of a run that a person starts, and whose conf may add any."""

    def __missing__(self, name: str) -> StandIn:
        return StandIn(f"params.{name}")


class TextRefused(StandIn):
    """A mapping that only a run knows, and that raises this error when it is indexed with a text."""

    def __init__(self, expression: str, error: Exception) -> None:
        super().__init__(expression)
        self._error = error

    def __getitem__(self, key: object) -> StandIn:
        if type(key) is str:
            raise _RealError from TypeError(f"{self.stands_for} takes no text as its key: {self._error}")
        return super().__getitem__(key)


@dataclass(frozen=True)
class SampleContext:
    """What a template is rendered with."""

    values: Mapping[str, object]
    # When the run starts.
    now: datetime
    # Whether the task may add other names.
    is_open: bool = False


@dataclass(frozen=True)
class RenderError:
    """An error that a real run would meet too."""

    error: BaseException
    # Its path is empty unless the line is in an included file.
    place: Place
    # Whether it came whichever way the stand-ins decided their conditions.
    is_sure: bool = True


@dataclass(frozen=True)
class Rendering:
    """What became of one template."""

    # With a mark for each value that only a run knows. A condition on such a value was taken to hold.
    text: str = ""
    # The text if no such condition holds. None if there is no such condition.
    other_text: str | None = None
    # Whether `text` met just one such condition, and so is what some real run gives.
    has_one_condition: bool = False
    error: RenderError | None = None
    # Why there is no text.
    not_rendered: str = ""


class _RealError(Exception):
    """Wraps an error that real values caused. Any other error may be a stand-in's doing."""


class _GuardedHelpers(UserDict[str, Callable[..., object]]):
    """An environment's filters, or its tests. Each is guarded when it is looked up, since most never are."""

    def __init__(self, helpers: Mapping[str, Any]) -> None:
        self.data = dict(helpers)

    def __getitem__(self, name: str) -> Callable[..., object]:
        return _guarded(name, self.data[name])


class SampleEnvironment(SandboxedEnvironment):
    """A copy of a Dag's Jinja environment that decides whether to run each attribute, call, filter and operator.

    It is a sandbox only for the hooks that a sandbox has. What it does not run gives a stand-in.
    """

    intercepted_binops = frozenset(SandboxedEnvironment.default_binop_table)

    def __init__(self, own: jinja2.Environment, *, marks_lines: bool = False) -> None:
        vars(self).update(vars(own))
        self._own = own
        self._marks_lines = marks_lines
        self._files = {_NO_FILE}
        self._steps = 0
        self._context = SampleContext({}, datetime.min)
        self.sandboxed = True
        # The optimizer would run filters while it compiles, and `finalize` is the user's function.
        self.optimized = False
        self.finalize = None
        self.cache = {}
        self.auto_reload = False
        self.bytecode_cache = None
        self.undefined = self._undefined  # type: ignore[assignment]
        if type(own.loader) is not ProjectLoader:
            self.loader = jinja2.FunctionLoader(_refuse_to_load)
        self.globals = {name: _copy_of_global(name, value) for name, value in own.globals.items()}
        ours: dict[str, Any] = {_COUNTED: self._counted, _MEASURED: _measured, _UNDECIDED: _undecided}
        self.filters = ChainMap(ours, _GuardedHelpers(own.filters))  # type: ignore[assignment]
        self.tests = _GuardedHelpers(own.tests)  # type: ignore[assignment]
        self._compiled = functools.cache(self.from_string)

    def render(self, text: str, context: SampleContext) -> Rendering:
        """Renders a template. If a stand-in decides a condition, it is rendered both ways."""
        StandIn.decisions = 0
        if_true = self._render(text, context, truth=True)
        if not StandIn.decisions:
            return if_true
        if_true = replace(if_true, has_one_condition=StandIn.decisions == 1)
        if_false = self._render(text, context, truth=False)
        error = if_true.error or if_false.error
        if error and _error_text(if_true) != _error_text(if_false):
            error = replace(error, is_sure=False)
        return replace(if_true, other_text=if_false.text, error=error)

    def place_of(self, text: str, context: SampleContext, offset: int) -> Place | None:
        """The line that gave the character at this offset of the template's rendering, if that can be told."""
        plain = self._render(text, context, truth=True).text
        marking = SampleEnvironment(self._own, marks_lines=True)
        marked = marking._render(text, context, truth=True).text
        # A filter around a block may have treated the marks as text.
        if _LINE_MARK.sub("", marked) != plain:
            return None
        place = None
        marks_length = 0
        for mark in _LINE_MARK.finditer(marked):
            if mark.start() - marks_length > offset:
                break
            place = Place(mark[1], int(mark[2]))
            marks_length += len(mark[0])
        return place

    def _render(self, text: str, context: SampleContext, *, truth: bool) -> Rendering:
        StandIn.truth = truth
        self._context = context
        self._steps = 0
        try:
            return Rendering(_joined(self._compiled(text).generate(context.values)))
        except GivenUp as reason:
            return Rendering(not_rendered=str(reason))
        except RecursionError:
            return Rendering(not_rendered=render_limits.TOO_DEEP)
        except (_RealError, jinja2.UndefinedError, SecurityError) as error:
            found = RenderError(error.__cause__ or error, self._place_of_error(error))
            return Rendering(error=found, not_rendered=render_limits.HAS_ERROR)
        except SyntaxError:
            # Python compiles only so many blocks within each other.
            return Rendering(not_rendered=render_limits.TOO_DEEP)
        except jinja2.TemplateError:
            return Rendering(not_rendered=render_limits.NEEDS_BROKEN_PART)
        except Exception:
            return Rendering(not_rendered="its template works on a value that only a run knows")

    def _place_of_error(self, error: BaseException) -> Place:
        """The innermost line of a template in the error's traceback."""
        innermost = Place("", 1)
        for frame, line in traceback.walk_tb(error.__traceback__):
            path = frame.f_code.co_filename
            if path in self._files:
                innermost = Place(path.removeprefix(_NO_FILE), line)
        return innermost

    def compile(  # type: ignore[override]
        self, source: str, name: str | None = None, filename: str | None = None
    ) -> Any:
        """Compiles a template so that its loops are counted and its joined texts are measured."""
        render_limits.check_size(source)
        self._files.add(filename or _NO_FILE)
        tree = self.parse(source, name, filename)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, _COUNTED)
        for concat in list(tree.find_all(nodes.Concat)):
            concat.nodes = [_filtered(part, _MEASURED) for part in concat.nodes]
        _hide_unknown_texts(tree)
        if self._marks_lines:
            _mark_lines(tree, filename or "")
        return super().compile(tree.set_environment(self), name, filename)  # type: ignore[call-overload]

    def _counted(self, members: Iterable[object]) -> Iterator[object]:
        for member in members:
            self._count_step()
            yield member

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > render_limits.MOST_STEPS:
            raise GivenUp(f"its template takes more than {render_limits.MOST_STEPS:,} steps")

    def _undefined(
        self, hint: str | None = None, obj: object = missing, name: str | None = None, **more: Any
    ) -> jinja2.Undefined:
        if obj is names.macros:
            return _Undeclared(f"macros.{name}")
        if type(obj) is SampleParams:
            return _Undeclared(f"params.{name}")
        if holds_placeholder(name) or (obj is missing and self._context.is_open):
            return _Undeclared(str(name))
        return self._own.undefined(hint, _real(obj), name, **more)

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        # A Dag that renders native objects has no sandbox.
        if isinstance(self._own, SandboxedEnvironment):
            return self._own.is_safe_attribute(obj, attr, value)
        return True

    def wrap_str_format(self, value: object) -> None:
        """`call` decides whether `str.format` runs, as for any other method."""

    def getattr(self, obj: object, attribute: str) -> object:
        if type(obj) is Opaque:
            return self._member(obj, attribute)
        if isinstance(obj, StandIn):
            return StandIn(f"{obj.stands_for}.{attribute}")
        return super().getattr(obj, attribute)

    def getitem(self, obj: object, argument: str) -> object:
        if isinstance(obj, StandIn):
            return obj[argument]
        if _is_unknown_text(obj) or holds_placeholder(argument):
            return StandIn(expression_of(obj))[argument]
        if type(obj) is Opaque:
            return self._member(obj, argument)
        return super().getitem(obj, argument)

    def _member(self, owner: Opaque, name: str) -> object:
        if name in owner.known:
            return owner.known[name]
        expression = f"{owner.stands_for}.{name}"
        member = inspect.getattr_static(owner.real, str(name), missing)
        if member is missing:
            if _makes_up_attributes(type(owner.real)):
                return StandIn(expression)
            return self.undefined(obj=owner, name=name)
        if not self.is_safe_attribute(owner.real, name, member):
            return self.unsafe_undefined(owner.real, name)
        if inspect.isfunction(member) and not inspect.isclass(owner.real):
            return Opaque(expression, member.__get__(owner.real))
        if isinstance(member, date):
            return member
        return StandIn(expression)

    def call(self, context: Context, callee: Any, /, *args: object, **kwargs: object) -> object:
        keywords = {name: value for name, value in kwargs.items() if name not in _JINJAS_OWN_KEYWORDS}
        if isinstance(callee, StandIn):
            return callee(*args, **keywords)
        if isinstance(callee, jinja2.Undefined | Macro | BlockReference | LoopContext):
            self._count_step()
            return _measured(context.call(callee, *args, **kwargs))
        if not _may_be_called(callee) or holds_placeholder((args, keywords)):
            _check_arguments(_real(callee), args, keywords)
            return StandIn(expression_of(callee))(*args, **keywords)
        name = getattr(callee, "__name__", "")
        render_limits.check_call(name, [getattr(callee, "__self__", None), *args, *keywords.values()])
        result = _on_real_values(context.call, callee, *args, **kwargs)
        if name in _CLOCKS and isinstance(result, date):
            return _same_kind_of_date(result, self._context.now)
        return result

    def call_binop(self, context: Context, operator: str, left: object, right: object) -> object:
        if holds_placeholder((left, right)):
            return _unknown_result(operator, left, right)
        render_limits.check_operation(operator, left, right)
        return _on_real_values(self.default_binop_table[operator], left, right)


def plain_copy(value: object, expression: str, depth: int = 0) -> object:
    """A copy that a template may change, in which any object with behaviour of its own is a stand-in."""
    if depth < _DEEPEST_COPY:
        if type(value) is dict:
            return {key: plain_copy(value[key], f"{expression}[{key!r}]", depth + 1) for key in value}
        if type(value) is list or type(value) is tuple:
            members = [plain_copy(value[i], f"{expression}[{i}]", depth + 1) for i in range(len(value))]
            return type(value)(members)
    package = type(value).__module__.partition(".")[0]
    # `isinstance` would wake a lazy value, which may ask the database.
    if value is None or (issubclass(type(value), _PLAIN_TYPES) and package in _HARMLESS_PACKAGES):
        return value
    return StandIn(expression)


def _copy_of_global(name: str, value: object) -> object:
    """Jinja's own globals stay. Of the Dag's macros only plain values do, and its functions become stand-ins."""
    if value is safe_range or value is jinja2.defaults.DEFAULT_NAMESPACE.get(name):
        if name == "range":
            return _limited_range
        return value
    return plain_copy(value, name)


def _limited_range(*bounds: int) -> range:
    numbers = range(*bounds)
    if numbers[render_limits.MOST_STEPS :]:
        raise GivenUp(f"its template counts beyond {render_limits.MOST_STEPS:,}")
    return numbers


def _refuse_to_load(name: str) -> str:
    raise GivenUp(render_limits.OWN_LOADER)


def _filtered(node: nodes.Node, name: str) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _hide_unknown_texts(tree: nodes.Template) -> None:
    """Jinja compares, tests and slices with no hook, and so would take a mark for the text that it stands for."""
    for node in list(tree.find_all(nodes.Node)):
        if isinstance(node, nodes.Compare | nodes.Operand):
            node.expr = _filtered(node.expr, _UNDECIDED)
        elif isinstance(node, nodes.If | nodes.CondExpr):
            node.test = _filtered(node.test, _UNDECIDED)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            node.node = _filtered(node.node, _UNDECIDED)


def _undecided(value: object) -> object:
    if _is_unknown_text(value):
        return StandIn(expression_of(value))
    return value


def _measured(value: object) -> object:
    render_limits.check_size(value)
    return value


def _joined(pieces: Iterable[str]) -> str:
    kept = []
    length = 0
    for piece in pieces:
        length += len(piece)
        if length > render_limits.LARGEST_VALUE:
            raise GivenUp(render_limits.TOO_LARGE)
        kept.append(piece)
    return "".join(kept)


def _mark_lines(tree: nodes.Template, path: str) -> None:
    """Puts a mark before each expression that the template prints, and before each line of its plain text."""
    for output in list(tree.find_all(nodes.Output)):
        marked: list[nodes.Expr] = []
        for part in output.nodes:
            pieces = [part]
            if isinstance(part, nodes.TemplateData):
                pieces = [nodes.TemplateData(line) for line in re.findall(r".*\n|.+", part.data)]
            for line, piece in enumerate(pieces, part.lineno):
                marked += [nodes.TemplateData(f"\ue000{path}:{line}\ue001"), piece]
        output.nodes = marked
        output.set_lineno(output.lineno)


def _error_text(rendering: Rendering) -> str | None:
    if rendering.error:
        return str(rendering.error.error)
    return None


def _unknown_result(operator: str, left: object, right: object) -> object:
    if operator == "+" and type(left) is str and type(right) is str:
        return _measured(left + right)
    return StandIn(f"{expression_of(left)} {operator} {expression_of(right)}")


def _same_kind_of_date(example: date, moment: datetime) -> date:
    """The moment, in the class and the time zone of the example."""
    if not isinstance(example, datetime):
        return type(example)(moment.year, moment.month, moment.day)
    result = type(example).fromtimestamp(moment.timestamp(), example.tzinfo or timezone.utc)
    return result.replace(tzinfo=example.tzinfo)


def _real(thing: object) -> object:
    if type(thing) is Opaque:
        return thing.real
    return thing


def _is_unknown_text(thing: object) -> bool:
    return type(thing) is str and holds_placeholder(thing)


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
            render_limits.check_call(name, [*from_template, *kwargs.values()])
            return _on_real_values(function, *args, **kwargs)
        expression = f"{expression_of(from_template[0])} | {name}"
        arguments = arguments_text(from_template[1:], kwargs)
        if arguments:
            expression += f"({arguments})"
        return StandIn(expression)

    if takes_jinjas_argument:
        vars(guarded).update(vars(function))
    return guarded


def _may_be_called(callee: object) -> bool:
    if type(callee) is Opaque or not _is_harmless(callee):
        return False
    return not _is_unknown_text(getattr(callee, "__self__", None))


def _is_harmless(function: object) -> bool:
    """Whether the function only computes: it is one of Airflow's macros, or from a package that is known to."""
    if getattr(function, "__name__", "") in _UNSTEADY_FUNCTIONS:
        return False
    if function is _limited_range or type(getattr(function, "__self__", None)) is SampleParams:
        return True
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
        return _measured(function(*args, **kwargs))
    except (_RealError, jinja2.UndefinedError, GivenUp, RecursionError):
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
