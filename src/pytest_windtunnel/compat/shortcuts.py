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

from pytest_windtunnel.compat import package_metadata
from pytest_windtunnel.compat.patching import replaced, wrapped


def install(patches: ExitStack) -> None:
    _check_schemas_once(patches)
    _load_certificates_late(patches)
    _read_translations_once(patches)
    package_metadata.install(patches)


def _check_schemas_once(patches: ExitStack) -> None:
    """Each look at a param checks its schema against the metaschema again: half the work of a small file."""
    checked: set[str] = set()

    def validate(
        real: Callable[..., None], instance: object, schema: Any, *args: object, **kwargs: Any
    ) -> None:
        text = repr(schema)
        has_own_validator = bool(args) or "cls" in kwargs
        if has_own_validator or text not in checked:
            real(instance, schema, *args, **kwargs)
            checked.add(text)
        elif text != "{}":
            validator = jsonschema.validators.validator_for(schema)(schema, **kwargs)
            if not validator.is_valid(instance):
                # For the error that it picks.
                real(instance, schema, **kwargs)

    patches.enter_context(wrapped(jsonschema, "validate", validate))


def _load_certificates_late(patches: ExitStack) -> None:
    """Each HTTP client that a file makes reads a bundle of certificates, which takes longer than most parses.

    The system's bundle and certifi's are read when the context is first used. Any other file may be damaged, and
    must then raise at once.
    """
    systems_bundle = ssl.get_default_verify_paths().cafile

    def is_bundle(path: object) -> bool:
        if not isinstance(path, str) or not os.path.isfile(path):
            return False
        return path == systems_bundle or path.endswith("/certifi/cacert.pem")

    def load(
        real: Callable[..., None],
        context: ssl.SSLContext,
        cafile: object = None,
        capath: object = None,
        cadata: object = None,
    ) -> None:
        if is_bundle(cafile) and not capath and not cadata:
            late_loads = vars(context).setdefault("_late_loads", [])
            late_loads.append(functools.partial(real, context, cafile))
        else:
            real(context, cafile, capath, cadata)

    def use(real: Callable[..., object], context: ssl.SSLContext, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        for late_load in vars(context).pop("_late_loads", ()):
            late_load()
        return real(context, *args, **kwargs)

    patches.enter_context(wrapped(ssl.SSLContext, "load_verify_locations", load))
    for name in ("_wrap_socket", "_wrap_bio", "get_ca_certs", "cert_store_stats"):
        patches.enter_context(wrapped(ssl.SSLContext, name, use))


def _read_translations_once(patches: ExitStack) -> None:
    """Describing a cron expression reads a translation file each time."""
    descriptor = sys.modules.get("cron_descriptor.ExpressionDescriptor")
    if descriptor:
        patches.enter_context(replaced(descriptor, "GetText", functools.cache(descriptor.GetText)))
