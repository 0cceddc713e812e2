"""What the tasks of a file send, written down for pytest: as text, masked, and the same in every run."""

from __future__ import annotations

import base64
import enum
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from types import FunctionType

import yaml

from pytest_windtunnel.analysis import render_limits, stand_ins
from pytest_windtunnel.analysis.sent_values import Kind, SentField, SentObject, SentText, SentValues
from pytest_windtunnel.analysis.template_fields import DEEPEST_VALUE
from pytest_windtunnel.compat import pods
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import RenderedField, RenderedTask
from pytest_windtunnel.parsing.secret_parts import LONG, Secrets, environment_secrets, parts_of
from pytest_windtunnel.parsing.spies.input_log import untraced

_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{8,}={0,2}")
_JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_WRITTEN_AS_TEXT = (date, time, timedelta, Decimal, PurePath, bytes, range)


def render_file(file: ParsedFile) -> tuple[RenderedTask, ...]:
    writer = FieldWriter(file)
    tasks = []
    for dag in file.dags:
        for task in sorted(dag.tasks, key=lambda task: task.task_id):
            tasks.append(RenderedTask(dag.dag_id, task.task_id, rendered_fields(file, task, writer)))
    return tuple(tasks)


def rendered_fields(file: ParsedFile, task: Operator, writer: FieldWriter) -> tuple[RenderedField, ...]:
    try:
        return tuple(_fields_of(file, task, writer))
    except Exception as error:
        reason = f"rendering raised {type(error).__name__}"
        return (RenderedField("all fields", Kind.OTHER.value, "", not_rendered=reason),)


def _fields_of(file: ParsedFile, task: Operator, writer: FieldWriter) -> Iterator[RenderedField]:
    sent = file.shared(SentValues).of(task)
    parts = [*sent.parts(Kind.SQL), *sent.parts(Kind.COMMAND)]
    for part in parts:
        if not _is_empty(part.value):
            yield writer.write(part.name, part.kind, part.value, part.field.not_rendered)
    built = sent.pod
    if built and built.pod:
        yield writer.write("pod", Kind.POD, built.pod)
    elif built:
        reason = built.not_built or "the provider refuses to build it"
        yield RenderedField("pod", Kind.POD.value, "", not_rendered=reason)
    for field in sent.fields:
        if built and built.pod and field.argument in pods.FIELDS:
            continue
        rest = _without(field.value, [part.value for part in parts if part.field is field])
        if not _is_empty(rest):
            yield writer.write(field.name, _kind_of(field, task), rest, field.not_rendered)


def _kind_of(field: SentField, task: Operator) -> Kind:
    if pods.starts_pod(task) and field.argument in pods.LISTS_OF_WORDS:
        return Kind.COMMAND
    return Kind.OTHER


def _without(value: object, parts: list[object]) -> object:
    """The value less its parts, which have fields of their own."""
    if not parts:
        return value
    if any(value is part for part in parts):
        return None
    if isinstance(value, dict):
        rest = {key: _without(member, parts) for key, member in value.items()}
        return {key: member for key, member in rest.items() if member is not None}
    if isinstance(value, list | tuple):
        return [member for member in value if _without(member, parts) is not None]
    return value


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict | set) and not value)


