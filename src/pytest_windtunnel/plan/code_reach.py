"""The parts of the user's code that a task reaches: functions, classes, values and imports.

Names are followed on every branch, since a change on any may matter. A method is reached if reached code names both
it and its class, or if Python or a library's base class may call it.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from pytest_windtunnel.analysis.syntax import DEFINITIONS, Definition, statements
from pytest_windtunnel.analysis.users_modules import live_program
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Location
from pytest_windtunnel.plan import source_forms
from pytest_windtunnel.plan.code_layout import STRING
from pytest_windtunnel.plan.module_finder import ImportNode, ModuleFinder, UserModule, submodule
from pytest_windtunnel.plan.notes import CodePart
from pytest_windtunnel.plan.plain_values import PlainValues
from pytest_windtunnel.plan.sent_text import file_names_in
from pytest_windtunnel.plan.source_forms import Chain

# These bases call no method that a subclass adds.
_PLAIN_BASES = ("object", "ABC", "Generic", "Protocol", "Exception", "Enum", "NamedTuple", "TypedDict")
_ABSENT = object()


@dataclass(eq=False)
class _Node:
    """One part, and where it leads."""

    part: CodePart
    leads: list[_Node] = field(default_factory=list)
    # The names of the attributes that it uses, on any object. None if it computes one.
    attributes: set[str] | None = field(default_factory=set)
    # None for anything but a class.
    methods: list[_ReachedMethod] | None = None


class _ReachedMethod(NamedTuple):
    """A method of a class, which is read only if it is reached."""

    name: str
    # Whether Python or a library's base class may call it, where no code of the user's names it.
    is_implicit: bool
    read: Callable[[], _Node]


class _ImportTarget(NamedTuple):
    """What an imported name, with the attributes that follow it, stands for."""

    dotted: str
    # The user's module in which it starts, and the chain within that. A library's name has no module.
    module: UserModule | None
    chain: Chain


class CodeReach:
    """Reads each part once for a file, and numbers those that are reached."""

    def __init__(self, file: ParsedFile, masked: Callable[[str], str]) -> None:
        self._user_code = file.user_code
        self._program = file.shared(live_program)
        self._modules = file.shared(ModuleFinder)
        self._masked = masked
        # The globals of the modules that have run, by path.
        self._globals: dict[str, dict[str, object]] = {}
        for name, path in file.user_code.modules(list(sys.modules)).items():
            self._globals[path] = vars(sys.modules[name])
        self._nodes: dict[object, _Node] = {}
        self._resolving: set[tuple[str, Chain]] = set()
        self._numbers: dict[CodePart, int] = {}

    @property
    def parts(self) -> tuple[CodePart, ...]:
        return tuple(self._numbers)

    def reached_from(self, things: Iterable[object]) -> tuple[int, ...]:
        """The positions in `parts` of all that these live functions, classes and modules lead to."""
        reached: dict[_Node, None] = {}
        attributes: set[str] = set()
        may_name_any = False
        methods: list[_ReachedMethod] = []
        waiting = self._of_live(things)
        while waiting:
            node = waiting.pop()
            if node not in reached:
                reached[node] = None
                waiting += node.leads
                methods += node.methods or ()
                attributes |= node.attributes or set()
                may_name_any = may_name_any or node.attributes is None
            if not waiting:
                called = [one for one in methods if may_name_any or one.is_implicit or one.name in attributes]
                methods = [one for one in methods if one not in called]
                waiting = [one.read() for one in called]
        return self._numbered(reached)

    def settings_in(self, paths: Iterable[str]) -> tuple[int, ...]:
        """The positions of the statements by which these modules change a library or the environment for all tasks."""
        nodes = []
        for path in paths:
            for chain, statement in source_forms.settings_in(self._modules.tree(path)):
                node = self._import_of(path, chain[0])
                if node and not self._target_of(node, path, chain).module:
                    name = ".".join(chain).replace(".[", "[")
                    setting = self._statements(statement, f"setting {name}", [statement], path)
                    nodes += [setting, *setting.leads]
        return self._numbered(nodes)

    def _numbered(self, nodes: Iterable[_Node]) -> tuple[int, ...]:
        return tuple(sorted({self._numbers.setdefault(node.part, len(self._numbers)) for node in nodes}))

    # Live objects.

    def _of_live(self, things: Iterable[object]) -> list[_Node]:
        nodes: list[_Node] = []
        for thing in things:
            if isinstance(thing, FunctionType):
                nodes += self._live_function(thing)
            elif isinstance(thing, type):
                nodes += self._live_class(thing)
            elif isinstance(thing, ModuleType):
                module = self._modules.find(thing.__name__)
                if module:
                    nodes += self._in_module(module, ())
        return nodes

    def _live_function(self, function: FunctionType) -> list[_Node]:
        path = function.__code__.co_filename
        if path not in self._user_code and function.__globals__.get("__file__") not in self._globals:
            # A library's wrapper.
            return self._of_live([vars(function).get("__wrapped__")])
        if function in self._nodes:
            return [self._nodes[function]]
        held = _held_by(function)
        source = self._program.function(function)
        if source:
            self._globals.setdefault(path, function.__globals__)
            node = self._read_function(function, source.node, path, function.__code__.co_name, set(held))
        else:
            node = self._without_source(function)
        for name, value in held.items():
            if not source or name not in source_forms.literal_defaults(source.node):
                node.leads += self._held_value(name, value, node.part.location)
        return [node]

    def _without_source(self, function: FunctionType) -> _Node:
        """For a function that `exec` made, or a lambda that shares its line with another."""
        path = str(function.__globals__.get("__file__"))
        code = function.__code__
        location = Location(path, code.co_firstlineno)
        node = _Node(CodePart(f"function {code.co_name}", _digest(_compiled_form(code)), "", location))
        node.attributes = set(code.co_names)
        self._nodes[function] = node
        for name in code.co_names:
            node.leads += self._resolve(path, (name,))
        return node

    def _held_value(self, name: str, value: object, location: Location) -> list[_Node]:
        """A value in a function's closure, or one of its defaults."""
        values = PlainValues(self._user_code, self._masked)
        text = json.dumps(values.of(value), indent=2, ensure_ascii=False)
        if len(values.code) == 1 and callable(value):
            return self._of_live(values.code)
        part = CodePart(f"value {name}", _digest(name, text), text, location, file_names_in(text))
        return [_Node(part, self._of_live(values.code))]

    def _live_class(self, cls: type) -> list[_Node]:
        nodes = []
        for base in cls.__mro__:
            path = ""
            with suppress(TypeError, OSError):
                path = inspect.getfile(base)
            if path not in self._user_code:
                continue
            for definition in statements(self._modules.tree(path).body):
                if type(definition) is ast.ClassDef and definition.name == base.__name__:
                    nodes.append(self._class(definition, path, base))
            # A class at the top of its module leads to its bases by their names.
            if nodes and "<locals>" not in base.__qualname__:
                break
        return nodes

    # Definitions.

    def _function(self, definition: Definition, path: str, name: str) -> _Node:
        if definition not in self._nodes:
            self._read_function(definition, definition, path, name, set())
        return self._nodes[definition]

    def _read_function(
        self, key: object, definition: Definition | ast.Lambda, path: str, name: str, held: set[str]
    ) -> _Node:
        """`held` are the names whose values the live function holds."""
        form = source_forms.form_of(definition, functools.partial(self._is_airflows_decorator, path))
        text = form.text(lambda chain: self._modules_in(chain, path, form.imports))
        # Without its own name, so that a function that was only renamed is known again.
        digest = _digest(text.replace(f"def {name.rpartition('.')[2]}(", "def (", 1))
        node = _Node(_part(f"function {name}", digest, text, Location(path, definition.lineno)))
        self._nodes[key] = node
        node.attributes = form.attributes
        for chain in form.chains:
            if chain[0] in form.imports:
                node.leads += self._imported(form.imports[chain[0]], path, chain)
            elif chain[0] not in held:
                node.leads += self._resolve(path, chain)
        if not isinstance(key, FunctionType):
            for chain in form.chains_of_defaults:
                node.leads += self._resolve(path, chain)
        return node

    def _class(self, definition: ast.ClassDef, path: str, live: object) -> _Node:
        if definition in self._nodes:
            return self._nodes[definition]
        shell = source_forms.shell_of(definition)
        node = self._statements(definition, f"class {definition.name}", [shell], path)
        methods = []
        for method in statements(definition.body, into_definitions=False):
            if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef):
                read = functools.partial(self._function, method, path, f"{definition.name}.{method.name}")
                methods.append(
                    _ReachedMethod(method.name, self._is_called_unnamed(method.name, definition, live), read)
                )
        replaced = {method.name for method in methods} - source_forms.handed_to_bases(definition)
        for chain in source_forms.bases_of(definition):
            for base in self._resolve(path, chain):
                if base.methods is not None and base in node.leads:
                    # Lead to a copy of the base that has no methods, and inherit those that are not replaced.
                    node.leads.remove(base)
                    node.leads.append(_Node(base.part, base.leads, base.attributes))
                    methods += [method for method in base.methods if method.name not in replaced]
        node.methods = methods
        return node

    def _is_called_unnamed(self, method: str, definition: ast.ClassDef, live: object) -> bool:
        """Whether Python, or a library's base class, may call the method."""
        if method.startswith("__") and method.endswith("__"):
            return True
        if not isinstance(live, type):
            return any(not ast.unparse(base).endswith(_PLAIN_BASES) for base in definition.bases)
        for base in live.__mro__:
            is_librarys = vars(sys.modules.get(base.__module__, sys)).get("__file__") not in self._globals
            if is_librarys and base is not live and method in vars(base):
                return True
        return False

    def _statements(self, key: object, name: str, body: list[ast.stmt], path: str) -> _Node:
        """A part that is made by statements of a module."""
        form = source_forms.form_of(
            ast.Module(body, []), functools.partial(self._is_airflows_decorator, path)
        )
        text = form.text(lambda chain: self._modules_in(chain, path, {}))
        node = _Node(_part(name, _digest(text), text, Location(path, body[0].lineno)))
        self._nodes[key] = node
        node.attributes = form.attributes
        for chain in (*form.chains, *form.chains_of_defaults):
            node.leads += self._resolve(path, chain)
        return node

    # Names.

    def _resolve(self, path: str, chain: Chain) -> list[_Node]:
        """What a global name of this file, with the attributes and keys that follow it, leads to."""
        if (path, chain) in self._resolving:
            return []
        self._resolving.add((path, chain))
        try:
            return list(self._bound_to(path, chain))
        finally:
            self._resolving.discard((path, chain))

    def _bound_to(self, path: str, chain: Chain) -> Iterator[_Node]:
        name = chain[0]
        bindings = source_forms.bindings_of(self._modules.tree(path))
        live = self._globals.get(path, {}).get(name, _ABSENT)
        others = []
        for node in bindings.get(name, ()):
            if isinstance(node, ImportNode):
                yield from self._imported(node, path, chain)
            elif isinstance(node, ast.ClassDef):
                yield self._class(node, path, live)
            elif isinstance(node, DEFINITIONS):
                yield self._function(node, path, name)
            else:
                others.append(node)
        if any(map(source_forms.binds_a_name, others)):
            yield self._global_value(path, chain, others, live)
        if name not in bindings:
            for star in bindings.get("*", ()):
                module = isinstance(star, ast.ImportFrom) and self._modules.source_of(star, path)
                if module:
                    yield from self._in_module(module, chain)

    def _global_value(self, path: str, chain: Chain, body: list[ast.stmt], live: object) -> _Node:
        """It is compared by its value where that is known. Only its source is shown, since a value may be secret."""
        name, live = _member_named_by(chain, live)
        key = (path, name)
        if key in self._nodes:
            return self._nodes[key]
        simple = [node for node in body if not hasattr(node, "body")] or [source_forms.nothing_at(body[0])]
        if live is _ABSENT:
            return self._statements(key, f"value {name}", simple, path)
        # A client or a pool that a module holds has state that differs between processes.
        values = PlainValues(self._user_code, self._masked, opens_libraries=False)
        value = json.dumps(values.of(live))
        if values.is_partial:
            node = self._statements(key, f"value {name}", simple, path)
            node.part = replace(node.part, digest=_digest(node.part.digest, value))
        else:
            text = "\n".join(map(ast.unparse, simple))
            location = Location(path, body[0].lineno)
            node = _Node(
                CodePart(f"value {name}", _digest(name, value), text, location, file_names_in(value))
            )
            self._nodes[key] = node
        node.leads += self._of_live(values.code)
        return node

    def _imported(self, node: ImportNode, path: str, chain: Chain) -> list[_Node]:
        target = self._target_of(node, path, chain)
        if target.module:
            return self._in_module(target.module, target.chain)
        location = Location(path, node.lineno)
        return [_Node(CodePart(f"import {chain[0]}", _digest(target.dotted), target.dotted, location))]

    def _target_of(self, node: ImportNode, path: str, chain: Chain) -> _ImportTarget:
        alias = source_forms.alias_for(node, chain[0])
        if isinstance(node, ast.ImportFrom):
            source = self._modules.source_of(node, path)
            return _ImportTarget(f"{node.module}.{alias.name}", source, (alias.name, *chain[1:]))
        dotted = chain[0]
        if alias.asname:
            dotted = alias.name
        return _ImportTarget(dotted, self._modules.find(dotted), chain[1:])

    def _in_module(self, module: UserModule, chain: Chain) -> list[_Node]:
        if not chain:
            # The module itself is handed on, so any of its members may be used.
            names = source_forms.bindings_of(self._modules.tree(module.path))
            return [node for name in names for node in self._resolve(module.path, (name,))]
        nodes = []
        if module.path:
            nodes = self._resolve(module.path, chain)
        inner = submodule(module, chain[0])
        if inner and not nodes:
            return self._in_module(inner, chain[1:])
        return nodes

    def _modules_in(self, chain: Chain, path: str, own_imports: dict[str, ImportNode]) -> int:
        """How many of the chain's first names are modules of the user's, which a move of code would change."""
        node = own_imports.get(chain[0]) or self._import_of(path, chain[0])
        if node is None:
            return 0
        target = self._target_of(node, path, chain)
        module = target.module
        if module is None:
            return 0
        count = len(chain) - len(target.chain)
        for name in target.chain:
            module = submodule(module, name)
            if module is None:
                break
            count += 1
        return count

    def _import_of(self, path: str, name: str) -> ImportNode | None:
        for node in source_forms.bindings_of(self._modules.tree(path)).get(name, ()):
            if isinstance(node, ImportNode):
                return node
        return None

    def _is_airflows_decorator(self, path: str, chain: Chain) -> bool:
        """Such a decorator's arguments are the task's, and are compared there."""
        node = self._import_of(path, chain[0])
        if node:
            return self._target_of(node, path, chain).dotted.partition(".")[0] == "airflow"
        return chain[1:2] == ("task",)


def _part(name: str, digest: str, source: str, location: Location) -> CodePart:
    return CodePart(name, digest, source, location, file_names_in(" ".join(STRING.findall(source))))


def _held_by(function: FunctionType) -> dict[str, object]:
    """The values in a function's closure, and its defaults."""
    held = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # An empty cell raises.
        with suppress(ValueError):
            held[name] = cell.cell_contents
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    held.update(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    held.update(function.__kwdefaults__ or {})
    return held


def _member_named_by(chain: Chain, value: object) -> tuple[str, object]:
    """For `LIMITS["orders"]`, that text and that member. Code that reads one key does not depend on the others."""
    name = chain[0]
    for step in chain[1:]:
        key = source_forms.key_in(step)
        if type(value) is not dict or key not in value:
            break
        name += step
        value = value[key]
    return name, value


def _compiled_form(code: CodeType) -> str:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_compiled_form(constant))
        elif isinstance(constant, frozenset):
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
    return repr((code.co_code, code.co_names, constants))


def _digest(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
