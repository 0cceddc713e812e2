"""What an operator's or a notifier's class changes about the rendering of its templates."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from types import SimpleNamespace
from typing import Any

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.dag_protocols import Operator

# What Python prints for an object that Airflow replaces with a value only when the task starts.
STAND_IN_REPR = re.compile(
    r"\b(?P<name>MappedArgument|LiteralValue|\w*XComArg)\((<|\w+=|\[XComArg)"
    r"|<airflow\.[\w.]+\.(?P<plain>\w*Param|\w*XComArg) object at "
)
# These render one field only once they have their query's results, with a filter and a name of their own.
_MESSAGE_OF_RESULTS = {"SqlToSlackWebhookOperator": "slack_message", "SqlToSlackOperator": "slack_message"}


@functools.cache
def is_usual(cls: type) -> bool:
    """Whether the class's fields are rendered with Airflow's own context and Jinja environment."""
    methods = ["render_template_fields", "render_template", "get_template_env"]
    methods += [names.spelling("render_fields"), names.spelling("render_one_template")]
    for base in cls.__mro__:
        is_providers = base.__module__.startswith("airflow.")
        for method in methods:
            is_override = method in vars(base) and operators.overrides(base, method)
            if is_override and base.__name__ in _MESSAGE_OF_RESULTS and is_providers:
                continue
            if is_override and not _hands_on(vars(base)[method], is_providers=is_providers):
                return False
    return True


@functools.cache
def renders_as_usual(cls: type, field: str) -> bool:
    """Whether this one of the class's fields is rendered with Airflow's own context and Jinja environment."""
    return is_usual(cls) and not any(
        _MESSAGE_OF_RESULTS.get(name) == field for name in operators.lineage(cls)
    )


def own_way(cls: type) -> str:
    """Why the templates of a class that is not usual are left alone."""
    return f"{cls.__name__} renders its templates in its own way"


def is_native(task: Operator) -> bool:
    """Whether a text that spells a number, a list or a dict becomes one when it is rendered."""
    of_task = getattr(task, "render_template_as_native_obj", None)
    if of_task is not None:
        return bool(of_task)
    return bool(getattr(task.dag, "render_template_as_native_obj", False))


def renderers(cls: type) -> dict[str, str]:
    """The language in which the UI shows each field, by its path."""
    declared = inspect.getattr_static(cls, "template_fields_renderers", None)
    if isinstance(declared, dict):
        return declared
    return {}


def is_literal(value: object) -> bool:
    """Whether `literal` made it, so that its `value` is sent as it is."""
    return "LiteralValue" in operators.lineage(type(value))


def is_storage_path(value: object) -> bool:
    return "ObjectStoragePath" in operators.lineage(type(value))


class _ConfOfNames:
    """A run's conf that answers with the name that it is asked for."""

    def __getitem__(self, name: str) -> str:
        return f"params.{name}"


def source_of(value: Any) -> str:
    """Words for where a value comes from that Airflow resolves in the run, such as a task's output."""
    kinds = operators.lineage(type(value))
    if operators.is_xcom(value):
        outputs = [f"{task.task_id}.output[{key!r}]" for task, key in value.iter_references()]
        return ", ".join(outputs).replace("['return_value']", "")
    if "DagParam" in kinds:
        return value.resolve({"dag_run": SimpleNamespace(conf=_ConfOfNames())})
    if "MappedArgument" in kinds:
        return f"the group's argument {names.read(value, 'key_of_mapped_argument')}"
    return f"a {type(value).__name__}"


def returned_field(task: Operator) -> str | None:
    """The field that a task such as `@task.bash` fills with what its function returns, and renders then."""
    if not operators.is_a(task, "DecoratedOperator"):
        return None
    if operators.is_a(task, names.spelling("BashTask")):
        return "bash_command"
    if operators.is_a(task, names.spelling("SqlTask")):
        return "sql"
    if not operators.is_a(task, names.spelling("KubernetesCommandTask")):
        return None
    if any(operators.values_of(task, "args_only")):
        return "arguments"
    return "cmds"


def only_sends_result(task: Operator) -> bool:
    """Whether it is a task such as `@task.sql` as its provider wrote it, with no method of the user's."""
    return bool(returned_field(task)) and operators.class_of(task).__module__.startswith("airflow.")


def _hands_on(method: Any, *, is_providers: bool) -> bool:
    """Whether the method gives its arguments, untouched, to that of `super()`."""
    function = _definition_of(method)
    if function is None or function.decorator_list:
        return False
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    statements = function.body
    if ast.get_docstring(function) is not None:
        statements = statements[1:]
    for statement in statements:
        arguments = _arguments_to_super(statement, function.name)
        if arguments is not None:
            return arguments <= parameters
        if _only_logs(statement):
            continue
        # A provider converts its fields first. The user's code may hide them.
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        touched = used & parameters
        if not is_providers or touched - {"self", "parent"}:
            return False
    return False


def _only_logs(statement: ast.stmt) -> bool:
    """Whether the statement writes to the operator's log, or prints, and calls nothing else."""
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    if not isinstance(statement, ast.Expr) or calls != [statement.value]:
        return False
    callee = ast.unparse(calls[0].func)
    return callee == "print" or callee.startswith(("self.log.", "logging."))


def _definition_of(method: Any) -> ast.FunctionDef | None:
    try:
        # The header lets the method keep its indent.
        tree = ast.parse(f"if True:\n{inspect.getsource(method)}")
    except (OSError, TypeError, SyntaxError):
        return None
    match tree.body:
        case [ast.If(body=[ast.FunctionDef() as function, *_]), *_]:
            return function
    return None


def _arguments_to_super(statement: ast.stmt, method: str) -> set[str] | None:
    """The text of each argument, if the statement calls that method of `super()`."""
    if not isinstance(statement, ast.Expr | ast.Return):
        return None
    call = statement.value
    if not isinstance(call, ast.Call) or ast.unparse(call.func) != f"super().{method}":
        return None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return {ast.unparse(argument).lstrip("*") for argument in arguments}


def nested_fields(cls: type, value: object) -> list[str]:
    """The attributes of a plain object that a provider's operator renders, such as a Kubernetes volume's name."""
    render_nested = names.spelling("render_nested_fields")
    owner = _airflows_definer(cls, render_nested)
    if owner is None or not operators.overrides(owner, render_nested):
        return []
    found: list[str] = []

    def note_fields(parent: object, fields: list[str], *rest: object) -> None:
        found.extend(fields)

    # The provider's method runs on a blank operator, which notes the fields in place of rendering them.
    blank: Any = object.__new__(owner)
    vars(blank)[names.spelling("render_fields")] = note_fields
    getattr(blank, render_nested)(value, {}, None, set())
    return found


def _airflows_definer(cls: type, method: str) -> Any:
    """The nearest base that Airflow or a provider wrote and that defines the method, or None."""
    for base in cls.__mro__:
        if method in vars(base) and base.__module__.startswith("airflow."):
            return base
    return None