class _Dumper(yaml.SafeDumper):
    """Writes a text of several lines as a block, so that a change in it is a change of one line."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        if "\n" in text:
            # YAML allows no block with a space at the end of a line.
            lines = [line.rstrip() for line in text.split("\n")]
            return self.represent_scalar("tag:yaml.org,2002:str", "\n".join(lines), style="|")
        return super().represent_str(text)


_Dumper.add_representer(str, _Dumper.represent_str)


class FieldWriter:
    """Turns rendered values into masked text."""

    def __init__(self, file: ParsedFile, labels: Sequence[tuple[str, str]] = ()) -> None:
        """`labels` are folders, each with the text that takes its place, if the usual two will not do."""
        self._file = file
        with untraced():
            self._environ = {os.fsdecode(name): os.fsdecode(value) for name, value in os.environb.items()}
        self._secrets = _secrets_read_by(file, self._environ)
        # By the further secrets that each has.
        self._maskers: dict[tuple[str, ...], masking.Masker] = {}
        # The longest first. They differ between checkouts.
        folders = {file.job.root: "<Dag folder>", str(file.settings.root): "<project>"}
        self._folders = labels or sorted(folders.items(), key=lambda item: -len(item[0]))

    def write(self, name: str, kind: Kind, value: object, not_rendered: str = "") -> RenderedField:
        try:
            text = self._text_of(value, other_way=False)
            other_text = self._text_of(value, other_way=True)
        except render_limits.GivenUp as reason:
            return RenderedField(name, kind.value, "", not_rendered=str(reason))
        field = RenderedField(name, kind.value, text, not_rendered=not_rendered)
        if other_text != text:
            field = replace(field, other_text=other_text)
        if isinstance(value, SentText):
            field = replace(field, not_rendered=value.not_rendered)
        return field

    def _text_of(self, value: object, *, other_way: bool) -> str:
        plain = self._plain(value, other_way, 0)
        if isinstance(plain, str):
            return plain
        render_limits.check_size(plain)
        text = yaml.dump(plain, Dumper=_Dumper, allow_unicode=True, width=render_limits.LARGEST_VALUE)
        return text.removesuffix("...\n").removesuffix("\n")

    def _plain(self, value: object, other_way: bool, depth: int) -> object:
        """The value as masked strings, numbers, lists and dicts."""
        if depth > DEEPEST_VALUE:
            raise render_limits.GivenUp(render_limits.TOO_DEEP)
        if isinstance(value, SentObject):
            value = {value.cls.__name__: value.attributes}
        elif pods.is_model(value):
            value = pods.manifest(value)
        if isinstance(value, dict):
            members = {}
            for key, member in value.items():
                members[self.masked(_as_text(key))] = self._plain(member, other_way, depth + 1)
            return members
        if isinstance(value, list | tuple):
            return [self._plain(member, other_way, depth + 1) for member in value]
        if isinstance(value, set | frozenset):
            return sorted((self._plain(member, other_way, depth + 1) for member in value), key=repr)
        if other_way and isinstance(value, SentText) and value.other_text is not None:
            return self.masked(value.other_text)
        text = _as_text(value)
        masked = self.masked(text)
        if masked == text and (value is None or type(value) in (bool, int, float)):
            return value
        return masked

    def masked(self, text: str) -> str:
        render_limits.check_size(text)
        text = _ADDRESS.sub("", stand_ins.readable(text))
        for folder, label in self._folders:
            if folder != os.sep:
                text = re.sub(rf"(?<![\w.-]){re.escape(folder)}(?![\w.-])", label.replace("\\", r"\\"), text)
        # A library, a conftest or a program may have read a variable unseen.
        unseen = tuple(name for name, value in self._environ.items() if len(value) >= LONG and value in text)
        masked = self._masker(unseen).text(text)
        if masked != text and text in self._secrets:
            # Its own label, though it may also be the beginning of a longer secret.
            return self._secrets[text]
        if self._secrets:
            masked = _BASE64.sub(self._masked_if_encoded, masked)
        return masked

    def _masked_if_encoded(self, word: re.Match[str]) -> str:
        """For a secret in base64, as in a header for basic authentication."""
        try:
            decoded = base64.b64decode(word[0] + "==").decode()
        except ValueError:
            return word[0]
        masked = self._masker(()).text(decoded)
        if masked == decoded:
            return word[0]
        return f"base64({masked})"

    def _masker(self, variables: tuple[str, ...]) -> masking.Masker:
        if variables not in self._maskers:
            secrets = _secrets_of_variables({name: self._environ[name] for name in variables}) | self._secrets
            self._maskers[variables] = masking.Masker(_in_any_case(secrets), self._public_text)
        return self._maskers[variables]

    def _public_text(self) -> str:
        return masking.public_text(self._file.sources, self._file.dags)


def _in_any_case(secrets: Secrets) -> Secrets:
    """The secrets, and the long ones also as `upper()` and `lower()` leave them."""
    changed = {}
    for text, label in secrets.items():
        if len(text) >= LONG:
            changed[text.upper()] = f"upper({label})"
            changed[text.lower()] = f"lower({label})"
    return changed | secrets


def _as_text(value: object) -> str:
    """A text for a value without members. No `__str__` of the user's is called."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, (int, float, *_WRITTEN_AS_TEXT)):
        return str(value)
    if isinstance(value, FunctionType | type):
        return f"<{value.__qualname__}>"
    return f"<{type(value).__name__}>"


def _secrets_read_by(file: ParsedFile, environ: dict[str, str]) -> Secrets:
    """The values of the Variables, the Connections and the environment variables that the import read."""
    read = {}
    for name in sorted(file.environment_reads & environ.keys()):
        # Airflow reads its own options all the time, and many of them are a word such as "False".
        if not name.startswith("AIRFLOW__"):
            read[name] = environ[name]
    secrets = _secrets_of_variables(read) | file.lookups.secrets
    # A secret that is itself a template is no longer whole once it is rendered.
    for secret, label in list(secrets.items()):
        for piece in _JINJA_TAG.split(secret):
            secrets.setdefault(piece.strip(), label)
    return secrets


def _secrets_of_variables(variables: dict[str, str]) -> Secrets:
    secrets: Secrets = {}
    for name, value in sorted(variables.items()):
        for part in parts_of("variable", name, value):
            secrets.setdefault(part, f"<environment {name}>")
    return secrets | environment_secrets(variables)
