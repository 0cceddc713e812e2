"""Adding to Airflow's registries for a while: of plugins, listeners, policies, secrets backends and executors."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from unittest import mock

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.compat.run_protocols import AirflowObject
from pytest_windtunnel.compat.version import AIRFLOW

# A module of ours through which Airflow can import a class that a test has defined in a function.
_EXECUTORS_MODULE = "pytest_windtunnel_executors"


def timetables() -> dict[str, type]:
    """The timetables that plugins have registered, by dotted name. Changing the dict changes the registry."""
    if AIRFLOW >= (3, 2):
        return names.plugins_manager.get_timetables_plugins()
    names.plugins_manager.initialize_timetables_plugins()
    return names.plugins_manager.timetable_classes


def plugins() -> list[AirflowObject]:
    """The plugins that Airflow has loaded."""
    return _plugin_lists()[0]


def _plugin_lists() -> list[list[AirflowObject]]:
    """From Airflow 3.2 the task SDK has a list of its own."""
    if AIRFLOW < (3, 2):
        names.plugins_manager.ensure_plugins_loaded()
        return [names.plugins_manager.plugins]
    of_core, _ = names.loaded_plugins()
    of_sdk, _ = names.sdk_loaded_plugins()
    return [of_core, of_sdk]


@contextmanager
def plugin_added(plugin: AirflowObject) -> Iterator[None]:
    """Register the plugin's macros, timetables, links and the like. Its listeners are not among them."""
    lists = _plugin_lists()
    # A Dag of the test may have put its own timetable there.
    known_timetables = dict(timetables())
    plugin.on_load()
    for loaded in lists:
        loaded.append(plugin)
    try:
        _forget_what_plugins_gave()
        timetables().update(known_timetables)
        yield
    finally:
        for loaded in lists:
            loaded.remove(plugin)
        _forget_what_plugins_gave()
        timetables().update(known_timetables)
        _remove_macros(plugin)


def _forget_what_plugins_gave() -> None:
    """Have Airflow read the list of plugins again, without loading their files again."""
    if AIRFLOW < (3, 2):
        manager = names.plugins_manager
        for name, annotation in manager.__annotations__.items():
            if annotation.endswith("| None") and name not in ("plugins", "registered_hooks"):
                setattr(manager, name, None)
        return
    for loader in (names.loaded_plugins, names.sdk_loaded_plugins):
        for function in vars(sys.modules[loader.__module__]).values():
            is_cached = hasattr(function, "cache_clear") and function.__module__ == loader.__module__
            if is_cached and function is not loader:
                function.cache_clear()


def _remove_macros(plugin: AirflowObject) -> None:
    if plugin.macros:
        module = vars(names.macros).pop(plugin.name, None)
        sys.modules.pop(getattr(module, "__name__", ""), None)


def listener_managers() -> list[AirflowObject]:
    """The manager that knows every hook comes first. From Airflow 3.2 tasks have a second one."""
    getters = (names.get_listener_manager, names.sdk_get_listener_manager)
    return [get_manager() for get_manager in getters if get_manager]


@contextmanager
def listener_added(listener: object) -> Iterator[None]:
    with ExitStack() as stack:
        for manager in listener_managers():
            if not manager.pm.is_registered(listener):
                manager.add_listener(listener)
                stack.callback(manager.pm.unregister, listener)
        yield


def policy_manager() -> AirflowObject:
    """The pluggy manager of the cluster policies."""
    if AIRFLOW >= (3, 2):
        return names.settings.get_policy_plugin_manager()
    return names.settings.POLICY_PLUGIN_MANAGER


@contextmanager
def policies_added(hooks: Mapping[str, Callable[..., object]]) -> Iterator[None]:
    """Register the functions as Airflow does those of `airflow_local_settings`, by their hooks' names."""
    manager = policy_manager()
    with ExitStack() as stack:

        def register(plugin: object) -> None:
            # The team's own policies have taken the name that Airflow would give it.
            name = manager.register(plugin, name=f"windtunnel-{id(plugin)}")
            stack.callback(manager.unregister, name=name)

        registrar = SimpleNamespace(hook=manager.hook, register=register)
        names.make_policy_plugin(registrar, SimpleNamespace(**hooks), set(hooks))
        if "task_instance_mutation_hook" in hooks:
            stack.enter_context(replaced(names.settings.task_instance_mutation_hook, "is_noop", False))
        yield


@contextmanager
def secrets_backend_added(backend: object, *, first: bool) -> Iterator[None]:
    """Put the backend before or after all others, for Airflow's servers and for tasks."""

    def add_to(backends: list[object]) -> list[object]:
        if first:
            return [backend, *backends]
        return [*backends, backend]

    def load(real: Callable[..., list[object]], *args: object, **kwargs: object) -> list[object]:
        return add_to(real(*args, **kwargs))

    configuration = names.configuration
    with ExitStack() as stack:
        # Airflow builds the list anew for a worker, and for anyone while it has only the two default backends.
        listed = add_to(configuration.secrets_backend_list)
        stack.enter_context(replaced(configuration, "secrets_backend_list", listed))
        stack.enter_context(wrapped(configuration, "initialize_secrets_backends", load))
        if names.sdk_configuration:
            stack.enter_context(wrapped(names.sdk_configuration, "ensure_secrets_loaded", load))
        yield


@contextmanager
def executor_added(executor: type, alias: str) -> Iterator[None]:
    """Add the executor to `core.executor`, after the default one."""
    module = sys.modules.setdefault(_EXECUTORS_MODULE, ModuleType(_EXECUTORS_MODULE))
    configured = f"{names.conf.get('core', 'executor')},{alias}:{_EXECUTORS_MODULE}.{executor.__name__}"
    with replaced(module, executor.__name__, executor), mock.patch.dict(os.environ):
        os.environ["AIRFLOW__CORE__EXECUTOR"] = configured
        _forget_executors()
        try:
            yield
        finally:
            _forget_executors()


def _forget_executors() -> None:
    """Empty the tables in which Airflow keeps what it has read from `core.executor`. Their names vary by version."""
    for name, table in vars(names.executor_loader).items():
        if "executor" in name and name.startswith("_") and isinstance(table, list | dict):
            table.clear()


def executor_class(name: str) -> type:
    """The executor of that name: one of Airflow's own, one that `core.executor` lists, or a dotted path."""
    loader = names.executor_loader.ExecutorLoader
    path = loader.executors.get(name, name)
    if "." not in path:
        path = loader.lookup_executor_name_by_str(name).module_path
    module, _, cls = path.rpartition(".")
    return getattr(importlib.import_module(module), cls)
