"""Every Dag matches its committed snapshot."""

from __future__ import annotations

import ast
import difflib
import functools
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_windtunnel.checks.catalog import ROUNDTRIP
from pytest_windtunnel.checks.shared import dag_diff, dag_graph
from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.codec import write_atomically
from pytest_windtunnel.parsing.lookups import placeholder_values
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.lookups.placeholders import in_doubt
from pytest_windtunnel.parsing.records import DagCorpus, Finding, Location
from pytest_windtunnel.parsing.user_code import read_source
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_NAME = "test_dag_serialization_snapshot"
# The one key that is ours: the Dag's file, from pytest's root. It is not compared.
_SOURCE = "windtunnel_source"
_UPDATE = "If that is intended, run with --airflow-smoke-update and commit the result."
_LOCATIONS = ("fileloc", "relative_fileloc", "_processor_dags_folder")
# Lists that Airflow, or common operators, fill by walking a set.
_UNORDERED = {"tags", "template_fields", "template_ext", "dag_dependencies", "deps", "_operator_extra_links"}
_UNORDERED |= {f"{side}stream_{what}_ids" for side in ("up", "down") for what in ("task", "group")}
_ACCIDENTS = re.compile(r" at 0x[0-9a-f]{6,}|(?<=unusual_prefix_)[0-9a-f]{40}_")
_HOME = re.compile(r"(/[^/\s'\"]+)*/windtunnel-\w{8}(/gw\d+-\w{8})?")
_BRACES = re.compile(r"\{[^{}]+,[^{}]+\}")
# What stands for a value that a snapshot does not hold. Those of 0.1.0 have `***` in place of a label.
_STAND_IN = re.compile(rf"({masking.LABEL.pattern}|\*\*\*|(?i:{placeholder_values.NAME.pattern}))")


def describe_file(file: ParsedFile) -> dict[str, Any]:
    """For an update: the masked snapshot of each Dag. They are written by pytest, which knows the whole folder."""
    snapshots = _snapshots(file) if file.settings.update_snapshots else {}
    root, path = file.settings.root, Path(file.path)
    source = {_SOURCE: path.relative_to(root).as_posix()} if path.is_relative_to(root) else {}
    return {dag_id: file.masker.data(snapshot) | source for dag_id, snapshot in snapshots.items()}


def check_file(file: ParsedFile) -> Iterator[Finding]:
    assert file.settings.snapshot_dir
    snapshots = {} if file.settings.update_snapshots else _snapshots(file)
    for dag in file.sampled:
        path, trip = file.settings.snapshot_dir / f"{dag.dag_id}.json", file.round_trip(dag)
        finding = None
        if trip.failure and not trip.text and not file.is_placeholder(dag.dag_id):
            message = f"Dag {dag.dag_id!r} has no snapshot to compare, because it cannot be serialized"
            is_told = any(check.name == ROUNDTRIP for check in file.job.checks)
            finding = Finding(
                file.origin(dag),
                message,
                f"Make it pass {ROUNDTRIP}.",
                detail="" if is_told else trip.failure.message,
                subject=(dag.dag_id, "serialized"),
                echoes=ROUNDTRIP,
            )
        elif dag.dag_id in snapshots:
            finding = _compare(file, dag, path, snapshots[dag.dag_id])
        if finding:
            yield replace(finding, sampled_dag=dag.dag_id)


def _snapshots(file: ParsedFile) -> dict[str, Any]:
    """With true values."""
    texts = {
        dag.dag_id: file.round_trip(dag).text for dag in file.sampled if not file.is_placeholder(dag.dag_id)
    }
    return {
        dag_id: normalize(json.loads(text)["dag"], _cleaner(file)) for dag_id, text in texts.items() if text
    }


def _compare(file: ParsedFile, dag: Any, path: Path, current: Any) -> Finding | None:
    try:
        committed = json.loads(path.read_bytes())
    except FileNotFoundError:
        return Finding(
            file.origin(dag),
            f"Dag {dag.dag_id!r} has no snapshot {path}",
            _UPDATE,
            cause="no snapshot",
            subject=(dag.dag_id, "missing"),
        )
    except OSError as error:
        return _out_of_reach(path, error)
    except ValueError as error:
        fix = "Restore the file, or write it anew with --airflow-smoke-update."
        return Finding(
            Location(str(path), getattr(error, "lineno", None)),
            "the snapshot is not valid JSON",
            fix,
            subject=("JSON",),
        )
    if isinstance(committed, dict):
        committed.pop(_SOURCE, None)
    current = _StandIns(file).agreed(committed, current)
    if render(committed) == render(current):
        return None
    # Masked before the words are made, since they cut long values. The file may hold a secret too.
    committed, current = file.masker.data(committed), file.masker.data(current)
    sides = f"{path.name} (committed)", f"{path.name} (current)"
    lines = list(
        difflib.unified_diff(render(committed).splitlines(True), render(current).splitlines(True), *sides)
    )
    try:
        words = dag_diff.diff(committed, current).in_words() or [
            "only the order or the spelling of values changed"
        ]
        graph = dag_graph.flowchart(committed, current)
    except (AttributeError, KeyError, TypeError):
        words, graph = ["the committed file is not a snapshot of a Dag"], ""
    message = f"Dag {dag.dag_id!r} differs from its snapshot {path}"
    # A baseline accepts only this very difference.
    digest = hashlib.sha256("".join(lines[2:]).encode()).hexdigest()[:8]
    detail = "\n".join([*words, "".join(lines)])
    finding = Finding(
        file.origin(dag), message, _UPDATE, detail=detail, subject=(dag.dag_id, digest), graph=graph
    )
    # Which tasks a placeholder makes, and in what order, says nothing about production.
    if file.is_placeholder(list(dag.task_dict)):
        return in_doubt(finding, file.lookups.seen)
    return file.unless_guessed(finding, "value", "members")


