"""The first layer of a task's walk: which code a run may get to, and which names are set there."""

from __future__ import annotations

import ast
import builtins
import functools
import os
import sys
from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType, ModuleType

from pytest_windtunnel.analysis.interpreter import Interpreter
from pytest_windtunnel.analysis.origins import parses_versions, tells_version
from pytest_windtunnel.analysis.program import file_of_module
from pytest_windtunnel.analysis.real_values import is_data
from pytest_windtunnel.analysis.syntax import last_name, names_set_by, names_set_in, statements, words_in
from pytest_windtunnel.analysis.task_events import Event, Site, UndefinedName, UnsetLocal
from pytest_windtunnel.analysis.users_modules import UsersModules
from pytest_windtunnel.analysis.values import (
    IN_BRANCH,
    MUTED,
    NEVER,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Doubt,
    Function,
    KnownDict,
    Made,
    Mark,
    Method,
    Named,
    Places,
    Scope,
    UnsureValue,
    Vague,
    Value,
    VersionValue,
    is_class,
    is_sure,
    marked,
    only,
    stronger,
)

_ELSEWHERE = Doubt(conditional=True, branched=True, elsewhere=True)
# By id. They are kept so that no other object gets one of these.
_EXITS = {id(function): function for function in (sys.exit, os._exit, os.abort)}
_EXITS |= {
    id(vars(builtins)[name]): vars(builtins)[name] for name in ("exit", "quit") if name in vars(builtins)
}
# A version that goes into one of these makes no version of it.
_NO_VERSIONS = (ast.Dict, ast.JoinedStr, ast.BoolOp, ast.IfExp)
_CODE = (FunctionType, BuiltinFunctionType, Function, Class, Scope, Bound)


class _PartlySet(UnsureValue):
    """A variable that only some of the paths so far have set."""

    # How many arms the walk was in when the paths met, and how many had left the function by then.
    depth = 0
    exits = 0


