"""Airflow's own REST API for a session: in a process of its own, on loopback, and on the test database."""

from __future__ import annotations

import base64
import json
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.running.api_client import ApiClient
from pytest_windtunnel.sandbox import database
from pytest_windtunnel.sandbox.environment import variable_name
from pytest_windtunnel.sandbox.home import Sandbox

USER = "windtunnel"
PASSWORD_VARIABLE = "WINDTUNNEL_API_PASSWORD"
_START_SECONDS = 180
_LOG_LINES = 30


def base_url_variable() -> str:
    """The environment variable for the option that tells a task where the API is."""
    if AIRFLOW >= (3, 0):
        return variable_name("api", "base_url")
    return variable_name("webserver", "base_url")


class ApiServer:
    """Takes its port when it is made, serves from `ensure_running` on, and gives the port up in `close`.

    The process ends by itself when its standard input closes, so it cannot outlive a pytest that was killed.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._socket = socket.create_server(("127.0.0.1", 0))
        _, port = self._socket.getsockname()
        self.url = f"http://127.0.0.1:{port}"
        self._password = secrets.token_urlsafe()
        self._log = sandbox.home / "api-server.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._token = ""

    def _start(self) -> None:
        """Start the process, and wait until it serves."""
        ready, ready_end = os.pipe()
        descriptors = (self._socket.fileno(), ready_end)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.api_process", *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._sandbox.home,
                env=os.environ | self._environment(),
                pass_fds=descriptors,
                start_new_session=True,
            )
        os.close(ready_end)
        with open(ready, "rb") as pipe:
            has_answered, _, _ = select.select([pipe], [], [], _START_SECONDS)
            if not has_answered or not pipe.read(1):
                self._stop()
                last_lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
                raise WindtunnelError("\n".join(["Airflow's API server did not start:", *last_lines]))
        self._token = self._log_in()

    def _environment(self) -> dict[str, str]:
        environment = {
            base_url_variable(): self.url,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
        }
        if AIRFLOW < (3, 0):
            options = {
                ("api", "auth_backends"): "airflow.providers.fab.auth_manager.api.auth.backend.basic_auth",
            }
            environment[PASSWORD_VARIABLE] = self._password
        else:
            passwords = self._sandbox.home / "api-passwords.json"
            passwords.write_text(json.dumps({USER: self._password}))
            options = {
                ("core", "simple_auth_manager_users"): f"{USER}:admin",
                ("core", "simple_auth_manager_passwords_file"): str(passwords),
                ("core", "simple_auth_manager_all_admins"): "False",
                # Without one, Airflow 3.0 cannot sign a token with the newest PyJWT.
                ("api_auth", "jwt_issuer"): USER,
            }
        if AIRFLOW < (3, 1):
            # The next test may store another Dag under the same id.
            options["core", "min_serialized_dag_fetch_interval"] = "0"
        for option, value in options.items():
            environment[variable_name(*option)] = value
        return environment

    def _log_in(self) -> str:
        if AIRFLOW < (3, 0):
            return base64.b64encode(f"{USER}:{self._password}".encode()).decode()
        credentials = {"username": USER, "password": self._password}
        reply = ApiClient(self.url, "").post("/auth/token", json_body=credentials)
        if reply.status != 201:
            raise WindtunnelError(f"Airflow's API server refused to log in: {reply.status} {reply.body}")
        return reply.body["access_token"]

    def client(self) -> ApiClient:
        return ApiClient(self.url, self._token)

    def ensure_running(self) -> None:
        """Start the server. It starts anew if it has died, or if Airflow 2's user has gone with a test's rows."""
        if self._process is None or self._process.poll() is not None or not _has_user(self._sandbox):
            self._stop()
            self._start()

    def _stop(self) -> None:
        if self._process is None:
            return
        with self._process, suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process = None

    def close(self) -> None:
        self._stop()
        self._socket.close()


def _has_user(sandbox: Sandbox) -> bool:
    if AIRFLOW >= (3, 0):
        return True
    return bool(database.execute(sandbox, "SELECT 1 FROM ab_user WHERE username = :name", {"name": USER}))
