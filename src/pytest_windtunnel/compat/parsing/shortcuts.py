"""Spare Airflow work that it would repeat for the same answer. For parsing processes only."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jsonschema
from airflow import settings

from pytest_windtunnel.compat.patching import wrapped


def install() -> None:
    validate = jsonschema.validate
    checked: set[str] = set()

    # Each look at a param checks its schema against the metaschema again: half the work of a small file.
    @functools.wraps(validate)
    def validate_once(instance: Any, schema: Any, *args: Any, **kwargs: Any) -> None:
        if args or "cls" in kwargs or (text := repr(schema)) not in checked:
            validate(instance, schema, *args, **kwargs)
            checked.add(repr(schema))
        elif text != "{}" and not jsonschema.validators.validator_for(schema)(schema, **kwargs).is_valid(
            instance
        ):
            validate(instance, schema, **kwargs)

    jsonschema.validate = validate_once
    # Describing a cron expression reads a translation file each time.
    if descriptor := sys.modules.get("cron_descriptor.ExpressionDescriptor"):
        vars(descriptor)["GetText"] = functools.cache(descriptor.GetText)


@contextmanager
def without_policies() -> Iterator[None]:
    """The user's policies must not see our sample."""
    with ExitStack() as patches:
        for name in ("dag_policy", "task_policy", "get_dagbag_import_timeout"):
            patches.enter_context(wrapped(settings, name, lambda *args, **kwargs: 30))
        yield
