"""Every template can be rendered, and no braces are left over.

A template is first judged from its outline, which gives the best advice. If that finds no failure, it is rendered for
the Dag's next run. Then the rendered values are judged. Last come the braces that Airflow will never render.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType

import jinja2

from pytest_windtunnel.analysis import field_types, jinja, render_limits
from pytest_windtunnel.analysis.jinja import Reach
from pytest_windtunnel.analysis.renderings import Renderings, places_of
from pytest_windtunnel.analysis.sample_render import RenderError
from pytest_windtunnel.analysis.sample_run import sample_runs
from pytest_windtunnel.analysis.sent_values import SentValues, texts_in
from pytest_windtunnel.analysis.stand_ins import Opaque, readable
from pytest_windtunnel.analysis.task_code import TaskCode
from pytest_windtunnel.analysis.task_events import OPERATOR_METHOD, Body, Braces
from pytest_windtunnel.analysis.task_templates import FieldTemplate, TaskTemplates, Template
from pytest_windtunnel.analysis.template_fields import Fields, FieldText
from pytest_windtunnel.analysis.values import Places
from pytest_windtunnel.checks.shared import sent_places, upgrade_advice, wording
from pytest_windtunnel.compat import context, names, operators, rendering, timetables
from pytest_windtunnel.compat.context import Absence
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding, Gap
from pytest_windtunnel.parsing.search_path import ProjectLoader

_USE_RAW = "If the braces are not meant for Airflow, wrap them in {% raw %}...{% endraw %}."
# The objects of the context whose attributes are known, by each name that a template has for them.
_KNOWN_OBJECTS = {"ti": "ti", "task_instance": "ti", "dag_run": "dag_run", "dag": "dag"}
# How many parts of a read, as in `var.value.key`, the outline can judge. For any other name it is one.
_JUDGED_PARTS = {"params": 2, "var": 3, "conn": 2}
_INTERVAL_KEYS = ("data_interval_end", "data_interval_start")

_DOUBLE_BRACES = re.compile(r"\{\{-?\s*(?P<name>\w+)[^{}]*\}\}")
_SINGLE_BRACES = re.compile(
    r"(?<!\{)\{(?P<space> ?)(?P<name>\w+)((?:[.\[(]|\s*\|)[^{};\n]{0,80}?)?(?P=space)\}"
)
_FUNCTION_REPR = re.compile(r"<(bound method|built-in method|function) ([\w.<>]*\.)?(?P<name>\w+) (of|at) ")
_JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
# A quoted name, or the name of a function, in an error's text.
_NAME_IN_ERROR = re.compile(r"'(\w+)'|(\w+)\(\)")
# The arguments in which braces are only shown, or are rendered elsewhere.
_NOT_FOR_RENDERING = re.compile(
    r"doc(_\w+)?|default_args|params|map_index_template|.*display_name|_.*|kwargs_to_upstream"
)
_LONGEST_QUOTE = 80
_DEEPEST_ARGUMENT = 6


@dataclass(frozen=True)
class _TemplateFault:
    """What is wrong with a template, whichever task it is of."""

    # The words that follow the names of the field and the task.
    problem: str
    fix: str
    warning: bool = False
    # Its line in a template file or in a function. Without one, the finding stands at the task.
    places: Places = ()
    # The name or the file that is not there. A placeholder may have spelt it, or kept it out.
    absent: str = ""
    # The word that the finding is known by, if that is not `absent`.
    word: str = ""
    # Jinja's or Python's own error, which may quote a placeholder.
    error: str = ""
    # The line of the template that is at fault, if no word is.
    quote: str = ""
    # Whether it judges a number or a flag, which a placeholder may have been taken for.
    is_about_plain_value: bool = False
    # Whether one change to the Dag mends it in all tasks.
    is_of_whole_dag: bool = False


def check_file(file: ParsedFile) -> Iterator[Finding]:
    return file.check_each(_check)


def _check(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[Finding]:
    for field, fault in _faults_by_field(file, dag, task):
        place = file.place(task or dag, fault.places)
        cause = f"{place} {fault.problem}"
        if fault.is_of_whole_dag:
            cause = f"{dag.dag_id} {fault.fix}"
        finding = Finding(
            place,
            f"{field} of {wording.subject_of(dag, task)} {fault.problem}",
            fault.fix + _note_on_folder(file, dag, fault.places),
            warning=fault.warning,
            cause=cause,
            subject=wording.names_of(dag, task, field, fault.word or fault.absent),
            rests_on=Basis(
                about=(fault.absent, fault.error),
                absence=bool(fault.absent),
                plain_value=fault.is_about_plain_value,
            ),
        )
        words = fault.absent or fault.word or fault.quote
        if words and not fault.places and not fault.is_of_whole_dag:
            finding = sent_places.with_line_of_constant(file, finding, words)
        yield finding


def _note_on_folder(file: ParsedFile, dag: Dag, places: Places) -> str:
    """Says so if the fault is in a file that was found in place of one in the servers' folder."""
    if not places:
        return ""
    loader = file.shared(TaskTemplates).environment(dag).loader
    if isinstance(loader, ProjectLoader):
        for ours, servers in loader.stand_ins.items():
            if Path(places[0].path).is_relative_to(ours):
                return f" The file's folder is taken for {servers}, which is not on this machine."
    return ""


