"""Where the values that an import has made came from, as the source tells it.

A live global shows what it holds here, and not whether it holds the same in production. So its assignment is read,
and then those of the names in that. The answer is a `Mark`:

- `tuple`, if only the repository's own code and files went into it;
- `VersionValue`, if it tells what is installed;
- `UnsureValue`, if a Variable, the environment, any other library or a later assignment has a say.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import cache, cached_property
from typing import NamedTuple

from pytest_windtunnel.analysis.program import Program, imported_names
from pytest_windtunnel.analysis.syntax import (
    DEFINITIONS,
    Definition,
    assigned_by,
    attributes_set_in,
    calls_in,
    defaults_of,
    definitions_around,
    dotted_parts,
    handles_import_errors,
    last_name,
    lines_of,
    root_name,
    statements,
)
from pytest_windtunnel.analysis.values import (
    Mark,
    Named,
    Place,
    Scope,
    UnsureValue,
    VersionValue,
    only,
    stronger,
)
from pytest_windtunnel.parsing.user_code import module_variables

# These names, and all that is within them, tell what is installed. So does a library's `__version__`.
_TELLING_VERSIONS = (
    "airflow.version.",
    "importlib.metadata.",
    "importlib.util.find_spec.",
    "importlib_metadata.",
    "inspect.getfullargspec.",
    "inspect.signature.",
    "os.name.",
    "pkg_resources.",
    "platform.",
    "sys.hexversion.",
    "sys.platform.",
    "sys.version.",
)
_VERSION_ATTRIBUTES = {"__version__", "version_info", "VERSION"}
# What these packages make of a version is still one.
_PARSING_VERSIONS = ("builtins", "distutils", "packaging", "re", "semver")
# What these give depends only on their arguments and on the repository's files.
_REPEATABLE = tuple(
    f"{name}."
    for name in (
        *_PARSING_VERSIONS,
        *("abc", "collections", "copy", "dataclasses", "datetime", "decimal", "enum", "functools"),
        *("itertools", "json", "logging", "math", "os.path", "pathlib", "pendulum", "string", "textwrap"),
        *("typing", "yaml"),
    )
)
_CONSTRUCTORS = ("__init__", "__post_init__")


@cache
def tells_version(dotted: str) -> bool:
    """Whether a library's object of that name tells what is installed."""
    return f"{dotted}.".startswith(_TELLING_VERSIONS) or not _VERSION_ATTRIBUTES.isdisjoint(dotted.split("."))


def parses_versions(dotted: str) -> bool:
    """Whether the result of a library's function of that name is a version if its argument is."""
    return dotted.partition(".")[0] in _PARSING_VERSIONS


class _OriginFrame(NamedTuple):
    """A module, or a function or class within it."""

    module: Scope
    # The outermost first.
    definitions: tuple[Definition, ...] = ()

    @property
    def outer(self) -> _OriginFrame:
        return _OriginFrame(self.module, self.definitions[:-1])

    def inner(self, definition: Definition) -> _OriginFrame:
        return _OriginFrame(self.module, (*self.definitions, definition))


# What goes into a name: an expression, a definition, an import, or a mark that is known without reading on.
_Source = ast.expr | Definition | Named | Mark


class _Assignment(NamedTuple):
    """A statement that gives an attribute its value."""

    frame: _OriginFrame
    # The name that the target starts with, such as `self`.
    owner: str
    value: ast.expr | None


