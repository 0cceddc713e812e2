"""The limits of rendering, and the reasons why a value is not rendered.

Work that would exceed a limit is given up before it is done.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

# In characters. BigQuery refuses a longer query, and Linux a far shorter argument.
LARGEST_VALUE = 1_000_000
# In turns of loops and calls of macros, for one template.
MOST_STEPS = 100_000
TOO_LARGE = f"it has more than {LARGEST_VALUE:,} characters"
TOO_DEEP = "it is nested too deep"
OWN_LOADER = "the Dag loads its template files in its own way"
# These reasons for not rendering a template are also reported as findings.
NO_FILE = "its template file was not found"
NOT_UTF_8 = "its template file is not saved as UTF-8"
NOT_JINJA = "it is not valid Jinja"
HAS_ERROR = "its template has an error"
NEEDS_BROKEN_PART = "a file or a filter that it needs is missing or broken"
FAULTS = (NO_FILE, NOT_UTF_8, NOT_JINJA, HAS_ERROR, NEEDS_BROKEN_PART)

# The methods and filters that take a width or a count, and allocate that much.
_TAKING_A_SIZE = {
    "batch",
    "center",
    "expandtabs",
    "indent",
    "ljust",
    "rjust",
    "round",
    "slice",
    "to_bytes",
    "tojson",
    "zfill",
}
_WIDE_FORMAT = re.compile(r"%(?:\([^()]*\))?[-+#0 .]*\d{7}|\{[^{}:]*:[^{}]{0,5}\d{7}")
_WIDTH_FROM_ARGUMENT = re.compile(r"%[-+#0 .\d]*\*|:[^{}]*\{")
_COLLECTIONS = (list, tuple, set)


class GivenUp(Exception):
    """A value is past a limit. The text says which."""


def check_size(value: object) -> None:
    _refuse_above_limit(_size_of(value))


def check_operation(operator: str, left: object, right: object) -> None:
    """Raises if the result of a binary operator would be too large."""
    if operator == "*" and isinstance(right, int):
        _check_repetition(left, right)
    elif operator == "*" and isinstance(left, int):
        _check_repetition(right, left)
    elif operator == "**" and isinstance(left, int) and isinstance(right, int):
        _refuse_above_limit((left.bit_length() - 1) * right)
    elif operator == "%" and isinstance(left, str):
        _check_format(left, [right])


def check_call(name: str, operands: list[object]) -> None:
    """Raises if the result of a method or a filter could be too large. The first operand is its receiver."""
    texts = [operand for operand in operands if isinstance(operand, str)]
    if name in _TAKING_A_SIZE:
        _check_numbers(operands[1:])
    elif name in ("format", "format_map") and texts:
        _check_format(texts[0], operands[1:])
    elif name == "replace" and len(texts) == 3:
        text, old, new = texts
        _refuse_above_limit(text.count(old) * len(new))
    elif name == "join" and len(operands) > 1:
        first, second = operands[:2]
        if isinstance(first, str | list | tuple | range) and isinstance(second, str | list | tuple | range):
            _refuse_above_limit(len(first) * len(second))


def _check_repetition(repeated: object, times: int) -> None:
    if not isinstance(repeated, int | float):
        _refuse_above_limit(_size_of(repeated) * times)


def _check_format(text: str, arguments: list[object]) -> None:
    if _WIDE_FORMAT.search(text):
        raise GivenUp(TOO_LARGE)
    if _WIDTH_FROM_ARGUMENT.search(text):
        _check_numbers(arguments)


def _check_numbers(operands: Iterable[object]) -> None:
    for operand in operands:
        if isinstance(operand, tuple):
            _check_numbers(operand)
        elif isinstance(operand, int):
            _refuse_above_limit(abs(operand))


def _refuse_above_limit(size: int) -> None:
    if size > LARGEST_VALUE:
        raise GivenUp(TOO_LARGE)


def _size_of(value: object) -> int:
    """About the length of its text. The count ends once it is past the limit."""
    size = 0
    waiting = [value]
    while waiting and size <= LARGEST_VALUE:
        member = waiting.pop()
        if isinstance(member, str | bytes):
            size += len(member)
        elif isinstance(member, int):
            size += member.bit_length() // 3
        elif isinstance(member, dict):
            size += len(member)
            waiting += member.values()
        elif isinstance(member, _COLLECTIONS):
            size += len(member)
            waiting += member
    return size