class _StandIns:
    """Tells whether two values differ only where one has a label or a placeholder, and the other what it stands for."""

    def __init__(self, file: ParsedFile) -> None:
        self._masker, clean = file.masker, _cleaner(file)
        self._values = {clean(text): label for text, label in file.lookups.secrets.items()}

    def agreed(self, committed: Any, current: Any) -> Any:
        """`current`, with the committed value wherever the two agree."""
        if isinstance(committed, dict) and isinstance(current, dict):
            stored = [key for key in committed if key not in current]
            keys = {key: next((old for old in stored if self._agree(old, key)), key) for key in current}
            keys |= {key: key for key in current if key in committed}
            return {keys[key]: self.agreed(committed.get(keys[key]), value) for key, value in current.items()}
        if isinstance(committed, list) and isinstance(current, list):
            if all(isinstance(member, str) for member in (*committed, *current)):
                return self._agreed_texts(committed, current)
            return list(map(self.agreed, committed, current)) if len(committed) == len(current) else current
        is_comparable = committed is not None and not isinstance(committed, dict | list)
        return committed if is_comparable and self._agree(committed, current) else current

    def _agreed_texts(self, committed: list[str], current: list[str]) -> list[str]:
        """A placeholder may stand for several members, and a label sorts elsewhere than its value."""
        if committed == current or not _STAND_IN.search(json.dumps([committed, self._masker.data(current)])):
            return current
        is_covered = all(any(self._agree(old, new) for new in current) for old in committed) and all(
            any(self._agree(old, new) for old in committed) for new in current
        )
        literal = [
            [text for text in side if text in committed and text in current] for side in (committed, current)
        ]
        return committed if is_covered and literal[0] == literal[1] else current

    def _agree(self, committed: Any, current: Any) -> bool:
        if committed == current:
            return True
        old, new = (value if isinstance(value, str) else json.dumps(value) for value in (committed, current))
        shown = self._masker.text(new)
        return (
            (isinstance(committed, str) and old == shown)
            or (bool(_STAND_IN.search(old)) and self._matches(old, new))
            or (holds_placeholder(new) and self._matches(shown, old))
        )

    def _matches(self, with_stand_ins: str, text: str) -> bool:
        pieces = _STAND_IN.split(with_stand_ins)
        pattern = "".join(
            self._meaning(piece) if index % 2 else re.escape(piece) for index, piece in enumerate(pieces)
        )
        return bool(re.fullmatch(pattern, text, re.DOTALL))

    def _meaning(self, stand_in: str) -> str:
        if holds_placeholder(stand_in):
            # Anything but another key's placeholder.
            return rf"(?:{re.escape(stand_in)}|(?:(?!(?i:{placeholder_values.MARK})).)*)"
        values = [text for text, label in self._values.items() if stand_in in ("***", label)]
        return f"(?:{'|'.join(map(re.escape, [stand_in, *values]))}|(?i:{placeholder_values.NAME.pattern}))"


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    folder = settings.snapshot_dir
    assert folder
    # Of two files with one id, the first counts.
    snapshots = {
        name: data
        for record in corpus.folder.files[::-1]
        for name, data in record.facts.get(_NAME, {}).items()
    }
    for dag_id, snapshot in snapshots.items():
        path, content = folder / f"{dag_id}.json", render(snapshot).encode()
        try:
            if not path.exists() or path.read_bytes() != content:
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(path, content)
        except OSError as error:
            yield _out_of_reach(path, error)
    yield from _orphans(corpus, folder, settings)


def _out_of_reach(path: Path, error: OSError) -> Finding:
    return Finding(
        Location(str(path)),
        f"the snapshot is out of reach: {error.strerror}",
        cause=error.strerror,
        subject=("reach",),
    )


