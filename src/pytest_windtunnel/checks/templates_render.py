"""Every template can be rendered, and no braces are left over."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import jinja2

from pytest_windtunnel.analysis import jinja
from pytest_windtunnel.analysis.sample_render import SampleEnvironment
from pytest_windtunnel.analysis.sample_run import SampleRun, sample_runs
from pytest_windtunnel.analysis.task_code import Braces, TaskCode
from pytest_windtunnel.analysis.task_templates import Fields, TaskTemplates, Template
from pytest_windtunnel.analysis.values import Places
from pytest_windtunnel.checks.shared import upgrade_advice, wording
from pytest_windtunnel.compat import context, operators, timetables
from pytest_windtunnel.compat.context import Absence
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding

_RAW = "If the braces are not meant for Airflow, wrap them in {% raw %}...{% endraw %}."
_OWNERS = {"ti": "ti", "task_instance": "ti", "dag_run": "dag_run", "dag": "dag"}
_DOUBLE = re.compile(r"\{\{-?\s*(\w+)[^{}]*\}\}")
_SINGLE = re.compile(r"(?<!\{)\{( ?)(\w+)((?:[.\[(]|\s*\|)[^{};\n]{0,80}?)?\1\}")
_JINJA = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_NOT_FOR_RENDERING = re.compile(
    r"doc(_\w+)?|default_args|params|map_index_template|.*display_name|_.*|kwargs_to_upstream"
)
_LONGEST_QUOTE = 80
_INTERVAL = {"data_interval_start", "data_interval_end"}


class _Fault(NamedTuple):
    # What follows the names of the field and the task.
    problem: str
    fix: str
    is_warning: bool = False
    places: Places = ()
    # The name or the file that is missing, which a placeholder may have spelt or kept out.
    absent: str = ""
    # The wrong word, if `absent` does not hold it.
    word: str = ""


def check_file(file: ParsedFile) -> Iterator[Finding]:
    return file.check_each(_check)


def _check(file: ParsedFile, dag: Any, task: Any) -> Iterator[Finding]:
    for field, fault in _faults(file, dag, task):
        if not file.is_placeholder(fault.absent):
            place = file.place(task or dag, fault.places)
            message = f"{field} of {wording.subject_of(dag, task)} {fault.problem}"
            finding = Finding(
                place,
                message,
                fault.fix,
                fault.is_warning,
                cause=f"{place} {fault.problem}",
                subject=wording.names_of(dag, task, field, fault.word or fault.absent),
            )
            yield file.unless_guessed(finding, "members") if fault.absent else finding


def _faults(file: ParsedFile, dag: Any, task: Any) -> Iterator[tuple[str, _Fault]]:
    """Each with the path of its field. Those that need the task's code come last, since reading that may fail."""
    templates, judged = file.shared(TaskTemplates), file.shared(_judged)
    fields = templates.fields(task) if task else None
    for walked in filter(None, (fields, *(own for _, own in templates.notifiers(dag, task)))):
        for field, cls in walked.absent:
            fix = "Store the argument under the name that template_fields lists."
            yield field, _Fault(f"is in template_fields, but {cls} has no such attribute", fix)
    seen = []
    for field, template in templates.of(dag, task):
        if template not in judged:
            judged[template] = list(_judge(file, dag, template, templates.reader(dag).environment))
        faults = judged[template]
        if not any(not fault.is_warning for fault in faults):
            faults = [*faults, *file.shared(_Renderer).faults(dag, task, template)]
        yield from ((field, fault) for fault in faults)
        seen.append((field, template))
    if fields:
        yield from _left_over(file, dag, task, fields, seen)
        yield from _empty_interval(file, dag, task, seen)


def _judged(file: ParsedFile) -> dict[Template, list[_Fault]]:
    """Many tasks share a text."""
    return {}


