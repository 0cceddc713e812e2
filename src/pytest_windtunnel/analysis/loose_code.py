"""The faults that hold in any function of the user's on any branch, whether or not a task is seen to get there.

They are a name that nothing defines, and a call that can never bind. A walk of every function would cost too much, so
each is first sought without one. Only a function that may have a fault is walked, to see what guards it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType

from pytest_windtunnel.analysis.branch_walker import BranchWalker, names_in_reach
from pytest_windtunnel.analysis.interpreter import Interpreter
from pytest_windtunnel.analysis.program import imported_names
from pytest_windtunnel.analysis.signatures import find_misfit
from pytest_windtunnel.analysis.syntax import (
    calls_in,
    dotted_parts,
    imported_body,
    lines_of,
    statements,
)
from pytest_windtunnel.analysis.task_events import Call, Event, Site, UndefinedName
from pytest_windtunnel.analysis.users_modules import UsersModules
from pytest_windtunnel.analysis.values import (
    UNKNOWN,
    Arguments,
    Function,
    KnownDict,
    Made,
    Named,
    Place,
    Scope,
    Vague,
    Value,
    VersionValue,
    is_class,
    only,
)
from pytest_windtunnel.parsing.parsed_file import ParsedFile

FunctionDefinition = ast.FunctionDef | ast.AsyncFunctionDef

# Code may use these behind a test of the version or the platform.
_BUILTINS_OF_OTHER_PYTHONS = {
    *("basestring", "long", "raw_input", "reload", "unichr", "unicode", "xrange"),
    *("BaseExceptionGroup", "ExceptionGroup", "WindowsError"),
}
_NOWHERE = Site("", "")


def faults_in_loose_code(file: ParsedFile) -> Iterator[Event]:
    """An `UndefinedName` or a `Call` for each such fault. Its site names the function that it stands in."""
    modules = file.shared(UsersModules)
    for module in modules.scopes:
        yield from _ModuleSearch(file, modules, module).faults()


class _LoneWalker(BranchWalker):
    """Walks one function with unknown arguments, on every branch, and follows no call."""

    trusts_conditions = False

    def __init__(self, modules: UsersModules) -> None:
        self.events: list[Event] = []
        super().__init__(modules, _NOWHERE, self.events)

    def walk_function(self, function: Function, first_argument: Value) -> None:
        super().enter(function, Arguments([first_argument], is_open=True), None)

    def call(self, callee: object, arguments: Arguments) -> Value:
        # A library that is not loaded would have to be read, and the function may never run.
        if type(callee) not in (Vague, Named):
            self.note(Call(self.site, callee, arguments))
        return super().call(callee, arguments)

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        # It may be the test of a version that guards what follows.
        if self.running and self.modules.origins.of_name(function.scope, function.name) is VersionValue:
            return VersionValue(UNKNOWN)
        return UNKNOWN

    def eval_Lambda(self, node: ast.Lambda) -> Value:
        super().enter(Function(node, self.scope), Arguments(is_open=True), None)
        return UNKNOWN


class _ModuleSearch:
    """The search of one module."""

    def __init__(self, file: ParsedFile, modules: UsersModules, module: Scope) -> None:
        self._file = file
        self._modules = modules
        self._module = module
        self._program = modules.program
        self._names = modules.program.names(module.path)
        self._reader = Interpreter(modules.program)
        # Whether a call fits, by the id of what its first name means, its spelling and the shape of its arguments.
        self._fits: dict[tuple[object, ...], bool] = {}
        # What those names mean, kept so that the ids are not given to others.
        self._roots: list[object] = []

    def faults(self) -> Iterator[Event]:
        undefined = self._modules.undefined_in(self._module)
        reads = []
        if undefined:
            reads = sorted(self._names.reads_of(undefined), key=lambda read: read.line)
        body = imported_body(self._program.tree(self._module.path))
        for function, owner in self._functions_in(body, self._module, UNKNOWN):
            assert not isinstance(function.node, ast.Lambda)
            own = [read for read in reads if read.line in _lines_of_body(function.node)]
            reads = [read for read in reads if read not in own]
            wrong_lines = self._lines_of_wrong_calls(function, owner)
            if not own and not wrong_lines:
                continue
            walker = _LoneWalker(self._modules)
            walker.walk_function(function, owner)
            for read in own:
                yield from self._undefined(read.argument, read.line, walker.events)
            for event in walker.events:
                if type(event) is Call and event.site.places[0].line in wrong_lines:
                    yield event
        # These stand in a lambda outside any function.
        for read in reads:
            yield from self._undefined(read.argument, read.line, [])

    def _undefined(self, name: str, line: int, walked: list[Event]) -> Iterator[UndefinedName]:
        """The fault of one read, unless the walk of its function shows that the name is expected to be missing."""
        for event in walked:
            if type(event) is UndefinedName and event.name == name:
                # A test of a version does not define a name.
                if name not in _BUILTINS_OF_OTHER_PYTHONS:
                    event.site = event.site._replace(doubt=event.site.doubt._replace(muted=False))
                yield event
                return
        site = _NOWHERE._replace(places=(Place(self._module.path, line),))
        yield UndefinedName(site, name, names_in_reach(self._module))

    # Functions and their scopes.

    def _functions_in(
        self, body: list[ast.stmt], scope: Scope, owner: Value
    ) -> Iterator[tuple[Function, Value]]:
        """Each function of a block, after those within it, with its `self` if the block is a live class's body."""
        for node in statements(body, into_definitions=False):
            if isinstance(node, ast.ClassDef):
                yield from self._functions_in(node.body, scope, _instance_of(scope.live.get(node.name)))
            elif isinstance(node, FunctionDefinition):
                yield from self._functions_in(node.body, self._scope_within(node, scope), UNKNOWN)
                if node.decorator_list:
                    yield Function(node, scope), UNKNOWN
                else:
                    yield Function(node, scope), owner

    def _scope_within(self, function: FunctionDefinition, outer: Scope) -> Scope:
        """The function's variables. Only what it imports, and the plain functions that it defines, are known."""
        scope = outer.child(dict.fromkeys(self._names.locals_of(function), UNKNOWN))
        for node in statements(function.body, into_definitions=False):
            if isinstance(node, ast.Import | ast.ImportFrom):
                scope.names.update(imported_names(node, scope))
            elif isinstance(node, FunctionDefinition) and not node.decorator_list:
                scope.names[node.name] = (Function(node, scope),)
        return scope

    # Calls.

    def _lines_of_wrong_calls(self, function: Function, owner: Value) -> set[int]:
        """The lines of the calls that would not bind if each name meant what its scope first suggests."""
        node = function.node
        assert not isinstance(node, ast.Lambda)
        scope = self._scope_within(node, function.scope)
        if node.args.args:
            scope.names[node.args.args[0].arg] = owner
        lines = set()
        for call in calls_in(node):
            if call not in self._modules.walked_calls and not self._may_fit(call, scope):
                lines.add(call.lineno)
        return lines

    def _may_fit(self, call: ast.Call, scope: Scope) -> bool:
        parts = dotted_parts(call.func)
        if not parts or scope.names.get(parts[0]) is UNKNOWN:
            return True
        self._reader.scope = scope
        root = only(self._reader.lookup(parts[0]))
        keywords = tuple(keyword.arg for keyword in call.keywords)
        is_starred = any(type(argument) is ast.Starred for argument in call.args)
        shape = (id(root), *parts, len(call.args), is_starred, keywords)
        if shape not in self._fits:
            self._roots.append(root)
            self._fits[shape] = self._fits_its_callee(call, root, parts[1:])
        return self._fits[shape]

    def _fits_its_callee(self, call: ast.Call, root: object, attributes: list[str]) -> bool:
        callee = root
        for name in attributes:
            callee = only(self._reader.attribute(callee, name))
        # The signature of a built-in takes a millisecond to read.
        if not call.keywords and type(callee) is BuiltinFunctionType:
            return True
        walker = _LoneWalker(self._modules)
        walker.call(callee, _shape_of(call))
        for event in walker.events:
            if type(event) is Call and find_misfit(self._file, event.callee, event.arguments):
                return False
        return True


def _lines_of_body(function: FunctionDefinition) -> range:
    return range(function.body[0].lineno, lines_of(function).stop)


def _instance_of(cls: object) -> Value:
    if is_class(cls):
        return (Made(cls, Arguments(is_open=True)),)
    return UNKNOWN


def _shape_of(call: ast.Call) -> Arguments:
    """The arguments of a call, each with an unknown value."""
    arguments = Arguments(named=KnownDict({}))
    for argument in call.args:
        if type(argument) is ast.Starred:
            arguments.is_open = True
        elif not arguments.is_open:
            arguments.positional.append(UNKNOWN)
    for keyword in call.keywords:
        if keyword.arg:
            arguments.named.items[keyword.arg] = UNKNOWN
        else:
            arguments.named.is_open = True
    return arguments