def _orphans(corpus: DagCorpus, folder: Path, settings: Settings) -> Iterator[Finding]:
    """The snapshots whose Dag this run would have found, and did not."""
    checked = Path(corpus.folder.path)
    # A Dag may have moved to any file that went wrong.
    is_unsure = any(
        record.failures or holds_placeholder([dag.dag_id for dag in record.dags])
        for record in corpus.folder.files
    )
    # One that does not name its file may be of a file that is left out.
    saw_all = not any(record.is_left_out for record in corpus.folder.files)
    is_whole = functools.cache(lambda: saw_all and is_whole_folder(checked, settings))
    for path in () if corpus.folder.is_one_file else sorted(folder.glob("*.json")):
        if path.stem in corpus.dags or not (snapshot := _read_snapshot(path)):
            continue
        source = snapshot.get(_SOURCE)
        if not ((settings.root / str(source)).is_relative_to(checked) if source else is_whole()):
            continue
        if source and settings.reason_to_skip(settings.root / str(source)):
            continue
        if is_unsure:
            message = f"Dag {path.stem!r} was not found, perhaps because its file did not import"
            yield Finding(
                Location(str(path)),
                message,
                "The snapshot is kept.",
                warning=True,
                cause="unsure",
                subject=(path.stem, "import"),
            )
        elif settings.update_snapshots:
            path.unlink()
        else:
            yield Finding(
                Location(str(path)),
                f"Dag {path.stem!r} of this snapshot no longer exists",
                _UPDATE,
                subject=(path.stem, "exists"),
            )


def is_whole_folder(checked: Path, settings: Settings) -> bool:
    """Whether no Dag file can lie outside the folder that was checked."""
    if (configured := settings.configured_dag_folder) and configured != checked:
        return configured.is_relative_to(checked)
    above = [
        parent
        for parent in checked.parents
        if parent.is_relative_to(settings.root) and parent != settings.root
    ]
    beside = (path for path in above[-1].rglob("*.py") if not path.is_relative_to(checked)) if above else ()
    return not any(re.search(rb"\bDAG\b|@dag\b", read_source(str(path))) for path in beside)


def _read_snapshot(path: Path) -> dict[str, Any] | None:
    """None for any other file."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    is_dag = isinstance(data, dict) and {"tasks", "timezone"} <= data.keys()
    # Airflow 2 spells it _dag_id.
    return data if is_dag and path.stem in (data.get("dag_id"), data.get("_dag_id")) else None


def render(snapshot: Any) -> str:
    return json.dumps(snapshot, indent=2, sort_keys=True) + "\n"


def without_accidents(text: str) -> str:
    """Without addresses, the run's temporary home and the order of sets."""
    return _BRACES.sub(_sorted_set, _ACCIDENTS.sub("", _HOME.sub("<airflow_home>", text)))


def _cleaner(file: ParsedFile) -> Callable[[str], str]:
    """A function that takes out of a text whatever depends on the process or the checkout."""
    settings, dags = file.settings, file.settings.dag_folder or Path(file.job.root)
    # A run of one subfolder must write what a run of the whole would.
    whole = settings.configured_dag_folder
    dags = whole if whole and dags.is_relative_to(whole) else dags
    names = {sys.prefix: "<python>", str(dags): "<dags>", str(settings.root): "<root>"}
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    paths = re.compile(rf"(?<![\w./-])({longest_first})(?![\w.-])")
    return lambda text: without_accidents(
        paths.sub(lambda match: names[match[0]], _HOME.sub("<airflow_home>", text))
    )


def normalize(serialized: Mapping[str, Any], clean_text: Callable[[str], str]) -> dict[str, Any]:
    """The same for every hash seed and checkout."""

    def clean(value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            return clean_text(value)
        if isinstance(value, list):
            members = [clean(member) for member in value]
            return sorted(members, key=render) if key in _UNORDERED else members
        if isinstance(value, dict):
            if value.get("__type") in ("set", "frozenset"):
                return {**value, "__var": clean(value["__var"], "tags")}
            return {clean(name): clean(member, name) for name, member in value.items()}
        return value

    snapshot = clean({key: value for key, value in serialized.items() if key not in _LOCATIONS})
    snapshot["tasks"].sort(key=lambda task: task.get("__var", task)["task_id"])
    return snapshot


def _sorted_set(match: re.Match[str]) -> str:
    """Airflow stores some values as their repr, and that of a set follows the hash seed."""
    try:
        node = ast.parse(match[0], mode="eval").body
    except (SyntaxError, ValueError):
        return match[0]
    # Only Python's own spelling is touched: the order within a shell's {a,b} matters.
    if not isinstance(node, ast.Set) or ast.unparse(node) != match[0] or "'" not in match[0]:
        return match[0]
    return "{" + ", ".join(sorted(map(ast.unparse, node.elts))) + "}"