class _Renderer:
    """Renders templates for each Dag's next run. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._file = file
        self._environments: dict[str, SampleEnvironment] = {}
        self._faults: dict[tuple[Template, object], list[_Fault]] = {}

    def faults(self, dag: Any, task: Any, template: Template) -> list[_Fault]:
        paths = [read.path for read in template.outline.reads]
        # The static check has all there is to say of plain names, params and keys.
        is_plain = all(len(path) <= {"params": 2, "var": 3, "conn": 2}.get(path[0], 1) for path in paths)
        if template.is_imported or (is_plain and not template.outline.computes):
            return []
        read = {path[0] for path in paths}
        key = template, task.task_id if task and read & {"task", "params"} else None
        if key not in self._faults:
            self._faults[key] = list(self._render(dag, task, template, read))
        return self._faults[key]

    def _render(self, dag: Any, task: Any, template: Template, read: set[str]) -> Iterator[_Fault]:
        file = self._file
        if dag.dag_id not in self._environments:
            own = file.shared(TaskTemplates).reader(dag).environment
            self._environments[dag.dag_id] = SampleEnvironment(own, file.user_code)
        values = file.shared(sample_runs)[dag.dag_id].values(task, with_params="params" in read)
        if template.names.keys is not None:
            # A notifier's fields and a task's arguments take the place of the context's own.
            values = {name: value for name, value in values.items() if name in template.names.keys}
        if not (found := self._environments[dag.dag_id].error_of(template.text, values)):
            return
        file.is_dated = True
        error, text = found.error, str(found.error).partition("\n")[0]
        word = next(reversed(re.findall(r"'(\w+)'|(\w+)\(\)", text)), ("", ""))
        is_guarded = any(at.doubt == jinja.GUARDED and word[0] in at.path for at in template.outline.reads)
        near = wording.suggestion(word[0], _members_near(word[0], template, values)) if word[0] else ""
        if not is_guarded and not file.is_placeholder(text):
            yield _Fault(
                f"cannot be rendered: {type(error).__name__}: {text}",
                f"{near}The task fails with this error before it starts.",
                template.is_conditional or not found.is_sure,
                template.at(found.line),
                word="".join(word),
            )


def _members_near(name: str, template: Template, values: dict[str, Any]) -> list[str]:
    """The attributes of the context's object that `name` is read from."""
    owners = [values.get(read.path[0]) for read in template.outline.reads if read.path[1:2] == (name,)]
    return [
        member for owner in owners[:1] for member in dir(getattr(owner, "real", owner)) if member[0] != "_"
    ]


def _judge(file: ParsedFile, dag: Any, template: Template, environment: Any) -> Iterator[_Fault]:
    if template.is_missing:
        yield _missing_file(file, template, environment.loader.searchpath)
    elif (error := template.syntax_error) and not file.is_placeholder(error.message):
        yield _Fault(f"is not valid Jinja: {error.message}", _RAW, places=template.at(error.lineno))
    outline = template.outline
    for node, _ in outline.helpers:
        kind = type(node).__name__.lower()
        known = environment.filters if kind == "filter" else environment.tests
        # `"name" is filter` asks before it is used.
        if node.name not in known and not any(helper.node.name == kind for helper in outline.helpers):
            fix = wording.suggestion(node.name, known) + "Add it to the Dag's user_defined_filters." * (
                kind == "filter"
            )
            yield _Fault(
                f"uses the unknown {kind} {node.name!r}",
                fix,
                places=template.at(node.lineno),
                absent=node.name,
            )
    for read in outline.reads:
        if read.path[0] not in outline.assigned and (
            fault := _judge_read(read, template, dag, environment, file.shared(sample_runs)[dag.dag_id])
        ):
            yield fault._replace(places=template.at(read.line))


def _missing_file(file: ParsedFile, template: Template, folders: list[str]) -> _Fault:
    name = template.text.splitlines()[-1].split()[-1] if template.text.strip() else template.text
    if name != template.text:
        problem = f"ends in {name!r}, so all of it is taken for the name of a template file"
        return _Fault(problem, "End the text with a space.", places=template.included_at)
    # A folder that is absent, or outside the project, may hold other files where the task runs.
    homes = tuple(os.path.join(home, "") for home in (os.getcwd(), os.path.dirname(file.job.root)))
    is_sure = all(
        os.path.isdir(at) and os.path.join(os.path.abspath(at), "").startswith(homes) for at in folders
    )
    return _Fault(
        f"needs the template file {name!r}, which was not found",
        "Put it beside the Dag file or on its template_searchpath. If it is no template, add a space after it.",
        template.is_conditional or not is_sure,
        template.included_at,
        absent=f"{name} in {folders}",
        word=name,
    )


