"""Each task's shell command parses, its container's command can be split, and its pod can be built.

It also warns of commands that start and then do something other than was meant. Nothing is run.
"""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import PurePosixPath

from pytest_windtunnel.analysis import field_types, own_methods, shell
from pytest_windtunnel.analysis.command_source import CommandSource
from pytest_windtunnel.analysis.render_limits import GivenUp
from pytest_windtunnel.analysis.sent_values import (
    Kind,
    SentByTask,
    SentField,
    SentText,
    SentValues,
    UnknownValue,
)
from pytest_windtunnel.analysis.stand_ins import UNKNOWN_WORD, readable
from pytest_windtunnel.analysis.values import Place
from pytest_windtunnel.checks.shared import empty_values, wording
from pytest_windtunnel.checks.shared.sent_places import location_of
from pytest_windtunnel.compat import operators, pickling, pods
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding, Gap, Location

_NOT_CHECKED = "with a command that was not checked"
_NOT_BUILT = "with a pod that was not built"
_SHELLS = ("sh", "bash", "dash", "ash")
_LONGEST_QUOTE = 60
# Stands for a field that a mapped task was not given.
_NOT_GIVEN = SentField("", "", None)

# A value from the run may end the command before one of these, or be a function's name.
_UNKNOWN_BEFORE_SYNTAX = re.compile(
    rf"{UNKNOWN_WORD.pattern}\s*(\(|\}}|(do|done|then|else|elif|fi|esac)\b)", re.IGNORECASE
)
_SHELL_FLAG = re.compile(r"[-+][A-Za-z]+|--[a-z-]*")
_SHELL_FLAG_FOR_SCRIPT = re.compile(r"-[A-Za-z]*c[A-Za-z]*")
_SHELL_FLAG_WITH_VALUE = re.compile(r"[-+][A-Za-z]*[oO][A-Za-z]*")
_READS_ARGUMENTS = re.compile(r"\$\{?[0-9@*#]|\bgetopts\b|\bfor\s+\w+\s*(;|\n|do\b)")
_COMMAND_LINE = re.compile(r"[\w./-]+( +[\w./=-]+)* +--?[A-Za-z]|[\w./-]+\.(py|sh) +\S")
_FLAG_WITH_VALUE = re.compile(r"--?[A-Za-z][\w-]* +\S")
_FLAG_ALONE = re.compile(r"--?[A-Za-z][\w-]*")
_TWO_FLAGS = re.compile(r"(?<!\S)--[A-Za-z][^\s'\"]*\w(?P<second>--[A-Za-z][\w-]*)=")
_FORMAT_FIELD = re.compile(r"(?<![{$%@\\])\{(?P<name>[A-Za-z_]\w*)(\.\w+|\[['\"]?\w+['\"]?\])*\}(?!\})")
# A read of a variable that has no default, unless it lies in single quotes, in a comment or behind a backslash.
_QUOTING = re.compile(
    r"""\\.|'[^']*'|(?<!\S)#[^\n]*|(?P<double>"(?:[^"\\]|\\.)*")|(?P<bare>\$\{?\w+\}?)""", re.DOTALL
)
_VARIABLE_READ = re.compile(r"\\.|\$(?P<plain>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)\}")
_MAY_SET_VARIABLES = re.compile(r"\b(source|eval)\s|(^|[;&|\s])\.\s|\bexport\s+[\"']?[$`]|<<-?\s*['\"\\]")
_SET_FOR_EVERY_SCRIPT = re.compile(
    r"AIRFLOW_CTX_\w+|BASH\w*|_|E?UID|EPOCH\w+|FUNCNAME|HOSTNAME|IFS|LINENO|(MACH|OS|HOST)TYPE|OLDPWD|OPT(ARG|IND)"
    r"|PATH|PIPESTATUS|PPID|PWD|S?RANDOM|REPLY|SECONDS|SHELL|SHLVL|TERM"
)