class BranchWalker(Interpreter):
    """Marks each value with where it came from, and lets that decide what becomes of a condition.

    - A test that is decided by sure values has one arm.
    - One that is decided by an `UnsureValue` has its other arm walked on the side, under the doubt `elsewhere`.
    - One that is undecided and reads a `VersionValue` mutes both arms.

    It notes the names that are undefined, and the variables that are not set.
    """

    def __init__(self, modules: UsersModules, start: Site, events: list[Event]) -> None:
        super().__init__(modules.program)
        self.modules = modules
        self.note = events.append
        # The expression at hand, and the mark of all that has been read for it so far.
        self.node: ast.expr | None = None
        self.mark: Mark = tuple
        # How many expressions the walk has read.
        self.steps = 0
        self._start = start
        # The mark of the values whose truth the latest test has asked for.
        self._test_mark: Mark = tuple
        # The names and attributes that stand in undecided tests.
        self._tested: set[str] = set()
        # Whether an arm of one has ended the function or the task.
        self._has_ended_arm = False
        # How often the walk has come to something that may end the task, and the statements in which it has.
        self._stops = 0
        self._may_stop: set[ast.AST] = set()
        # These four are of the running function.
        self._locals: Collection[str] = ()
        self._began_elsewhere = False
        self._depth = 0
        self._exits = 0

    @property
    def site(self) -> Site:
        places: Places = ()
        # Airflow's own call stands on no line.
        if self.line:
            places = self.places
        return Site(self._start.function, self._start.argument, places, self.doubt)

    # Marks.

    def value(self, node: ast.expr) -> Value:
        self.steps += 1
        if type(node) is ast.Constant:
            return (node.value,)
        outer_node, outer_mark = self.node, self.mark
        self.node, self.mark = node, tuple
        value = super().value(node)
        if self.mark is not tuple:
            value = _made_from(self.mark, node, value)
        if self.is_behind_test and last_name(node) in self._tested and any(map(is_data, value)):
            # The test may have been whether the value is fit for what follows.
            value = marked(value, UnsureValue)
        self.node, self.mark = outer_node, outer_mark
        if type(value) is not tuple:
            self.mark = stronger(outer_mark, type(value))
        return value

    def read_live(self, scope: Scope, name: str) -> Value:
        value = (scope.live[name],)
        if _is_code(value[0]):
            return value
        if value[0] is None and self.modules.origins.sets_global(name):
            return UnsureValue(value)
        # A closure's variable is looked for from the line at hand, and a global from the top.
        line = 0
        if scope.parent:
            line = self.line
        return marked(value, self.modules.origins.of_name(scope, name, line))

    def lookup(self, name: str) -> Value:
        # By far the commonest case.
        if self.scope.names.get(name) is UNKNOWN and self.scope.parent:
            return UNKNOWN
        if name in self._locals:
            if self.function_scope and not self._is_set(name):
                return UNKNOWN
            return super().lookup(name)
        value = super().lookup(name)
        module = _module_of(self.scope)
        # A module that was never imported has no live values to trace.
        if name in module.names and not _is_code(value[0]) and type(value[0]) is not Named:
            return marked(value, self.modules.origins.of_name(module, name))
        return value

    def resolved(self, value: Value) -> Value:
        found = super().resolved(value)
        imported = value[0]
        if type(imported) is not Named or _is_code(found[0]):
            return found
        mark = self.modules.origins.of_import(imported.name)
        if type(found[0]) is Named and mark is not VersionValue:
            return found
        return marked(found, mark)

    def arguments_of(self, call: ast.Call, callees: Value) -> Arguments:
        of_callee = self.mark
        arguments = super().arguments_of(call, callees)
        is_from_arguments = self.mark is VersionValue and of_callee is not VersionValue
        if is_from_arguments and not _keeps_versions(callees[0]):
            self.mark = UnsureValue
        return arguments

    def call(self, callee: object, arguments: Arguments) -> Value:
        if _exits(callee):
            return NEVER
        result = super().call(callee, arguments)
        if tells_version(full_name(callee)):
            return VersionValue(UNKNOWN)
        # What a module or a class has, the installed version decides.
        if callee is hasattr and any(map(self._is_installed, arguments.first)):
            return VersionValue(UNKNOWN)
        return result

    def _is_installed(self, thing: object) -> bool:
        """Whether it is a library's, or an instance of a library's class."""
        if type(thing) is Vague or is_data(thing):
            return False
        cls: object = type(thing)
        if type(thing) is Made:
            cls = thing.maker
            if not is_class(cls):
                return type(cls) is Named
        return not self.is_users_class(cls)

    def is_users_class(self, cls: object) -> bool:
        if not is_class(cls):
            return type(cls) is Class
        return file_of_module(sys.modules.get(cls.__module__)) in self.program.user_code

    def bind(self, target: ast.expr, value: Value) -> None:
        super().bind(target, self._as_flag(value))

    def _as_flag(self, value: Value) -> Value:
        """True or False that is given behind a test of a version tells that version too."""
        if self.doubt.muted and type(only(value)) is bool:
            return VersionValue(value)
        return value

    def through_decorator(self, result: Value) -> Value:
        if any(type(choice) is Made for choice in result):
            return UNKNOWN
        return UnsureValue(result)

    # Conditions.

    def truth(self, value: Value) -> bool | None:
        truth = self.plain_truth(value)
        if truth is None:
            # A constant of a library that is not loaded is one of its flags.
            if type(value) is VersionValue or _is_unloaded_constant(only(value)):
                self._test_mark = VersionValue
        elif type(value) is not tuple and type(value) is not VersionValue:
            self._test_mark = stronger(self._test_mark, UnsureValue)
        return truth

    def plain_truth(self, value: Value) -> bool | None:
        """The value's truth, whatever its mark."""
        return super().truth(value)

    def decide(self, test: ast.expr) -> bool | None:
        self._test_mark = tuple
        truth = super().decide(test)
        if truth is None:
            self._note_tested(test)
        return truth

    @property
    def is_behind_test(self) -> bool:
        """Whether an undecided test may keep a run from the code at hand."""
        return self.doubt.conditional or self._has_ended_arm

    def matched(self, node: ast.Match) -> Value:
        subject = super().matched(node)
        self._note_tested(node.subject)
        for case in node.cases:
            if case.guard:
                self._note_tested(case.guard)
        if is_sure(subject):
            return subject
        return UNKNOWN

    def is_tested(self, node: ast.expr) -> bool:
        """Whether a name or an attribute in the expression has stood in an undecided test."""
        return not self._tested.isdisjoint(words_in(node))

    def _note_tested(self, test: ast.expr) -> None:
        self._tested.update(_words_of(test))

    def eval_BoolOp(self, node: ast.BoolOp) -> Value:
        self._test_mark = tuple
        return super().eval_BoolOp(node)

    def doubt_behind_test(self) -> Doubt:
        if self._test_mark is VersionValue:
            return IN_BRANCH.plus(MUTED)
        return IN_BRANCH

    def doubt_behind_operand(self, operand: ast.expr) -> Doubt:
        self._note_tested(operand)
        doubt = super().doubt_behind_operand(operand)
        if self._test_mark is VersionValue:
            return doubt.plus(MUTED)
        return doubt

    def run_If(self, node: ast.If) -> bool:
        truth = self.decide(node.test)
        if truth is None:
            return self._run_undecided(node)
        taken, other = node.body, node.orelse
        if not truth:
            taken, other = other, taken
        if self._test_mark is tuple:
            return self.run(taken)
        return self._run_with_other_arm(taken, other)

    def _run_undecided(self, node: ast.If) -> bool:
        doubt = self.doubt_behind_test()
        in_body = names_set_in(node.body).difference(self.scope.names)
        in_else = names_set_in(node.orelse).difference(self.scope.names)
        exits = self._exits
        goes_on = self.run_arms([node.body, node.orelse], doubt)
        if self._exits == exits and not doubt.muted:
            self._leave_unset(in_body - in_else, node.orelse)
            self._leave_unset(in_else - in_body, node.body)
        return goes_on

    def _run_with_other_arm(self, taken: list[ast.stmt], other: list[ast.stmt]) -> bool:
        """Walks the arm that is taken here, and on the side the one that a real run may take."""
        start = dict(self.scope.names)
        with self.doubting(_ELSEWHERE):
            other_goes_on = self.run(other)
        others = self.scope.names
        self.scope.names = start
        goes_on = self.run(taken)
        if not other_goes_on:
            return goes_on
        if not goes_on:
            self.scope.names = others
            self.doubt = self.doubt.plus(_ELSEWHERE)
            return True
        names = self.scope.names
        for name in names.keys() | others.keys():
            if names.get(name) is not others.get(name):
                names[name] = marked(names.get(name, UNKNOWN), UnsureValue)
        return True

    def run_arms(self, arms: list[list[ast.stmt]], reasons: Doubt) -> bool:
        step = int(reasons.branched)
        self._depth += step
        goes_on = super().run_arms(arms, reasons)
        self._depth -= step
        return goes_on

    def merged(self, ends: list[dict[str, Value]], *, is_whole: bool) -> dict[str, Value]:
        if not is_whole:
            self._exits += 1
            self._has_ended_arm = True
        return super().merged(ends, is_whole=is_whole)

    # Code that ends the task.

    def run_Expr(self, node: ast.Expr) -> bool:
        if type(node.value) is not ast.Call:
            return super().run_Expr(node)
        stops = self._stops
        result = self.value(node.value)
        # A call that is made for its effect alone, and is not seen to return, may be there to raise.
        if self._stops > stops or only(result) is not None:
            self._note_stop(node, node.value)
        return result is not NEVER

    def run_Assert(self, node: ast.Assert) -> bool:
        self.value(node.test)
        if node.msg:
            with self.doubting(IN_BRANCH):
                self.value(node.msg)
        self._note_stop(node, node.test)
        return True

    def run_Raise(self, node: ast.Raise) -> bool:
        self._stops += 1
        return self.run_other(node)

    def _note_stop(self, statement: ast.stmt, test: ast.expr) -> None:
        self._stops += 1
        self._may_stop.add(statement)
        for name, value in self.scope.names.items():
            # It looks at what was tested, and so may let through only the path that set the variable.
            if type(value) is _PartlySet and self.is_tested(test):
                self.scope.names[name] = UnsureValue(value)

    def ends_in_error(self, block: list[ast.stmt]) -> bool:
        return _ends_in_error(self, block, self.scope, depth=0)

    # Functions.

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        marks = self.mark, self._test_mark
        callers_state = self._locals, self._began_elsewhere, self._depth, self._exits
        self._locals = ()
        if not isinstance(function.node, ast.Lambda):
            self._locals = self.program.names(function.scope.path).locals_of(function.node)
        self._began_elsewhere = self.doubt.elsewhere
        result = super().enter(function, arguments, live)
        self.mark, self._test_mark = marks
        self._locals, self._began_elsewhere, self._depth, self._exits = callers_state
        return result

    def returned(self, value: Value) -> None:
        if self.doubt.elsewhere and not self._began_elsewhere:
            # What production returns may name tasks that only production has.
            value = UnsureValue()
        super().returned(self._as_flag(value))

    # Names that have no value.

    def undefined(self, name: str) -> None:
        module = _module_of(self.scope)
        if name in self.modules.undefined_in(module):
            is_sure = not self.program.names(module.path).may_gain_any
            self.note(UndefinedName(self.site, name, names_in_reach(self.scope), is_sure))

    def _is_set(self, name: str) -> bool:
        """Whether a variable of the running function may have a value. If it may have none, that is noted."""
        scope: Scope | None = self.scope
        # The scopes of comprehensions come first.
        while scope and name not in scope.names and scope is not self.function_scope:
            scope = scope.parent
        assert scope
        value = scope.names.get(name)
        if value is None:
            if name not in self._rebound:
                self.note(UnsetLocal(self.site, name, is_sure=True))
            return False
        if type(value) is _PartlySet and self._has_no_new_guard(value):
            self.note(UnsetLocal(self.site, name, is_sure=False))
        return True

    def _has_no_new_guard(self, value: _PartlySet) -> bool:
        """A later condition may well be true only where the variable was set."""
        is_in_comprehension = self.scope is not self.function_scope
        is_guarded = self._depth > value.depth or self._exits > value.exits or self.doubt.optional
        return not is_guarded and not is_in_comprehension

    def _leave_unset(self, names: set[str], block: list[ast.stmt]) -> None:
        """Notes that a path through the block leaves these without a value, unless the task may end there."""
        if not names or not self._may_stop.isdisjoint(statements(block)):
            return
        for name in names:
            value = _PartlySet(self.scope.names.get(name, UNKNOWN))
            value.depth = self._depth
            value.exits = self._exits
            self.scope.names[name] = value

    def run_For(self, node: ast.For | ast.AsyncFor | ast.While) -> bool:
        # An earlier turn may have set them. `total += 1` sets nothing that was not set before.
        later = names_set_in(node.body, updates=False) - self.scope.names.keys()
        self._may_have_set(later)
        return super().run_For(node)

    run_AsyncFor = run_While = run_For

    def run_Try(self, node: ast.Try) -> bool:
        errors = {handler.name for handler in node.handlers if handler.name}
        for block in (node.body, node.orelse, node.finalbody, *(handler.body for handler in node.handlers)):
            errors -= names_set_in(block)
        errors -= self.scope.names.keys()
        goes_on = super().run_Try(node)
        self._may_have_set(names_set_in(node.handlers))
        # Python deletes the name of an exception at the end of its handler.
        for name in errors:
            del self.scope.names[name]
        return goes_on

    run_TryStar = run_Try

    def run_handler(
        self, statement: ast.Try, handler: ast.ExceptHandler, names_before: dict[str, Value]
    ) -> bool:
        set_in_body = names_set_in(statement.body)
        self._may_have_set(set_in_body)
        # The body may have stopped anywhere.
        for name in set_in_body:
            self.scope.names[name] = marked(self.scope.names[name], UnsureValue)
        self._depth += 1
        recovers = super().run_handler(statement, handler, names_before)
        self._depth -= 1
        self._may_have_set(names_set_in(handler.body))
        last = statement.body[-1]
        if recovers and isinstance(last, ast.Assign) and type(last.value) is ast.Call:
            set_elsewhere = names_set_in([*statement.body[:-1], *statement.handlers, *statement.finalbody])
            self._leave_unset(set(names_set_by(last)) - set_elsewhere - names_before.keys(), handler.body)
        return recovers

    def run_Delete(self, node: ast.Delete) -> bool:
        for name in names_set_by(node):
            if name in self._locals:
                self.scope.names.pop(name, None)
        return super().run_Delete(node)

    def _may_have_set(self, names: set[str]) -> None:
        for name in names:
            self.scope.names.setdefault(name, UNKNOWN)