def _judge_read(
    read: jinja.Read, template: Template, dag: Any, environment: Any, run: SampleRun
) -> _Fault | None:
    (name, *rest), names = read.path, template.names
    checked = len(read.path) - read.has_default
    is_conditional = template.is_conditional or read.doubt != jinja.SURE
    is_strict = issubclass(environment.undefined, jinja2.StrictUndefined)
    if names.keys is None or read.doubt == jinja.GUARDED or not checked or not is_strict:
        return None
    if name in environment.globals and name not in names.keys:
        return None
    undated = timetables.undated_runs(dag)
    if undated and checked > 1 and read.path[:2] == ("dag_run", "logical_date") and rest[1:]:
        return _undated("dag_run.logical_date", undated, is_conditional)
    if undated and name in context.DATE_KEYS:
        return _undated(name, undated, is_conditional)
    if name not in names.keys:
        problem = f"reads {name!r}, {context.absence(name).value}"
        if context.absence(name) is Absence.REMOVED:
            return _Fault(problem, upgrade_advice.replacement(name), word=name)
        near = wording.suggestion(name, names.keys | environment.globals.keys())
        return _Fault(problem, f"{near}Declare it in params or user_defined_macros. {_RAW}", absent=name)
    if checked < 2:
        return None
    member = rest[0]
    if (
        name == "params"
        and names.params is not None
        and member not in names.params
        and not hasattr({}, member)
    ):
        fix = (
            wording.suggestion(member, names.params) + "Declare it in params, or give it a `| default(...)`."
        )
        # Whoever starts a run by hand can supply it in the conf.
        is_sure = timetables.runs_unasked(dag) and not is_conditional
        return _Fault(f"reads the param {member!r}, which is not declared", fix, not is_sure, absent=member)
    if read.path[:2] == ("dag_run", "conf") and checked > 2 and not hasattr({}, rest[1]):
        problem = f"reads dag_run.conf[{rest[1]!r}], but the runs that Airflow starts have no conf"
        fix = "Use dag_run.conf.get(...), or declare a param with a default."
        return _Fault(problem, fix, True) if timetables.runs_unasked(dag) else None
    if name == "var" and member not in ("value", "json") and not hasattr({}, member):
        return _Fault(
            f"reads var.{member}, which does not exist", f"Write var.value.{member} or var.json.{member}."
        )
    if name == "macros" and member not in context.macro_names():
        # A plugin that only production has could add it.
        near = wording.suggestion(member, context.macro_names())
        return _Fault(
            f"reads macros.{member}, which neither Airflow nor a plugin defines",
            near,
            not near,
            absent=member,
        )
    if name in _OWNERS and (members := run.members_lacking(_OWNERS[name], member)):
        problem, fix = upgrade_advice.lack(member, run.class_name(_OWNERS[name]), members)
        return _Fault(f"reads {name}.{member}, {problem}", fix, absent=member)
    return None


def _undated(name: str, runs: str, is_conditional: bool) -> _Fault:
    reason = (
        "but the runs that assets start have no logical date" if runs == "some" else Absence.UNDATED.value
    )
    return _Fault(
        f"reads {name!r}, {reason}",
        upgrade_advice.replacement(name, Absence.UNDATED),
        runs == "some" or is_conditional,
    )


def _left_over(
    file: ParsedFile, dag: Any, task: Any, fields: Fields, templates: list[tuple[str, Template]]
) -> Iterator[tuple[str, _Fault]]:
    """Templates that render without an error, and leave their braces in the result."""
    for field, template in templates:
        for text in () if template.at(1) or template.syntax_error else _eaten(template.text, file):
            fix = "An f-string or .format() halves braces. Double them again, or use a plain string."
            yield field, _Fault(f"holds {text!r}, which is not a template", fix, True)
    body = file.shared(TaskCode).of(task)
    if body.renders:
        return
    reads = [read.path for _, template in templates for read in template.outline.reads]
    candidates = [*fields.passed_over, *_outside_fields(task, fields)]
    params = {path[1] for path in reads if path[0] == "params" and path[1:]} | body.params_read
    for name in sorted(params) if "params" not in task.template_fields else ():
        owner = next(
            (declared for declared in (task.params, dag.params) if declared and name in declared), None
        )
        if owner is not None and hasattr(owner, "get_param"):
            candidates += _texts(f"params[{name!r}]", owner.get_param(name).value)
    macros = dag.user_defined_macros or {}
    for name in sorted({path[0] for path in reads if path[0] in macros} - context.keys()):
        candidates += _texts(f"user_defined_macros[{name!r}]", macros.get(name))
    found = [(field, quote) for field, whole in candidates if (quote := _airflow_template_in(whole))]
    if found and not _renders_for_itself(operators.class_of(task)):
        yield from ((field, _unrendered(text)) for field, text in found)
    # Airflow renders what a task returns for `expand_kwargs`.
    is_expanded = any(operators.expansions(child) is None for child in task.downstream_list)
    if not operators.is_a(task, "_BashDecoratedOperator") and not is_expanded:
        # The first mention of each is enough.
        mentions = {
            (braces.site.function, quote): braces.site.places
            for braces in reversed(body.all(Braces))
            if braces.site.argument != "operator" and braces.site.is_reached
            if (quote := _airflow_template_in(braces.text))
        }
        yield from (
            (f"the body of {name}()", _unrendered(text, places)) for (name, text), places in mentions.items()
        )


