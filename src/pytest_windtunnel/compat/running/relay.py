"""A line to the supervisor for tasks that start another Python, such as `@task.virtualenv`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import structlog
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import ErrorResponse
from airflow.sdk.execution_time.supervisor import ActivitySubprocess, InProcessTestSupervisor

from pytest_windtunnel.compat.version import AIRFLOW


class _Relay(InProcessTestSupervisor):
    """Passes what comes over the socket to whoever answers the task itself."""

    send_msg = ActivitySubprocess.send_msg

    def _handle_request(self, msg: Any, log: Any, req_id: int) -> None:
        if type(msg).__name__ == "ResendLoggingFD":
            super()._handle_request(msg, log, req_id)
            return
        try:
            reply = task_runner.SUPERVISOR_COMMS.send(msg)
        except Exception as error:  # With no reply the child would wait for ever.
            failure = ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail={"message": str(error)})
            self.send_msg(None, request_id=req_id, error=failure)
        else:
            self.send_msg(reply, request_id=req_id, by_alias=True)


@contextmanager
def opened_for(ti: Any) -> Iterator[None]:
    kind = ti.task.operator_class if ti.task.is_mapped else type(ti.task)
    if AIRFLOW < (3, 1) or not hasattr(kind, "_execute_python_callable_in_subprocess"):
        yield
        return
    log = structlog.get_logger(logger_name="task").bind()
    relay = _Relay(id=ti.id, pid=os.getpid(), process=psutil.Process(), process_log=log, client=None)
    with relay._setup_subprocess_socket():
        yield