def _faults_by_field(
    file: ParsedFile, dag: Dag, task: Operator | None
) -> Iterator[tuple[str, _TemplateFault]]:
    """Each fault with the path of its field. Those that need the task's code come last, since reading that may fail."""
    task_templates = file.shared(TaskTemplates)
    fields = None
    if task:
        fields = task_templates.fields(task)
    if fields:
        yield from _absent_fields(fields)
    for notifier in task_templates.notifiers(dag, task):
        yield from _absent_fields(notifier.fields)
    templates = []
    for entry in task_templates.of(dag, task):
        templates.append(entry)
        for fault in file.shared(_TemplateJudge).faults(dag, task, entry.template):
            yield entry.field, fault
    if task:
        _note_gaps(file, task)
    if task and fields:
        yield from _objects_as_text(file, task)
        yield from _wrong_types(file, task)
        yield from _halved_braces(file, templates)
        body = file.shared(TaskCode).of(task)
        if not body.renders:
            yield from _unrendered_arguments(dag, task, fields, templates, body)
            yield from _unrendered_in_code(task, body)
        yield from _empty_interval(file, dag, templates, body)


def _absent_fields(fields: Fields) -> Iterator[tuple[str, _TemplateFault]]:
    for absent in fields.absent:
        problem = f"is in template_fields, but {absent.class_name} has no such attribute"
        fix = "Store the argument under the name that template_fields lists."
        yield absent.field, _TemplateFault(problem, fix)


