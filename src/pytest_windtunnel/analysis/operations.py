"""What Python's operators and built-in methods give for the interpreter's values, where that can be told."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Sequence

from pytest_windtunnel.analysis.values import (
    NONE,
    TEXT,
    UNKNOWN,
    Arguments,
    KnownDict,
    KnownList,
    PickedText,
    Role,
    Vague,
    Value,
    either,
    is_scalar,
    is_text,
    members,
    only,
)

# They are applied to scalars only, for which `is` means equality.
_COMPARISONS: dict[type, Callable[..., object]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_METHODS_GIVING_TEXT = {"format", "lower", "upper", "strip", "replace", "removeprefix", "removesuffix"}
_METHODS_GIVING_TRUTH = {"startswith", "endswith"}
_SEQUENCES = (KnownList, list, tuple)
_LONGEST_TEXT = 100_000


def compute(function: Callable[..., object], operands: Sequence[Value], otherwise: Value = UNKNOWN) -> Value:
    """The results of a pure function for each choice of its operands, or `otherwise` if they cannot be had."""
    if not _are_computable(operands):
        return otherwise
    try:
        return either([(function(*choices),) for choices in itertools.product(*operands)])
    except (TypeError, ValueError, LookupError, AttributeError):
        return otherwise


def _are_computable(operands: Sequence[Value]) -> bool:
    varying = 0
    for operand in operands:
        if not _is_all_scalar(operand):
            return False
        if len(operand) > 1:
            varying += 1
    # Two operands may vary together, and their product would then hold pairs that never occur.
    return varying <= 1


def _is_all_scalar(value: Value) -> bool:
    return all(map(is_scalar, value))


def compute_call(function: Callable[..., object], arguments: Arguments, otherwise: Value = UNKNOWN) -> Value:
    """The results of calling a pure function with these arguments, as `compute` finds them."""
    if not arguments.is_exact:
        return UNKNOWN
    count = len(arguments.positional)
    named = arguments.named.items

    def call(*values: object) -> object:
        keywords = dict(zip(named, values[count:], strict=True))
        return function(*values[:count], **keywords)

    return compute(call, [*arguments.positional, *named.values()], otherwise)


def compare(kind: ast.cmpop, left: Value, right: Value) -> Value:
    """The result of a comparison, such as `left == right` or `left in right`."""
    if isinstance(kind, ast.In | ast.NotIn):
        is_member = _contains(only(right), only(left))
        if is_member is None:
            return UNKNOWN
        return (is_member == isinstance(kind, ast.In),)
    return compute(_COMPARISONS[type(kind)], [left, right])


def _contains(container: object, member: object) -> bool | None:
    """Whether the member is in the container, or None if that is not known."""
    if not is_scalar(member):
        return None
    if type(container) is KnownDict:
        if container.role is Role.CONTEXT and not container.is_open:
            return member in container.items
    elif type(container) is KnownList:
        if container.is_exact and all(is_scalar(only(value)) for value in container.items):
            return (member,) in container.items
    # Of real containers only these two, since a list or a set may change while the task runs.
    elif (type(container) is tuple or type(container) is frozenset) and all(map(is_scalar, container)):
        return member in container
    return None


def combine(kind: ast.operator, left: Value, right: Value) -> Value:
    """The result of a binary operator. Only `+`, and `%` on text, are worked out."""
    if isinstance(kind, ast.Add):
        return _add(left, right)
    if isinstance(kind, ast.Mod) and _is_surely_text(left):
        return _format_with_percent(left, right)
    return UNKNOWN


def _is_surely_text(value: Value) -> bool:
    return all(is_text(choice) or choice is Vague.TEXT for choice in value)


def _add(left: Value, right: Value) -> Value:
    if type(only(left)) in _SEQUENCES and type(only(right)) in _SEQUENCES:
        return (KnownList([members(left), members(right)], is_exact=False),)
    otherwise = UNKNOWN
    if _is_surely_text(left):
        otherwise = TEXT
    total = compute(operator.add, [left, right], otherwise)
    if any(is_text(choice) and len(choice) > _LONGEST_TEXT for choice in total):
        return TEXT
    return total


def _format_with_percent(text: Value, right: Value) -> Value:
    parts = [right]
    sequence = only(right)
    if type(sequence) is KnownList:
        parts = sequence.items
    return compute(lambda pattern, *values: pattern % values, [text, *parts], TEXT)


def item(owner: object, key: Value, default: Value | None = None) -> Value:
    """The result of `owner[key]`, or with a default that of `owner.get(key, default)`."""
    if type(owner) is KnownList:
        return _list_item(owner, key)
    if type(owner) is list or type(owner) is tuple:
        return _list_item(KnownList([(member,) for member in owner]), key)
    if type(owner) is KnownDict:
        return _known_dict_item(owner, key, default)
    if type(owner) is dict:
        return _real_dict_item(owner, key, default)
    return UNKNOWN


def _list_item(owner: KnownList, key: Value) -> Value:
    index = only(key)
    length = len(owner.items)
    if owner.is_exact and type(index) is int and -length <= index < length:
        return owner.items[index]
    return _picked_from(members((owner,)))


def _known_dict_item(owner: KnownDict, key: Value, default: Value | None) -> Value:
    if _is_all_scalar(key):
        if default is None or owner.is_open:
            default = UNKNOWN
        return either([owner.items.get(choice, default) for choice in key])
    if owner.is_open or owner.role:
        return UNKNOWN
    picked = _picked_from(either(owner.items.values()))
    return either([picked, default or ()])


def _real_dict_item(owner: dict[object, object], key: Value, default: Value | None) -> Value:
    if not _is_all_scalar(key):
        picked = _picked_from(tuple(owner.values()))
        return either([picked, default or ()])
    if all(choice in owner for choice in key):
        return either([(owner[choice],) for choice in key])
    # A module's dict may gain keys while the task runs.
    return UNKNOWN


def _picked_from(candidates: Value) -> Value:
    """What an unknown key picks from among these. Text is marked, since the key may never pick it."""
    picked: list[object] = []
    for candidate in candidates:
        if type(candidate) in _SEQUENCES:
            inner = tuple(map(_as_picked, members((candidate,))))
            picked.append(KnownList([inner], is_exact=False))
        else:
            picked.append(_as_picked(candidate))
    return tuple(picked) or UNKNOWN


def _as_picked(thing: object) -> object:
    if is_text(thing):
        return PickedText(thing)
    if type(thing) in (dict, KnownDict, *_SEQUENCES):
        return Vague.ANYTHING
    return thing


def call_method(owner: object, name: str, arguments: Arguments) -> Value:
    """The result of a method of a string, a list or a dict. A list or a dict that the code built may be changed."""
    if is_text(owner) or owner is Vague.TEXT:
        return _call_text_method(owner, name, arguments)
    if type(owner) is KnownList:
        return _call_list_method(owner, name, arguments)
    if type(owner) in (KnownDict, dict) and name in ("get", "pop"):
        found = item(owner, arguments.first, arguments.get(1, "default", NONE))
        if name == "pop":
            remove_key(owner, arguments.first)
        return found
    if type(owner) is KnownDict:
        return _call_dict_method(owner, name)
    return UNKNOWN


def remove_key(owner: object, key: Value) -> None:
    """Takes a key out of a dict that the code built. The removal may not run, so the dict may still have any key."""
    if type(owner) is not KnownDict or owner.role:
        return
    owner.is_open = True
    if _is_all_scalar(key):
        for choice in key:
            owner.items.pop(choice, None)
    else:
        owner.items = {}


def _call_text_method(text: object, name: str, arguments: Arguments) -> Value:
    if name in _METHODS_GIVING_TEXT:
        return compute_call(getattr(str, name), arguments.after((text,)), TEXT)
    if name in _METHODS_GIVING_TRUTH:
        return compute_call(getattr(str, name), arguments.after((text,)))
    return UNKNOWN


def _call_list_method(owner: KnownList, name: str, arguments: Arguments) -> Value:
    if name in ("count", "index", "copy"):
        return UNKNOWN
    owner.is_exact = False
    if name in ("append", "add"):
        owner.items = [*owner.items, arguments.first]
        return NONE
    if name in ("extend", "update"):
        owner.items = [*owner.items, members(arguments.first)]
        return NONE
    owner.items = [UNKNOWN]
    if name in ("sort", "reverse", "insert", "remove", "discard", "clear"):
        return NONE
    return UNKNOWN


def _call_dict_method(owner: KnownDict, name: str) -> Value:
    if name == "keys" and owner.role:
        # For `in`, the dict itself does as well as its keys.
        return (owner,)
    if name in ("update", "setdefault", "clear", "popitem"):
        owner.is_open = True
        if not owner.role:
            owner.items = {}
    if name in ("update", "clear"):
        return NONE
    return UNKNOWN
