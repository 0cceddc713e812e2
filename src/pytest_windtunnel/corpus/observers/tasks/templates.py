"""Parse each template with the Dag's own Jinja environment, and say what will go wrong when it is rendered."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jinja2
from jinja2 import nodes

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.probing import context, timetables
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.observers.tasks.facts import RETURN_VALUE, Fact, absence
from pytest_windtunnel.corpus.source import jinja

_DEEPEST = 6
_OWNERS = {"ti": "ti", "task_instance": "ti", "dag_run": "dag_run", "dag": "dag"}


@dataclass(frozen=True)
class Names:
    """What a template may read. None stands for anything."""

    keys: frozenset[str] | None
    params: frozenset[str] | None


def _files(scene: Scene) -> dict[str, str]:
    return {}


@contextmanager
def watch_files(scene: Scene) -> Iterator[None]:
    """Airflow puts a template file's text in the field at parse time, and forgets where it came from."""

    def get_source(real: Callable[..., Any], *args: Any) -> Any:
        text, path, is_fresh = real(*args)
        scene.shared(_files)[text] = path
        return text, path, is_fresh

    with wrapped(jinja2.FileSystemLoader, "get_source", get_source):
        yield


class Templates:
    """Those of one Dag."""

    def __init__(self, scene: Scene, dag: Any) -> None:
        self._scene, self._dag = scene, dag
        self._environment: Any = None
        self._facts: dict[tuple[str, bool, Names], list[Fact]] = {}

    @property
    def environment(self) -> Any:
        self._environment = self._environment or self._dag.get_template_env()
        return self._environment

    def read(self, text: str, extensions: Collection[str], names: Names) -> list[Fact]:
        is_file = text.endswith(tuple(extensions))
        if not is_file and "{" not in text and not self._dag.jinja_environment_kwargs:
            return []
        if (key := (text, is_file, names)) not in self._facts:
            facts = (
                self._file(text, names, 0)
                if is_file
                else self._text(text, self._scene.shared(_files).get(text), names, 0)
            )
            self._facts[key] = list(facts)
        return self._facts[key]

    def _file(
        self, name: str, names: Names, depth: int, blocks: frozenset[str] = frozenset()
    ) -> Iterator[Fact]:
        loader = self.environment.loader
        if type(loader) is not jinja2.FileSystemLoader or depth > _DEEPEST:
            return
        try:
            text, path, _ = loader.get_source(self.environment, name)
        except jinja2.TemplateNotFound:
            # A folder that is absent, or outside the project, may hold other files where the task runs.
            homes = tuple(
                os.path.join(each, "") for each in (os.getcwd(), os.path.dirname(self._scene.job.root))
            )
            is_sure = all(
                os.path.isdir(each) and os.path.join(os.path.abspath(each), "").startswith(homes)
                for each in loader.searchpath
            )
            last = name.splitlines()[-1].split()[-1] if name.strip() else name
            yield Fact("file", (), {"sure": is_sure, "command": last != name, "conditional": False}, (last,))
        except (OSError, UnicodeDecodeError):
            return
        else:
            yield from self._text(text, path, names, depth, blocks)

    def _text(
        self, text: str, path: str | None, names: Names, depth: int, blocks: frozenset[str] = frozenset()
    ) -> Iterator[Fact]:
        def at(line: int) -> tuple[tuple[str, int], ...]:
            return ((path, line),) if path else ()

        try:
            tree = self.environment.parse(text)
        except jinja2.TemplateSyntaxError as error:
            yield Fact("syntax", at(error.lineno), {}, (str(error.message),))
            return
        found = jinja.outline(tree, skipped_blocks=blocks)
        yield Fact("text", at(1), {}, (text,))
        for node, _ in found.helpers:
            kind = type(node).__name__.lower()
            known = self.environment.filters if kind == "filter" else self.environment.tests
            # `"name" is filter` asks before it is used.
            if node.name not in known and not any(each.node.name == kind for each in found.helpers):
                yield Fact("helper", at(node.lineno), {"what": kind, "known": sorted(known)}, (node.name,))
        for read in found.reads:
            if read.path[0] not in found.assigned and (fact := self._read(read, names)):
                data = {**fact.data, "conditional": read.doubt != jinja.SURE}
                yield replace(fact, places=at(read.line), data=data)
        for node, doubt in found.pulls:
            yield from (replace(fact, places=at(node.lineno)) for fact in _pulls(node, doubt, found))
        for node, doubt in found.includes:
            if type(name := jinja.constant(node.template, found)) is str:
                is_import = isinstance(node, nodes.Import | nodes.FromImport)
                inner = Names(None, None) if is_import or doubt == jinja.GUARDED else names
                inner = replace(inner, keys=inner.keys and inner.keys | found.assigned)
                own = (
                    {each.name for each in tree.find_all(nodes.Block)}
                    if isinstance(node, nodes.Extends)
                    else ()
                )
                for fact in self._file(name, inner, depth + 1, blocks.union(own)):
                    is_optional = not fact.places and getattr(node, "ignore_missing", False)
                    # Of the macros in an imported file, this template may call only one.
                    if not is_optional and not (is_import and fact.kind == "pull"):
                        conditional = doubt != jinja.SURE or fact.data.get("conditional", False)
                        data = {**fact.data, "conditional": conditional}
                        yield replace(fact, places=fact.places or at(node.lineno), data=data)

    def _read(self, read: jinja.Read, names: Names) -> Fact | None:
        name, *rest = read.path
        checked = len(read.path) - read.has_default
        is_strict = issubclass(self.environment.undefined, jinja2.StrictUndefined)
        if name in self.environment.globals and name not in (names.keys or ()):
            return Fact("macro_read", quotes=(name,))
        if names.keys is None or read.doubt == jinja.GUARDED or not checked or not is_strict:
            return None
        undated = timetables.undated_runs(self._dag)
        if name not in names.keys or (undated and name in context.DATE_KEYS):
            known = sorted(names.keys | self.environment.globals.keys())
            return Fact("name", (), {"why": absence(name), "runs": undated, "known": known}, (name,))
        if checked < 2:
            return None
        if name == "params" and names.params is not None and not hasattr({}, rest[0]):
            if rest[0] in names.params:
                return Fact("param_read", quotes=(rest[0],))
            data = {"declared": sorted(names.params), "unasked": timetables.runs_unasked(self._dag)}
            return Fact("param", (), data, (rest[0],))
        if read.path[:2] == ("dag_run", "conf") and checked > 2 and not hasattr({}, rest[1]):
            return Fact("conf", quotes=(rest[1],)) if timetables.runs_unasked(self._dag) else None
        if name == "var" and rest[0] not in ("value", "json") and not hasattr({}, rest[0]):
            return Fact("member", (), {"owner": name, "known": ["value", "json"]}, (rest[0],))
        if name == "macros" and rest[0] not in context.macro_names():
            return Fact("member", (), {"owner": name, "known": sorted(context.macro_names())}, (rest[0],))
        if name in _OWNERS and context.lacks(_OWNERS[name], rest[0], self._dag):
            return Fact("attribute", (), {"owner": name, "name": rest[0]})
        if read.path[:2] == ("dag_run", "logical_date") and rest[1:] and undated:
            return Fact(
                "name", (), {"why": "undated", "runs": undated, "known": []}, ("dag_run.logical_date",)
            )
        return None


def _pulls(call: nodes.Call, doubt: int, found: jinja.Outline) -> Iterator[Fact]:
    given = dict(zip(("task_ids", "dag_id", "key", "include_prior_dates"), call.args, strict=False))
    given |= {keyword.key: keyword.value for keyword in call.kwargs}
    ids, dag_id, key = (jinja.constant(given.get(name), found) for name in ("task_ids", "dag_id", "key"))
    if call.dyn_args or call.dyn_kwargs or isinstance(dag_id, nodes.Node):
        return
    for source in ids if isinstance(ids, list) else [ids]:
        if source is None or type(source) is str:
            data = {
                "source": source,
                "dag": dag_id,
                "key": RETURN_VALUE if "key" not in given else key if type(key) is str else None,
                "other_runs": "include_prior_dates" in given or "run_id" in given,
                "optional": "default" in given or doubt == jinja.GUARDED,
                "conditional": doubt != jinja.SURE,
            }
            yield Fact("pull", (), data)