class _TemplateJudge:
    """Finds the faults of each template once, since many tasks share a text. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._file = file
        self._in_outline: dict[Template, list[_TemplateFault]] = {}

    def faults(self, dag: Dag, task: Operator | None, template: Template) -> list[_TemplateFault]:
        faults = self._faults_in_outline(dag, template)
        if not _is_worth_rendering(template):
            return faults
        for part in (template, *template.included):
            if not all(fault.warning for fault in self._faults_in_outline(dag, part)):
                return faults
        renderings = self._file.shared(Renderings)
        error = renderings.of(dag, task, template).error
        if error is None:
            return faults
        # The next run is another one tomorrow.
        self._file.is_dated = True
        return [*faults, *_render_error(template, error, renderings.context(dag, task, template).values)]

    def _faults_in_outline(self, dag: Dag, template: Template) -> list[_TemplateFault]:
        if template not in self._in_outline:
            self._in_outline[template] = list(_faults_in_outline(self._file, dag, template))
        return self._in_outline[template]


# What a template's outline shows.


def _faults_in_outline(file: ParsedFile, dag: Dag, template: Template) -> Iterator[_TemplateFault]:
    environment = file.shared(TaskTemplates).environment(dag)
    if template.is_missing:
        yield _missing_file(file, template, environment)
    elif template.given_up == render_limits.NOT_UTF_8:
        yield _TemplateFault(
            f"needs the template file {template.text!r}, which is not saved as UTF-8",
            "Save it as UTF-8, without a byte order mark. Airflow reads no other encoding.",
            warning=template.is_conditional,
            places=template.included_at,
            word=template.text,
        )
    elif template.syntax_error:
        message = str(template.syntax_error.message)
        places = template.at(template.syntax_error.lineno)
        line = template.text.split("\n")[: template.syntax_error.lineno][-1]
        problem = f"is not valid Jinja: {message}"
        fix = f"Correct its syntax. {_USE_RAW}"
        yield _TemplateFault(problem, fix, places=places, error=message, quote=line.strip())
    yield from _unknown_helpers(template, environment)
    for read in template.outline.reads:
        if _must_exist(read, template, environment):
            fault = _fault_of_read(file, dag, template, read)
            if fault:
                yield replace(fault, places=template.at(read.line))


def _missing_file(file: ParsedFile, template: Template, environment: jinja2.Environment) -> _TemplateFault:
    name = template.text
    if name.strip():
        name = name.split()[-1]
    if name != template.text:
        problem = f"ends in {name!r}, so all of it is taken for the name of a template file"
        return _TemplateFault(problem, "End the text with a space.", places=template.included_at)
    assert isinstance(environment.loader, ProjectLoader)
    folders = environment.loader.given
    # A folder that is absent, or outside the project, may hold other files where the task runs.
    is_sure = all(_is_in_project(folder, file) for folder in folders) and not template.is_conditional
    fix = "Put it beside the Dag file or on its template_searchpath. If it is no template, add a space after it."
    if os.path.isabs(name):
        fix = "Give its path from the Dag file's folder, or from template_searchpath. Airflow takes no absolute one."
    for folder in folders:
        if not os.path.isdir(folder):
            fix += f" The folder {folder} is not on this machine."
    return _TemplateFault(
        f"needs the template file {name!r}, which was not found",
        fix,
        warning=not is_sure,
        places=template.included_at,
        absent=f"{name} in {folders}",
        word=name,
    )


def _is_in_project(folder: str, file: ParsedFile) -> bool:
    path = Path(os.path.abspath(folder))
    homes = (file.settings.root, Path(file.job.root).parent)
    return os.path.isdir(folder) and any(map(path.is_relative_to, homes))


def _unknown_helpers(template: Template, environment: jinja2.Environment) -> Iterator[_TemplateFault]:
    helpers = [use.node for use in template.outline.helpers]
    used = {helper.name for helper in helpers}
    for helper in helpers:
        if isinstance(helper, jinja2.nodes.Filter):
            kind = "filter"
            known = environment.filters.keys()
            advice = "Add it to the Dag's user_defined_filters."
        else:
            kind = "test"
            known = environment.tests.keys()
            advice = ""
        # A template with `"name" is filter` asks before it uses one.
        if helper.name not in known and kind not in used:
            yield _TemplateFault(
                f"uses the unknown {kind} {helper.name!r}",
                wording.suggestion(helper.name, known) + advice,
                places=template.at(helper.lineno),
                absent=helper.name,
            )


def _must_exist(read: jinja.Read, template: Template, environment: jinja2.Environment) -> bool:
    """Whether the read is of the context, and fails the task if its name is not there."""
    keys = template.readable.keys
    if keys is None or read.name in template.outline.assigned:
        return False
    if read.name in environment.globals and read.name not in keys:
        return False
    is_strict = issubclass(environment.undefined, jinja2.StrictUndefined)
    return is_strict and read.reach is not Reach.GUARDED and bool(read.required_path)


def _fault_of_read(file: ParsedFile, dag: Dag, template: Template, read: jinja.Read) -> _TemplateFault | None:
    is_conditional = template.is_conditional or read.reach is not Reach.SURE
    fault = _date_of_undated_run(dag, read, is_conditional=is_conditional)
    if fault:
        return fault
    keys = template.readable.keys or frozenset()
    if read.name not in keys:
        environment = file.shared(TaskTemplates).environment(dag)
        return _unknown_name(read.name, keys.union(environment.globals))
    match read.required_path:
        case ("params", param, *_):
            return _undeclared_param(dag, template, param, is_conditional=is_conditional)
        case ("dag_run", "conf", key, *_):
            return _conf_of_scheduled_run(dag, key)
        case ("var", member, *_):
            return _unknown_member_of_var(member)
        case ("macros", macro, *_):
            return _unknown_macro(macro)
        case (name, attribute, *_) if name in _KNOWN_OBJECTS:
            return _unknown_attribute(file, dag, name, attribute)
    return None


def _date_of_undated_run(dag: Dag, read: jinja.Read, *, is_conditional: bool) -> _TemplateFault | None:
    if read.name in context.DATE_KEYS:
        name = read.name
    # The run's own attribute is None, so only a read of something within it fails.
    elif read.path[:2] == ("dag_run", "logical_date") and len(read.path) > 2:
        name = "dag_run.logical_date"
    else:
        return None
    undated_runs = timetables.undated_runs(dag)
    fix = upgrade_advice.for_context_key(name, Absence.UNDATED)
    if undated_runs == "all":
        return _TemplateFault(f"reads {name!r}, {Absence.UNDATED.value}", fix, warning=is_conditional)
    if undated_runs == "some":
        problem = f"reads {name!r}, but the runs that assets start have no logical date"
        return _TemplateFault(problem, fix, warning=True)
    return None


def _unknown_name(name: str, known: frozenset[str]) -> _TemplateFault:
    absence = context.absence(name)
    problem = f"reads {name!r}, {absence.value}"
    if absence is Absence.REMOVED:
        return _TemplateFault(problem, upgrade_advice.for_context_key(name), word=name)
    fix = wording.suggestion(name, known) + f"Declare it in params or user_defined_macros. {_USE_RAW}"
    return _TemplateFault(problem, fix, absent=name)


def _undeclared_param(
    dag: Dag, template: Template, name: str, *, is_conditional: bool
) -> _TemplateFault | None:
    declared = template.readable.params
    if declared is None or name in declared or _is_method_of_dict(name):
        return None
    # Whoever starts a run by hand can supply it in the conf.
    is_sure = timetables.runs_unasked(dag) and not is_conditional
    return _TemplateFault(
        f"reads the param {name!r}, which is not declared",
        wording.suggestion(name, declared) + "Declare it in params, or give it a `| default(...)`.",
        warning=not is_sure,
        absent=name,
    )


def _conf_of_scheduled_run(dag: Dag, key: str) -> _TemplateFault | None:
    if _is_method_of_dict(key) or not timetables.runs_unasked(dag):
        return None
    return _TemplateFault(
        f"reads dag_run.conf[{key!r}], but the runs that Airflow starts have no conf",
        "Use dag_run.conf.get(...), or declare a param with a default. If only people start the Dag, "
        "set schedule=None.",
        warning=True,
        is_of_whole_dag=True,
    )


def _unknown_member_of_var(name: str) -> _TemplateFault | None:
    if name in ("value", "json") or _is_method_of_dict(name):
        return None
    return _TemplateFault(
        f"reads var.{name}, which does not exist", f"Write var.value.{name} or var.json.{name}."
    )


def _unknown_macro(name: str) -> _TemplateFault | None:
    if name in context.macro_names():
        return None
    suggestion = wording.suggestion(name, context.macro_names())
    return _TemplateFault(
        f"reads macros.{name}, which neither Airflow nor a plugin defines",
        suggestion,
        # Unless it is a typing error, a plugin that only production has may add it.
        warning=not suggestion,
        absent=name,
    )


def _unknown_attribute(file: ParsedFile, dag: Dag, name: str, attribute: str) -> _TemplateFault | None:
    run = file.shared(sample_runs)[dag.dag_id]
    key = _KNOWN_OBJECTS[name]
    if not run.lacks(key, attribute):
        return None
    advice = upgrade_advice.for_attribute(run.real_object(key), attribute)
    return _TemplateFault(f"reads {name}.{attribute}, {advice.problem}", advice.fix, absent=attribute)


def _is_method_of_dict(name: str) -> bool:
    return hasattr({}, name)


# What rendering shows.


def _is_worth_rendering(template: Template) -> bool:
    """Whether rendering could show more than the outline has, which has judged plain names, params and keys."""
    if template.is_included:
        return False
    if template.outline.computes or template.outline.includes:
        return True
    return any(len(read.path) > _JUDGED_PARTS.get(read.name, 1) for read in template.outline.reads)


def _render_error(
    template: Template, found: RenderError, values: Mapping[str, object]
) -> Iterator[_TemplateFault]:
    text = str(found.error).partition("\n")[0]
    found_names = _NAME_IN_ERROR.findall(text) or [("", "")]
    quoted, function = found_names[-1]
    # The template asks whether that name is there, so a real run may take another way.
    for part in (template, *template.included):
        if any(read.reach is Reach.GUARDED and quoted in read.path for read in part.outline.reads):
            return
    fix = "The task fails with this error before it starts."
    if quoted:
        fix = wording.suggestion(quoted, _attributes_beside(quoted, template, values)) + fix
    yield _TemplateFault(
        f"cannot be rendered: {type(found.error).__name__}: {readable(text)}",
        fix,
        warning=not found.is_sure,
        places=places_of(template, found.place),
        word=quoted or function,
        error=text,
    )


def _attributes_beside(attribute: str, template: Template, values: Mapping[str, object]) -> list[str]:
    """The public attributes of the context's object from which the template first reads this one."""
    for read in template.outline.reads:
        if read.path[1:2] == (attribute,):
            owner = values.get(read.name)
            if isinstance(owner, Opaque):
                owner = owner.real
            return [name for name in dir(owner) if not name.startswith("_")]
    return []


