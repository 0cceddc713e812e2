"""What a record keeps of an exception: its message, the module that it misses, and whose fault it may be."""

from __future__ import annotations

import re
import traceback
from importlib.machinery import EXTENSION_SUFFIXES

_LONGEST_MESSAGE = 4000
_LONGEST_CHAIN = 10
_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,}")
# Errors about one path, which the cache has seen the file ask for.
_ABOUT_A_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)


def chain_of(error: BaseException) -> list[BaseException]:
    """The error, then its cause, and so on."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and len(chain) < _LONGEST_CHAIN:
        chain.append(link)
        if link.__cause__ is not None or link.__suppress_context__:
            link = link.__cause__
        else:
            link = link.__context__
    return chain


def message_with_cause(error: BaseException, cause: BaseException) -> str:
    """The cause goes on the first line, which is all that a summary shows."""
    message = _message_of(error)
    if cause is error or str(cause) in message:
        return message
    first, newline, rest = message.partition("\n")
    return f"{first} (caused by {_message_of(cause)}){newline}{rest}"


def _message_of(error: BaseException) -> str:
    text = _ADDRESS.sub("", type(error).__name__ + _after_class_name(error))
    if len(text) <= _LONGEST_MESSAGE:
        return text
    # Cut between words, since half of a secret would no longer be recognised and masked.
    return text[:_LONGEST_MESSAGE].rsplit(None, 1)[0] + " [cut]"


def _after_class_name(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f": {error.msg}"
    if type(error).__module__.startswith("jsonschema"):
        # Its full text quotes the whole schema and the whole Dag.
        where = ".".join(map(str, getattr(error, "absolute_path", ())))
        return f": {where}: {getattr(error, 'message', '')}"
    if len(error.args) > 1 and type(error.args[1]).__module__.startswith("attr"):
        # attrs adds the whole definition of the field.
        return f": {error.args[0]}"
    as_python_prints_it = "".join(traceback.format_exception_only(type(error), error)).strip()
    return as_python_prints_it.partition(type(error).__name__)[2]


def missing_module(error: BaseException, cause: BaseException, *, is_cause_the_users: bool) -> str | None:
    """The module whose absence made the import fail, if one did."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return error.name
    # A library that looks for an optional module on its way to another error misses nothing.
    if isinstance(cause, ModuleNotFoundError) and (isinstance(error, ImportError) or is_cause_the_users):
        return cause.name
    return None


def may_be_the_machines(error: BaseException) -> bool:
    """Whether the error may come from the machine's state: its memory, disk, limits or system libraries."""
    if isinstance(error, _ABOUT_A_PATH) and error.filename:
        return False
    if isinstance(error, OSError):
        # Libraries derive errors of their own from it, such as Jinja's for a missing template.
        return error.errno is not None or type(error) is OSError
    if isinstance(error, ImportError):
        return (error.path or "").endswith(tuple(EXTENSION_SUFFIXES))
    if isinstance(error, RuntimeError):
        return error.args == ("can't start new thread",)
    return isinstance(error, MemoryError | SystemError)