@dataclass(frozen=True)
class _CommandFault:
    """What is wrong with one command or pod."""

    field: str
    # The words that follow the names of the field and the task.
    problem: str
    fix: str
    # The word that the finding is known by.
    word: str
    warning: bool = True
    # Without one, the finding stands at the task.
    location: Location | None = None
    # The check that tells the same cause in full.
    echoes: str = ""


@dataclass(frozen=True)
class _ContainerCommand:
    """The words that a container is started with."""

    field: SentField
    words: list[str]
    # False if the image's own entrypoint comes before them, or may.
    starts_with_program: bool
    # Whether the user wrote a list, and not one text for Docker to split.
    is_list: bool = True


def check_file(file: ParsedFile) -> Iterator[Finding]:
    return file.check_each(_check)


def _check(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[Finding]:
    if task is None:
        return
    for fault in _TaskJudge(file, task).faults():
        location = fault.location or file.origin(task)
        problem = readable(fault.problem)
        yield Finding(
            location,
            f"{fault.field} of {wording.subject_of(dag, task)} {problem}",
            fault.fix,
            warning=fault.warning,
            cause=f"{location.via or location} {problem}",
            subject=wording.names_of(dag, task, fault.field, fault.word),
            echoes=fault.echoes,
            rests_on=Basis(plain_value=True),
        )


class _TaskJudge:
    """Finds the faults of one task's commands and pod."""

    def __init__(self, file: ParsedFile, task: Operator) -> None:
        self._file = file
        self._task = task
        self._cls = operators.class_of(task)
        self._sent: SentByTask = file.shared(SentValues).of(task)

    def faults(self) -> Iterator[_CommandFault]:
        # Such a task writes its own command, which starts the task's function.
        runs_function = pickling.calls_function_in_container(self._task)
        if pods.starts_pod(self._task):
            yield from self._faults_of_pod()
            if not runs_function:
                yield from self._faults_of_pods_command()
        elif not runs_function:
            for part in self._sent.parts(Kind.COMMAND):
                if self._can_be_judged(part.field):
                    yield from self._faults_of_command(part.field, part.value)

    def _can_be_judged(self, field: SentField) -> bool:
        """Whether the field holds what will be sent. If not, the task is counted."""
        reason = field.not_rendered
        if isinstance(field.value, UnknownValue):
            reason = reason or "only a run knows it"
        if own_methods.may_change(self._task, field.argument):
            reason = f"{self._cls.__name__} may change it before it is sent"
        if reason:
            self._note_gap(_NOT_CHECKED, f"{field.name}: {reason}")
        return not reason

    def _note_gap(self, kind: str, reason: str) -> None:
        subject = wording.subject_of(self._task.dag, self._task)
        self._file.gaps.append(Gap(kind, subject, reason, self._file.origin(self._task)))

    def _faults_of_command(self, field: SentField, command: object) -> Iterator[_CommandFault]:
        if operators.is_a(self._task, "DockerOperator"):
            yield from self._faults_of_docker_command(field, command)
        elif isinstance(command, SentText):
            # Any other operator, such as one for SSH, may reach another kind of shell.
            is_for_bash = operators.is_a(self._task, "BashOperator", "BashSensor")
            yield from self._refused_by_shell(field, command, is_for_bash=is_for_bash)
            yield from self._slips_in_source(field, [command])
            if operators.is_a(self._task, "BashOperator"):
                yield from self._removed_variables(field, command)

    # A shell script.

    def _refused_by_shell(
        self, field: SentField, script: str, *, is_for_bash: bool = True
    ) -> Iterator[_CommandFault]:
        try:
            refusal = _sure_refusal(script)
        except GivenUp as reason:
            self._note_gap(_NOT_CHECKED, f"{field.name}: {reason}")
            return
        if refusal is None:
            return
        lines_before = script.split("\n")[: refusal.line - 1]
        offset = sum(len(line) + 1 for line in lines_before)
        location = None
        if isinstance(script, SentText):
            location = location_of(self._file, self._task, field, script, offset)
            # The next run is another one tomorrow.
            self._file.is_dated |= script.template is not None
        fix = "The task fails with this error in every run."
        is_in_doubt = empty_values.may_have_caused(self._file, script, offset)
        if is_in_doubt:
            fix = empty_values.ADVICE.strip()
        if "\n" in script.strip() and not (location and location.via):
            fix = f"See line {refusal.line} of the rendered command. {fix}"
        yield _CommandFault(
            field.name,
            f"is refused by bash: {refusal.problem}",
            fix,
            word="syntax",
            warning=is_in_doubt or not (refusal.is_sure and is_for_bash),
            location=location,
        )

    def _removed_variables(self, field: SentField, script: str) -> Iterator[_CommandFault]:
        """Finds reads of the worker's variables by a command whose `env` takes the place of them all."""
        if any(operators.values_of(self._task, "append_env")) or _MAY_SET_VARIABLES.search(script):
            return
        environments = [given.value for given in self._sent.field("env")]
        if not environments or own_methods.may_change(self._task, "env"):
            return
        given: set[object] = set()
        for environment in environments:
            if not isinstance(environment, dict) or holds_placeholder(list(environment)):
                return
            given.update(environment)
        # It is a copy of this machine's environment, and so on a worker one of the worker's.
        if {"PATH", "AIRFLOW_HOME"} <= given:
            return
        for name in _variables_needed_by(script):
            if name not in given:
                yield _CommandFault(
                    field.name,
                    f"reads ${name}, which is empty, since `env` takes the place of the worker's environment",
                    wording.suggestion(name, map(str, given))
                    + "Add append_env=True, or put the variable in env.",
                    word=name,
                )

    # How the command was written in Python.

    def _slips_in_source(self, field: SentField, texts: Sequence[str]) -> Iterator[_CommandFault]:
        for text in texts:
            if not (isinstance(text, SentText) and text.path):
                yield from self._fused_flags(field, text)
                yield from self._missing_f(field, text)

    def _fused_flags(self, field: SentField, text: str) -> Iterator[_CommandFault]:
        fix = "Add the space, or in a list the comma, that is missing between two strings."
        seams = []
        if "-" in text:
            seams = [seam for seam in self._file.shared(CommandSource).seams if seam.stands_in(text)]
        for seam in seams:
            problem = f"joins {seam.tail!r} and {seam.head!r} into one word"
            yield _CommandFault(
                field.name, problem, fix, word=seam.head, location=self._by_way_of(seam.place)
            )
        if not seams:
            for match in _TWO_FLAGS.finditer(text):
                problem = f"has the flag {match['second']!r} within the word before it"
                yield _CommandFault(field.name, problem, fix, word=match["second"])

    def _missing_f(self, field: SentField, text: str) -> Iterator[_CommandFault]:
        written = text
        if isinstance(text, SentText) and text.template:
            written = text.template.text
        fields = {match[0]: match["name"] for match in _FORMAT_FIELD.finditer(text)}
        for braces, name in fields.items():
            if _is_filled_in_by_command(braces, name, text):
                continue
            place = self._file.shared(CommandSource).unformatted(braces, name, written)
            if place:
                yield _CommandFault(
                    field.name,
                    f"holds {braces!r}, which Python did not fill in",
                    "Put an f before the string, and double any other braces in it.",
                    word=name,
                    location=self._by_way_of(place),
                )

    def _by_way_of(self, place: Place) -> Location:
        origin = self._file.origin(self._task)
        if place == (origin.path, origin.line):
            return origin
        return Location(origin.path, origin.line, Location(*place))

    # A container's command.

    def _faults_of_docker_command(self, field: SentField, command: object) -> Iterator[_CommandFault]:
        entrypoints = operators.values_of(self._task, "entrypoint") or [None]
        try:
            words = _split_as_docker_does(command)
        except (ValueError, SyntaxError) as error:
            if not (isinstance(command, SentText) and _splits(command.other_text)):
                yield _cannot_be_split(field.name, error)
            return
        try:
            entrypoint = _split_as_docker_does(entrypoints[0] or [])
        except (ValueError, SyntaxError) as error:
            yield _cannot_be_split("entrypoint", error)
            return
        if words is None or entrypoint is None:
            return
        if isinstance(command, str):
            yield from self._slips_in_source(field, [command])
        else:
            yield from self._slips_in_source(field, words)
        is_list = isinstance(command, list | tuple) or isinstance(entrypoints[0], list | tuple)
        whole = _ContainerCommand(field, entrypoint + words, bool(entrypoint), is_list)
        yield from self._faults_of_container(whole)

    def _faults_of_pods_command(self) -> Iterator[_CommandFault]:
        programs = self._sent.field("cmds")
        arguments = self._sent.field("arguments")
        if not all(self._can_be_judged(field) for field in (*programs, *arguments)):
            return
        for field in (*programs, *arguments):
            yield from self._slips_in_source(field, _words_of(field.value) or [])
        # A task that is mapped over both may pair them in any way.
        if len(programs) > 1 and len(arguments) > 1:
            return
        for program, rest in product(programs or [_NOT_GIVEN], arguments or [_NOT_GIVEN]):
            command = self._pods_command(program, rest)
            if command:
                yield from self._faults_of_container(command)

    def _pods_command(self, program: SentField, rest: SentField) -> _ContainerCommand | None:
        first = _words_of(program.value)
        later = _words_of(rest.value)
        if first is None or later is None:
            return None
        field = program
        if later:
            field = rest
        built = self._sent.pod
        if not first and built and built.pod:
            # A template of the pod may name the program.
            first = list(built.pod.spec.containers[0].command or [])
        return _ContainerCommand(field, first + later, bool(first))

    def _faults_of_container(self, command: _ContainerCommand) -> Iterator[_CommandFault]:
        index = _index_of_script(command.words)
        if index is None:
            yield from _unsplit_words(command)
            return
        script, *rest = command.words[index:]
        yield from self._refused_by_shell(command.field, script)
        dropped = [word for word in rest if word != "--"]
        if dropped and not _READS_ARGUMENTS.search(script) and not UNKNOWN_WORD.fullmatch(script.strip()):
            yield _CommandFault(
                command.field.name,
                f"gives `{command.words[0]} -c` several words, of which it runs only the first",
                "Make the whole command line one string, or leave the shell out.",
                word="-c",
            )

    # A pod.

    def _check_that_says_more(self) -> str:
        """The check that fails the type of one of the task's fields, if one does."""
        for field in self._sent.fields:
            mismatch = field_types.mismatch_of(self._task, field)
            if mismatch and mismatch.is_sure:
                return "test_templates_render"
        return ""

    def _faults_of_pod(self) -> Iterator[_CommandFault]:
        built = self._sent.pod
        assert built
        if built.not_built:
            self._note_gap(_NOT_BUILT, built.not_built)
        elif built.error:
            self._file.is_dated = True
            yield _CommandFault(
                "the pod",
                f"cannot be built: {pods.error_text(built.error)}",
                "The task fails with this error before it reaches the cluster.",
                word=type(built.error).__name__,
                echoes=self._check_that_says_more(),
                warning=pods.is_about_empty_value(built.error) and empty_values.file_lacks_values(self._file),
            )
        for field in self._sent.field("env_vars") or [_NOT_GIVEN]:
            for name in pods.names_set_twice(self._task, field.value):
                yield _CommandFault(
                    "the pod",
                    f"sets the environment variable {name!r} twice, and gets only the last value",
                    "Give each of env_vars and secrets a name of its own.",
                    word=name,
                )


def _sure_refusal(script: str) -> shell.ShellRefusal | None:
    """What bash says of the script, unless a value from the run may mend it."""
    refusal = shell.refusal_of(str(script))
    if refusal is None:
        return None
    if _UNKNOWN_BEFORE_SYNTAX.search(script):
        raise GivenUp("it depends on a value that only a run knows")
    if (
        isinstance(script, SentText)
        and script.other_text is not None
        and not shell.refusal_of(script.other_text)
    ):
        raise GivenUp("it depends on a condition that only a run knows")
    return refusal


def _variables_needed_by(script: str) -> list[str]:
    """The variables that the script reads with no default, and that neither it nor bash sets."""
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


def _is_filled_in_by_command(braces: str, name: str, command: str) -> bool:
    """Whether the braces are for `xargs -I`, or for Python code within the command."""
    if re.search(rf"-I\s*['\"]?{re.escape(braces)}", command):
        return True
    return re.search(rf"\bf['\"][^'\"]*{re.escape(braces)}|\.format\([^)]*\b{name}=", command) is not None


def _words_of(value: object) -> list[str] | None:
    """The words of a list. None if it is no list of texts, or only a run knows it."""
    if value is None:
        return []
    if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
        return list(value)
    return None


def _split_as_docker_does(command: object) -> list[str] | None:
    """It raises what the provider or Docker's client would."""
    if not isinstance(command, str):
        return _words_of(command)
    if not command.strip().startswith("["):
        return shlex.split(command)
    # A value from the run may be any number of the list's members.
    if holds_placeholder(command):
        return None
    return _words_of(ast.literal_eval(command))


def _splits(command: str | None) -> bool:
    if command is None:
        return False
    try:
        _split_as_docker_does(command)
    except (ValueError, SyntaxError):
        return False
    return True


def _cannot_be_split(field: str, error: Exception) -> _CommandFault:
    problem = "starts with `[`, but is no Python list"
    if "quotation" in str(error) or "escaped" in str(error):
        problem = f"cannot be split into words: {error}"
    fix = "The task fails with this error before its container starts."
    return _CommandFault(field, problem, fix, word="split", warning=False)


def _index_of_script(words: list[str]) -> int | None:
    """Where the script is, in the words of a command such as `bash -x -c SCRIPT`."""
    if not words or PurePosixPath(words[0]).name not in _SHELLS:
        return None
    takes_script = False
    previous = ""
    for index, word in enumerate(words[1:], 1):
        if _SHELL_FLAG_FOR_SCRIPT.fullmatch(word):
            takes_script = True
        elif not _SHELL_FLAG.fullmatch(word) and not _SHELL_FLAG_WITH_VALUE.fullmatch(previous):
            if takes_script:
                return index
            return None
        previous = word
    return None


def _unsplit_words(command: _ContainerCommand) -> Iterator[_CommandFault]:
    """Finds a command line, or a flag and its value, that is one word of a list. No shell is there to split it."""
    if not command.is_list:
        return
    previous = ""
    for index, word in enumerate(command.words):
        if _looks_unsplit(command, index) and not _FLAG_ALONE.fullmatch(previous):
            yield _CommandFault(
                command.field.name,
                f"has several words as one argument, which starts with {word.split()[0][:_LONGEST_QUOTE]!r}",
                "Make each word a member of the list, or give the line to `sh -c`.",
                word="one argument",
            )
            return
        previous = word


def _looks_unsplit(command: _ContainerCommand, index: int) -> bool:
    word = command.words[index].strip()
    if index == 0 and command.starts_with_program:
        return re.match(r"[\w./-]+ +\S", word) is not None
    if _FLAG_WITH_VALUE.match(word):
        return True
    # Later in a list, a command line may be for a program that starts another.
    is_only_argument = len(command.words) == index + 1 and index == int(command.starts_with_program)
    return is_only_argument and _COMMAND_LINE.match(word) is not None