def _note_gaps(file: ParsedFile, task: Operator) -> None:
    subject = wording.subject_of(task.dag, task)
    for field in file.shared(SentValues).of(task).fields:
        if field.is_given_up:
            reason = f"{field.name}: {field.not_rendered}"
            file.gaps.append(Gap("with templates that were not rendered", subject, reason, file.origin(task)))


# What the rendered values show.


def _objects_as_text(file: ParsedFile, task: Operator) -> Iterator[tuple[str, _TemplateFault]]:
    """Finds the repr of one of Airflow's stand-ins, or of a function, in what a task sends."""
    for field in file.shared(SentValues).of(task).fields:
        for text in texts_in(field.value):
            stand_in = rendering.STAND_IN_REPR.search(text)
            if stand_in and stand_in[0] not in file.source_text:
                name = stand_in["name"] or stand_in["plain"]
                problem = f"holds the text of Airflow's own {name}, and not the value that it stands for"
                fix = "Pass the object as the whole value, or build the text in a task or in a template."
                yield field.name, _TemplateFault(problem, fix, word=name)
            function = _FUNCTION_REPR.search(text)
            if function and function[0] not in file.source_text:
                problem = f"holds the text of the function {function['name']!r}, and not its result"
                fix = f"Call it: {function['name']}()."
                yield field.name, _TemplateFault(problem, fix, warning=True, word=function["name"])