def full_name(callee: object) -> str:
    """The dotted name of a function or a class, live or only named. Anything else has none."""
    if type(callee) is Named:
        return callee.name
    if type(callee) is FunctionType or type(callee) is BuiltinFunctionType or is_class(callee):
        return f"{callee.__module__}.{callee.__name__}"
    return ""


def names_in_reach(scope: Scope | None) -> list[str]:
    """The names that code in the scope can read."""
    known = set(vars(builtins))
    while scope:
        known.update(scope.names, scope.live)
        scope = scope.parent
    return sorted(known)


@functools.cache
def _words_of(test: ast.expr) -> set[str]:
    return words_in(test) - {""}


def _module_of(scope: Scope) -> Scope:
    while scope.parent:
        scope = scope.parent
    return scope


def _is_code(thing: object) -> bool:
    """Whether it is a module, a class or a function, which is the same wherever it runs."""
    return type(thing) in _CODE or issubclass(type(thing), (ModuleType, type))


def _exits(callee: object) -> bool:
    return id(callee) in _EXITS


def _is_unloaded_constant(thing: object) -> bool:
    return type(thing) is Named and not thing.is_of_instance


def _keeps_versions(callee: object) -> bool:
    if type(callee) is Method:
        return type(callee.owner) is str
    return parses_versions(full_name(callee))


