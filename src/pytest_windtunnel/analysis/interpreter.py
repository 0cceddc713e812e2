"""The interpreter, which follows Python source through the user's helpers and constants and runs none of it."""

from __future__ import annotations

import ast
import builtins
import functools
import operator
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from pytest_windtunnel.analysis import operations
from pytest_windtunnel.analysis.attributes import class_member, live_attribute
from pytest_windtunnel.analysis.program import Program, imported_names, module_name
from pytest_windtunnel.analysis.syntax import (
    defaults_of,
    handles_import_errors,
    names_bound_by,
    names_set_in,
    statements,
    targets_of,
    variables_in,
)
from pytest_windtunnel.analysis.values import (
    CONDITIONAL,
    IN_BRANCH,
    NEVER,
    NO_DOUBT,
    NONE,
    RETURNS_OWNER,
    TEXT,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Deferred,
    Doubt,
    Function,
    FunctionNode,
    KnownDict,
    KnownList,
    Made,
    Method,
    Named,
    Place,
    Places,
    Role,
    Scope,
    UnsureValue,
    Vague,
    Value,
    either,
    flattened,
    is_class,
    is_scalar,
    is_text,
    marked,
    members,
    only,
)

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp

# How deep one walk follows calls, and how many it follows in all.
_DEEPEST_CALL = 12
_MOST_CALLS = 400
# The class of a function under `functools.cache`.
_CACHED_FUNCTION = type(functools.cache(print))
_RANDOM_CHOICE = random.Random.choice
_CONTAINERS = (KnownList, KnownDict, dict, list, tuple, set, frozenset)
# What a read of something that the context lacks may raise.
_ERRORS_OF_ABSENCE = (KeyError, AttributeError, RuntimeError, TypeError)
_KINDS: dict[type, type] = {
    ast.List: list,
    ast.Tuple: tuple,
    ast.Set: set,
    ast.ListComp: list,
    ast.SetComp: set,
    ast.GeneratorExp: GeneratorType,
}
_AFTER_UNDECIDED_OPERAND = Doubt(conditional=True, caught=True, optional=True)
_IN_HANDLER = Doubt(conditional=True, branched=True, caught=True)


