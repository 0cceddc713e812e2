"""What the text of a shell script, or the words that start a shell, show beyond their syntax."""

from __future__ import annotations

import re
from pathlib import PurePosixPath

from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder

SHELLS = ("sh", "bash", "dash", "ash")
_SHELL_FLAG = re.compile(r"[-+][A-Za-z]+|--[a-z-]*")
_SHELL_FLAG_FOR_SCRIPT = re.compile(r"-[A-Za-z]*c[A-Za-z]*")
_SHELL_FLAG_WITH_VALUE = re.compile(r"[-+][A-Za-z]*[oO][A-Za-z]*")
_READS_ARGUMENTS = re.compile(r"\$\{?[0-9@*#]|\bgetopts\b|\bfor\s+\w+\s*(;|\n|do\b)")
# An escaped character, a quoted text, a comment, or a variable that stands outside these.
_QUOTING = re.compile(
    r"""\\.|'[^']*'|(?<!\S)#[^\n]*|(?P<double>"(?:[^"\\]|\\.)*")|(?P<bare>\$\{?\w+\}?)""", re.DOTALL
)
_VARIABLE_READ = re.compile(r"\\.|\$(?P<plain>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)\}")
_MAY_SET_VARIABLES = re.compile(r"\b(source|eval)\s|(^|[;&|\s])\.\s|\bexport\s+[\"']?[$`]|<<-?\s*['\"\\]")
_SET_FOR_EVERY_SCRIPT = re.compile(
    r"AIRFLOW_CTX_\w+|BASH\w*|_|E?UID|EPOCH\w+|FUNCNAME|HOSTNAME|IFS|LINENO|(MACH|OS|HOST)TYPE|OLDPWD|OPT(ARG|IND)"
    r"|PATH|PIPESTATUS|PPID|PWD|S?RANDOM|REPLY|SECONDS|SHELL|SHLVL|TERM"
)
_END_OF_LINE_BEFORE_MORE = re.compile(r"[ \t]*\n[ \t]*\S")


def variables_needed_by(script: str) -> list[str]:
    """The variables that the script reads with no default, and that neither it nor bash sets."""
    if _MAY_SET_VARIABLES.search(script):
        return []
    reads = []
    for piece in _QUOTING.finditer(script):
        expanded = piece["double"] or piece["bare"] or ""
        # Single quotes count again within a command that is substituted.
        if "$(" in expanded:
            expanded = re.sub("'[^']*'", "", expanded)
        for read in _VARIABLE_READ.finditer(expanded):
            reads.append(read["plain"] or read["braced"])
    needed = []
    for name in dict.fromkeys(filter(None, reads)):
        # An assignment, `read NAME` and `for NAME` all have it without a dollar. `${NAME:-x}` expects its absence.
        is_provided_for = re.search(rf"(?<![\w${{/.-]){name}(?![\w/.-])|\$\{{{name}:?[-=+?]", script)
        if not is_provided_for and not _SET_FOR_EVERY_SCRIPT.fullmatch(name) and not holds_placeholder(name):
            needed.append(name)
    return needed


def reads_arguments(script: str) -> bool:
    return _READS_ARGUMENTS.search(script) is not None


def broken_continuation(script: str) -> int | None:
    """The offset of a backslash that would join two lines, but for a space after it."""
    for piece in _QUOTING.finditer(script):
        if piece[0] in ("\\ ", "\\\t") and _END_OF_LINE_BEFORE_MORE.match(script, piece.end()):
            return piece.start()
    return None


def index_of_script(words: list[str]) -> int | None:
    """Where the script is, in the words of a command such as `bash -x -c SCRIPT`."""
    command = without_env(words)
    if not command or PurePosixPath(command[0]).name not in SHELLS:
        return None
    takes_script = False
    previous = ""
    for index, word in enumerate(command[1:], len(words) - len(command) + 1):
        if _SHELL_FLAG_FOR_SCRIPT.fullmatch(word):
            takes_script = True
        elif not _SHELL_FLAG.fullmatch(word) and not _SHELL_FLAG_WITH_VALUE.fullmatch(previous):
            if takes_script:
                return index
            return None
        previous = word
    return None


def without_env(words: list[str]) -> list[str]:
    """The command that `/usr/bin/env` starts, if it is one."""
    if words and PurePosixPath(words[0]).name == "env":
        return words[1:]
    return words
