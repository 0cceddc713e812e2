"""The functions of tasks, and callbacks, can be called and can do their work.

`analysis/task_code` walks each function and notes events. Each event is judged twice here: for what Airflow does not
give a task or does not let it do, and then for what Python itself will refuse. `analysis/loose_code` adds the names and
the calls that are wrong in code that no task is seen to reach.
"""

from __future__ import annotations

import datetime
import inspect
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from types import FunctionType

from pytest_windtunnel.analysis.isolated_code import outer_names
from pytest_windtunnel.analysis.late_binding import late_reads
from pytest_windtunnel.analysis.libraries import Libraries, MissingName
from pytest_windtunnel.analysis.loose_code import faults_in_loose_code
from pytest_windtunnel.analysis.members import Members
from pytest_windtunnel.analysis.sample_run import sample_runs
from pytest_windtunnel.analysis.signatures import find_misfit
from pytest_windtunnel.analysis.task_code import TaskCode
from pytest_windtunnel.analysis.task_events import (
    PYTHON_CALLABLE,
    AbsentJsonKey,
    AbsentKey,
    AbsentKeyword,
    AbsentParam,
    AttributeRead,
    Call,
    DeadHandler,
    Event,
    FileRead,
    IdleOperator,
    Import,
    LostLogLine,
    MemberRead,
    MistypedDefault,
    Refusal,
    ReplacedDefault,
    Runtime,
    Site,
    Unbound,
    UndefinedName,
    UnsetLocal,
)
from pytest_windtunnel.analysis.users_modules import live_program, read_ahead
from pytest_windtunnel.analysis.values import Function, Made, Named, is_class
from pytest_windtunnel.checks.shared import upgrade_advice, wording
from pytest_windtunnel.compat import context, library, names, operators
from pytest_windtunnel.compat.context import Absence
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding, Gap, Location

# What Airflow passes to a callback, by the number of arguments.
_CALLBACK_ARGUMENTS = {1: "the context", 2: "the context and the result", 5: "five arguments"}
_DATA_TYPES = (int, float, bool, list, dict, tuple)


@dataclass(frozen=True)
class _CodeFault:
    """What is wrong at one place in a function."""

    # The words that follow the names of the function and the task.
    problem: str
    fix: str
    warning: bool = False
    # The key, param or argument that is not there. A placeholder may have spelt it, or kept it out.
    absent: str = ""
    # Otherwise the wrong word. A function gets one finding for it, however often it stands there.
    word: str = ""


def read_helper(source: bytes) -> None:
    read_ahead(source)


def check_file(file: ParsedFile) -> Iterator[Finding]:
    told = set()
    for finding in file.check_each(_check):
        told.add(_identity(finding))
        yield finding
    yield from _variables_read_late(file)
    # What a failed import has left behind says nothing about the modules.
    if file.dags or not file.failures:
        for finding in _faults_that_no_task_reaches(file):
            if _identity(finding) not in told:
                told.add(_identity(finding))
                yield finding


def _identity(finding: Finding) -> tuple[str, ...]:
    innermost = finding.location.via or finding.location
    return (innermost.path, *finding.subject_at_helper)