class Origins:
    """Tells the mark of a global, a closure's variable, an attribute or a task's argument."""

    def __init__(self, program: Program, modules: Collection[Scope]) -> None:
        """`modules` are those of the user's in which a function may be called or an attribute set."""
        self._program = program
        self._modules = {module.path: module for module in modules}
        self._marks: dict[Hashable, Mark] = {}
        self._sources: dict[_OriginFrame, dict[str, list[_Source]]] = {}

    def of_name(self, scope: Scope, name: str, line: int = 0) -> Mark:
        """Of a global of the scope's module, or of a variable as the function at `line` sees it."""
        return self._once((scope.path, name, line), lambda: self._of_name(self._frame_at(scope, line), name))

    def of_import(self, dotted: str) -> Mark:
        """Of what a dotted name means."""
        return self._once(dotted, lambda: self._of_import(dotted))

    def of_attribute(self, name: str) -> Mark:
        """Of any object's attribute of that name. It is sure only if nothing but the user's constructors set it."""
        return self._once(("attribute", name), lambda: self._of_attribute(name))

    def of_argument(self, place: Place, key: str | int) -> Mark:
        """Of an argument, by its name or position, that the statement at `place` gives to a task's function."""
        return self._once((place, key), lambda: self._of_argument(place, key))

    def sets_attribute(self, name: str) -> bool:
        """Whether any of the user's code gives any object an attribute of that name."""
        return name in self._assigned_attributes

    def sets_global(self, name: str) -> bool:
        """Whether any of the user's code assigns to that name in another module, as `config.name = ...` does."""
        for store in self._stores.get(name, ()):
            binder = self._binder(store.frame, store.owner)
            if binder and any(type(source) is Named for source in self._sources_in(binder)[store.owner]):
                return True
        return False

    def call_behind(self, scope: Scope, name: str) -> ast.Call | None:
        """The call whose result a global holds, if that is all that goes into it."""
        match self._sources_in(self._frame_at(scope, 0)).get(name):
            case [ast.Call() as call]:
                return call
        return None

    def _once(self, key: Hashable, find: Callable[[], Mark]) -> Mark:
        if key not in self._marks:
            # Set first, since a name may go into itself.
            self._marks[key] = tuple
            try:
                self._marks[key] = find()
            except RecursionError:
                self._marks[key] = UnsureValue
        return self._marks[key]

    def _frame_at(self, scope: Scope, line: int) -> _OriginFrame:
        module = self._modules.setdefault(scope.path, scope)
        if not line:
            return _OriginFrame(module)
        return _OriginFrame(module, tuple(definitions_around(self._program.tree(scope.path).body, line)))

    # Names.

    def _of_name(self, frame: _OriginFrame, name: str) -> Mark:
        binder = self._binder(frame, name)
        if binder:
            return self._once((binder, name), lambda: self._of_bound_name(binder, name))
        stars = self._sources_in(_OriginFrame(frame.module)).get("*", [])
        modules = [star.name.removesuffix(".*") for star in stars if type(star) is Named]
        return _strongest(self.of_import(f"{module}.{name}") for module in modules)

    def _binder(self, frame: _OriginFrame, name: str) -> _OriginFrame | None:
        """The innermost of the frame and those around it that binds the name."""
        while name not in self._sources_in(frame):
            if not frame.definitions:
                return None
            frame = frame.outer
        return frame

    def _of_bound_name(self, frame: _OriginFrame, name: str) -> Mark:
        marks = [self._of_source(frame, source) for source in self._sources_in(frame)[name]]
        if frame.definitions and name in _parameters_of(frame.definitions[-1]):
            marks.append(self._of_parameter(frame, name))
        return _strongest(marks)

    def _of_source(self, frame: _OriginFrame, source: _Source) -> Mark:
        if isinstance(source, type):
            return source
        if isinstance(source, Named):
            return self.of_import(source.name)
        if isinstance(source, DEFINITIONS):
            return self._of_definition(frame.inner(source))
        return self._of_expression(frame, source)

    def _of_import(self, dotted: str) -> Mark:
        parts = dotted.split(".")
        for count in range(len(parts), 0, -1):
            module = self._program.users_module(".".join(parts[:count]))
            if module and count == len(parts):
                return tuple
            if module:
                return self.of_name(module, parts[count])
        parent, _, name = dotted.rpartition(".")
        # A library's flag, such as `AIRFLOW_V_3_0_PLUS`, is set by what is installed.
        is_flag = type(module_variables(sys.modules.get(parent)).get(name)) is bool
        if is_flag or tells_version(dotted):
            return VersionValue
        if f"{dotted}.".startswith(_REPEATABLE):
            return tuple
        return UnsureValue

    def _of_definition(self, frame: _OriginFrame) -> Mark:
        """Of what a function returns, or of what a class and its instances hold."""
        definition = frame.definitions[-1]
        marks = [self._of_source(frame, source) for source in self._sources_in(frame).get("return", ())]
        if isinstance(definition, ast.ClassDef):
            # Its own attributes are traced one by one, but a library's base may fill them from the environment.
            marks += [self._of_expression(frame.outer, base) for base in definition.bases]
        return _strongest(marks)

    def _of_parameter(self, frame: _OriginFrame, name: str) -> Mark:
        """Of the arguments that the calls of a function give for one of its parameters."""
        function = frame.definitions[-1]
        assert not isinstance(function, ast.ClassDef)
        position = _parameters_of(function).index(name)
        callee = function.name
        around = frame.outer.definitions
        if around and isinstance(around[-1], ast.ClassDef):
            position -= 1
            if callee in _CONSTRUCTORS:
                callee = around[-1].name
        if position < 0:
            return tuple
        marks = []
        for caller, call in self._calls_by_name.get(callee, ()):
            given = _arguments_for(call, name) + _arguments_for(call, position)
            marks.append(_strongest(self._of_expression(caller, argument) for argument in given))
        if not marks:
            return UnsureValue
        if function.name in _CONSTRUCTORS:
            # A subclass passes its arguments on with `super().__init__(...)`.
            for caller, call in self._calls_by_name.get("__init__", ()):
                marks += [self._of_expression(caller, argument) for argument in (*call.args, *call.keywords)]
        marks += [self._of_expression(frame.outer, default) for default in defaults_of(function).values()]
        return _no_version(_strongest(marks))

    def _of_argument(self, place: Place, key: str | int) -> Mark:
        if place.path not in self._modules:
            return UnsureValue
        frame = self._frame_at(self._modules[place.path], place.line)
        given = []
        for call in calls_in(self._node_of(frame)):
            if place.line in lines_of(call):
                given += _arguments_for(call, key) + _operator_arguments_for(call, key)
        if not given:
            return UnsureValue
        return _strongest(self._of_expression(frame, argument) for argument in given)

    def _of_attribute(self, name: str) -> Mark:
        if name not in self._stores:
            return UnsureValue
        marks = []
        for store in self._stores[name]:
            definitions = store.frame.definitions
            is_in_class = bool(definitions) and isinstance(definitions[-1], ast.ClassDef)
            is_in_constructor = bool(definitions) and definitions[-1].name in _CONSTRUCTORS
            if not is_in_class and not is_in_constructor:
                return UnsureValue
            if store.value:
                marks.append(self._of_expression(store.frame, store.value))
            if is_in_class:
                marks.append(self._of_field(definitions[-1].name, name))
        return _strongest(marks)

    def _of_field(self, class_name: str, name: str) -> Mark:
        """Of what calls give for a class's attribute. A dataclass or a model has an `__init__` that no source shows."""
        marks = []
        for callee, calls in self._calls_by_name.items():
            for caller, call in calls:
                given: list[ast.AST] = [keyword for keyword in call.keywords if keyword.arg == name]
                if callee == class_name:
                    given += call.args
                    given += [keyword for keyword in call.keywords if keyword.arg is None]
                marks += [self._of_expression(caller, argument) for argument in given]
        return _no_version(_strongest(marks))

    # Expressions.

    def _of_expression(self, frame: _OriginFrame, node: ast.AST) -> Mark:
        if type(node) is ast.Constant or type(node) is ast.Lambda:
            return tuple
        parts = dotted_parts(node)
        if parts:
            return self._of_dotted_parts(frame, parts)
        if type(node) is ast.Call:
            return self._of_call(frame, node)
        mark = _strongest(self._of_expression(frame, child) for child in ast.iter_child_nodes(node))
        if type(node) is ast.Dict or type(node) is ast.JoinedStr:
            return _no_version(mark)
        return mark

    def _of_dotted_parts(self, frame: _OriginFrame, parts: list[str]) -> Mark:
        imported = self._imported_as(frame, parts)
        if imported:
            return self.of_import(imported)
        return self._of_name(frame, parts[0])

    def _imported_as(self, frame: _OriginFrame, parts: list[str]) -> str:
        """The full dotted name of `a.b`, if `a` is imported or built in. Otherwise it is empty."""
        binder = self._binder(frame, parts[0])
        if binder is None:
            if "*" in self._sources_in(_OriginFrame(frame.module)):
                return ""
            return ".".join(["builtins", *parts])
        match self._sources_in(binder)[parts[0]]:
            case [Named() as imported]:
                return ".".join([imported.name, *parts[1:]])
        return ""

    def _of_call(self, frame: _OriginFrame, call: ast.Call) -> Mark:
        parts = dotted_parts(call.func)
        callee = ""
        if parts:
            callee = self._imported_as(frame, parts)
        if callee == "builtins.hasattr":
            return VersionValue
        of_arguments = _strongest(self._of_expression(frame, node) for node in (*call.args, *call.keywords))
        if not parses_versions(callee):
            of_arguments = _no_version(of_arguments)
        of_callee = self._of_expression(frame, call.func)
        # A method of the user's is known only by its name.
        if type(call.func) is ast.Attribute and call.func.attr in self._methods:
            of_callee = stronger(of_callee, self._of_methods_named(call.func.attr))
        return stronger(of_callee, of_arguments)

    def _of_methods_named(self, name: str) -> Mark:
        methods = self._methods.get(name, ())
        return self._once(("method", name), lambda: _strongest(map(self._of_definition, methods)))

    # What the source holds.

    def _node_of(self, frame: _OriginFrame) -> ast.Module | Definition:
        if frame.definitions:
            return frame.definitions[-1]
        return self._program.tree(frame.module.path)

    def _sources_in(self, frame: _OriginFrame) -> dict[str, list[_Source]]:
        """What goes into each name of the frame. What a function returns stands under "return"."""
        if frame not in self._sources:
            reader = _SourceReader(frame.module)
            if frame.definitions:
                reader.sources.update({name: [] for name in _parameters_of(frame.definitions[-1])})
            reader.read(self._node_of(frame).body, ())
            reader.note_later_changes(self._node_of(frame).body)
            self._sources[frame] = reader.sources
        return self._sources[frame]

    @cached_property
    def _frames(self) -> list[_OriginFrame]:
        """Every module, class and function."""
        frames = [_OriginFrame(module) for module in self._modules.values()]
        for frame in frames:
            for node in statements(self._node_of(frame).body, into_definitions=False):
                if isinstance(node, DEFINITIONS):
                    frames.append(frame.inner(node))
        return frames

    @cached_property
    def _calls_by_name(self) -> dict[str, list[tuple[_OriginFrame, ast.Call]]]:
        calls: dict[str, list[tuple[_OriginFrame, ast.Call]]] = {}
        for frame in self._frames:
            for call in calls_in(self._node_of(frame)):
                calls.setdefault(last_name(call.func), []).append((frame, call))
        return calls

    @cached_property
    def _methods(self) -> dict[str, list[_OriginFrame]]:
        methods: dict[str, list[_OriginFrame]] = {}
        for frame in self._frames:
            if len(frame.definitions) > 1 and isinstance(frame.definitions[-2], ast.ClassDef):
                methods.setdefault(frame.definitions[-1].name, []).append(frame)
        return methods

    @cached_property
    def _assigned_attributes(self) -> set[str]:
        names: set[str] = set()
        for path in self._modules:
            names |= attributes_set_in(self._program.tree(path))
        return names

    @cached_property
    def _stores(self) -> dict[str, list[_Assignment]]:
        """The assignments to attributes, and those in the bodies of classes, by the attribute's name."""
        stores: dict[str, list[_Assignment]] = {}
        for frame in self._frames:
            is_class = bool(frame.definitions) and isinstance(frame.definitions[-1], ast.ClassDef)
            for node in statements(self._node_of(frame).body, into_definitions=False):
                for target in assigned_by(node):
                    if type(target) is ast.Attribute or (is_class and type(target) is ast.Name):
                        store = _Assignment(frame, root_name(target), getattr(node, "value", None))
                        stores.setdefault(last_name(target), []).append(store)
        return stores


