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

from pytest_windtunnel.analysis import field_types, own_methods, shell, shell_text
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
from pytest_windtunnel.checks.shared import empty_values, missing_f, refusals, wording
from pytest_windtunnel.checks.shared.sent_places import by_way_of, location_of
from pytest_windtunnel.compat import operators, pickling, pods
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding, Gap, Location

_NOT_CHECKED = "with a command that was not checked"
_NOT_BUILT = "with a pod that was not built"
_LONGEST_QUOTE = 60
# Stands for a field that a mapped task was not given.
_NOT_GIVEN = SentField("", "", None)

# A value from the run may end the command before one of these, or be a function's name.
_UNKNOWN_BEFORE_SYNTAX = re.compile(
    rf"{UNKNOWN_WORD.pattern}\s*(\(|\}}|(do|done|then|else|elif|fi|esac)\b)", re.IGNORECASE
)
_COMMAND_LINE = re.compile(r"[\w./-]+( +[\w./=-]+)* +--?[A-Za-z]|[\w./-]+\.(py|sh) +\S")
_FLAG_WITH_VALUE = re.compile(r"--?[A-Za-z][\w-]* +\S")
_FLAG_ALONE = re.compile(r"--?[A-Za-z][\w-]*")
_TWO_FLAGS = re.compile(r"(?<!\S)--[A-Za-z][^\s'\"]*\w(?P<second>--[A-Za-z][\w-]*)=")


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
        if pods.starts_pod(self._task) or operators.is_a(self._task, "DockerOperator"):
            yield from self._unfilled_image()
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
            yield from self._faults_of_script(field, command, is_for_bash=is_for_bash)
            yield from self._slips_in_source(field, [command])
            if is_for_bash:
                yield from self._removed_variables(field, command)

    # A shell script.

    def _faults_of_script(
        self, field: SentField, script: str, *, is_for_bash: bool = True
    ) -> Iterator[_CommandFault]:
        try:
            fault = self._refused_by_shell(field, script, is_for_bash=is_for_bash)
        except GivenUp as reason:
            self._note_gap(_NOT_CHECKED, f"{field.name}: {reason}")
            return
        if fault:
            yield fault
            return
        if script.startswith("\N{BYTE ORDER MARK}"):
            yield _CommandFault(
                field.name,
                "starts with a byte order mark, which the shell takes for a part of its first word",
                "Save the file as UTF-8 without one.",
                word="byte order mark",
                location=self._location_in(field, script, 0),
            )
        backslash = shell_text.broken_continuation(script)
        if backslash is not None:
            yield _CommandFault(
                field.name,
                "has a space after the backslash that ends a line, so the next line is a command of its own",
                "Remove the space.",
                word="backslash",
                location=self._location_in(field, script, backslash),
            )

    def _refused_by_shell(self, field: SentField, script: str, *, is_for_bash: bool) -> _CommandFault | None:
        refusal = shell.refusal_of(str(script))
        if refusal is None:
            return None
        if _UNKNOWN_BEFORE_SYNTAX.search(script):
            raise GivenUp("it depends on a value that only a run knows")
        doubt = refusals.doubt_about(self._file, script, refusal, shell.refusal_of)
        # The next run is another one tomorrow.
        if isinstance(script, SentText) and script.template:
            self._file.is_dated = True
        location = self._location_in(field, script, refusal.offset)
        if refusal.problem == shell.OPEN_HERE_DOCUMENT:
            fix = "Its end word must stand alone on its line, with no space before or after it."
            return _CommandFault(
                field.name, f"has {refusal.problem}", fix, "here-document", location=location
            )
        fix = doubt.strip() or "The task fails with this error in every run."
        if "\n" in script.strip() and not location.via:
            line = script.count("\n", 0, refusal.offset) + 1
            fix = f"See line {line} of the rendered command. {fix}"
        is_sure = refusal.is_sure and is_for_bash and not doubt
        problem = f"is refused by bash: {refusal.problem}"
        return _CommandFault(field.name, problem, fix, "syntax", warning=not is_sure, location=location)

    def _location_in(self, field: SentField, script: str, offset: int) -> Location:
        if isinstance(script, SentText):
            return location_of(self._file, self._task, field, script, offset)
        return self._file.origin(self._task)

    def _removed_variables(self, field: SentField, script: str) -> Iterator[_CommandFault]:
        """Finds reads of the worker's variables by a command whose `env` takes the place of them all."""
        if any(operators.values_of(self._task, "append_env")):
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
        fix = "Put the variable in env."
        if "append_env" in operators.constructor_parameters(self._cls):
            fix = "Add append_env=True, or put the variable in env."
        for name in shell_text.variables_needed_by(script):
            if name not in given:
                yield _CommandFault(
                    field.name,
                    f"reads ${name}, which is empty, since `env` takes the place of the worker's environment",
                    wording.suggestion(name, map(str, given)) + fix,
                    word=name,
                )

    # How the command was written in Python.

    def _slips_in_source(self, field: SentField, texts: Sequence[str]) -> Iterator[_CommandFault]:
        for text in texts:
            if not (isinstance(text, SentText) and text.path):
                yield from self._fused_words(field, text, is_member=isinstance(field.value, list | tuple))
                yield from self._missing_f(field, text)

    def _fused_words(self, field: SentField, text: str, *, is_member: bool) -> Iterator[_CommandFault]:
        fix = "Add the space, or in a list the comma, that is missing between two strings."
        seams = []
        if is_member or "-" in text:
            seams = self._file.shared(CommandSource).seams_in(text, is_member=is_member)
        for seam in seams:
            problem = f"joins {seam.tail!r} and {seam.head!r} into one word"
            location = by_way_of(self._file, self._task, seam.place)
            yield _CommandFault(field.name, problem, fix, word=seam.head, location=location)
        if not seams:
            for match in _TWO_FLAGS.finditer(text):
                problem = f"has the flag {match['second']!r} within the word before it"
                yield _CommandFault(field.name, problem, fix, word=match["second"])

    def _missing_f(self, field: SentField, text: str) -> Iterator[_CommandFault]:
        for unfilled in missing_f.unfilled_in(self._file, text):
            location = by_way_of(self._file, self._task, unfilled.place)
            yield _CommandFault(field.name, unfilled.problem, missing_f.FIX, unfilled.name, location=location)

    def _unfilled_image(self) -> Iterator[_CommandFault]:
        for field in self._sent.field("image"):
            if isinstance(field.value, str) and not own_methods.may_change(self._task, "image"):
                yield from self._missing_f(field, field.value)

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
        index = shell_text.index_of_script(command.words)
        if index is None:
            yield from _unsplit_words(command)
            yield from _chained_without_shell(command)
            return
        script, *rest = command.words[index:]
        yield from self._faults_of_script(command.field, script)
        dropped = [word for word in rest if word != "--"]
        if dropped and not shell_text.reads_arguments(script) and not UNKNOWN_WORD.fullmatch(script.strip()):
            yield _CommandFault(
                command.field.name,
                f"gives `{shell_text.without_env(command.words)[0]} -c` several words, of which it runs only the first",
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


def _chained_without_shell(command: _ContainerCommand) -> Iterator[_CommandFault]:
    # A `|` or a `;` may be a value, such as a separator.
    signs = [word for word in command.words if word in ("&&", "||")]
    if signs and not any(PurePosixPath(word).name in ("ssh", *shell_text.SHELLS) for word in command.words):
        yield _CommandFault(
            command.field.name,
            f"has {signs[0]!r} as an argument of its first program, since no shell reads the command",
            "Give the whole line, as one string, to `sh -c`.",
            word=signs[0],
        )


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
