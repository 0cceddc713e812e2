"""The key with which Airflow encrypts Variables and Connections."""

from __future__ import annotations

from types import SimpleNamespace

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.version import AIRFLOW


def load_encryption_key() -> None:
    """Load the key on Airflow's behalf. Before 3.2 its own way fails on newer releases of `cryptography`."""
    if AIRFLOW >= (3, 2):
        return
    keys = names.conf.get("core", "fernet_key")
    if not keys:
        return
    from cryptography.fernet import Fernet, MultiFernet

    fernet = MultiFernet([Fernet(key) for key in keys.split(",")])
    # Airflow would set `is_encrypted` on the `MultiFernet`, which takes no new attributes.
    stand_in = SimpleNamespace(
        is_encrypted=True, encrypt=fernet.encrypt, decrypt=fernet.decrypt, rotate=fernet.rotate
    )
    names.write(names.crypto, "fernet", stand_in)
