"""The process of the REST API. Its arguments are a listening socket and a pipe, to which it writes once it serves.

It builds Airflow's own application. The `airflow` command would also load its parser, and a second process.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.encryption import load_encryption_key
from pytest_windtunnel.compat.onimport import lasting_objects
from pytest_windtunnel.compat.version import AIRFLOW


def main(listening: int, ready: int) -> None:
    threading.Thread(target=_end_with_pytest, daemon=True).start()
    os.environ[names.PROCESS_CONTEXT] = "server"
    with lasting_objects():
        load_encryption_key()
        if AIRFLOW >= (3, 0):
            serve = _api_of_airflow_3(listening)
        else:
            serve = _api_of_airflow_2(listening)
    os.write(ready, b"1")
    serve()


def _end_with_pytest() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _api_of_airflow_3(listening: int) -> Callable[[], None]:
    import uvicorn

    if AIRFLOW < (3, 1):
        # It fails on a run whose bundle is in no settings, as that of `dag_maker` is not.
        names.DagBundlesManager.view_url = lambda *args, **kwargs: None
    # Tasks here do without the execution API, which takes seconds to build.
    application = names.create_api_app("core")
    server = uvicorn.Server(uvicorn.Config(application, log_level="warning"))
    return lambda: server.run(sockets=[socket.socket(fileno=listening)])


def _api_of_airflow_2(listening: int) -> Callable[[], None]:
    from werkzeug.serving import make_server  # type: ignore[import-not-found,unused-ignore]

    from pytest_windtunnel.running.api_server import PASSWORD_VARIABLE, USER

    application = names.create_api_app()
    with application.app_context():
        security = application.appbuilder.sm
        password = os.environ.pop(PASSWORD_VARIABLE)
        if not security.find_user(username=USER):
            security.add_user(USER, USER, USER, f"{USER}@example.com", security.find_role("Admin"), password)
    return make_server("127.0.0.1", 0, application, threaded=True, fd=listening).serve_forever


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