def _check(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[Finding]:
    if task:
        yield from _names_from_outside(file, dag, task)
        yield from _environment_that_is_not_text(file, dag, task)
    _note_gaps(file, dag, task)
    first_of_each: dict[object, tuple[Site, _CodeFault]] = {}
    for event, fault in _faults_in_events(file, dag, task):
        key = (event.site.function, _what_is_wrong(event, fault))
        _, earlier = first_of_each.setdefault(key, (event.site, fault))
        if earlier.warning and not fault.warning:
            first_of_each[key] = (event.site, fault)
    for site, fault in first_of_each.values():
        yield _finding(file, dag, task, site, fault)


def _what_is_wrong(event: Event, fault: _CodeFault) -> object:
    """What makes two faults of one function the same one."""
    # The task ends at the first use of a None, and the later ones are mostly of the same value.
    if type(event) is Refusal and event.is_of_none:
        return None
    return fault.word or fault


def _faults_in_events(
    file: ParsedFile, dag: Dag, task: Operator | None
) -> Iterator[tuple[Event, _CodeFault]]:
    events = _events_to_judge(file, dag, task)
    # Code that changes where imports look may find anything there.
    changes_import_path = any(map(_reads_sys_path, events))
    places_with_faults = set()
    for event in events:
        # A call that does not fit is refused too.
        if type(event) is Refusal and event.site.places in places_with_faults:
            continue
        fault = _refused_by_airflow(file, dag, event) or _trap_of_airflow(event)
        if not fault and not (changes_import_path and _depends_on_imports(event)):
            fault = _refused_by_python(file, event)
            if fault and _may_get_by(task, event):
                fault = replace(fault, warning=True)
        if fault:
            places_with_faults.add(event.site.places)
            yield event, fault


def _faults_that_no_task_reaches(file: ParsedFile) -> Iterator[Finding]:
    for event in faults_in_loose_code(file):
        fault = _refused_by_python(file, event)
        if not fault:
            continue
        path, line = event.site.places[0]
        place = Location(path, line)
        if not file.locator.in_file(path):
            place = Location(file.path, via=place)
        function, word = _subject_at_helper(file, event.site, fault)
        yield Finding(
            place,
            f"{function}() {fault.problem}",
            fault.fix,
            warning=True,
            subject=(function, word),
            subject_at_helper=(function, word),
        )


def _note_gaps(file: ParsedFile, dag: Dag, task: Operator | None) -> None:
    for reason in sorted(file.shared(TaskCode).of(task or dag).limits):
        subject = wording.subject_of(dag, task)
        file.gaps.append(Gap("with code that was not followed", subject, reason, file.origin(task or dag)))


def _events_to_judge(file: ParsedFile, dag: Dag, task: Operator | None) -> list[Event]:
    events = file.shared(TaskCode).of(task or dag).events
    if task and _is_isolated(task):
        # The other interpreter may have another Airflow, or none, so only the call of the function is judged.
        return [event for event in events if event.site.argument != PYTHON_CALLABLE or type(event) is Unbound]
    return events


def _is_isolated(task: Operator) -> bool:
    """Whether the task sends only the source of its function to another interpreter."""
    classes = map(names.spelling, ("OtherPythonOperator", "DockerTask", "KubernetesTask"))
    return operators.is_a(task, *classes)


def _reads_sys_path(event: Event) -> bool:
    return type(event) is AttributeRead and event.owner is sys and event.name == "path"


def _depends_on_imports(event: Event) -> bool:
    """Whether the event is an import, or a use of what only an import at run time will give."""
    if isinstance(event, AttributeRead):
        return type(event.owner) is Named
    if isinstance(event, Call):
        return type(event.callee) is Named
    if isinstance(event, MemberRead):
        return type(event.owner) is Made and type(event.owner.maker) is Named
    return isinstance(event, Import)


def _may_get_by(task: Operator | None, event: Event) -> bool:
    """Whether what Python refuses here may never happen on a worker."""
    doubt = event.site.doubt
    if doubt.handed_on or doubt.optional or doubt.elsewhere:
        return True
    # An executor's settings may give the task another image, with other libraries.
    return bool(task and task.executor_config) and _depends_on_imports(event)


def _finding(file: ParsedFile, dag: Dag, task: Operator | None, site: Site, fault: _CodeFault) -> Finding:
    place = file.place(task or dag, site.places)
    relation = "in"
    if site.is_callback:
        relation = f"as {site.argument} of"
    return Finding(
        place,
        f"{site.function}() {relation} {wording.subject_of(dag, task)} {fault.problem}",
        fault.fix,
        warning=fault.warning,
        cause=f"{place.via or place} {fault.problem}",
        subject=wording.names_of(dag, task, site.function, fault.word or fault.absent),
        subject_at_helper=_subject_at_helper(file, site, fault),
        rests_on=Basis(about=fault.absent, absence=bool(fault.absent)),
    )


def _subject_at_helper(file: ParsedFile, site: Site, fault: _CodeFault) -> tuple[str, ...]:
    # With no place, the fault is in how one task calls its function.
    if not site.places:
        return ()
    function = file.shared(live_program).name_at(site.places[0]) or "lambda"
    return (function, fault.word or fault.absent or fault.problem)


# What Airflow does not give a task, or does not let it do.


def _refused_by_airflow(file: ParsedFile, dag: Dag, event: Event) -> _CodeFault | None:
    if event.site.doubt.elsewhere:
        return _refused_elsewhere(file, dag, event)
    if not event.site.is_reached:
        return None
    # An operator that never runs raises nothing, so a handler does not make it right.
    if isinstance(event, IdleOperator):
        return _idle_operator(event)
    if event.site.doubt.caught:
        return None
    match event:
        case Unbound():
            return _cannot_be_called(event)
        case AbsentKey():
            return _absent_key(event)
        case AbsentParam():
            return _undeclared_param(event)
        case AttributeRead():
            return _absent_attribute_of_context(file, dag, event) or _reads_database_engine(event)
        case Call():
            return _queries_database(event) or _trigger_out_of_reach(file, event.callee)
    return None


def _refused_elsewhere(file: ParsedFile, dag: Dag, event: Event) -> _CodeFault | None:
    """On a branch that only other values lead to. A task may then have other arguments and params as well."""
    is_for_any_values = type(event) in (AttributeRead, Call) or (
        type(event) is AbsentKey and context.absence(event.key) is Absence.REMOVED
    )
    if not is_for_any_values:
        return None
    site = event.site._replace(doubt=event.site.doubt._replace(elsewhere=False))
    fault = _refused_by_airflow(file, dag, replace(event, site=site))
    if fault:
        return replace(fault, warning=True)
    return None


def _idle_operator(idle: IdleOperator) -> _CodeFault:
    if idle.is_function:
        return _CodeFault(
            f"calls the task {idle.name}(), which builds an operator and runs nothing",
            f"Call it in the Dag's body, or call {idle.name}.function(...) to run its code here.",
        )
    return _CodeFault(
        f"builds {idle.name}, and never executes it",
        "Make it a task of the Dag, use its hook, or call .execute(context) on it.",
    )


def _cannot_be_called(call: Unbound) -> _CodeFault:
    problem = f"cannot be called: {call.problem}"
    if call.callback_arguments:
        passed = _CALLBACK_ARGUMENTS[call.callback_arguments]
        return _CodeFault(
            problem, f"Airflow passes it only {passed}. Bind anything else with functools.partial."
        )
    if call.absence is not Absence.UNKNOWN:
        fix = upgrade_advice.for_context_key(call.key, call.absence)
        return _CodeFault(f"{problem}, {call.absence.value}", fix)
    fix = "Make the function's parameters agree with op_args and op_kwargs."
    if call.unused:
        fix = f"It takes no {', '.join(map(repr, call.unused))}. {fix}"
    return _CodeFault(problem, fix, absent=call.key)


def _absent_key(read: AbsentKey) -> _CodeFault | None:
    absence = context.absence(read.key)
    is_sure = read.raises and not read.site.doubt.conditional
    # A condition may have asked what kind of run this is, and a None may be expected.
    if absence is Absence.UNDATED and not is_sure:
        return None
    verb = "gets None for"
    if read.raises:
        verb = "reads"
    problem = f"{verb} {read.key!r}, {absence.value}"
    if absence is Absence.UNKNOWN:
        fix = wording.suggestion(read.key, context.keys()) + "Pass it in op_kwargs, or read it from params."
        return _CodeFault(problem, fix, warning=not is_sure, absent=read.key)
    fix = upgrade_advice.for_context_key(read.key, absence)
    return _CodeFault(problem, fix, warning=not read.raises, word=read.key)


def _undeclared_param(read: AbsentParam) -> _CodeFault | None:
    if read.site.doubt.conditional:
        return None
    fix = wording.suggestion(read.name, read.declared) + "Declare it in params, or read it with .get()."
    return _CodeFault(f"reads the param {read.name!r}, which is not declared", fix, absent=read.name)


def _absent_attribute_of_context(file: ParsedFile, dag: Dag, read: AttributeRead) -> _CodeFault | None:
    if type(read.owner) is Runtime:
        key = read.owner.value
    elif read.owner is dag:
        key = "dag"
    else:
        return None
    run = file.shared(sample_runs)[dag.dag_id]
    if not run.lacks(key, read.name):
        return None
    advice = upgrade_advice.for_attribute(run.real_object(key), read.name)
    return _CodeFault(f"reads {key}.{read.name}, {advice.problem}", advice.fix, word=read.name)


def _reads_database_engine(read: AttributeRead) -> _CodeFault | None:
    if not library.ORM_IS_BLOCKED:
        return None
    is_member_of_engine = type(read.owner) is Named and read.owner.name == library.ENGINE
    if is_member_of_engine or library.is_engine(read.owner, read.name):
        return _has_no_database("settings.engine")
    return None


def _queries_database(call: Call) -> _CodeFault | None:
    if not library.ORM_IS_BLOCKED:
        return None
    name = None
    if type(call.callee) is Function:
        if "provide_session" in map(library.name_of, call.callee.decorators):
            name = call.callee.name
    elif call.arguments.is_exact:
        name = library.database_access(
            call.callee, len(call.arguments.positional), call.arguments.named.items
        )
    if name:
        return _has_no_database(name)
    return None


def _has_no_database(name: str) -> _CodeFault:
    fix = upgrade_advice.for_query(name, context.object_class("ti"))
    return _CodeFault(f"uses {name}, but Airflow 3 gives it no access to the metadata database", fix)


def _trigger_out_of_reach(file: ParsedFile, callee: object) -> _CodeFault | None:
    """Finds a trigger whose class is in the Dag folder, which Airflow 3's triggerer does not have on its path."""
    if AIRFLOW < (3, 0) or not is_class(callee) or "BaseTrigger" not in operators.lineage(callee):
        return None
    path = getattr(sys.modules.get(callee.__module__), "__file__", None)
    if not path or path not in file.user_code:
        return None
    package = callee.__module__.partition(".")[0]
    if package == "airflow" or PathFinder.find_spec(package, list(file.import_path)):
        return None
    return _CodeFault(
        f"defers to {callee.__name__}, which the triggerer cannot import from the Dag folder",
        "Move the class to the plugins folder or to an installed package.",
        warning=True,
        word=callee.__name__,
    )


# What Airflow does otherwise than the code expects. The task may well succeed, so these are warnings.


def _trap_of_airflow(event: Event) -> _CodeFault | None:
    if event.site.doubt.muted:
        return None
    match event:
        case ReplacedDefault():
            return _replaced_default(event)
        case MistypedDefault():
            return _mistyped_default(event)
        case DeadHandler():
            return _dead_handler()
        case AbsentJsonKey() if event.site.lets_through(KeyError):
            return _absent_json_key(event)
    return None


def _replaced_default(parameter: ReplacedDefault) -> _CodeFault:
    return _CodeFault(
        f"never gets its default for {parameter.name!r}, since Airflow passes the context's key of that name",
        "Give the parameter another name.",
        warning=True,
        word=parameter.name,
    )


def _mistyped_default(lookup: MistypedDefault) -> _CodeFault:
    variable = "a Variable"
    if lookup.key:
        variable = f"the Variable {lookup.key!r}"
    if lookup.default_type is str:
        problem = f"gives {variable} text for its default, but its value will be decoded from JSON"
        fix = "deserialize_json leaves the default as it is. Give a dict or a list."
    else:
        problem = (
            f"gives {variable} a default of type {lookup.default_type.__name__}, but its value will be text"
        )
        fix = "Pass deserialize_json=True, or convert the value."
    return _CodeFault(problem, fix, warning=True, word=lookup.key or "Variable")


def _dead_handler() -> _CodeFault:
    return _CodeFault(
        "catches KeyError around Variable.get(), which raises AirflowRuntimeError for a missing Variable",
        "Pass default=... to Variable.get().",
        warning=True,
        word="KeyError",
    )


def _absent_json_key(read: AbsentJsonKey) -> _CodeFault:
    return _CodeFault(
        f"reads the key {read.key!r} of the Variable {read.variable!r}, which its exported value lacks",
        wording.suggestion(read.key, read.known) + "If production's value has it, add it to the export file.",
        warning=True,
        absent=read.key,
    )


def _variables_read_late(file: ParsedFile) -> Iterator[Finding]:
    for read in late_reads(file):
        first = read.uses[0]
        site = Site(first.function.__name__, first.argument, (read.place,))
        fault = _CodeFault(
            f"reads {read.name!r} after its loop has ended, so {len(read.uses)} tasks all get the last value",
            f"Pass it as an argument, or bind it with a default such as {read.name}={read.name}.",
            warning=True,
            word=read.name,
        )
        yield _finding(file, first.dag, first.task, site, fault)


# What Python will refuse: a name, an import, an attribute, a call or an operation.


def _refused_by_python(file: ParsedFile, event: Event) -> _CodeFault | None:
    site = event.site
    match event:
        case UndefinedName() if not site.expects(NameError):
            return _under_handlers(site, NameError, _undefined_name(event))
        case UnsetLocal() if site.is_reached and not site.expects(UnboundLocalError):
            return _under_handlers(site, UnboundLocalError, _unset_local(event))
        case Import() if not site.doubt.muted and not issubclass(ImportError, site.doubt.swallowed):
            return _missing_import(file, event)
        case AttributeRead() if not site.expects(AttributeError):
            return _under_handlers(site, AttributeError, _missing_attribute(file, event))
        case MemberRead() if not site.expects(AttributeError):
            return _under_handlers(site, AttributeError, _missing_member(file, event))
        case AbsentKeyword() if site.lets_through(KeyError):
            return _absent_keyword(event)
        case Call() if not site.expects(TypeError):
            return _under_handlers(site, TypeError, _wrong_arguments(file, event))
        case Refusal() if site.is_reached and not site.expects(type(event.error)):
            return _refused_operation(event)
        case LostLogLine() if not site.doubt.muted:
            return _lost_log_line(event)
        case FileRead() if site.lets_through(FileNotFoundError):
            return _missing_file(file, event)
    return None


def _under_handlers(site: Site, error: type[Exception], fault: _CodeFault | None) -> _CodeFault | None:
    """The fault, as a warning if a handler of any exception lets the task go on without the work."""
    if fault and issubclass(error, site.doubt.swallowed):
        return replace(fault, warning=True)
    return fault


def _undefined_name(read: UndefinedName) -> _CodeFault:
    fix = "Import or define it."
    # The name of a module is spelt right, and only its import was forgotten.
    if read.name not in sys.stdlib_module_names:
        fix = wording.suggestion(read.name, read.known) + fix
    return _CodeFault(
        f"uses {read.name!r}, which is not defined", fix, warning=not read.is_sure, word=read.name
    )


def _unset_local(read: UnsetLocal) -> _CodeFault:
    problem = f"reads {read.name!r}, which this task has not set by then"
    if not read.is_sure:
        problem = f"reads {read.name!r}, which is set on only some of the paths that lead there"
    return _CodeFault(
        problem,
        "Give it a value before any branch, or pass it as an argument.",
        warning=not read.is_sure or read.site.doubt.branched,
        word=read.name,
    )


def _refused_operation(refusal: Refusal) -> _CodeFault | None:
    error = refusal.error
    doubt = refusal.site.doubt
    is_about_types = isinstance(error, TypeError | AttributeError)
    is_swallowed = isinstance(error, doubt.swallowed)
    # Code often tries a value, or a key, and is ready for it to be wrong.
    if is_swallowed and not is_about_types:
        return None
    fix = "Correct the expression, or convert the value first."
    if refusal.is_of_none:
        fix = "The value is None for this task. Give it one, or test for None first."
    elif refusal.name:
        public = [name for name in refusal.known if not name.startswith("_")]
        fix = wording.suggestion(refusal.name, public).strip() or fix
    # A branch may be taken only where the value is another.
    may_be_guarded = doubt.branched and (refusal.is_of_none or not is_about_types)
    return _CodeFault(
        f"evaluates `{refusal.source}`, which raises {type(error).__name__}: {error}",
        fix,
        warning=is_swallowed or may_be_guarded,
        word=refusal.source,
    )


def _lost_log_line(call: LostLogLine) -> _CodeFault:
    return _CodeFault(
        f"logs with `{call.source}`, and the line is lost: {call.error}",
        "A logger does not join its arguments as print() does. Give the message a %s for each.",
        warning=True,
        word=call.source,
    )


def _missing_file(file: ParsedFile, read: FileRead) -> _CodeFault | None:
    root = str(file.settings.root)
    is_in_project = read.path.startswith((f"{root}/", f"{file.job.root}/")) and read.path in file.user_code
    if not is_in_project or os.path.lexists(read.path) or _may_be_written(file, read.path):
        return None
    return _CodeFault(
        f"opens {read.path}, which is not there",
        "Correct the path, or add the file. If a deployment or another Dag makes it, ignore this.",
        warning=True,
        word=os.path.relpath(read.path, root),
    )


def _may_be_written(file: ParsedFile, path: str) -> bool:
    """Whether a task of the file does more with the path, or its folder, than read it."""
    name = os.path.basename(path)
    for dag in file.dags:
        for task in dag.tasks:
            if not file.shared(TaskCode).of(task).paths_used.isdisjoint((path, os.path.dirname(path))):
                return True
            # A command or a transfer may make it.
            given = operators.given(task)
            if "python_callable" not in given and any(_holds_text(value, name) for value in given.values()):
                return True
    return False


def _holds_text(value: object, text: str) -> bool:
    if type(value) is list or type(value) is tuple:
        return any(_holds_text(member, text) for member in value)
    return issubclass(type(value), (str, os.PathLike)) and text in str(value)


def _missing_member(file: ParsedFile, read: MemberRead) -> _CodeFault | None:
    missing = file.shared(Members).missing(read.owner, read.name)
    if not missing:
        return None
    candidates = [name for name in missing.known if not name.startswith("__")]
    return _CodeFault(
        f"reads .{missing.name}, which {missing.owner} does not have",
        wording.suggestion(missing.name, candidates) + "Use an attribute that it has, or set this one first.",
        word=missing.name,
    )


def _missing_import(file: ParsedFile, statement: Import) -> _CodeFault | None:
    # A relative import outside any package.
    if not statement.module:
        return None
    libraries = file.shared(Libraries)
    missing = libraries.missing(statement.module, is_module=True)
    if not missing and statement.name not in ("", "*"):
        missing = libraries.missing(f"{statement.module}.{statement.name}")
    if not missing:
        return None
    return _missing_name("imports", missing, wanted=statement.name or missing.name)


def _missing_attribute(file: ParsedFile, read: AttributeRead) -> _CodeFault | None:
    if is_class(read.owner):
        missing = file.shared(Members).missing_of_class(read.owner, read.name)
    else:
        missing = file.shared(Libraries).missing_attribute(read.owner, read.name)
    if not missing:
        return None
    return _missing_name("reads", missing, wanted=missing.name)


def _missing_name(verb: str, missing: MissingName, wanted: str) -> _CodeFault:
    """The fault of a dotted name with a missing part. `wanted` is what the code is after, which may have moved."""
    dotted = f"{missing.owner}.{missing.name}".lstrip(".")
    candidates = [name for name in missing.known if not name.startswith("__")]
    suggestion = wording.suggestion(missing.name, candidates)
    if missing.may_be_installed:
        fix = f"{suggestion}If the workers have it, install it here too, so that its use can be checked."
        return _CodeFault(f"{verb} {dotted}, which is not installed", fix, warning=True, word=missing.name)
    fix = f"{suggestion}Use a name that the installed version has."
    if missing.owner.startswith("airflow"):
        fix = upgrade_advice.for_name(wanted) or fix
    return _CodeFault(f"{verb} {dotted}, but {missing.owner} has no {missing.name!r}", fix, word=missing.name)


def _absent_keyword(read: AbsentKeyword) -> _CodeFault | None:
    problem = f"has a helper read {read.key!r} from its **kwargs"
    misspelt = wording.nearest(read.key, read.unread, likeness=0.65)
    if misspelt:
        fix = f"Did you mean {read.key!r}?"
        return _CodeFault(
            f"{problem}, but passes it {misspelt!r}", fix, warning=not read.raises, word=misspelt
        )
    doubt = read.site.doubt
    if read.raises and not doubt.branched and not doubt.caught:
        return _CodeFault(f"{problem}, but does not pass it", "Add it to the call.", word=read.key)
    return None


def _wrong_arguments(file: ParsedFile, call: Call) -> _CodeFault | None:
    # A call with no place is Airflow's own, which an `Unbound` event tells of.
    if not call.site.places or call.is_indirect:
        return None
    misfit = find_misfit(file, call.callee, call.arguments)
    if not misfit:
        return None
    fix = "Correct the call."
    if misfit.parameters is not None:
        fix = f"It takes ({', '.join(misfit.parameters)})."
        if "unexpected" in misfit.problem:
            fix = wording.suggestion(misfit.word, misfit.parameters) + fix
    problem = f"cannot call {misfit.callee}(): {misfit.problem}"
    return _CodeFault(problem, fix, warning=not misfit.is_sure, word=misfit.word)


# What goes to another process.


def _names_from_outside(file: ParsedFile, dag: Dag, task: Operator) -> Iterator[Finding]:
    """Finds the names that an isolated task's function takes from its module, which is not sent along."""
    if not _is_isolated(task):
        return
    if operators.overrides(operators.class_of(task), "get_python_source"):
        return
    for live in operators.values_of(task, "python_callable"):
        if type(live) is not FunctionType:
            continue
        function = file.shared(live_program).function(inspect.unwrap(live))
        if function is None:
            continue
        for outer in outer_names(function):
            site = Site(live.__name__, PYTHON_CALLABLE, (outer.place,))
            fault = _CodeFault(
                f"uses {outer.name!r} from outside, but only its own source goes to the other interpreter",
                "Import or define it inside the function, or pass it as an argument.",
            )
            yield _finding(file, dag, task, site, fault)


def _environment_that_is_not_text(file: ParsedFile, dag: Dag, task: Operator) -> Iterator[Finding]:
    field = _environment_field(task)
    if not field:
        return
    for name, value in _environment_variables(task, field):
        if type(value) in _DATA_TYPES or isinstance(value, datetime.date):
            kind = f"of type {type(value).__name__}"
        # A pod's variable may have no value, and take it from elsewhere.
        elif value is None and not operators.is_a(task, "KubernetesPodOperator"):
            kind = "None"
        else:
            continue
        yield Finding(
            file.origin(task),
            f"{field}[{name!r}] of {wording.subject_of(dag, task)} is {kind}, not text",
            "An environment holds only text. Quote it, or pass it through str().",
            # None may come from a variable that only production sets.
            warning=value is None,
            subject=wording.names_of(dag, task, str(name)),
            rests_on=Basis(about=name, plain_value=True),
        )


def _environment_field(task: Operator) -> str | None:
    """The argument that becomes the environment of the task's process or pod, if it does so unchanged."""
    if operators.overrides(operators.class_of(task), "get_env", "pre_execute"):
        return None
    if operators.is_a(task, "BashOperator"):
        return "env"
    if operators.is_a(task, "KubernetesPodOperator", names.spelling("OtherPythonOperator")):
        return "env_vars"
    return None


def _environment_variables(task: Operator, field: str) -> Iterator[tuple[object, object]]:
    """The name and the value of each variable. A pod's operator keeps them as a list of objects."""
    for given in operators.values_of(task, field):
        if type(given) is dict:
            yield from given.items()
        elif type(given) is list:
            for variable in given:
                yield getattr(variable, "name", ""), getattr(variable, "value", "")
