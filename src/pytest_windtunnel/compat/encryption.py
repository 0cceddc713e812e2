"""The key with which Airflow encrypts Variables and Connections."""

from __future__ import annotations

from types import SimpleNamespace

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.version import AIRFLOW


def load_encryption_key() -> None:
    """Before 3.2 Airflow sets an attribute on a `MultiFernet`, which newer cryptography refuses."""
    if AIRFLOW < (3, 2) and (keys := names.conf.get("core", "fernet_key")):
        from cryptography.fernet import Fernet, MultiFernet

        fernet = MultiFernet([Fernet(key) for key in keys.split(",")])
        methods = {name: getattr(fernet, name) for name in ("encrypt", "decrypt", "rotate")}
        names.crypto._fernet = SimpleNamespace(is_encrypted=True, **methods)
