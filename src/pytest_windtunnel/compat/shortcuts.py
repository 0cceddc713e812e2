"""Spare Airflow work that it would repeat for the same answer. For parsing processes only."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jsonschema

from pytest_windtunnel.compat.patching import replaced, wrapped


def install(patches: ExitStack) -> None:
    checked: set[str] = set()

    # Each look at a param checks its schema against the metaschema again: half the work of a small file.
    def validate(real: Callable[..., None], instance: Any, schema: Any, *args: Any, **kwargs: Any) -> None:
        if args or "cls" in kwargs or (text := repr(schema)) not in checked:
            real(instance, schema, *args, **kwargs)
            checked.add(repr(schema))
        elif text != "{}":
            validator = jsonschema.validators.validator_for(schema)(schema, **kwargs)
            if not validator.is_valid(instance):
                real(instance, schema, **kwargs)

    patches.enter_context(wrapped(jsonschema, "validate", validate))
    # Describing a cron expression reads a translation file each time.
    if descriptor := sys.modules.get("cron_descriptor.ExpressionDescriptor"):
        patches.enter_context(replaced(descriptor, "GetText", functools.cache(descriptor.GetText)))