class Interpreter:
    """Walks statements in the order in which they would run, and keeps for each name the things that it may be.

    A walk starts at a block with `walk`, or at a function with `call`. Calls into the user's code are followed, with
    their arguments bound. Where a condition is not known, each arm is walked and their names are merged.

    Each kind of expression has a method `eval_<Node>` that gives its value. Each kind of statement has a method
    `run_<Node>` that tells whether the next statement can be reached.

    A subclass watches by overriding `call`, `attribute`, `item`, `use`, `escape` and the like. `places` tells it where
    the walk stands, and `doubt` how sure a run is to get there.
    """

    # Whether a condition that is known here may be assumed to be the same in production.
    trusts_conditions = True

    def __init__(self, program: Program) -> None:
        self.program = program
        self.scope = Scope("")
        self.line = 0
        self.callers: Places = ()
        self.doubt = NO_DOUBT
        # How many calls of the user's functions the walk has come to.
        self.calls = 0
        # False once some of the user's code was called but not followed.
        self.is_complete = True
        # The functions that the walk is in, the outermost first.
        self.running: list[FunctionNode] = []
        # The variables of the innermost of them, and what it may return.
        self.function_scope: Scope | None = None
        self._returns: list[Value] = []
        # The names that some function has declared `global` or `nonlocal`.
        self._rebound: set[str] = set()
        # The attributes that the code has set, by the object's id and the name.
        self._stored: dict[tuple[int, str], Value] = {}
        # Their objects, kept so that those ids are not given to others.
        self._owners: list[object] = []

    # Hooks for a subclass.

    def escape(self, value: Value) -> None:
        """Called when a value goes where it cannot be followed, so that anything may be done with it."""

    def use(self, value: Value, *, needed: bool) -> None:
        """Called when a value is formatted or passed on, or is `needed` for an operation that None would fail."""

    def undefined(self, name: str) -> None:
        """Called for a name that the walk has seen nothing bind."""

    def give_up(self, reason: str) -> None:
        """Called when a limit keeps the walk out of some of the user's code."""
        self.is_complete = False

    def read_live(self, scope: Scope, name: str) -> Value:
        """The value of a real global, or of a variable in a real closure."""
        return (scope.live[name],)

    def doubt_behind_test(self) -> Doubt:
        """The doubt about code that the latest undecided test guards."""
        return IN_BRANCH

    def doubt_behind_operand(self, operand: ast.expr) -> Doubt:
        """The doubt about the operands of `and` or `or` that follow an undecided one."""
        return _AFTER_UNDECIDED_OPERAND

    def entered(self, manager: Value, node: ast.expr) -> Value:
        """What `with manager as name` binds. An instance is taken to give itself, as a Dag does."""
        if type(only(manager)) is Made:
            return manager
        return UNKNOWN

    def iterated(self, node: ast.expr) -> Value:
        """What a loop over the expression may give."""
        return members(self.value(node))

    def matched(self, node: ast.Match) -> Value:
        """The subject of a `match`, as far as it may decide which case runs."""
        return self.value(node.subject)

    def returned(self, value: Value) -> None:
        """Called with each value that the running function may return."""
        self._returns.append(value)

    def through_decorator(self, result: Value) -> Value:
        """What a function gives whose decorator is not followed, if its own body gives `result`."""
        return result

    def ends_in_error(self, block: list[ast.stmt]) -> bool:
        """Whether a handler's block ends by raising."""
        return isinstance(block[-1], ast.Raise)

    # Where the walk stands.

    @property
    def places(self) -> Places:
        return (Place(self.scope.path, self.line), *self.callers)

    def doubting(self, reasons: Doubt = NO_DOUBT) -> _DoubtBlock:
        """A `with` block in which the walk has these doubts too. Any doubt that arises within it ends with it."""
        return _DoubtBlock(self, reasons)

    # Conditions.

    def truth(self, value: Value) -> bool | None:
        """Whether the value is true, or None if that is not known."""
        truths = set(map(_truth_of, value))
        if len(truths) == 1 and self.trusts_conditions:
            return truths.pop()
        return None

    def condition(self, test: ast.expr) -> bool | None:
        """Whether the test holds, or None if that is not known."""
        if type(test) is ast.BoolOp:
            return self._condition_of_operands(test)
        if type(test) is ast.UnaryOp and type(test.op) is ast.Not:
            truth = self.condition(test.operand)
            if truth is None:
                return None
            return not truth
        return self.truth(self.value(test))

    def _condition_of_operands(self, test: ast.BoolOp) -> bool | None:
        # One true operand decides an `or`, and one false operand an `and`.
        decisive = isinstance(test.op, ast.Or)
        result: bool | None = not decisive
        with self.doubting():
            for operand in test.values:
                truth = self.condition(operand)
                if truth is decisive:
                    return decisive
                if truth is None:
                    result = None
                    self.doubt = self.doubt.plus(self.doubt_behind_operand(operand))
        return result

    def decide(self, test: ast.expr) -> bool | None:
        """Whether a test that guards other code holds. If that is not known, the variables in it become vague."""
        truth = self.condition(test)
        if truth is None:
            for name in variables_in(test):
                self._blur(name)
        return truth

    def _blur(self, name: str) -> None:
        """Forgets what a variable holds exactly, since a condition on it may rule out some of its choices."""
        known = self.scope.names.get(name)
        if not known:
            return
        if len(known) > 1 and any(type(choice) in _CONTAINERS for choice in known):
            self.escape(known)
            self.scope.names[name] = UNKNOWN
        else:
            self.scope.names[name] = marked(either(map(_blurred, known)), type(known))

    # Names, attributes, items and operators.

    def lookup(self, name: str) -> Value:
        scope: Scope | None = self.scope
        while scope:
            if name in scope.names:
                return self.resolved(scope.names[name])
            if name in scope.live:
                if name in self._rebound:
                    return UNKNOWN
                return self.read_live(scope, name)
            for star in scope.stars:
                found = self.program.resolve(f"{star}.{name}")
                if type(found) is not Named:
                    return self.resolved((found,))
            scope = scope.parent
        if name in vars(builtins):
            return (vars(builtins)[name],)
        self.undefined(name)
        return UNKNOWN

    def resolved(self, value: Value) -> Value:
        """The value with each imported name looked up."""
        # By far the commonest case.
        if type(value) is tuple and len(value) == 1 and type(value[0]) not in (Named, Deferred, Vague):
            return value
        found = []
        for choice in value:
            if type(choice) is Named:
                choice = self.program.resolve(choice.name)
            found.append(choice)
        if len(found) == 1 and type(found[0]) is Deferred:
            return self._read_deferred(found[0])
        return marked(tuple(found), type(value))

    def _read_deferred(self, deferred: Deferred) -> Value:
        if deferred.value:
            return deferred.value
        # Set first, since the statement may refer to itself.
        deferred.value = UNKNOWN
        scope = deferred.scope.child()
        # A plain interpreter, since the statement is no part of the code that a subclass watches.
        Interpreter(self.program).walk([deferred.node], scope)
        deferred.value = next(iter(scope.names.values()), UNKNOWN)
        # The rest of the module may add to a container.
        container = only(deferred.value)
        if type(container) is KnownList:
            container.is_exact = False
        elif type(container) is KnownDict:
            container.is_open = True
        return deferred.value

    def has_set(self, owner: object, name: str) -> bool:
        """Whether the walked code has assigned to this attribute."""
        return (id(owner), name) in self._stored

    def attribute(self, owner: object, name: str) -> Value:
        stored = self._stored.get((id(owner), name))
        if stored:
            return stored
        if type(owner) in _CONTAINERS or is_text(owner) or owner is Vague.TEXT:
            return (Method(owner, name),)
        module = _dotted_name_of_module(owner)
        if module is not None:
            return self.resolved((Named(f"{module}.{name}"),))
        if type(owner) is Made:
            return (class_member(owner.maker, name, owner),)
        if type(owner) is Class:
            return (class_member(owner, name, None),)
        if type(owner) in (Vague, Function, Bound, Method) or is_scalar(owner):
            return UNKNOWN
        return (live_attribute(owner, name),)

    def item(self, owner: object, key: Value) -> Value:
        return operations.item(owner, key)

    def compare(self, kind: ast.cmpop, left: Value, right: Value) -> Value:
        return operations.compare(kind, left, right)

    def combine(self, kind: ast.operator, left: Value, right: Value) -> Value:
        return operations.combine(kind, left, right)

    # Expressions.

    def value(self, node: ast.expr) -> Value:
        return _method_for(type(self), "eval_", type(node))(self, node)

    def eval_other(self, node: ast.expr) -> Value:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self.escape(self.value(child))
        return UNKNOWN

    def eval_Constant(self, node: ast.Constant) -> Value:
        return (node.value,)

    def eval_Name(self, node: ast.Name) -> Value:
        return self.lookup(node.id)

    def eval_Attribute(self, node: ast.Attribute) -> Value:
        owners = self.value(node.value)
        self.line = node.end_lineno or node.lineno
        return self.attribute_of_any(owners, node.attr)

    def attribute_of_any(self, owners: Value, name: str) -> Value:
        return either([self.attribute(owner, name) for owner in owners])

    def eval_Subscript(self, node: ast.Subscript) -> Value:
        owners = self.value(node.value)
        key = self.value(node.slice)
        self.line = node.lineno
        return self.subscript(owners, key, node)

    def subscript(self, owners: Value, key: Value, node: ast.Subscript) -> Value:
        self.use(owners, needed=True)
        if type(node.slice) is ast.Slice:
            self.escape(owners)
            return UNKNOWN
        return either([self.item(owner, key) for owner in owners])

    def eval_Await(self, node: ast.Await) -> Value:
        return self.value(node.value)

    def eval_NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.value(node.value)
        self.bind(node.target, value)
        # In a comprehension it binds a variable of the function around that.
        if self.scope is not self.function_scope and self.function_scope:
            self.function_scope.names[node.target.id] = UNKNOWN
        return value

    def eval_Lambda(self, node: ast.Lambda) -> Value:
        return (Function(node, self.scope),)

    def eval_JoinedStr(self, node: ast.JoinedStr) -> Value:
        return self.joined([self.value(part) for part in node.values])

    def joined(self, parts: list[Value]) -> Value:
        return operations.compute(_joined, parts, TEXT)

    def eval_FormattedValue(self, node: ast.FormattedValue) -> Value:
        value = self.value(node.value)
        has_format = node.format_spec is not None
        has_conversion = node.conversion != -1
        self.use(value, needed=has_format)
        if has_format or has_conversion:
            return TEXT
        return value

    def eval_List(self, node: ast.List | ast.Tuple | ast.Set) -> Value:
        built = KnownList([], kind=_KINDS[type(node)])
        for element in node.elts:
            if type(element) is ast.Starred:
                built.items.append(members(self.value(element.value)))
                built.is_exact = False
            else:
                built.items.append(self.value(element))
        return (built,)

    eval_Tuple = eval_Set = eval_List

    def eval_Dict(self, node: ast.Dict) -> Value:
        built = KnownDict({})
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            if key_node is None:
                self.spread_into(built, self.value(value_node))
                continue
            key = only(self.value(key_node))
            value = self.value(value_node)
            if is_scalar(key):
                built.items[key] = value
            else:
                built.is_open = True
                self.escape(value)
        return (built,)

    def spread_into(self, target: KnownDict, value: Value) -> None:
        """Adds what `**value` gives to a dict, or to the keywords of a call."""
        source = only(value)
        if type(source) is not KnownDict:
            target.is_open = True
            self.escape(value)
            return
        target.items.update(source.items)
        if source.is_open:
            target.is_open = True
        if source.role is Role.CONTEXT:
            target.role = Role.CONTEXT

    def eval_ListComp(self, node: Comprehension) -> Value:
        outer = self.scope
        self.scope = outer.child()
        with self.doubting(CONDITIONAL):
            element = self._element_of(node)
        self.scope = outer
        if isinstance(node, ast.DictComp):
            self.escape(element)
            return UNKNOWN
        built = KnownList([], is_exact=False, kind=_KINDS[type(node)])
        if element:
            built.items.append(element)
        return (built,)

    eval_SetComp = eval_GeneratorExp = eval_DictComp = eval_ListComp

    def _element_of(self, node: Comprehension) -> Value:
        """What one turn of a comprehension gives. It has no choices if a filter lets nothing through."""
        for generator in node.generators:
            self.bind(generator.target, self.iterated(generator.iter))
            for test in generator.ifs:
                if self.decide(test) is False:
                    return ()
        if isinstance(node, ast.DictComp):
            self.value(node.key)
            return self.value(node.value)
        return self.value(node.elt)

    def eval_IfExp(self, node: ast.IfExp) -> Value:
        truth = self.decide(node.test)
        if truth is None:
            with self.doubting(self.doubt_behind_test()._replace(optional=True)):
                return either([self.value(node.body), self.value(node.orelse)])
        if truth:
            return either([self.value(node.body)])
        return either([self.value(node.orelse)])

    def eval_BoolOp(self, node: ast.BoolOp) -> Value:
        # One true operand ends an `or`, and one false operand an `and`.
        decisive = isinstance(node.op, ast.Or)
        *earlier, last = node.values
        results: list[Value] = []
        with self.doubting():
            for operand in earlier:
                value = self.value(operand)
                truth = self.truth(value)
                if truth is None:
                    results.append(self._choices_that_may_be(decisive, value))
                    self.doubt = self.doubt.plus(self.doubt_behind_operand(operand))
                elif truth is decisive:
                    if results:
                        return either([*results, value])
                    return value
            results.append(self.value(last))
        return either(results)

    def _choices_that_may_be(self, truth: bool, value: Value) -> Value:
        choices = tuple(choice for choice in value if self.truth((choice,)) in (truth, None))
        return marked(choices, type(value))

    def eval_UnaryOp(self, node: ast.UnaryOp) -> Value:
        value = self.value(node.operand)
        if isinstance(node.op, ast.USub):
            return operations.compute(operator.neg, [value])
        if isinstance(node.op, ast.Not):
            truth = self.truth(value)
            if truth is not None:
                return (not truth,)
        return UNKNOWN

    def eval_Compare(self, node: ast.Compare) -> Value:
        left = self.value(node.left)
        rights = [self.value(side) for side in node.comparators]
        if len(rights) > 1:
            return UNKNOWN
        return self.compare(node.ops[0], left, rights[0])

    def eval_BinOp(self, node: ast.BinOp) -> Value:
        # In a loop, since generated code may add up more terms than the stack has room for.
        steps = []
        first: ast.expr = node
        while type(first) is ast.BinOp:
            steps.append(first)
            first = first.left
        result = self.value(first)
        for step in reversed(steps):
            result = self._apply(step.op, result, self.value(step.right))
        return result

    def _apply(self, kind: ast.operator, left: Value, right: Value) -> Value:
        # `%` formats None without an error.
        self.use(left + right, needed=not isinstance(kind, ast.Mod))
        # Between tasks, `>>` and `<<` give their right side.
        result = right
        if not isinstance(kind, ast.RShift | ast.LShift):
            result = self.combine(kind, left, right)
        if result[0] is Vague.ANYTHING:
            self.escape(left + right)
        return result

    def eval_Call(self, node: ast.Call) -> Value:
        callees = self.value(node.func)
        arguments = self.arguments_of(node, callees)
        if len(callees) == 1:
            self.line = node.lineno
            return either([self.call(callees[0], arguments)])
        results = []
        with self.doubting(CONDITIONAL):
            for callee in callees:
                self.line = node.lineno
                results.append(self.call(callee, arguments))
        return either(results)

    def arguments_of(self, call: ast.Call, callees: Value) -> Arguments:
        """The arguments that are written in a call of one of the callees."""
        arguments = Arguments()
        for node in call.args:
            if type(node) is ast.Starred:
                self._add_starred(arguments, self.value(node.value))
            elif arguments.is_open:
                # Its position is not known.
                self.escape(self.value(node))
            else:
                arguments.positional.append(self.value(node))
        for keyword in call.keywords:
            value = self.value(keyword.value)
            if keyword.arg:
                arguments.named.items[keyword.arg] = value
            else:
                self.spread_into(arguments.named, value)
        return arguments

    def _add_starred(self, arguments: Arguments, value: Value) -> None:
        sequence = only(value)
        if type(sequence) is KnownList and sequence.is_exact and not arguments.is_open:
            arguments.positional += sequence.items
        else:
            arguments.is_open = True
            self.escape(value)

    # Assignment.

    def bind(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.scope.names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target.elts, value)
        elif isinstance(target, ast.Starred):
            self.bind(target.value, UNKNOWN)
        elif isinstance(target, ast.Attribute):
            self._set_attribute(target, value)
        elif isinstance(target, ast.Subscript):
            self.set_item(self.value(target.value), target, value)

    def _unpack(self, targets: list[ast.expr], value: Value) -> None:
        sequence = only(value)
        if type(sequence) is KnownList and sequence.is_exact and len(sequence.items) == len(targets):
            parts = sequence.items
        else:
            self.escape(value)
            parts = [UNKNOWN] * len(targets)
        for target, part in zip(targets, parts, strict=True):
            self.bind(target, marked(part, type(value)))

    def _set_attribute(self, target: ast.Attribute, value: Value) -> None:
        owners = self.value(target.value)
        self.escape(value)
        possible = [value]
        if self.doubt.conditional:
            possible.append(UNKNOWN)
        for owner in owners:
            if type(owner) is not Vague:
                self._stored[id(owner), target.attr] = either(possible)
                self._owners.append(owner)

    def set_item(self, owners: Value, target: ast.Subscript, value: Value) -> None:
        self.escape(value)
        key = only(self.value(target.slice))
        is_sure = len(owners) == 1 and not self.doubt.conditional
        for owner in owners:
            if type(owner) is KnownList:
                owner.items = [UNKNOWN]
                owner.is_exact = False
            elif type(owner) is KnownDict:
                if not is_scalar(key):
                    owner.is_open = True
                elif is_sure:
                    owner.items[key] = either([value])
                else:
                    owner.items[key] = either([value, owner.items.get(key, ())])

    # Statements.

    def walk(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        self.scope = scope
        self.run(body)

    def run(self, body: Iterable[ast.stmt]) -> bool:
        """Walks a block, and tells whether its end can be reached."""
        for node in body:
            self.line = node.lineno
            if not _method_for(type(self), "run_", type(node))(self, node):
                return False
        return True

    def run_other(self, node: ast.stmt) -> bool:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self.value(child)
        return not isinstance(node, ast.Raise | ast.Continue | ast.Break)

    def run_Delete(self, node: ast.Delete) -> bool:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                self.delete_item(self.value(target.value), self.value(target.slice))
        return True

    def delete_item(self, owners: Value, key: Value) -> None:
        for owner in owners:
            operations.remove_key(owner, key)
            if type(owner) is KnownList:
                owner.is_exact = False

    def run_TypeAlias(self, node: ast.stmt) -> bool:
        # Its value is not evaluated.
        self.bind(vars(node)["name"], UNKNOWN)
        return True

    def run_Expr(self, node: ast.Expr) -> bool:
        # A docstring is no value.
        if type(node.value) is not ast.Constant:
            self.value(node.value)
        return True

    def run_Return(self, node: ast.Return) -> bool:
        result = NONE
        if node.value:
            result = self.value(node.value)
        self.returned(result)
        return False

    def run_Import(self, node: ast.Import | ast.ImportFrom) -> bool:
        self.scope.names.update(imported_names(node, self.scope))
        return True

    run_ImportFrom = run_Import

    def run_Global(self, node: ast.Global | ast.Nonlocal) -> bool:
        self._rebound.update(node.names)
        for name in node.names:
            self.scope.names[name] = UNKNOWN
            outer = self.scope.parent
            while outer:
                if name in outer.names:
                    outer.names[name] = UNKNOWN
                outer = outer.parent
        return True

    run_Nonlocal = run_Global

    def run_Assign(self, node: ast.Assign | ast.AnnAssign) -> bool:
        if node.value:
            value = self.value(node.value)
            for target in targets_of(node):
                self.bind(target, value)
        return True

    run_AnnAssign = run_Assign

    def run_AugAssign(self, node: ast.AugAssign) -> bool:
        result = self.value(ast.BinOp(node.target, node.op, node.value))
        self.bind(node.target, result)
        return True

    def run_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        decorators = self._choices_of_all(node.decorator_list)
        self.scope.names[node.name] = (Function(node, self.scope, decorators),)
        return True

    run_AsyncFunctionDef = run_FunctionDef

    def run_ClassDef(self, node: ast.ClassDef) -> bool:
        bases = self._choices_of_all(node.bases)
        self.scope.names[node.name] = (Class(node, self.scope, bases),)
        return True

    def _choices_of_all(self, nodes: list[ast.expr]) -> Value:
        choices: Value = ()
        for node in nodes:
            choices += self.value(node)
        return choices

    def run_If(self, node: ast.If) -> bool:
        truth = self.decide(node.test)
        if truth is None:
            return self.run_arms([node.body, node.orelse], self.doubt_behind_test())
        if truth:
            return self.run(node.body)
        return self.run(node.orelse)

    def run_Match(self, node: ast.Match) -> bool:
        subject = only(self.matched(node))
        arms = []
        is_exhaustive = False
        for case in node.cases:
            matches = self._matches(subject, case.pattern)
            if matches is not False and not is_exhaustive:
                arms.append(case.body)
                is_exhaustive = matches is True and not case.guard
        if not is_exhaustive:
            arms.append([])
        return self.run_arms(arms, IN_BRANCH)

    def _matches(self, subject: object, pattern: ast.pattern) -> bool | None:
        """Whether the pattern of a `case` matches, or None if that is not known. Its names are bound either way."""
        for part in ast.walk(pattern):
            for name in names_bound_by(part):
                self.scope.names[name] = UNKNOWN
        if isinstance(pattern, ast.MatchAs) and not pattern.pattern:
            return True
        if isinstance(pattern, ast.MatchValue):
            wanted = only(self.value(pattern.value))
            if is_scalar(subject) and is_scalar(wanted) and self.trusts_conditions:
                return subject == wanted
        return None

    def run_arms(self, arms: list[list[ast.stmt]], reasons: Doubt) -> bool:
        """Walks blocks of which one runs, each from the same start, and merges the names of those that go on."""
        start = self.scope.names
        ends = []
        dead_ends = []
        for arm in arms:
            self.scope.names = dict(start)
            with self.doubting(reasons):
                goes_on = self.run(arm)
            if goes_on:
                ends.append(self.scope.names)
            else:
                dead_ends.append(self.scope.names)
        # If none goes on, a handler may still read their names.
        self.scope.names = self.merged(ends or dead_ends, is_whole=not dead_ends)
        if any(map(_may_leave_early, arms)):
            # What follows is then another arm in all but indentation.
            self.doubt = self.doubt.plus(reasons)
        return bool(ends)

    def merged(self, ends: list[dict[str, Value]], *, is_whole: bool) -> dict[str, Value]:
        """The names after a branch, from those at the end of each arm. `is_whole` says that every arm goes on."""
        merged, *others = ends
        for names in others:
            for name, value in names.items():
                earlier = merged.setdefault(name, value)
                # Most names are as they were before the branch.
                if earlier is not value:
                    merged[name] = either([earlier, value])
        return merged

    def run_For(self, node: ast.For | ast.AsyncFor | ast.While) -> bool:
        self._forget_names_set_in(node.body)
        if isinstance(node, ast.While):
            self.decide(node.test)
        else:
            self.bind(node.target, self.iterated(node.iter))
        self.run_arms([node.body, []], CONDITIONAL)
        if node.orelse:
            self.run_arms([node.orelse, []], NO_DOUBT)
        return True

    run_AsyncFor = run_While = run_For

    def _forget_names_set_in(self, loop_body: list[ast.stmt]) -> None:
        """A loop's body is walked once, but what one turn sets, the next may read."""
        for name in sorted(names_set_in(loop_body).intersection(self.scope.names)):
            self.escape(self.scope.names[name])
            self.scope.names[name] = UNKNOWN

    def run_With(self, node: ast.With | ast.AsyncWith) -> bool:
        suppressed: tuple[type, ...] = ()
        for item in node.items:
            manager = self.value(item.context_expr)
            suppressed += _suppressed_by(only(manager))
            given = self.entered(manager, item.context_expr)
            if item.optional_vars:
                self.bind(item.optional_vars, given)
        if not suppressed:
            return self.run(node.body)
        outer = self.doubt
        self.doubt = outer.plus(Doubt(swallowed=suppressed))
        goes_on = self.run_arms([node.body, []], Doubt(caught=True))
        self.doubt = self.doubt._replace(swallowed=outer.swallowed)
        return goes_on

    run_AsyncWith = run_With

    def run_Try(self, node: ast.Try) -> bool:
        swallowed = self._swallowed_by(node.handlers)
        caught = any(issubclass(error, swallowed) for error in _ERRORS_OF_ABSENCE)
        names_before = dict(self.scope.names)
        outer = self.doubt
        self.doubt = outer.plus(Doubt(caught=caught, swallowed=swallowed))
        goes_on = self.run(node.body)
        # Only the handlers' part of the doubt ends here. An early return in the body casts one that lasts.
        self.doubt = self.doubt._replace(caught=outer.caught, swallowed=outer.swallowed)
        if goes_on:
            goes_on = self.run(node.orelse)
        for handler in node.handlers:
            if self.run_handler(node, handler, names_before):
                goes_on = True
        return self.run(node.finalbody) and goes_on

    run_TryStar = run_Try

    def _swallowed_by(self, handlers: list[ast.ExceptHandler]) -> tuple[type, ...]:
        """The classes of the exceptions that these handlers catch and do not raise again."""
        swallowed: list[type] = []
        for handler in handlers:
            if self.ends_in_error(handler.body):
                continue
            if handler.type:
                swallowed += map(_as_exception, flattened(self.value(handler.type)))
            else:
                swallowed.append(BaseException)
        return tuple(swallowed)

    def run_handler(
        self, statement: ast.Try, handler: ast.ExceptHandler, names_before: dict[str, Value]
    ) -> bool:
        """Walks an `except` block, and tells whether the code after the `try` can be reached through it."""
        names_after_body = self.scope.names
        self.scope.names = names_before | names_after_body
        if handler.name:
            self.scope.names[handler.name] = UNKNOWN
        # A fallback import is for another version, and its names are not those that a run here gets.
        is_fallback = handles_import_errors(handler)
        with self.doubting(_IN_HANDLER._replace(muted=is_fallback)):
            recovers = self.run(handler.body)
        if recovers and not is_fallback:
            for name, value in self.scope.names.items():
                self.scope.names[name] = either([value, names_after_body.get(name, ())])
        else:
            self.scope.names = names_after_body
        return recovers

    # Calls.

    def call(self, callee: Any, arguments: Arguments) -> Value:
        """The result of a call. It is followed if it leads into the user's code."""
        kind = type(callee)
        if kind is Method:
            return self._call_builtin_method(callee, arguments)
        if kind is Bound:
            return self.call(callee.function, arguments.after((callee.owner,)))
        if kind is MethodType:
            return self._call_live_method(callee, arguments)
        if kind is functools.partial:
            return self.call(callee.func, _with_partial_arguments(callee, arguments))
        if kind is Function:
            if callee.decorators:
                # They may call it with anything.
                return self.through_decorator(self.enter(callee, Arguments(is_open=True), None))
            return self.enter(callee, arguments, None)
        if kind is FunctionType or kind is _CACHED_FUNCTION:
            return self._call_live_function(callee, arguments)
        if kind is Class or is_class(callee):
            return self._construct(callee, arguments)
        return self._call_object(callee, arguments)

    def _call_builtin_method(self, method: Method, arguments: Arguments) -> Value:
        if method.name == RETURNS_OWNER:
            return (method.owner,)
        if not _is_fully_modelled(method):
            # The owner's members, or the arguments, now come and go unseen.
            escaping = arguments.everything()
            if type(method.owner) is KnownList or method.name in ("values", "items", "copy"):
                escaping = (method.owner, *escaping)
            self.escape(escaping)
        return operations.call_method(method.owner, method.name, arguments)

    def _call_live_method(self, method: MethodType, arguments: Arguments) -> Value:
        if method.__func__ is _RANDOM_CHOICE:
            return members(arguments.get(0, "seq", UNKNOWN))
        return self.call(method.__func__, arguments.after((method.__self__,)))

    def _call_live_function(self, live: object, arguments: Arguments) -> Value:
        if type(live) is FunctionType:
            function = self.program.function(live)
            if function:
                return self.enter(function, arguments, live)
            if live.__code__.co_filename in self.program.user_code:
                self.give_up(f"the source of {live.__name__}() cannot be read")
        inner = vars(live).get("__wrapped__")
        if self.is_users_function(inner):
            if type(live) is _CACHED_FUNCTION:
                return self.call(inner, arguments)
            return self.through_decorator(self.call(inner, _after_decorator(arguments)))
        return self.pass_out(live, arguments)

    def _call_object(self, callee: object, arguments: Arguments) -> Value:
        if type(callee) not in (Vague, Named):
            method = only(self.attribute(callee, "__call__"))
            if self.is_users_method(method):
                return self.call(method, arguments)
        return self.pass_out(callee, arguments)

    def _construct(self, cls: object, arguments: Arguments) -> Value:
        if cls is str:
            self.use(arguments.first, needed=False)
            return operations.compute(str, [arguments.first], TEXT)
        if cls is list or cls is tuple or cls is set:
            built = KnownList([], is_exact=False, kind=cls)
            if arguments.positional:
                built.items.append(members(arguments.first))
            return (built,)
        made = Made(cls, arguments, self.places)
        constructor = only(self.attribute(made, "__init__"))
        if not self.is_users_method(constructor):
            return self.pass_out(cls, arguments)
        self.call(constructor, arguments)
        return (made,)

    def is_users_method(self, method: object) -> bool:
        return type(method) is Bound and self.is_users_function(method.function)

    def is_users_function(self, function: object) -> bool:
        """Whether the function, or one that it wraps, is in the user's code."""
        while type(function) is FunctionType:
            if function.__code__.co_filename in self.program.user_code:
                return True
            function = vars(function).get("__wrapped__")
        return type(function) is Function

    def pass_out(self, callee: object, arguments: Arguments) -> Value:
        """The result of a call that is not followed. Its arguments escape."""
        self.escape(arguments.everything())
        if type(callee) is Vague:
            return UNKNOWN
        return (Made(callee, arguments, self.places),)

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        """Walks the body of one of the user's functions, and gives what it may return.

        `live` is the real function, if there is one. It has the real values of the defaults.
        """
        node = function.node
        self.calls += 1
        if not self._can_enter(function):
            self.is_complete = False
            return self.pass_out(Vague.ANYTHING, arguments)
        callers_state = self.scope, self.function_scope, self.line, self.callers, self.doubt, self._returns
        # The call that starts a walk stands on no line.
        if self.line:
            self.callers = self.places
        self.scope = function.scope
        self.line = node.lineno
        self._returns = []
        self.running.append(node)
        # The defaults are computed outside the function.
        self.function_scope = None
        self.scope = function.scope.child(self.bind_parameters(node, arguments, live))
        self.function_scope = self.scope
        if isinstance(node, ast.Lambda):
            self.returned(self.value(node.body))
        elif self.run(node.body):
            self.returned(NONE)
        result = NEVER
        if self._returns:
            result = either(self._returns)
        self.running.pop()
        self.scope, self.function_scope, self.line, self.callers, self.doubt, self._returns = callers_state
        return result

    def _can_enter(self, function: Function) -> bool:
        # A function that calls itself is being walked already.
        if function.node in self.running:
            return False
        if len(self.running) >= _DEEPEST_CALL:
            self.give_up(f"its calls go more than {_DEEPEST_CALL} deep")
            return False
        if self.calls > _MOST_CALLS:
            self.give_up(f"it makes more than {_MOST_CALLS} calls of your functions")
            return False
        return True

    def bind_parameters(
        self, node: FunctionNode, given: Arguments, live: FunctionType | None
    ) -> dict[str, Value]:
        """The value of each parameter of a function, for a call with the given arguments."""
        spec = node.args
        by_position = [parameter.arg for parameter in spec.posonlyargs + spec.args]
        by_keyword = [parameter.arg for parameter in spec.kwonlyargs]
        if live:
            defaults = _live_defaults(live, by_position)
        else:
            defaults = {name: self.value(default) for name, default in defaults_of(node).items()}
        bound = dict(zip(by_position, given.positional, strict=False))
        for name in by_position[len(bound) :] + by_keyword:
            if name in given.named.items:
                bound[name] = given.named.items[name]
            elif given.is_exact:
                bound[name] = self.omitted(name, defaults.get(name), given, live)
            else:
                bound[name] = UNKNOWN
        if spec.vararg:
            bound[spec.vararg.arg] = (_other_positional(given, taken=len(by_position)),)
        if spec.kwarg:
            bound[spec.kwarg.arg] = (_other_keywords(given, taken=bound),)
        return bound

    def omitted(self, name: str, default: Value | None, given: Arguments, live: FunctionType | None) -> Value:
        """The value of a parameter for which the call has no argument."""
        return default or UNKNOWN


class _DoubtBlock:
    """The context manager of `Interpreter.doubting`. One made from a generator would slow every walk by a tenth."""

    def __init__(self, walker: Interpreter, reasons: Doubt) -> None:
        self._walker = walker
        self._before = walker.doubt
        self._reasons = reasons

    def __enter__(self) -> None:
        self._walker.doubt = self._before.plus(self._reasons)

    def __exit__(self, *error: object) -> None:
        self._walker.doubt = self._before


def _find_method(walker: type, prefix: str, node: type) -> Callable[..., Any]:
    return getattr(walker, prefix + node.__name__, None) or getattr(walker, f"{prefix}other")


_method_for: Callable[[type, str, type], Callable[..., Any]] = functools.cache(_find_method)


def _truth_of(choice: object) -> bool | None:
    if is_scalar(choice):
        return bool(choice)
    return None


def _blurred(choice: object) -> Value:
    if is_text(choice):
        return TEXT
    return (choice,)


def _joined(*parts: object) -> str:
    return "".join(map(str, parts))


def _dotted_name_of_module(thing: Any) -> str | None:
    """The name under which the attributes of a module, or of anything that is only named, are looked up."""
    kind = type(thing)
    if kind is Named:
        return thing.name
    if kind is Scope:
        return module_name(thing)
    if issubclass(kind, ModuleType):
        return thing.__name__
    return None


def _may_leave_early(block: list[ast.stmt]) -> bool:
    return any(map(_holds_jump, block))


@functools.cache
def _holds_jump(statement: ast.stmt) -> bool:
    return any(type(node) in (ast.Return, ast.Continue, ast.Break) for node in statements([statement]))


def _suppressed_by(manager: object) -> tuple[type, ...]:
    """The classes of the exceptions that a `with` swallows, if its manager is a `contextlib.suppress`."""
    if type(manager) is not Made:
        return ()
    maker = manager.maker
    if maker is not suppress and not (type(maker) is Named and maker.name == "contextlib.suppress"):
        return ()
    if manager.arguments.is_open:
        return (BaseException,)
    return tuple(map(_as_exception, manager.arguments.everything()))


def _as_exception(handled: object) -> type:
    """The class that stands for what an `except` names."""
    if is_class(handled):
        return handled
    if type(handled) in (Named, Class):
        # The user's own class, or that of a library that is not loaded, catches none of Python's own errors.
        return Warning
    return BaseException


def _is_fully_modelled(method: Method) -> bool:
    """Whether `operations.call_method` knows all that the method does with its owner and its arguments."""
    if type(method.owner) is str or method.name == "get":
        return True
    return type(method.owner) is KnownList and method.name in ("append", "add", "extend")


def _after_decorator(given: Arguments) -> Arguments:
    """What a function gets through a library's decorator, which may add arguments, or convert them."""
    positional = [_as_converted(value) for value in given.positional]
    named = given.named
    if not named.role:
        named = replace(named, items={name: _as_converted(value) for name, value in named.items.items()})
    return Arguments(positional, named, is_open=True)


def _as_converted(value: Value) -> Value:
    if is_scalar(value[0]):
        return marked(value, UnsureValue)
    return value


def _with_partial_arguments(partial: functools.partial[object], given: Arguments) -> Arguments:
    positional: list[Value] = [(argument,) for argument in partial.args]
    keywords: dict[str, Value] = {name: (argument,) for name, argument in partial.keywords.items()}
    named = replace(given.named, items=keywords | given.named.items)
    return Arguments(positional + given.positional, named, given.is_open)


def _live_defaults(function: FunctionType, by_position: list[str]) -> dict[str, Value]:
    # The defaults belong to the last parameters.
    defaults = dict(zip(reversed(by_position), reversed(function.__defaults__ or ()), strict=False))
    defaults.update(function.__kwdefaults__ or {})
    return {name: (default,) for name, default in defaults.items()}


def _other_positional(given: Arguments, taken: int) -> KnownList:
    """What a function's `*args` gets."""
    others = given.positional[taken:]
    if given.is_open:
        return KnownList([*others, UNKNOWN], is_exact=False)
    return KnownList(others, kind=tuple)


def _other_keywords(given: Arguments, taken: dict[str, Value]) -> KnownDict:
    """What a function's `**kwargs` gets. The context is kept whole, since it is judged as the context."""
    named = given.named
    others = {name: value for name, value in named.items.items() if named.role or name not in taken}
    return KnownDict(others, named.is_open, named.role)