class _SourceReader:
    """Gathers what goes into each name of one block."""

    def __init__(self, module: Scope) -> None:
        self._module = module
        self.sources: dict[str, list[_Source]] = {}

    def read(self, block: Iterable[ast.AST], guards: tuple[_Source, ...]) -> None:
        """`guards` decide whether the block runs."""
        for node in block:
            self._read_statement(node, guards)
            if isinstance(node, DEFINITIONS):
                continue
            inner = guards + _guards_of(node)
            for part in ("body", "handlers", "cases", "orelse", "finalbody"):
                self.read(getattr(node, part, ()), inner)

    def note_later_changes(self, block: list[ast.stmt]) -> None:
        """A function within the block may assign to its names at any time."""
        for node in statements(block):
            if isinstance(node, ast.Global | ast.Nonlocal):
                for name in node.names:
                    self._add(name, UnsureValue)

    def _read_statement(self, node: ast.AST, guards: tuple[_Source, ...]) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            # A scope of its own, since a star import is added to the one that is given.
            for name, value in imported_names(node, self._module.child()).items():
                imported = only(value)
                assert type(imported) is Named
                if imported not in self.sources.get(name, ()):
                    self._add(name, imported)
        elif isinstance(node, DEFINITIONS):
            self._add(node.name, node)
        elif isinstance(node, ast.Return) and node.value:
            self._add("return", node.value, *guards)
        elif isinstance(node, ast.Expr) and type(node.value) is ast.Call:
            # A method, such as `update`, may put its arguments into its owner.
            owner = root_name(node.value.func)
            if owner in self.sources and not _is_import_or_definition(self.sources[owner]):
                self._add(owner, *node.value.args, *(word.value for word in node.value.keywords), *guards)
        for target in assigned_by(node):
            name = root_name(target)
            if type(target) is ast.Name or name in self.sources:
                self._add(name, *_values_of(node), *guards)

    def _add(self, name: str, *sources: _Source) -> None:
        self.sources.setdefault(name, []).extend(sources)