def _empty_interval(
    file: ParsedFile, dag: Any, task: Any, templates: list[tuple[str, Template]]
) -> Iterator[tuple[str, _Fault]]:
    fields = {read.path[0]: field for field, template in templates for read in template.outline.reads}
    if not {*fields, *file.shared(TaskCode).of(task).keys_read} >= _INTERVAL:
        return
    if (run := file.next_run(dag)) and run.data_interval.start == run.data_interval.end:
        problem = (
            "reads data_interval_start and data_interval_end, which this Dag's schedule makes the same moment"
        )
        fix = "Use CronDataIntervalTimetable or DeltaDataIntervalTimetable, or give the timetable an `interval`."
        yield (
            next((fields[key] for key in sorted(_INTERVAL) if key in fields), "the code"),
            _Fault(problem, fix, True),
        )


def _unrendered(text: str, places: Places = ()) -> _Fault:
    fix = "Only template_fields are rendered, and only once. Move it into one, or read the context."
    return _Fault(f"holds {text!r}, which Airflow never renders", fix, True, places)


def _airflow_template_in(text: str) -> str | None:
    """The first `{{ ... }}` that is about Airflow's context, and so not meant for dbt, Go or Helm."""
    found = (match[0] for match in _DOUBLE.finditer(text) if context.is_key_on_any_version(match[1]))
    return next(
        (quote for quote in found if len(quote) <= _LONGEST_QUOTE and not re.match(r"\W*var\(", quote)), None
    )


def _eaten(text: str, file: ParsedFile) -> Iterator[str]:
    for match in _SINGLE.finditer(_JINJA.sub("", text)):
        if context.is_key_on_any_version(match[2]):
            # `{ds}` may well be meant for str.format, so it takes two signs of three.
            source = file.source_text
            was_doubled = f"{{{match[0]}}}" in source
            is_as_written = re.search(rf"(?<!\{{){re.escape(match[0])}", source)
            if was_doubled + bool(match[1]) + (not is_as_written) >= 2:
                yield match[0]


def _outside_fields(task: Any, fields: Fields) -> Iterator[tuple[str, str]]:
    given = dict(operators.given(task))
    if operators.is_mapped(task) and not operators.expands_callable(task):
        given |= {
            name: values
            for arguments in operators.expansions(task) or ()
            for name, values in arguments.items()
        }
    is_custom = operators.overrides(operators.class_of(task), "__init__")
    for name, value in given.items():
        if type(value) in (str, list, tuple, dict) and name not in task.template_fields:
            for path, text in _texts(name, value):
                # A constructor may have copied it into a templated field.
                is_copied = any(text in whole for _, whole in fields.texts if is_custom or text == whole)
                if not _NOT_FOR_RENDERING.fullmatch(name) and not is_copied:
                    yield path, text


def _texts(path: str, value: Any, depth: int = 0) -> list[tuple[str, str]]:
    if isinstance(value, str):
        return [(path, value)] if "{{" in value else []
    members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return [found for member in members for found in _texts(path, member, depth + 1)] if depth < 6 else []


def _renders_for_itself(cls: type) -> bool:
    if operators.overrides(cls, "_render_nested_template_fields"):
        return True
    own = [base for base in cls.__mro__ if operators.overrides(base, "__module__")]
    methods = [member for base in own for member in vars(base).values() if type(member) is FunctionType]
    names = (name for method in methods for name in getattr(method, "__wrapped__", method).__code__.co_names)
    return any("render" in name or name in ("Template", "from_string", "jinja2") for name in names)
