"""The second layer of a task's walk: what Python makes of the values that are known, and what it refuses."""

from __future__ import annotations

import ast
import contextlib
import datetime
import dis
import functools
import inspect
import itertools
import logging
import operator
import os
import pathlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from types import (
    BuiltinMethodType,
    CoroutineType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import pendulum

from pytest_windtunnel.analysis import real_values
from pytest_windtunnel.analysis.attributes import inherited_member, is_named_tuple, member_of_class
from pytest_windtunnel.analysis.branch_walker import BranchWalker
from pytest_windtunnel.analysis.real_values import CONTAINERS, MOMENT, example_of, has_example, is_data
from pytest_windtunnel.analysis.syntax import (
    assigned_by,
    calls_in,
    defaults_of,
    is_generator,
    root_name,
    statements,
    words_in,
)
from pytest_windtunnel.analysis.task_events import (
    Body,
    Call,
    Event,
    FileRead,
    LostLogLine,
    MemberRead,
    Refusal,
    Site,
)
from pytest_windtunnel.analysis.users_modules import UsersModules
from pytest_windtunnel.analysis.values import (
    TEXT,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Doubt,
    Function,
    KnownDict,
    KnownList,
    Made,
    Method,
    Named,
    PickedText,
    Sample,
    Super,
    UnsureValue,
    Vague,
    Value,
    flattened,
    is_class,
    is_scalar,
    is_sure,
    marked,
    members,
    only,
    texts,
)

_LONGEST_SOURCE = 60
_READING_METHODS = ("get", "keys", "values", "items", "copy", "count", "index")
_OPENING_METHODS = ("read_text", "read_bytes", "open")
_LOG_METHODS = ("debug", "info", "warning", "error", "exception", "critical")
_LOG_FUNCTIONS = {id(getattr(logging, name)) for name in _LOG_METHODS}
_METHODS_OF_LOGGERS = {id(getattr(logging.Logger, name)) for name in _LOG_METHODS}
# What these give, whatever they are given.
_RESULTS: dict[int, object] = {id(len): 7, id(int): 7, id(float): 7.5}
_PENDULUM_MOMENT = pendulum.instance(MOMENT)
_TAKING_PATTERNS = (re.findall, re.finditer, re.fullmatch, re.match, re.search, re.split, re.sub)
_VIEWS = {"keys": type({}.keys()), "values": type({}.values()), "items": type({}.items())}
_CLOCKS = ("now", "utcnow", "today")
_ABSENT = object()


class ValueWalker(BranchWalker):
    """Works out pure operations on real values, and notes those that Python refuses and the members that are not seen.

    A refusal is noted only if every value that went into it is sure.
    """

    def __init__(self, modules: UsersModules, start: Site, body: Body) -> None:
        super().__init__(modules, start, body.events)
        self.body = body
        # By id: the containers that code may have changed unseen, and the objects that such code was given.
        self._changed: dict[int, object] = {}
        self._handed_out: dict[int, object] = {}
        # The parameters that some call has left to their defaults.
        self._omitted: set[str] = set()
        # The attributes that the code has asked for with `hasattr` or `getattr`.
        self._asked_for: set[object] = set()
        # The faults of each expression that is being tried on several choices in turn.
        self._held: dict[ast.expr | None, list[Event]] = {}

    def refuse(self, error: Exception, operands: Value, name: str = "", known: tuple[str, ...] = ()) -> None:
        """Notes that the expression at hand raises, unless one of its values may be another in a real run."""
        if not self.node or self.mark is not tuple:
            return
        is_of_none = any(thing is None for thing in operands)
        # Of two optional parameters a caller may give either, and a test of the one then guards the other.
        is_guarded = self.doubt.branched or self.doubt.optional
        if is_of_none and is_guarded and self._omitted & words_in(self.node):
            return
        self.note_fault(Refusal(self.site, _source_of(self.node), error, is_of_none, name, known))

    def note_fault(self, fault: Event) -> None:
        """Notes a fault of the expression at hand, or holds it back while other choices are still to be tried."""
        self._held.get(self.node, self.body.events).append(fault)

    @contextlib.contextmanager
    def _trying_each(self, choices: Value) -> Iterator[None]:
        """Within it, a fault counts only if every choice has it."""
        node = self.node
        outer = self._held
        faults: list[Event] = []
        self._held = {node: faults}
        yield
        self._held = outer
        if len(faults) == len(choices) and len(set(map(_kind_of_choice, choices))) == 1:
            self.note(faults[0])

    def attempt(self, function: Callable[..., object], arguments: Arguments) -> Value:
        """The result of a pure function. If Python refuses the call, that is noted."""
        if any(value[0] is Vague.ANYTHING for value in arguments.positional):
            return UNKNOWN
        operands = arguments.everything()
        if not arguments.is_exact or any(map(self.may_have_changed, operands)):
            return UNKNOWN
        trial = real_values.attempt(function, arguments.positional, arguments.named.items)
        if trial.error:
            self.refuse(trial.error, operands)
        return trial.result

    def was_asked_for(self, attribute: str) -> bool:
        return attribute in self._asked_for

    def may_have_changed(self, thing: object) -> bool:
        """Whether it is a container that may no longer hold what the walk has seen it hold."""
        return id(thing) in self._changed

    def _require(self, value: Value, problem: str, *methods: str) -> None:
        """Notes a refusal if the value's class has none of these special methods."""
        if value is UNKNOWN or not is_sure(value):
            return
        cls = self._class_or_method(only(value))
        if cls is None:
            return
        for method in methods:
            if member_of_class(cls, method) is not None:
                return
        self.refuse(TypeError(problem.format(repr(cls.__name__))), value)

    def _class_or_method(self, thing: Any) -> type | None:
        """`class_of`, which here also knows a method whose call was forgotten."""
        if type(thing) is Method and class_of(thing.owner) in (str, *CONTAINERS):
            return BuiltinMethodType
        if type(thing) is Bound and type(thing.function) is FunctionType and self.is_users_method(thing):
            is_replaced = self.modules.origins.sets_attribute(thing.function.__name__)
            if not is_replaced:
                return MethodType
        return class_of(thing)

    # Conditions.

    def matched(self, node: ast.Match) -> Value:
        subject = super().matched(node)
        # A case may have asked for its class.
        self._hand_out(subject)
        return subject

    def plain_truth(self, value: Value) -> bool | None:
        if self.trusts_conditions and is_sure(value) and self._is_true(only(value)):
            return True
        return super().plain_truth(value)

    def _is_true(self, thing: Any) -> bool:
        kind = type(thing)
        if kind is Sample:
            return thing.is_true
        if kind in CONTAINERS:
            return bool(thing) and id(thing) not in self._changed
        if kind is KnownDict or kind is KnownList:
            is_whole = kind is KnownDict or thing.is_exact
            return bool(thing.items) and is_whole and id(thing) not in self._changed
        return kind is FunctionType or kind is Function

    def compare(self, kind: ast.cmpop, left: Value, right: Value) -> Value:
        if isinstance(kind, ast.In | ast.NotIn):
            self._require(
                right, "argument of type {} is not iterable", "__contains__", "__iter__", "__getitem__"
            )
        elif type(kind) in real_values.OPERATORS:
            self.attempt(real_values.OPERATORS[type(kind)], Arguments([left, right]))
        elif only(right) is None and _is_not_none(only(left)):
            return (isinstance(kind, ast.IsNot | ast.NotEq),)
        if id(only(right)) in self._changed:
            return UNKNOWN
        return super().compare(kind, left, right)

    def _is_instance(self, arguments: Arguments) -> Value:
        cls = class_of(only(arguments.first))
        classes = flattened(arguments.get(1, "", UNKNOWN))
        # A proxy gives another class as its own, and a metaclass may have its own idea of what is an instance.
        is_plain = cls is not None and member_of_class(cls, "__class__") is vars(object)["__class__"]
        if cls and is_plain and all(type(wanted) is type for wanted in classes):
            return (any(wanted in cls.__mro__ for wanted in classes),)
        # What follows may be written for another class.
        self._hand_out(arguments.first)
        return UNKNOWN

    # Operators.

    def combine(self, kind: ast.operator, left: Value, right: Value) -> Value:
        result = super().combine(kind, left, right)
        # `+=` extends a list with any iterable, which `+` would refuse.
        if _is_in_place(self.node) and class_of(only(left)) in (list, set, dict):
            self._change(left)
            return marked(result, UnsureValue)
        if isinstance(kind, ast.Mod) and class_of(only(left)) is str:
            self._check_percent(only(left), right)
            return result
        if type(kind) not in real_values.OPERATORS or is_scalar(result[0]):
            return result
        tried = self.attempt(real_values.OPERATORS[type(kind)], Arguments([left, right]))
        joined = result[0]
        if type(joined) is KnownList:
            joined.kind = class_of(only(left))
            return result
        if tried is not UNKNOWN:
            return tried
        # Text plus a data frame's column is a column.
        if joined is Vague.TEXT:
            return UnsureValue(result)
        return result

    def _check_percent(self, text: object, right: Value) -> None:
        if type(text) is not str:
            return
        values = [right]
        sequence = only(right)
        if type(sequence) is KnownList and sequence.kind is tuple and sequence.is_exact:
            values = sequence.items
            error = real_values.refusal_of_percent(text, len(values))
            if error:
                self.refuse(error, (text,))
                return
        if all(is_sure(value) and has_example(only(value)) for value in values):
            self.attempt(operator.mod, Arguments([(real_values.without_widths(text),), right]))

    def eval_FormattedValue(self, node: ast.FormattedValue) -> Value:
        spec = node.format_spec
        if node.conversion != -1 or type(spec) is not ast.JoinedStr:
            return super().eval_FormattedValue(node)
        value = self.value(node.value)
        self.use(value, needed=True)
        pattern = only(self.value(spec))
        if type(pattern) is str:
            self.attempt(format, Arguments([value, (real_values.without_widths(pattern),)]))
        return TEXT

    def joined(self, parts: list[Value]) -> Value:
        return super().joined([_as_text(part) for part in parts])

    # Items.

    def subscript(self, owners: Value, key: Value, node: ast.Subscript) -> Value:
        if owners is UNKNOWN:
            return UNKNOWN
        owner = only(owners)
        if owner is os.environ:
            return self._text_from_environment()
        if not is_class(owner):
            self._require(owners, "{} object is not subscriptable", "__getitem__")
        if type(node.slice) is ast.Slice:
            if class_of(owner) is str:
                return TEXT
        elif class_of(owner) in (str, list, tuple) and class_of(only(key)) is str:
            self.attempt(operator.getitem, Arguments([owners, key]))
        elif type(only(key)) is int and class_of(owner) in (list, tuple):
            self._check_index(owner, only(key))
        elif type(owner) is dict or type(owner) is KnownDict:
            self.check_key(owner, only(key))
        elif len(owners) > 1:
            self._check_key_of_each(owners, only(key))
        elif _is_object(owner) and not is_class(owner):
            getter = member_of_class(class_of(owner) or object, "__getitem__")
            if self.is_users_function(getter):
                return self.call(getter, Arguments([owners, key]))
        value = super().subscript(owners, key, node)
        if id(owner) in self._changed or (type(owner) is KnownDict and owner.is_open):
            return marked(value, UnsureValue)
        return value

    def _text_from_environment(self) -> Value:
        # Whatever it holds in production, that is text.
        self.mark = tuple
        return TEXT

    def _check_key_of_each(self, owners: Value, key: object) -> None:
        with self._trying_each(owners):
            for owner in owners:
                if type(owner) is dict or type(owner) is KnownDict:
                    self.check_key(owner, key)

    def _length_of(self, thing: Any) -> int | None:
        """The length of a list, a tuple or a string, if it is sure to be the same in a run."""
        if self.may_have_changed(thing):
            return None
        if type(thing) is KnownList and thing.is_exact and thing.kind in (list, tuple):
            return len(thing.items)
        # Code that was not followed may have added to a module's list.
        if type(thing) in (tuple, str) or (type(thing) is list and self.is_complete):
            return len(thing)
        return None

    def _check_index(self, owner: object, index: Any) -> None:
        length = self._length_of(owner)
        # A branch may have asked for the length first.
        if length is not None and not -length <= index < length and not self.doubt.branched:
            self.refuse(IndexError("index out of range"), (owner,))

    def bind(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            self._check_unpacking(target, value)
        super().bind(target, value)

    def _check_unpacking(self, target: ast.Tuple | ast.List, value: Value) -> None:
        self._require_of(target, value, "cannot unpack non-iterable {} object", "__iter__", "__getitem__")
        has_star = any(type(part) is ast.Starred for part in target.elts)
        if has_star or not is_sure(value) or self.doubt.branched:
            return
        lengths = [self._length_of(choice) for choice in value]
        if None not in lengths and len(target.elts) not in lengths:
            with self._at(target):
                self.refuse(
                    ValueError(f"expected {len(target.elts)} values to unpack, got {lengths[0]}"), value
                )

    def check_key(self, owner: dict[object, object] | KnownDict, key: object) -> None:
        if not is_scalar(key) or id(owner) in self._changed:
            return
        if isinstance(owner, KnownDict):
            keys = list(owner.items)
            is_closed = not owner.is_open and not owner.role
        else:
            keys = list(owner)
            # Code that was not followed may have added to a module's dict.
            is_closed = self.is_complete and all(map(is_scalar, keys))
        if keys and is_closed and key not in keys:
            self.refuse(KeyError(key), (owner,), str(key), tuple(map(str, keys)))

    def set_item(self, owners: Value, target: ast.Subscript, value: Value) -> None:
        self._require_of(target, owners, "{} object does not support item assignment", "__setitem__")
        # What only another environment or another version would put in must not count as being there.
        if self.doubt.elsewhere or (self.doubt.muted and all(map(is_data, owners))):
            self._change(owners)
            self.escape(value)
            return
        self._change(tuple(owner for owner in owners if type(owner) in CONTAINERS))
        super().set_item(owners, target, value)

    def delete_item(self, owners: Value, key: Value) -> None:
        self._change(owners)
        super().delete_item(owners, key)

    def iterated(self, node: ast.expr) -> Value:
        value = self.value(node)
        self._require_of(node, value, "{} object is not iterable", "__iter__", "__getitem__", "__aiter__")
        if any(map(self.may_have_changed, value)):
            return marked(members(value), UnsureValue)
        if self.trusts_conditions and _is_empty(only(value)):
            # Only other values lead into the loop. Whoever runs it ends this doubt.
            self.doubt = self.doubt.plus(Doubt(elsewhere=True))
        return members(value)

    def _require_of(self, node: ast.expr, value: Value, problem: str, *methods: str) -> None:
        """`_require`, for the part of a statement that is no expression of its own."""
        if self._class_or_method(only(value)):
            with self._at(node):
                self._require(value, problem, *methods)

    @contextlib.contextmanager
    def _at(self, node: ast.expr) -> Iterator[None]:
        """Makes the node the expression at hand."""
        outer = self.node, self.mark
        self.node, self.mark = node, tuple
        yield
        self.node, self.mark = outer

    def spread_into(self, target: KnownDict, value: Value) -> None:
        source = only(value)
        self._require(value, "argument after ** must be a mapping, not {}", "keys", "__getattr__")
        if id(source) in self._changed or not is_sure(value):
            target.is_open = True
        if type(source) is dict and not target.is_open and all(type(key) is str for key in source):
            value = (KnownDict({key: (member,) for key, member in source.items()}),)
        super().spread_into(target, value)

    def run_For(self, node: ast.For | ast.AsyncFor | ast.While) -> bool:
        # The body is walked once, but a later turn finds what an earlier one has put into a container.
        for name in _names_touched_in(node):
            value = self.scope.names.get(name)
            if value and class_of(only(value)) in (list, set, dict):
                self.scope.names[name] = marked(value, UnsureValue)
        was_elsewhere = self.doubt.elsewhere
        goes_on = super().run_For(node)
        self.doubt = self.doubt._replace(elsewhere=was_elsewhere)
        return goes_on

    run_AsyncFor = run_While = run_For

    # Attributes.

    def attribute_of_any(self, owners: Value, name: str) -> Value:
        if name == "__dict__":
            self._hand_out(owners)
        if len(owners) == 1:
            return super().attribute_of_any(owners, name)
        with self._trying_each(owners):
            return super().attribute_of_any(owners, name)

    def attribute(self, owner: object, name: str) -> Value:
        if owner is Vague.ANYTHING:
            return UNKNOWN
        if type(owner) is Super:
            return self._inherited(owner, name)
        if is_data(owner):
            return self._attribute_of_data(owner, name)
        if is_class(owner) and real_values.is_pure_class(owner) and _is_pure_class_method(owner, name):
            return (Method(owner, name),)
        value = super().attribute(owner, name)
        if not _is_object(owner):
            return value
        found = value[0]
        if self.has_set(owner, name) or is_data(found):
            return marked(value, self.modules.origins.of_attribute(name))
        if (found is Vague.ANYTHING or type(found) is Named) and not is_class(owner):
            return self._unseen_attribute(owner, name) or value
        return value

    def _attribute_of_data(self, owner: object, name: str) -> Value:
        cls = class_of(owner)
        if cls is None:
            return super().attribute(owner, name)
        example = example_of(owner)
        if member_of_class(cls, name, _ABSENT) is _ABSENT and name not in getattr(example, "__dict__", ()):
            if member_of_class(cls, "__getattr__") is None and name not in self._asked_for:
                error = AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
                self.refuse(error, (owner,), name, tuple(dir(cls)))
            return UNKNOWN
        if real_values.is_pure_method(cls, name) or name in _OPENING_METHODS:
            return (Method(owner, name),)
        if name == "parents" and isinstance(example, pathlib.PurePath):
            return (tuple(example.parents),)
        if name in real_values.PURE_ATTRIBUTES and has_example(owner):
            return self.attempt(getattr, Arguments([(owner,), (name,)]))
        self._use_path(owner)
        if issubclass(type(owner), Sample):
            return UNKNOWN
        return super().attribute(owner, name)

    def _unseen_attribute(self, owner: object, name: str) -> Value | None:
        """Follows a property of the user's. An attribute that is not even that is noted."""
        cls = class_of(owner)
        member = _ABSENT
        if cls:
            member = member_of_class(cls, name, _ABSENT)
        if member is _ABSENT:
            may_be_there = id(owner) in self._handed_out or name in self._asked_for or name.startswith("__")
            if not may_be_there:
                self.note_fault(MemberRead(self.site, owner, name))
            return None
        getter: object = None
        if type(member) is property:
            getter = member.fget
        elif type(member) is functools.cached_property:
            getter = member.func
        if not self.is_users_function(getter):
            return None
        result = self.call(getter, Arguments([(owner,)]))
        if type(member) is property and member.fset is None:
            return result
        # A setter, or an assignment to a cached one, may have given it another value.
        return UnsureValue(result)

    def _inherited(self, parent: Super, name: str) -> Value:
        member = inherited_member(parent, name)
        # `object.__init__` is often all that is left.
        if not self.is_users_method(member) and name != "__init__":
            self.is_complete = False
        return (member,)

    # Calls.

    def arguments_of(self, call: ast.Call, callees: Value) -> Arguments:
        self._require(callees, "{} object is not callable", "__call__")
        arguments = super().arguments_of(call, callees)
        if len(callees) > 1 and self.mark is tuple:
            self.mark = UnsureValue
        return arguments

    def call(self, callee: object, arguments: Arguments) -> Value:
        if type(callee) is Method:
            return self._call_method_of_data(callee, arguments)
        if callee is super and not arguments.positional:
            return self._super()
        if callee is isinstance:
            return self._is_instance(arguments)
        if real_values.is_pure_function(callee):
            return self._call_pure(callee, arguments)
        if callee is open:
            self._open(arguments.get(0, "file", UNKNOWN), arguments.get(1, "mode", ("r",)))
            return (Made(open, arguments),)
        if callee is str and real_values.is_pure_class(type(only(arguments.first))):
            return _as_text(arguments.first)
        if _reads_environment(callee, arguments):
            return self._text_from_environment()
        if type(callee) is FunctionType and callee in _TAKING_PATTERNS:
            self._check_pattern(callee, arguments)
        if callee is functools.partial and arguments.positional:
            self._note_partial(arguments)
        if callee is time.sleep:
            self._require(arguments.first, "{} object is no number of seconds", "__float__", "__index__")
        if callee is pendulum.now:
            return (Sample(_PENDULUM_MOMENT, is_true=True),)
        if callee is logging.getLogger:
            return (logging.root,)
        if id(callee) in _LOG_FUNCTIONS or id(callee) in _METHODS_OF_LOGGERS:
            self._check_log_line(arguments, skipped=int(id(callee) in _METHODS_OF_LOGGERS))
        if callee is hasattr or callee is getattr:
            return self._ask_for_attribute(callee, arguments) or super().call(callee, arguments)
        return super().call(callee, arguments)

    def _check_pattern(self, function: Callable[..., object], arguments: Arguments) -> None:
        """The pattern is only compiled, since a search may take for ever."""
        flags = arguments.get(function.__code__.co_varnames.index("flags"), "flags", (0,))
        self.attempt(re.compile, Arguments([arguments.get(0, "pattern", UNKNOWN), flags]))

    def _note_partial(self, arguments: Arguments) -> None:
        """Its keywords must fit the function, whatever a later call adds."""
        if is_sure(arguments.first):
            named = KnownDict(arguments.named.items, is_open=True, role=arguments.named.role)
            self.note(Call(self.site, only(arguments.first), Arguments(named=named, is_open=True)))

    def _ask_for_attribute(self, function: object, arguments: Arguments) -> Value | None:
        """The result of `hasattr` or `getattr`, if it can be told."""
        name = only(arguments.get(1, "", UNKNOWN))
        if type(name) is not str:
            return None
        if function is getattr and len(arguments.positional) == 2 and is_sure(arguments.positional[1]):
            return self.attribute_of_any(arguments.first, name)
        self._asked_for.add(name)
        if function is hasattr and _has_attribute(only(arguments.first), name):
            return (True,)
        return None

    def _call_pure(self, function: Any, arguments: Arguments) -> Value:
        for value in arguments.positional:
            self.use(value, needed=False)
        # A `key` or a `default` is a function that may be called.
        for value in arguments.named.items.values():
            if not any(map(is_data, value)):
                self.escape(value)
        if function is len:
            self._require(arguments.first, "object of type {} has no len()", "__len__")
        result = UNKNOWN
        if function is not len or has_example(only(arguments.first)):
            result = self.attempt(function, arguments)
        # Of a container only the type is known, and not which member is the greatest.
        if result is not UNKNOWN and function not in (min, max, sum):
            return result
        if id(function) in _RESULTS:
            return (Sample(_RESULTS[id(function)]),)
        return (Made(function, arguments, self.places),)

    def _call_method_of_data(self, method: Method, arguments: Arguments) -> Value:
        owner = method.owner
        if is_class(owner):
            return self._call_method_of_pure_class(owner, method.name, arguments)
        if not has_example(owner):
            return self._call_method_of_container(method, arguments)
        if method.name in _OPENING_METHODS:
            mode: Value = ("r",)
            if method.name == "open":
                mode = arguments.get(0, "mode", mode)
            self._open((owner,), mode)
            return (Made(open, arguments),)
        result = super().call(method, arguments)
        if is_scalar(result[0]):
            return result
        function = getattr(type(example_of(owner)), method.name)
        if function is str.format:
            self._check_format(owner, arguments)
            return TEXT
        whole = arguments.after((owner,))
        if type(function) is FunctionType:
            self.note(Call(self.site, function, whole))
        tried = self.attempt(function, whole)
        if tried is UNKNOWN:
            return result
        return tried

    def _check_format(self, text: object, arguments: Arguments) -> None:
        if type(text) is str and arguments.is_exact and not arguments.named.role:
            error = real_values.refusal_of_format(text, arguments.positional, arguments.named.items)
            if error:
                self.refuse(error, (text,))

    def _call_method_of_pure_class(self, cls: type, name: str, arguments: Arguments) -> Value:
        if name not in _CLOCKS:
            return self.attempt(getattr(cls, name), arguments)
        # With a zone that may be None, it is not known whether the moment is aware.
        if arguments.positional or arguments.named.items or not arguments.is_exact:
            return UNKNOWN
        if cls is datetime.date:
            return (Sample(MOMENT.date(), is_true=True),)
        return (Sample(MOMENT, is_true=True),)

    def _call_method_of_container(self, method: Method, arguments: Arguments) -> Value:
        owner = method.owner
        was_changed = id(owner) in self._changed
        if method.name not in _READING_METHODS and is_data(owner):
            if self.doubt.elsewhere:
                self._change((owner,))
                self.escape(arguments.everything())
                return UNKNOWN
            if type(owner) in CONTAINERS:
                self._change((owner,))
        result = super().call(method, arguments)
        if method.name in _VIEWS and class_of(owner) is dict:
            return (Made(_VIEWS[method.name], arguments),)
        if was_changed or (type(owner) is KnownDict and owner.is_open):
            return marked(result, UnsureValue)
        return result

    def _super(self) -> Value:
        """What `super()` gives in the running method."""
        scope = self.function_scope
        node = self.running[-1]
        parameters = [*node.args.posonlyargs, *node.args.args]
        if scope and scope.parent and parameters:
            owner = only(scope.names.get(parameters[0].arg, UNKNOWN))
            cls = scope.parent.live.get("__class__") or _class_in_source(owner, node)
            if cls is not None and type(owner) is not Vague:
                return (Super(cls, owner),)
        self.is_complete = False
        return UNKNOWN

    def _check_log_line(self, arguments: Arguments, skipped: int) -> None:
        given = arguments.positional[skipped:]
        if len(given) < 2 or arguments.is_open or not self.node:
            return
        message = only(given[0])
        if class_of(message) is int:
            message = "1"
        elif type(self.node) is ast.Call and self.node.args and type(self.node.args[0]) is ast.JoinedStr:
            message = _fixed_parts(self.node.args[0])
        # One argument may be a dict for fields such as `%(name)s`.
        if type(message) is not str or "%(" in message:
            return
        error = real_values.refusal_of_percent(message, len(given) - 1)
        if error:
            self.note(LostLogLine(self.site, _source_of(self.node), error))

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        result = super().enter(function, arguments, live)
        node = function.node
        if isinstance(node, ast.AsyncFunctionDef):
            result = self.through_decorator(result)
            if is_generator(node):
                return UNKNOWN
            # Airflow itself awaits the function that it calls.
            if self.running:
                result = (Made(CoroutineType, Arguments([result])),)
        elif is_generator(node):
            result = (Made(GeneratorType, Arguments()),)
        if live is None and getattr(node, "decorator_list", None):
            return self.through_decorator(result)
        return result

    def eval_Await(self, node: ast.Await) -> Value:
        awaited = only(self.value(node.value))
        if type(awaited) is Made and awaited.maker is CoroutineType:
            return awaited.arguments.first
        return UNKNOWN

    def omitted(self, name: str, default: Value | None, given: Arguments, live: FunctionType | None) -> Value:
        if not default:
            return UNKNOWN
        self._omitted.add(name)
        if live is None or not is_data(default[0]):
            return default
        # A default may have been read from a Variable, and one that is a container is shared by all calls.
        if type(defaults_of(self.running[-1]).get(name)) is ast.Constant:
            return default
        return marked(default, UnsureValue)

    def entered(self, manager: Value, node: ast.expr) -> Value:
        self._require_of(node, manager, "{} object is no context manager", "__enter__", "__aenter__")
        owner = only(manager)
        if not _is_object(owner) or is_class(owner):
            return UNKNOWN
        enter = only(self.attribute(owner, "__enter__"))
        leave = only(self.attribute(owner, "__exit__"))
        given = UNKNOWN
        if self.is_users_method(enter):
            given = self.call(enter, Arguments())
        elif type(enter) is Bound and _returns_self(enter.function):
            given = manager
        if self.is_users_method(leave):
            # It runs after the block, and may find any of the object's attributes changed.
            with self.doubting(Doubt(handed_on=True)):
                self.call(leave, Arguments([UNKNOWN, UNKNOWN, UNKNOWN]))
        return given

    # Files.

    def _open(self, path: Value, mode: Value) -> None:
        name = _path_text(only(path))
        if not name:
            return
        if texts(mode) not in (["r"], ["rb"], ["rt"]):
            self.body.paths_used.add(name)
        elif self.mark is tuple:
            self.note(FileRead(self.site, name))

    def _use_path(self, thing: object) -> None:
        name = _path_text(thing)
        if name:
            self.body.paths_used.add(name)

    # Values that go where they cannot be followed.

    def _change(self, value: Value) -> None:
        for thing in value:
            if class_of(thing) in (list, set, dict):
                self._changed[id(thing)] = thing

    def _hand_out(self, value: Value) -> None:
        """From here on, these objects may have any attribute."""
        for thing in value:
            if type(thing) is not Vague and type(thing) is not str:
                self._handed_out[id(thing)] = thing

    def escape(self, value: Value) -> None:
        for thing in value:
            if type(thing) is str or type(thing) is pathlib.PosixPath:
                self._use_path(thing)
            elif type(thing) is not Vague:
                self._change((thing,))

    def pass_out(self, callee: object, arguments: Arguments) -> Value:
        given = arguments.everything()
        # What a method does to its own object, its class shows.
        if _is_method_of(callee, arguments.first[0]):
            given = given[1:]
        self._hand_out(given)
        if type(callee) is FunctionType and _gives_generator(callee):
            self.escape(arguments.everything())
            return (Made(GeneratorType, arguments),)
        return super().pass_out(callee, arguments)


def class_of(thing: Any) -> type | None:
    """The class of what a choice stands for, if that is known."""
    kind = type(thing)
    if kind is str or kind is PickedText or thing is Vague.TEXT:
        return str
    if kind is Vague:
        return None
    if kind is KnownList:
        return thing.kind
    if kind is KnownDict:
        if thing.role:
            return None
        return dict
    if kind is Made:
        return _class_made_by(thing.maker)
    if issubclass(kind, Sample):
        return type(thing.example)
    # Any other of our classes stands for something else, as a placeholder does.
    if str(kind.__module__).startswith("pytest_windtunnel."):
        return None
    return kind


def _class_made_by(maker: object) -> type | None:
    """The class itself, if a call of it is sure to give one of its own instances."""
    if not is_class(maker) or maker in (type, super, reversed):
        return None
    if type(member_of_class(type(maker), "__call__")) is FunctionType:
        return None
    for base in maker.__mro__:
        if type(vars(base).get("__new__")) is staticmethod and not is_named_tuple(base):
            return None
    return maker


def _kind_of_choice(thing: object) -> int:
    """The same number for the instances of one class."""
    if type(thing) is Made:
        return id(thing.maker)
    return id(class_of(thing))


def _is_in_place(node: ast.expr | None) -> bool:
    """Whether it is the operation of an assignment such as `+=`."""
    return type(node) is ast.BinOp and type(getattr(node.left, "ctx", None)) is ast.Store


def _is_empty(thing: Any) -> bool:
    if type(thing) is KnownList:
        return thing.is_exact and not thing.items
    if type(thing) is KnownDict:
        return not thing.is_open and not thing.items
    return type(thing) in CONTAINERS and not thing


def _reads_environment(callee: object, arguments: Arguments) -> bool:
    """Whether it is `os.getenv` or `os.environ.get`, with text for its default."""
    if callee is os.getenv:
        default = arguments.get(1, "default", UNKNOWN)
    elif callee is Mapping.get and only(arguments.first) is os.environ:
        default = arguments.get(2, "default", UNKNOWN)
    else:
        return False
    return is_sure(default) and class_of(only(default)) is str


def _is_object(thing: object) -> bool:
    """Whether it is an instance, a class or a function whose attributes may be known."""
    if type(thing) is Made:
        return is_class(thing.maker) or type(thing.maker) in (Class, Named)
    return class_of(thing) is not None and not issubclass(type(thing), ModuleType)


def _has_attribute(thing: object, name: str) -> bool:
    """Whether it is sure to have the attribute."""
    cls = class_of(thing)
    if cls is None:
        return False
    if type(member_of_class(cls, name)) is FunctionType:
        return True
    if cls is not type(thing):
        return False
    found = inspect.getattr_static(thing, name, _ABSENT)
    # A property may raise, and a slot may be empty.
    return found is not _ABSENT and type(found) not in (property, MemberDescriptorType)


def _is_not_none(thing: object) -> bool:
    if issubclass(type(thing), Sample):
        return getattr(thing, "is_true", False)
    return thing is not None and class_of(thing) is not None


def _is_pure_class_method(cls: type, name: str) -> bool:
    if name in _CLOCKS:
        return cls in (datetime.datetime, datetime.date) and hasattr(cls, name)
    return name in ("strptime", "fromisoformat") and hasattr(cls, name)


def _is_method_of(callee: object, owner: object) -> bool:
    if type(callee) is not FunctionType:
        return False
    cls = class_of(owner)
    if cls is None:
        return False
    return any(vars(base).get(callee.__name__) is callee for base in cls.__mro__)


def _class_in_source(owner: object, method: ast.AST) -> Class | None:
    """The class that defines the method, among the owner's class and its bases."""
    if type(owner) is not Made:
        return None
    classes = [owner.maker]
    for cls in classes:
        if type(cls) is Class:
            if method in cls.node.body:
                return cls
            classes += cls.bases
    return None


@functools.cache
def _names_touched_in(loop: ast.For | ast.AsyncFor | ast.While) -> set[str]:
    """The variables whose container a loop's body may change: by an item, a method, or a call that is given it."""
    touched: list[ast.expr] = []
    for statement in statements(loop.body):
        touched += assigned_by(statement)
    for call in calls_in(loop):
        touched += [call.func, *call.args]
        touched += [keyword.value for keyword in call.keywords if keyword.arg]
    return {root_name(node) for node in touched}


@functools.cache
def _gives_generator(function: FunctionType) -> bool:
    """Whether a library's function yields, or says that it returns a generator."""
    if inspect.isgeneratorfunction(function):
        return True
    # A decorator copies the annotation, and may give something else, as `contextmanager` does.
    if "__wrapped__" in vars(function):
        return False
    # From Python 3.14 on, reading an annotation evaluates it.
    with contextlib.suppress(Exception):
        returns = str(function.__annotations__.get("return"))
        return re.fullmatch(r"(\w+\.)*Generator\[[^|]*\]", returns) is not None
    return False


@functools.cache
def _returns_self(method: object) -> bool:
    if type(method) is not FunctionType or not method.__code__.co_varnames:
        return False
    instructions = list(dis.get_instructions(method))
    returned = set()
    for before, instruction in itertools.pairwise(instructions):
        if instruction.opname.startswith("RETURN_"):
            returned.add(before.opname.startswith("LOAD_FAST") and before.argval)
    return returned == {method.__code__.co_varnames[0]}


def _as_text(value: Value) -> Value:
    """The value with a path or a date as the text that `str` makes of it."""
    thing = only(value)
    if real_values.is_pure_class(type(thing)):
        return marked((str(thing),), type(value))
    return value


def _path_text(thing: object) -> str:
    """The path, if the thing is an absolute one. A relative one depends on the worker's folder."""
    if type(thing) is str or type(thing) is pathlib.PosixPath:
        text = str(thing)
        if text.startswith("/") and "\0" not in text:
            return os.path.normpath(text)
    return ""


def _fixed_parts(text: ast.JoinedStr) -> str:
    return "".join(str(part.value) for part in text.values if type(part) is ast.Constant)


def _source_of(node: ast.expr) -> str:
    source = ast.unparse(node)
    if len(source) > _LONGEST_SOURCE:
        return f"{source[:_LONGEST_SOURCE]}..."
    return source
