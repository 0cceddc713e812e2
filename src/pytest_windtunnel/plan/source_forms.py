"""Python source without what cannot change its behaviour: comments, layout, docstrings and annotations."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from pytest_windtunnel.analysis.syntax import DEFINITIONS, is_name, statements, targets_of
from pytest_windtunnel.parsing.user_code import parse_source
from pytest_windtunnel.plan.module_finder import ImportNode

# A name, and the attributes and literal keys that follow it: `("config", "LIMITS", "['orders']")`.
Chain = tuple[str, ...]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class SourceForm:
    """A definition or some statements, and the names that they use."""

    tree: ast.AST
    # Those that start with a name from outside, or with one of `imports`.
    chains: list[Chain] = field(default_factory=list)
    chains_of_defaults: list[Chain] = field(default_factory=list)
    # Its own imports, by the name that each binds. They are left out of the text.
    imports: dict[str, ImportNode] = field(default_factory=dict)
    # None if it computes the name of an attribute.
    attributes: set[str] | None = field(default_factory=set)

    def text(self, modules_in: Callable[[Chain], int]) -> str:
        self.drop_modules(modules_in)
        return ast.unparse(self.tree)

    def drop_modules(self, modules_in: Callable[[Chain], int]) -> None:
        """`modules_in` says how many of a chain's first names to leave out, as `db` in `db.purge`."""
        _WithoutModules(modules_in).visit(self.tree)


def trimmed(tree: ast.Module) -> SourceForm:
    """The form of a whole file, with its line numbers. It changes the tree, and lists no chains."""
    form = SourceForm(tree)
    _drop_annotations(tree.body)
    _Trimmer(form, lambda decorator: False).visit(tree)
    return form


def text_of_script(source: str) -> str:
    """All of a file that counts, its imports too. One that does not compile only loses its comments."""
    tree = parse_source(source)
    if not tree.body:
        return re.sub(r"#.*", "", source).strip()
    imports = sorted(map(ast.unparse, trimmed(tree).imports.values()))
    return "\n".join([*imports, ast.unparse(tree)])


def _drop_annotations(body: list[ast.stmt]) -> None:
    for statement in statements(body, into_definitions=False):
        if isinstance(statement, ast.AnnAssign):
            statement.annotation = ast.Constant(None)


def form_of(node: ast.AST, is_left_out: Callable[[Chain], bool]) -> SourceForm:
    """`is_left_out` is asked about each decorator."""
    # A copy, since trees are shared.
    tree: ast.AST = ast.parse(ast.unparse(node))
    assert isinstance(tree, ast.Module)
    form = SourceForm(tree)
    defaults: list[ast.expr | None] = []
    outermost = getattr(tree.body[0], "value", tree.body[0])
    if isinstance(node, (*_FUNCTIONS, ast.Lambda)) and isinstance(outermost, (*_FUNCTIONS, ast.Lambda)):
        defaults = [*outermost.args.defaults, *outermost.args.kw_defaults]
    _Trimmer(form, is_left_out).visit(tree)
    local_names = set()
    if not isinstance(node, ast.Module):
        local_names = _names_bound_in(tree) - form.imports.keys()
    for default in filter(None, defaults):
        form.chains_of_defaults += _chains_in(default, [])
    form.chains = [chain for chain in _chains_in(tree, defaults) if chain[0] not in local_names]
    form.attributes = _attributes_in(tree)
    return form


