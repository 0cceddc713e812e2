"""Every pull of an XCom that a task makes, in its templates, its code and its arguments, and when it makes each."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from jinja2 import nodes

from pytest_windtunnel.analysis.jinja import Reach, Use
from pytest_windtunnel.analysis.task_code import TaskCode
from pytest_windtunnel.analysis.task_events import Pull, Site
from pytest_windtunnel.analysis.task_templates import (
    MAP_INDEX_TEMPLATE,
    RETURNED_COMMAND,
    TaskTemplates,
    Template,
)
from pytest_windtunnel.analysis.values import Doubt
from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile

# The parameters of `ti.xcom_pull` that can be given by position.
_PULL_PARAMETERS = ("task_ids", "dag_id", "key", "include_prior_dates")


class Moment(enum.Enum):
    """When something happens, relative to the task's own code."""

    BEFORE = enum.auto()
    DURING = enum.auto()
    IN_CALLBACK = enum.auto()


class TimedPull(NamedTuple):
    """A pull, and when it is made."""

    pull: Pull
    moment: Moment


def pulls_of(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[TimedPull]:
    """Each pull of a task. With no task, each of the Dag's own callbacks."""
    templates = file.shared(TaskTemplates)
    for field, template in templates.of(dag, task):
        # Of the macros in an imported file, the template may call only some.
        if template.is_imported:
            continue
        for use in template.outline.pulls:
            for pull in _pulls_in_call(use, template, field):
                yield TimedPull(pull, _moment_of_rendering(field))
    yield from _pulls_in_code(file, task or dag)
    if task:
        yield from _pulls_in_arguments(templates, task)


def _moment_of_rendering(field: str) -> Moment:
    if "_callback." in field:
        return Moment.IN_CALLBACK
    if field in (MAP_INDEX_TEMPLATE, RETURNED_COMMAND):
        return Moment.DURING
    return Moment.BEFORE


def _pulls_in_call(use: Use[nodes.Call], template: Template, field: str) -> Iterator[Pull]:
    """One pull for each task that a template's call of `ti.xcom_pull` is known to name."""
    call = use.node
    if call.dyn_args or call.dyn_kwargs:
        return
    arguments = _arguments_by_name(call, template)
    dag_id = arguments.get("dag_id")
    if dag_id is not None and type(dag_id) is not str:
        return
    key = arguments.get("key", RETURN_KEY)
    if type(key) is not str:
        key = None
    is_of_other_runs = "include_prior_dates" in arguments or "run_id" in arguments
    doubt = Doubt(
        conditional=template.is_conditional or use.reach is not Reach.SURE,
        caught=use.reach is Reach.GUARDED,
    )
    site = Site("", field, template.at(call.lineno), doubt)
    sources = arguments.get("task_ids")
    if not isinstance(sources, list):
        sources = [sources]
    for source in sources:
        if source is None or type(source) is str:
            yield Pull(site, source, dag_id, key, is_of_other_runs, has_default="default" in arguments)


def _arguments_by_name(call: nodes.Call, template: Template) -> dict[str, object]:
    """The arguments of a pull, each as its constant value or else as its node."""
    given = dict(zip(_PULL_PARAMETERS, call.args, strict=False))
    for keyword in call.kwargs:
        given[keyword.key] = keyword.value
    return {name: template.outline.constant(node) for name, node in given.items()}


def _pulls_in_code(file: ParsedFile, owner: Dag | Operator) -> Iterator[TimedPull]:
    for pull in file.shared(TaskCode).of(owner).all(Pull):
        if not pull.site.is_reached:
            continue
        if pull.site.is_callback:
            yield TimedPull(pull, Moment.IN_CALLBACK)
        else:
            yield TimedPull(pull, Moment.DURING)


def _pulls_in_arguments(templates: TaskTemplates, task: Operator) -> Iterator[TimedPull]:
    """The pulls that arguments such as `other.output["key"]` stand for."""
    fields = templates.fields(task)
    if fields is None:
        return
    for xcom in fields.xcoms:
        # A plain result is left out, since passing on one that is None is a common way to order tasks.
        if type(xcom) is names.PlainXComArg and xcom.key != RETURN_KEY:
            source = xcom.operator
            pull = Pull(Site("", ""), source.task_id, source.dag_id, xcom.key)
            yield TimedPull(pull, Moment.BEFORE)
