"""The listeners, timetables and cluster policies that plugins and local settings give Airflow."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import pluggy

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.operators import definer
from pytest_windtunnel.compat.version import AIRFLOW

# pluggy marks a function with an attribute that is named after the project.
_LISTENER_PROJECT = "airflow"
_POLICY_PROJECT = "airflow.policy"


def plugins() -> list[Any]:
    """The plugins that Airflow has loaded."""
    if AIRFLOW >= (3, 2):
        loaded, _ = names.loaded_plugins()
        return loaded
    return names.plugins_manager.plugins or []


class ListenerFunction(NamedTuple):
    """A function or a method of a listener."""

    # The name of the hook that it stands for.
    hook: str
    function: Any
    # The options of its `@hookimpl`, or None if it has none.
    options: dict[str, Any] | None


def functions_of(listener: object) -> Iterator[ListenerFunction]:
    """The public functions of a listener, which is a module or an object."""
    for name in dir(listener):
        # A property is left unread.
        if name.startswith("_") or not inspect.isroutine(inspect.getattr_static(listener, name, None)):
            continue
        function = getattr(listener, name)
        options = getattr(function, f"{_LISTENER_PROJECT}_impl", None)
        if options and options.get("specname"):
            name = options["specname"]
        yield ListenerFunction(name, function, options)


def listener_hooks() -> dict[str, list[str]]:
    """The hooks that Airflow calls on a listener, each with the names of its arguments."""
    hooks: dict[str, list[str]] = {}
    for package in filter(None, (names.listener_specs, names.shared_listener_specs)):
        for module in pkgutil.iter_modules(package.__path__, prefix=f"{package.__name__}."):
            hooks |= _hooks_in(importlib.import_module(module.name), _LISTENER_PROJECT)
    return hooks


def _hooks_in(module: ModuleType, project: str) -> dict[str, list[str]]:
    hooks = {}
    for name, function in vars(module).items():
        if inspect.isfunction(function) and hasattr(function, f"{project}_spec"):
            hooks[name] = list(inspect.signature(function).parameters)
    return hooks


def arguments_passed_to(listener: ListenerFunction) -> tuple[str, ...]:
    """The arguments that pluggy looks up for a marked function, and passes by position."""
    manager = pluggy.PluginManager(_LISTENER_PROJECT)
    manager.register(SimpleNamespace(**{listener.hook: listener.function}))
    (implementation,) = getattr(manager.hook, listener.hook).get_hookimpls()
    return tuple(implementation.argnames)


def local_settings() -> dict[str, object]:
    """What `airflow_local_settings` gives Airflow, by name."""
    members = vars(sys.modules.get("airflow_local_settings", ModuleType("")))
    return {name: members[name] for name in members.get("__all__", members) if name in members}


def policy_hooks() -> dict[str, list[str]]:
    """The cluster policies that Airflow knows, each with the names of its arguments."""
    return _hooks_in(names.policies, _POLICY_PROJECT)


def policy_call_error(name: str, policy: Callable[..., object]) -> str | None:
    """Why Airflow cannot call the policy. It is asked to call a function that has the same parameters and no body."""
    manager = pluggy.PluginManager(_POLICY_PROJECT)
    manager.add_hookspecs(names.policies)
    settings = SimpleNamespace(**{name: _empty_function(name, inspect.signature(policy))})
    try:
        names.policies.make_plugin_from_local_settings(manager, settings, {name})
        getattr(manager.hook, name)(**dict.fromkeys(policy_hooks()[name]))
    except TypeError as error:
        return str(error).removeprefix(f"{name}() ")
    return None


def _empty_function(name: str, signature: Signature) -> object:
    parameters = []
    for parameter in signature.parameters.values():
        bare = parameter.replace(annotation=Parameter.empty)
        if parameter.default is not Parameter.empty:
            bare = bare.replace(default=None)
        parameters.append(bare)
    # pluggy reads a function's code, so a `__signature__` would not do.
    scope: dict[str, object] = {}
    exec(f"def {name}{Signature(parameters)}: pass", scope)
    return scope[name]


def timetable_methods(cls: type) -> dict[str, tuple[str, ...]]:
    """The methods that Airflow calls on a timetable of this class, each with the keywords that it passes."""
    methods: dict[str, tuple[str, ...]] = {}
    # From 3.2 a timetable may have a newer method in its place.
    if not hasattr(cls, "next_dagrun_info_v2") or is_left_to_base(cls, "next_dagrun_info_v2"):
        methods["next_dagrun_info"] = ("last_automated_data_interval", "restriction")
    if not getattr(cls, "partitioned", False):
        methods["infer_manual_data_interval"] = ("run_after",)
    return methods


def is_left_to_base(cls: type, method: str) -> bool:
    """Whether the timetable has no such method but that of Airflow's protocol."""
    return definer(cls, method) in (None, names.Timetable)