def _wrong_types(file: ParsedFile, task: Operator) -> Iterator[tuple[str, _TemplateFault]]:
    for field in file.shared(SentValues).of(task).fields:
        mismatch = field_types.mismatch_of(task, field)
        if mismatch is None:
            continue
        kind = type(mismatch.value).__name__
        fix = f"Give it {mismatch.wanted}."
        if isinstance(mismatch.value, str):
            kind = "str"
            fix += " A template gives a text, unless the Dag has render_template_as_native_obj=True."
        elif mismatch.is_stray_comma:
            fix = "Remove the comma after the value, which makes it a tuple."
        elif rendering.is_native(task):
            fix += " With render_template_as_native_obj, a text that spells a number or a list becomes one."
        problem = f"is of type {kind}, but {operators.class_of(task).__name__} takes {mismatch.wanted}"
        fault = _TemplateFault(
            problem, fix, warning=not mismatch.is_sure, word="type", is_about_plain_value=True
        )
        yield mismatch.name, fault


# Templates that render without an error, and give what was not meant.


def _halved_braces(file: ParsedFile, templates: list[FieldTemplate]) -> Iterator[tuple[str, _TemplateFault]]:
    """Finds `{ ds }` where `{{ ds }}` went through an f-string or `.format()`."""
    fix = "An f-string or .format() halves braces. Double them again, or use a plain string."
    for field, template in templates:
        is_from_file = template.path or template.included_at
        if is_from_file or template.syntax_error:
            continue
        outside_tags = _JINJA_TAG.sub("", template.text)
        for match in _SINGLE_BRACES.finditer(outside_tags):
            if context.is_key_on_any_version(match["name"]) and _was_template(match, file.source_text):
                yield field, _TemplateFault(f"holds {match[0]!r}, which is not a template", fix, warning=True)