class _Trimmer(ast.NodeTransformer):
    def __init__(self, form: SourceForm, is_left_out: Callable[[Chain], bool]) -> None:
        self._form = form
        self._is_left_out = is_left_out

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        if isinstance(node.value, ast.Constant):
            return None
        return self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        # The `u` of an old string.
        node.kind = None
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        if all(isinstance(piece, ast.Constant) for piece in node.values):
            return ast.Constant("".join(ast.literal_eval(piece) for piece in node.values))
        return self.generic_visit(node)

    def visit_Import(self, node: ImportNode) -> None:
        for alias in node.names:
            self._form.imports[_name_bound_by(alias)] = node

    visit_ImportFrom = visit_Import

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        node.returns = None
        kept = []
        for decorator in node.decorator_list:
            chain = _chain_of(getattr(decorator, "func", decorator))
            if not chain or not self._is_left_out(chain):
                kept.append(decorator)
        node.decorator_list = kept
        _drop_annotations(node.body)
        return self.generic_visit(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        """In a class an annotation makes a field. Those elsewhere have been dropped."""
        if not isinstance(node.annotation, ast.Constant) or node.annotation.value is not None:
            return self.generic_visit(node)
        if node.value is None:
            return None
        return ast.copy_location(ast.Assign([node.target], self.visit(node.value)), node)


class _WithoutModules(ast.NodeTransformer):
    def __init__(self, modules_in: Callable[[Chain], int]) -> None:
        self._modules_in = modules_in

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        chain = _chain_of(node)
        if chain and self._modules_in(chain) == len(chain) - 1:
            return ast.copy_location(ast.Name(node.attr, node.ctx), node)
        return self.generic_visit(node)


def _chain_of(node: ast.AST) -> Chain:
    """Empty for an expression that does not start with a name."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        step = node.attr
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        step = f"[{node.slice.value!r}]"
    else:
        return ()
    start = _chain_of(node.value)
    return start and (*start, step)


def key_in(step: str) -> object:
    """The key of a step such as `['orders']`. For an attribute it is an object that no dict has as a key."""
    if step.startswith("[") and step != "[Ellipsis]":
        return ast.literal_eval(step[1:-1])
    return object()


def _chains_in(tree: ast.AST, left_out: list[ast.expr | None]) -> list[Chain]:
    chains: dict[Chain, None] = {}
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if node in left_out:
            continue
        chain = _chain_of(node)
        if chain:
            chains[chain] = None
        else:
            waiting += ast.iter_child_nodes(node)
    return list(chains)


def _names_bound_in(tree: ast.Module) -> set[str]:
    bound = set()
    declared_global = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler)) and node.name and node not in tree.body:
            bound.add(node.name)
        elif isinstance(node, ast.Global):
            declared_global.update(node.names)
    return bound - declared_global


def _attributes_in(tree: ast.AST) -> set[str] | None:
    attributes = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                attributes.add(name)
            case ast.keyword(arg="method_name", value=ast.Constant(value=str(name))):
                # A deferred task resumes there.
                attributes.add(name)
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(name)), *_]):
                attributes.add(name)
            case ast.Call(func=ast.Name(id="getattr")):
                return None
    return attributes


def literal_defaults(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> set[str]:
    """The parameters whose default uses no name, so that the function's text tells all of it."""
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    pairs = [
        *zip(reversed(positional), reversed(signature.defaults), strict=False),
        *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
    ]
    return {parameter.arg for parameter, default in pairs if default and not _chains_in(default, [])}


def shell_of(definition: ast.ClassDef) -> ast.stmt:
    """The class without its methods."""
    shell = ast.parse(ast.unparse(definition)).body[0]
    assert isinstance(shell, ast.ClassDef)
    shell.body = [node for node in shell.body if not isinstance(node, _FUNCTIONS)] or [ast.Pass()]
    return ast.copy_location(shell, definition)


def bases_of(definition: ast.ClassDef) -> list[Chain]:
    return [chain for chain in map(_chain_of, definition.bases) if chain]


def handed_to_bases(definition: ast.ClassDef) -> set[str]:
    """The attributes that a class uses on anything but `self`, as in `super().execute` or `Base.execute`."""
    attributes = [node for node in ast.walk(definition) if isinstance(node, ast.Attribute)]
    return {node.attr for node in attributes if not is_name(node.value, "self")}


def settings_in(tree: ast.Module) -> Iterator[tuple[Chain, ast.stmt]]:
    """The statements at the top that set a member of something, as in `os.environ["TZ"] = "UTC"`, with that member."""
    for node in tree.body:
        for chain in map(_chain_of, targets_of(node)):
            if len(chain) > 1 and chain[:2] != ("sys", "path"):
                yield chain, node
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            chain = _chain_of(node.value.func)
            if "environ" in chain:
                yield chain, node


def nothing_at(node: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Pass(), node)


@functools.cache
def bindings_of(tree: ast.Module) -> dict[str, list[ast.stmt]]:
    """For each global name, the statements that bind it or change its value. Star imports are under `*`."""
    bindings: dict[str, list[ast.stmt]] = {}
    for node in statements(tree.body, into_definitions=False):
        if isinstance(node, ast.stmt):
            for name in _names_set_by(node):
                bindings.setdefault(name, []).append(node)
    return bindings


def _names_set_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ImportNode):
        return [_name_bound_by(alias) for alias in node.names]
    if isinstance(node, DEFINITIONS):
        return [node.name]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        # Such as `HEADERS.update(...)`.
        return list(_chain_of(getattr(node.value.func, "value", node))[:1])
    names = []
    for target in _targets_of(node):
        for member in getattr(target, "elts", [target]):
            while isinstance(member, ast.Attribute | ast.Subscript | ast.Starred):
                member = member.value
            names += [inner.id for inner in ast.walk(member) if isinstance(inner, ast.Name)]
    return names


def _targets_of(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.With):
        return [item.optional_vars for item in node.items if item.optional_vars]
    return targets_of(node)


def binds_a_name(node: ast.stmt) -> bool:
    """False for a statement that only changes a value, as `os.environ["TZ"] = "UTC"` does."""
    return any(isinstance(target, ast.Name | ast.Tuple | ast.List) for target in _targets_of(node))


def alias_for(node: ImportNode, name: str) -> ast.alias:
    """The part of an import that binds the name."""
    return next(alias for alias in node.names if _name_bound_by(alias) == name)


def _name_bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