def _made_from(mark: Mark, node: ast.expr, value: Value) -> Value:
    """The value of an expression for which values with that mark were read."""
    thing = only(value)
    # The context has the same keys whatever is put into it.
    if type(thing) is KnownDict and thing.role:
        return value
    if mark is VersionValue and type(node) in _NO_VERSIONS:
        return value
    if mark is UnsureValue and type(node) is ast.Call and type(thing) is Made:
        return value
    return marked(value, mark)


def _ends_in_error(walker: Interpreter, block: list[ast.stmt], scope: Scope, depth: int) -> bool:
    """Whether the block ends by raising or exiting, or by calling one of the user's functions that does."""
    if not block:
        return False
    last = block[-1]
    if isinstance(last, ast.If):
        return all(_ends_in_error(walker, arm, scope, depth) for arm in (last.body, last.orelse))
    if not isinstance(last, ast.Expr) or type(last.value) is not ast.Call:
        return isinstance(last, ast.Raise)
    # A plain interpreter, since the handler is walked later, with its own doubts.
    reader = Interpreter(walker.program)
    reader.scope = scope.child()
    callee = only(reader.value(last.value.func))
    if _exits(callee):
        return True
    if type(callee) is FunctionType:
        callee = walker.program.function(callee)
    if type(callee) is not Function or isinstance(callee.node, ast.Lambda) or depth > 2:
        return False
    return _ends_in_error(walker, callee.node.body, callee.scope, depth + 1)
