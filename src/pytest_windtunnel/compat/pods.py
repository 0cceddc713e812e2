"""The pod that a task asks Kubernetes for, built by the provider's own code with no cluster."""

from __future__ import annotations

import copy
import functools
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.patching import replaced

_OPERATOR = "KubernetesPodOperator"
_BUILD = "build_pod_request_obj"
# The templated fields that end up in the pod. The others say how to reach the cluster.
FIELDS = frozenset(
    {
        "annotations",
        "arguments",
        "base_container_name",
        "cmds",
        "configmaps",
        "container_resources",
        "env_from",
        "env_vars",
        "hostname",
        "image",
        "labels",
        "name",
        "namespace",
        "node_selector",
        "pod_template_dict",
        "volume_mounts",
        "volumes",
    }
)
TEMPLATE_FILE = "pod_template_file"
LISTS_OF_WORDS = ("cmds", "arguments")


class _NoCluster:
    """Takes the place of the operator's hook. Its Connection sets nothing."""

    is_in_cluster = False

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def starts_pod(task: Operator) -> bool:
    return operators.is_a(task, _OPERATOR)


def renders_keys(cls: type, argument: str) -> bool:
    """Whether the operator turns this dict into objects, and so renders its keys too."""
    return argument == "env_vars" and _OPERATOR in operators.lineage(cls)


def template_file_is_absent(path: object) -> bool:
    """Whether a task names a `pod_template_file` that only the workers have."""
    return bool(path) and not os.path.isfile(str(path))


def builds_as_usual(task: Operator) -> bool:
    """Whether the provider's own method builds the task's pod from the task's arguments."""
    builder = operators.definer(operators.class_of(task), _BUILD)
    if builder is None or builder.__name__ != _OPERATOR:
        return False
    # It takes its pod from a file of the application's.
    return not operators.is_a(task, "SparkKubernetesOperator")


def build(task: Operator, rendered: Mapping[str, object]) -> Any:
    """The pod of a task whose templated fields have these values. It raises what the provider raises."""
    builder: Any = operators.definer(type(task), _BUILD)
    # An instance of the provider's own class, so that no method of a subclass runs.
    operator = object.__new__(builder)
    _fill_for_building(operator, {**vars(task.prepare_for_execution()), **rendered})
    attributes = vars(operator)
    attributes["random_name_suffix"] = False
    # Newer providers judge the name only when the task starts.
    attributes["name"] = names.read(operator, "set_pods_name")(operator.name)
    with replaced(sys.modules[builder.__module__], "pod_mutation_hook", lambda pod: None), _quick_models():
        pod = operator.build_pod_request_obj()
    # These describe the worker, and not the task.
    for label in ("airflow_kpo_in_cluster", "airflow_version"):
        pod.metadata.labels.pop(label, None)
    return pod


def build_in_run(operator: Any, context: Mapping[str, object]) -> Any:
    """The pod of a rendered operator in a test's run. Its own methods and the `pod_mutation_hook` have their say."""
    builder = copy.copy(operator)
    _fill_for_building(builder, vars(operator))
    return builder.build_pod_request_obj(context)


def _fill_for_building(operator: object, values: Mapping[str, object]) -> None:
    """Give a throwaway operator copies of these attributes, and cut it off from any cluster and from the log."""
    attributes = vars(operator)
    for name, value in values.items():
        attributes[name] = _copy_for_building(value)
    attributes["hook"] = _NoCluster()
    attributes[names.spelling("pods_own_namespace")] = None
    attributes[names.spelling("own_logger")] = _silent_log()


@contextmanager
def _quick_models() -> Iterator[None]:
    """Each of the client's older models makes, or copies, a whole configuration, which resets every logger."""
    configuration = sys.modules["kubernetes.client"].Configuration

    def only_validating(self: Any) -> None:
        self.client_side_validation = True

    with (
        replaced(configuration, "__init__", only_validating),
        replaced(configuration, "__deepcopy__", lambda self, memo: self),
    ):
        yield


def _copy_for_building(value: object) -> object:
    """The provider adds to the lists and dicts that it is given, and to a pod."""
    if type(value) is list or type(value) is dict:
        return copy.copy(value)
    if type(value).__name__ == "V1Pod":
        return copy.deepcopy(value)
    return value


@functools.cache
def _silent_log() -> logging.Logger:
    return logging.Logger("pod", level=logging.CRITICAL)


def error_text(error: Exception) -> str:
    """An error of building a pod, in one line. Pydantic's own text has several, and quotes the value."""
    if type(error).__module__.startswith("pydantic"):
        validation: Any = error
        first = validation.errors()[0]
        path = ".".join(map(str, first["loc"]))
        return f"{validation.title}.{path}: {first['msg']}"
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def is_about_empty_value(error: Exception) -> bool:
    return "None" in str(error) or "''" in str(error)


def names_set_twice(task: Operator, env_vars: object) -> list[str]:
    """The environment variables to which the task's `env_vars` and secrets give two different values."""
    sources: list[tuple[str, object]] = []
    if isinstance(env_vars, dict):
        sources += env_vars.items()
    elif isinstance(env_vars, list):
        sources += [(one.name, (one.value, one.value_from)) for one in env_vars if is_model(one)]
    for secrets in operators.values_of(task, "secrets")[:1]:
        if isinstance(secrets, list | tuple):
            in_env = [one for one in secrets if getattr(one, "deploy_type", "") == "env" and one.key]
            sources += [(one.deploy_target, (one.secret, one.key)) for one in in_env]
    first_sources: dict[str, object] = {}
    twice = set()
    for name, source in sources:
        if first_sources.setdefault(name, source) != source:
            twice.add(name)
    return sorted(twice)


def is_model(value: object) -> bool:
    """Whether it is one of the Kubernetes client's objects, such as a `V1Pod`."""
    return type(value).__module__.startswith("kubernetes.client.models.")


def manifest(model: object) -> Any:
    """One of the Kubernetes client's objects, as the dicts and lists that it sends."""
    return _serializer().sanitize_for_serialization(model)


@functools.cache
def _serializer() -> Any:
    # The provider has imported it. A real client would set up a pool of connections.
    return object.__new__(sys.modules["kubernetes.client"].ApiClient)