def _is_import_or_definition(sources: list[_Source]) -> bool:
    return bool(sources) and isinstance(sources[0], (Named, *DEFINITIONS))


def _guards_of(node: ast.AST) -> tuple[_Source, ...]:
    """What decides which of a statement's blocks run."""
    if isinstance(node, ast.If | ast.While):
        return (node.test,)
    if isinstance(node, ast.Match):
        return (node.subject,)
    if not isinstance(node, ast.Try) or not node.handlers:
        return ()
    if any(map(handles_import_errors, node.handlers)):
        return (VersionValue,)
    return (UnsureValue,)


def _values_of(node: ast.AST) -> list[ast.expr]:
    """The expressions from which a statement takes what it assigns."""
    if isinstance(node, ast.For | ast.AsyncFor):
        return [node.iter]
    if isinstance(node, ast.With | ast.AsyncWith):
        return [item.context_expr for item in node.items]
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
        return [node.value]
    return []


def _parameters_of(definition: Definition) -> list[str]:
    if isinstance(definition, ast.ClassDef):
        return []
    spec = definition.args
    parameters = [*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg]
    return [parameter.arg for parameter in parameters if parameter]


def _arguments_for(call: ast.Call, key: str | int) -> list[ast.expr]:
    """The arguments of a call that may be the one of that name or position."""
    if isinstance(key, str):
        return [keyword.value for keyword in call.keywords if keyword.arg in (key, None)]
    starred: list[ast.expr] = [argument for argument in call.args if type(argument) is ast.Starred]
    return starred + call.args[key : key + 1]


def _operator_arguments_for(call: ast.Call, key: str | int) -> list[ast.expr]:
    """The same among an operator's `op_args` and `op_kwargs`."""
    if isinstance(key, int):
        return _arguments_for(call, "op_args")
    found = []
    for given in _arguments_for(call, "op_kwargs"):
        if type(given) is not ast.Dict:
            found.append(given)
            continue
        for name, value in zip(given.keys, given.values, strict=True):
            if type(name) is not ast.Constant or name.value == key:
                found.append(value)
    return found


def _strongest(marks: Iterable[Mark]) -> Mark:
    strongest: Mark = tuple
    for mark in marks:
        strongest = stronger(strongest, mark)
    return strongest


def _no_version(mark: Mark) -> Mark:
    """The mark of something that is made with a value of that mark, but is no version itself."""
    if mark is VersionValue:
        return UnsureValue
    return mark
