"""What one test has put into Airflow."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from _pytest.logging import LogCaptureHandler, _FileHandler, _LiveLoggingStreamHandler

from pytest_windtunnel.compat import running as airflow
from pytest_windtunnel.running.capture import StructlogCapture

_HANDLERS = (LogCaptureHandler, _FileHandler, _LiveLoggingStreamHandler, StructlogCapture)

# The current test's Dags as their authors wrote them. The database keeps no code to run.
authored: dict[str, Any] = {}


class Workspace:
    def __init__(self, test_id: str, stack: ExitStack) -> None:
        self._test_id = test_id
        self._stack = stack
        self._names = 0

    def digest(self) -> str:
        """Sixteen hex digits: new at each call, and the same whenever this test runs."""
        self._names += 1
        return hashlib.sha256(f"{self._test_id}:{self._names}".encode()).hexdigest()[:16]

    def new_dag_id(self) -> str:
        name = self._test_id.partition("[")[0].rpartition("::")[2]
        return f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:80]}-{self.digest()[:8]}"

    def store(self, dag: Any, bundle: str, version: str | None, session: Any, **how: bool) -> Any:
        """Write a Dag to the database and return its serialized row."""
        __tracebackhide__ = True
        self._stack.enter_context(airflow.dags.timetable_registered(dag))
        row = airflow.dags.store(dag, bundle, version, session, **how)
        authored[dag.dag_id] = dag
        return row


@contextmanager
def opened(test_id: str) -> Iterator[Workspace]:
    with ExitStack() as stack:
        stack.callback(authored.clear)
        stack.enter_context(airflow.secrets.masks_forgotten())
        stack.enter_context(airflow.logs.forwarded_to(*_HANDLERS))
        yield Workspace(test_id, stack)
