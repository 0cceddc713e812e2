"""Asks bash whether it would take a script. `bash -n` reads a script, and runs none of it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pytest_windtunnel.analysis.render_limits import TOO_DEEP, GivenUp
from pytest_windtunnel.compat import names
from pytest_windtunnel.parsing.spies.input_log import untraced

# The one problem with which bash still runs a script.
OPEN_HERE_DOCUMENT = "a here-document that never ends"
_SECONDS = 60
_OLDEST_TRUSTED = 4
_COMPLAINT = re.compile(r"line (?P<line>\d+): (?!warning)(?P<problem>.*)")
_WARNING_OF_HERE_DOCUMENT = re.compile(r"here-document at line (?P<line>\d+) delimited by end-of-file")

# Commands of plain and quoted words, with `&&`, `||`, `|` or `;` between them, need no shell to tell that they parse.
_VARIABLE = r"\$\w|\$\{\w+\}"
_WORD = rf"""(?:[\w@%+=:,./*?~-]|{_VARIABLE}|'[^']*'|"(?:[^"`$\\]|{_VARIABLE})*")+"""
_RESERVED = r"(?:if|then|elif|else|fi|case|esac|for|select|while|until|do|done|in|function|time|coproc)\b"
_COMMAND = rf"(?!{_RESERVED}){_WORD}(?:[ \t]+{_WORD})*"
_PLAIN_SCRIPT = re.compile(rf"[ \t\n]*{_COMMAND}(?:[ \t]*(?:&&|\|\||[|;\n])[ \t\n]*{_COMMAND})*[ \t\n]*")


@dataclass(frozen=True)
class ShellRefusal:
    """What bash says of a script."""

    # Where the line starts that bash names.
    offset: int
    problem: str
    # False where bash is too old to know all that a worker's does, as on macOS.
    is_sure: bool


def is_plain(script: str) -> bool:
    """Whether the script is so simple that every shell takes it."""
    return _PLAIN_SCRIPT.fullmatch(script) is not None


@functools.cache
def refusal_of(script: str) -> ShellRefusal | None:
    """It raises `GivenUp` if there is no answer."""
    if is_plain(script):
        return None
    content = script.encode(errors="replace")
    # Neither the shell nor these notes are inputs of the Dag file's.
    with untraced():
        # The children of one run leave each other a note of each script that passed.
        note = Path(names.settings.AIRFLOW_HOME, "parse-shell", hashlib.sha256(content).hexdigest())
        if note.exists():
            return None
        # A script may switch `extglob` on for itself, which `-n` would not notice.
        refusal = _refusal_in(_ask_bash("-n", "-O", "extglob", script=content), script)
        if refusal is None:
            with contextlib.suppress(OSError):
                note.parent.mkdir(exist_ok=True)
                note.touch()
        return refusal


def _refusal_in(answer: subprocess.CompletedProcess[bytes], script: str) -> ShellRefusal | None:
    said = answer.stderr.decode(errors="replace")
    if answer.returncode == 0:
        warning = _WARNING_OF_HERE_DOCUMENT.search(said)
        if warning:
            return ShellRefusal(_start_of_line(script, int(warning["line"])), OPEN_HERE_DOCUMENT, False)
        return None
    complaint = _COMPLAINT.search(said)
    if answer.returncode < 0 or complaint is None or "memory exhausted" in complaint["problem"]:
        raise GivenUp(TOO_DEEP)
    offset = _start_of_line(script, int(complaint["line"]))
    return ShellRefusal(offset, complaint["problem"], _version() >= _OLDEST_TRUSTED)


def _start_of_line(script: str, line: int) -> int:
    lines_before = script.split("\n")[: line - 1]
    return min(len(script), sum(len(before) + 1 for before in lines_before))


@functools.cache
def _version() -> int:
    match = re.search(rb"version (\d+)", _ask_bash("--version").stdout)
    if match:
        return int(match[1])
    return 0


def _ask_bash(*options: str, script: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    bash = shutil.which("bash") or shutil.which("bash", path=os.defpath)
    if bash is None:
        raise GivenUp("this machine has no bash")
    try:
        # With no environment, it reads no file of the user's and speaks English.
        return subprocess.run([bash, *options], input=script, capture_output=True, env={}, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        raise GivenUp("bash gave no answer") from None
