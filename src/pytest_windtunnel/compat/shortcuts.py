"""Spare a parse the work that cannot change its outcome. For parsing processes only."""

from __future__ import annotations

import functools
import os
import ssl
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jsonschema

from pytest_windtunnel.compat.patching import replaced, wrapped


def install(patches: ExitStack) -> None:
    _check_schemas_once(patches)
    _load_certificates_late(patches)
    # Describing a cron expression reads a translation file each time.
    if descriptor := sys.modules.get("cron_descriptor.ExpressionDescriptor"):
        patches.enter_context(replaced(descriptor, "GetText", functools.cache(descriptor.GetText)))


def _check_schemas_once(patches: ExitStack) -> None:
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


def _load_certificates_late(patches: ExitStack) -> None:
    """Each HTTP client that a file makes reads a bundle of them, which takes longer than the rest of most parses."""
    # Any other file may be damaged, and must then raise at once.
    bundles = ("/certifi/cacert.pem", ssl.get_default_verify_paths().cafile or "\0")

    def load(
        real: Callable[..., None], context: Any, cafile: Any = None, capath: Any = None, cadata: Any = None
    ) -> None:
        is_bundle = isinstance(cafile, str) and cafile.endswith(bundles) and os.path.isfile(cafile)
        if is_bundle and not capath and not cadata:
            vars(context).setdefault("_late_loads", []).append(functools.partial(real, context, cafile))
        else:
            real(context, cafile, capath, cadata)

    def use(real: Callable[..., Any], context: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for late_load in vars(context).pop("_late_loads", ()):
            late_load()
        return real(context, *args, **kwargs)

    patches.enter_context(wrapped(ssl.SSLContext, "load_verify_locations", load))
    for name in ("_wrap_socket", "_wrap_bio", "get_ca_certs", "cert_store_stats"):
        patches.enter_context(wrapped(ssl.SSLContext, name, use))
