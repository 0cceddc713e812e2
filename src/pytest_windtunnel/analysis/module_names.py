"""Which names a module and its functions bind and read, as Python's own symbol tables have them."""

from __future__ import annotations

import ast
import dis
import functools
import symtable
import warnings
from collections.abc import Collection, Iterator
from types import CodeType
from typing import NamedTuple

from pytest_windtunnel.analysis.syntax import imported_body, last_name, lines_of, statements
from pytest_windtunnel.parsing.user_code import shared_tree


class NameOperation(NamedTuple):
    """One instruction of compiled code."""

    opname: str
    argument: str
    line: int


class ModuleNames:
    """The scopes of one module's source. Get it from `module_names`."""

    def __init__(self, source: bytes) -> None:
        self._source = source
        self._top = _table_of(source)
        self._functions: dict[tuple[int, str], symtable.Function] = {}
        # The names that its functions look up among its globals and the built-ins.
        self.global_reads: set[str] = set()
        for table in _function_tables(self._top):
            self._functions[table.get_lineno(), table.get_name()] = table
            self.global_reads.update(table.get_globals())

    def locals_of(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> Collection[str]:
        """The parameters of a function, and every other name that it binds on any path."""
        table = self._functions.get((function.lineno, function.name))
        if table is None:
            return ()
        return table.get_locals()

    @functools.cached_property
    def bound(self) -> frozenset[str]:
        """Every name that an import of the module, or one of its functions, may give it."""
        table = self._top
        tree = shared_tree(self._source)
        body = imported_body(tree)
        if body != tree.body:
            table = _table_of(ast.unparse(ast.Module(body, [])))
        names = set()
        for symbol in table.get_symbols():
            if symbol.is_assigned() or symbol.is_imported() or symbol.is_declared_global():
                names.add(symbol.get_name())
        return frozenset(names)

    @property
    def may_gain_any(self) -> bool:
        """Whether its functions can give it names that its source does not show."""
        return not self.global_reads.isdisjoint(("globals", "exec"))

    @property
    def may_bind_any(self) -> bool:
        """Whether its functions can, or its import."""
        at_top = set(self._top.get_identifiers())
        return self.may_gain_any or not at_top.isdisjoint(("globals", "exec", "vars", "locals"))

    @property
    def has_star_import(self) -> bool:
        for node in statements(shared_tree(self._source).body, into_definitions=False):
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                return True
        return False

    def reads_of(self, names: Collection[str]) -> Iterator[NameOperation]:
        """Each place where a function reads one of these globals. An annotation that never runs is none."""
        module = ast.Module(imported_body(shared_tree(self._source)), [])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                code = compile(module, "<names>", "exec", dont_inherit=True)
            except (SyntaxError, RecursionError):
                return
        for_type_checkers: set[int] = set()
        for node in statements(module.body):
            if type(node) is ast.If and last_name(node.test) == "TYPE_CHECKING":
                for_type_checkers.update(range(node.lineno, lines_of(node.body[-1]).stop))
        for operation in operations_in(code):
            is_wanted = operation.opname == "LOAD_GLOBAL" and operation.argument in names
            if is_wanted and operation.line not in for_type_checkers:
                yield operation


# Children inherit what the fork server has read.
module_names = functools.lru_cache(maxsize=512)(ModuleNames)


def operations_in(code: CodeType) -> Iterator[NameOperation]:
    """Each instruction of the code and of the functions within it."""
    line_starts = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = line_starts.get(instruction.offset) or line
        yield NameOperation(instruction.opname, instruction.argval, line)
    for constant in code.co_consts:
        # From Python 3.14 on, annotations are a function that runs only if it is asked for.
        if type(constant) is CodeType and constant.co_name != "__annotate__":
            yield from operations_in(constant)


def _table_of(source: bytes | str) -> symtable.SymbolTable:
    """Source that does not compile gives an empty table, since its import reports the cause."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return symtable.symtable(source, "<names>", "exec")  # type: ignore[arg-type]
        except (SyntaxError, ValueError, RecursionError):
            return symtable.symtable("", "<names>", "exec")


def _function_tables(table: symtable.SymbolTable) -> Iterator[symtable.Function]:
    for child in table.get_children():
        if isinstance(child, symtable.Function):
            yield child
        yield from _function_tables(child)