def _was_template(match: re.Match[str], source: str) -> bool:
    """Whether single braces were written as a template. `{ds}` may well be meant for `str.format`."""
    text = match[0]
    is_doubled_in_source = "{" + text + "}" in source
    is_single_in_source = re.search(rf"(?<!\{{){re.escape(text)}", source) is not None
    has_spaces = bool(match["space"])
    signs = [is_doubled_in_source, not is_single_in_source, has_spaces]
    return signs.count(True) >= 2


def _unrendered_arguments(
    dag: Dag, task: Operator, fields: Fields, templates: list[FieldTemplate], body: Body
) -> Iterator[tuple[str, _TemplateFault]]:
    """Finds templates in what is no templated field, and in params and macros, whose values are not rendered again."""
    reads = []
    for entry in templates:
        reads += entry.template.outline.reads
    candidates = list(fields.passed_over)
    candidates += _texts_outside_fields(task, fields)
    candidates += _texts_of_params(dag, task, reads, body)
    candidates += _texts_of_macros(dag, reads)
    for candidate in candidates:
        quote = _airflow_template_in(candidate.text)
        if quote and not _renders_for_itself(operators.class_of(task)):
            yield candidate.field, _never_rendered(quote)


def _texts_outside_fields(task: Operator, fields: Fields) -> Iterator[FieldText]:
    given = dict(operators.given(task))
    if not operators.expands_callable(task):
        for arguments in operators.expansions(task) or ():
            given.update(arguments)
    for name, value in given.items():
        if type(value) not in (str, list, tuple, dict) or name in task.template_fields:
            continue
        for text in _texts_with_braces(value):
            if not _NOT_FOR_RENDERING.fullmatch(name) and not _is_copied_to_field(text, task, fields):
                yield FieldText(name, text)


def _is_copied_to_field(text: str, task: Operator, fields: Fields) -> bool:
    """Whether the constructor put the text in a templated field. One of the user's may have built more around it."""
    if operators.overrides(operators.class_of(task), "__init__"):
        return any(text in rendered.text for rendered in fields.texts)
    return any(text == rendered.text for rendered in fields.texts)


def _texts_of_params(dag: Dag, task: Operator, reads: list[jinja.Read], body: Body) -> Iterator[FieldText]:
    """The texts with braces in the params that the task's templates or code read."""
    if "params" in task.template_fields:
        return
    used = set(body.params_read)
    for read in reads:
        if read.name == "params" and len(read.path) > 1:
            used.add(read.path[1])
    for name in sorted(used):
        for text in _texts_with_braces(_default_of_param(dag, task, name)):
            yield FieldText(f"params[{name!r}]", text)


