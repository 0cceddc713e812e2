"""`airflow_components`: listeners, plugins, policies and other parts of the platform, registered for one test."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from pytest_windtunnel.compat import names, registries
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.run_protocols import AirflowObject
from pytest_windtunnel.running.dags import StoredDags
from pytest_windtunnel.running.undo import restorer_of
from pytest_windtunnel.sandbox.secret_lookups import LookupLog, noting_lookups

_Component = TypeVar("_Component")
_Policy = Callable[..., object]


class AirflowComponents:
    """Each method registers one part with Airflow. All are taken out again when the stack closes."""

    def __init__(self, stack: ExitStack, stored_dags: StoredDags, lookups: LookupLog) -> None:
        self._stack = stack
        self._stored_dags = stored_dags
        self._lookups = lookups
        self._numbers = itertools.count(1)

    def listener(self, listener: AirflowObject) -> AirflowObject:
        """Register a module or an object that has `@hookimpl` functions, and return it. A class is instantiated."""
        __tracebackhide__ = True
        listener = _instance(listener)
        self._stack.enter_context(registries.listener_added(listener))
        hooks = registries.listener_managers()[0].pm.get_hookcallers(listener)
        if not hooks:
            raise ValueError(f"{listener!r} listens to nothing: mark its functions with Airflow's @hookimpl.")
        for hook in hooks:
            if not hook.has_spec():
                raise ValueError(
                    f"This Airflow has no hook {hook.name}, so it would never call that function."
                )
        return listener

    def plugin(self, plugin: AirflowObject) -> AirflowObject:
        """Register an `AirflowPlugin`, as a class or an instance, and return the instance."""
        __tracebackhide__ = True
        plugin = _instance(plugin)
        if not any(base.__name__ == "AirflowPlugin" for base in type(plugin).__mro__):
            raise TypeError(f"plugin takes an AirflowPlugin, not {plugin!r}.")
        plugin.validate()
        if any(loaded.name == plugin.name for loaded in registries.plugins()):
            raise ValueError(f"Airflow has a plugin named {plugin.name!r} already.")
        for listener in plugin.listeners:
            self._stack.enter_context(registries.listener_added(listener))
        # Have Airflow make its managers of listeners now. One made later would keep the plugin's for good.
        registries.listener_managers()
        self._stack.enter_context(registries.plugin_added(plugin))
        return plugin

    def timetable(self, timetable: _Component) -> _Component:
        """Register a timetable's class, so that Airflow can serialize a Dag that has it."""
        __tracebackhide__ = True
        self._plugin_with(timetables=[_class_of(timetable)])
        return timetable

    def priority_weight_strategy(self, strategy: _Component) -> _Component:
        """Register a class that tasks can have as their `weight_rule`."""
        __tracebackhide__ = True
        self._plugin_with(priority_weight_strategies=[_class_of(strategy)])
        return strategy

    def _plugin_with(self, **members: object) -> None:
        __tracebackhide__ = True
        name = f"windtunnel_component_{next(self._numbers)}"
        self.plugin(type(name, (names.plugins_manager.AirflowPlugin,), {"name": name, **members}))

    def policy(self, **hooks: _Policy) -> None:
        """Register cluster policies by their names in `airflow_local_settings`, such as `task_policy=`."""
        __tracebackhide__ = True
        known = sorted(name for name in vars(registries.policy_manager().hook) if not name.startswith("_"))
        if not hooks or hooks.keys() - known:
            raise TypeError(
                f"policy takes one or more of {', '.join(known)}, not {', '.join(hooks) or 'none'}."
            )
        once = _AppliedOnce(hooks, self._stack)
        self._stack.enter_context(registries.policies_added(once.as_functions()))
        self._stored_dags.before_storing.append(once.apply_to)

    def secrets_backend(self, backend: AirflowObject, *, first: bool = True) -> AirflowObject:
        """Have a secrets backend asked before all others, or after them, and return it. A class is instantiated."""
        __tracebackhide__ = True
        backend = _instance(backend)
        self._stack.enter_context(noting_lookups(self._lookups.note, [backend]))
        self._stack.enter_context(registries.secrets_backend_added(backend, first=first))
        return backend

    def executor(self, executor: type, *, alias: str | None = None) -> str:
        """Register an executor's class, and return the name by which a task or `run_dag` can ask for it."""
        __tracebackhide__ = True
        if not isinstance(executor, type) or not issubclass(executor, names.BaseExecutor):
            raise TypeError(f"executor takes a subclass of BaseExecutor, not {executor!r}.")
        alias = alias or executor.__name__
        self._stack.enter_context(registries.executor_added(executor, alias))
        return alias


def _instance(component: AirflowObject) -> AirflowObject:
    if isinstance(component, type):
        return component()
    return component


def _class_of(component: object) -> type:
    if isinstance(component, type):
        return component
    return type(component)


class _AppliedOnce:
    """Applies a test's policies once to each Dag and task, and undoes what they changed when the test ends.

    Airflow applies them as it imports a file. A Dag that the test gives as an object gets them as it is stored.
    """

    def __init__(self, hooks: dict[str, _Policy], stack: ExitStack) -> None:
        self._hooks = hooks
        self._stack = stack
        # By id. The objects are kept so that their ids are not given to others.
        self._done: dict[int, object] = {}

    def as_functions(self) -> dict[str, _Policy]:
        """The hooks to register. Airflow marks each function that it is given, which a method would not allow."""
        functions = dict(self._hooks)
        if "dag_policy" in functions:
            functions["dag_policy"] = lambda dag: self._apply("dag_policy", dag)
        if "task_policy" in functions:
            functions["task_policy"] = lambda task: self._apply("task_policy", task)
        return functions

    def apply_to(self, dag: Dag) -> None:
        __tracebackhide__ = True
        self._apply("dag_policy", dag)
        for task in dag.tasks:
            self._apply("task_policy", task)

    def _apply(self, hook: str, target: Dag | Operator) -> None:
        __tracebackhide__ = True
        if hook not in self._hooks or id(target) in self._done:
            return
        self._stack.callback(restorer_of(target))
        self._hooks[hook](target)
        self._done[id(target)] = target