def _default_of_param(dag: Dag, task: Operator, name: str) -> object:
    for declared in (task.params, dag.params):
        if declared and name in declared:
            if not hasattr(declared, "get_param"):
                return None
            return declared.get_param(name).value
    return None


def _texts_of_macros(dag: Dag, reads: list[jinja.Read]) -> Iterator[FieldText]:
    """The texts with braces in the Dag's own macros that the task's templates read."""
    macros = dag.user_defined_macros or {}
    # The context's own keys come before the macros.
    used = {read.name for read in reads if read.name in macros} - context.keys()
    for name in sorted(used):
        for text in _texts_with_braces(macros[name]):
            yield FieldText(f"user_defined_macros[{name!r}]", text)


def _texts_with_braces(value: object, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        if "{{" in value:
            yield value
        return
    if type(value) is dict:
        value = list(value.values())
    if (type(value) is list or type(value) is tuple) and depth < _DEEPEST_ARGUMENT:
        for member in value:
            yield from _texts_with_braces(member, depth + 1)


@functools.cache
def _renders_for_itself(cls: type) -> bool:
    """Whether an operator's own methods seem to render something, so that any of its arguments may be a template."""
    if operators.overrides(cls, names.spelling("render_nested_fields")):
        return True
    used: set[str] = set()
    for base in cls.__mro__:
        if operators.overrides(base, "__module__"):
            for member in vars(base).values():
                if type(member) is FunctionType:
                    used.update(getattr(member, "__wrapped__", member).__code__.co_names)
    return any("render" in name or name in ("Template", "from_string", "jinja2") for name in used)


def _unrendered_in_code(task: Operator, body: Body) -> Iterator[tuple[str, _TemplateFault]]:
    """Finds templates in the strings of a task's function or callbacks."""
    # Airflow renders the command that `@task.bash` returns, and what any task returns for `expand_kwargs`.
    if rendering.returned_field(task):
        return
    if any(operators.expansions(child) is None for child in task.downstream_list):
        return
    # The first mention of each in each function is enough.
    first_mentions = {}
    for braces in reversed(body.all(Braces)):
        site = braces.site
        quote = _airflow_template_in(braces.text)
        if quote and site.is_reached and site.argument != OPERATOR_METHOD:
            first_mentions[site.function, quote] = site.places
    for (function, quote), places in first_mentions.items():
        yield f"the body of {function}()", _never_rendered(quote, places)


def _airflow_template_in(text: str) -> str | None:
    """The first `{{ ... }}` that is about Airflow's context, and so is not meant for dbt, Go or Helm."""
    for match in _DOUBLE_BRACES.finditer(text):
        quote = match[0]
        is_dbts_var = re.match(r"\W*var\(", quote)
        if context.is_key_on_any_version(match["name"]) and len(quote) <= _LONGEST_QUOTE and not is_dbts_var:
            return quote
    return None


def _never_rendered(quote: str, places: Places = ()) -> _TemplateFault:
    return _TemplateFault(
        f"holds {quote!r}, which Airflow never renders",
        "Only template_fields are rendered, and only once. Move it into one, or read the context.",
        warning=True,
        places=places,
    )


def _empty_interval(
    file: ParsedFile, dag: Dag, templates: list[FieldTemplate], body: Body
) -> Iterator[tuple[str, _TemplateFault]]:
    """Finds a task that reads both ends of a data interval which its schedule leaves empty."""
    fields_by_key = {}
    for field, template in templates:
        for read in template.outline.reads:
            fields_by_key[read.name] = field
    if not all(key in fields_by_key or key in body.keys_read for key in _INTERVAL_KEYS):
        return
    run = file.next_run(dag)
    if not run or run.data_interval.start != run.data_interval.end:
        return
    fault = _TemplateFault(
        "reads data_interval_start and data_interval_end, which this Dag's schedule makes the same moment",
        "Use CronDataIntervalTimetable or DeltaDataIntervalTimetable, or give the timetable an `interval`.",
        warning=True,
    )
    field = fields_by_key.get("data_interval_end") or fields_by_key.get("data_interval_start") or "the code"
    yield field, fault
