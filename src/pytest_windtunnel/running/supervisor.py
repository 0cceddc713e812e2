"""Airflow 3's supervisor, answering a task in this process from the execution API."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, get_args
from uuid import UUID

import psutil
import structlog

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.run_protocols import AirflowObject
from pytest_windtunnel.running import execution_api, logs, wire

# The supervisor's own log quotes each message, secrets included.
_silent = structlog.wrap_logger(structlog.ReturnLogger(), processors=[lambda *_: ""])
# Making one reads from /proc.
_process = functools.cache(psutil.Process)


class _UndeliveredMessage(NamedTuple):
    msg: AirflowObject
    error: Exception


class Supervisor(names.InProcessSupervisor):
    """Answers one task instance's messages. It is also what the task knows as `SUPERVISOR_COMMS`."""

    def __init__(self, ti_id: UUID) -> None:
        super().__init__(
            id=ti_id,
            pid=os.getpid(),
            process=_process(os.getpid()),
            process_log=structlog.get_logger(logger_name="task").bind(),
            client=execution_api.client(),
        )
        # Holds the `response` or `failure` that answers each thread's latest message.
        self._reply = threading.local()
        self._process: str | None = None
        self._undelivered: list[_UndeliveredMessage] = []

    def act_for(self, process: str | None) -> None:
        """From now on take only the messages that the supervisor of the "dag_processor" or "triggerer" does."""
        self._process = process

    def error_in_sending(self, msg: AirflowObject) -> Exception | None:
        """Why this very message did not get through, or None if it did."""
        for undelivered in reversed(self._undelivered):
            if undelivered.msg is msg:
                return undelivered.error
        return None

    def send(self, msg: AirflowObject) -> AirflowObject:
        __tracebackhide__ = True
        if self._process and type(msg) not in _messages_answered_in(self._process):
            raise RuntimeError(
                f"This code runs in the {self._process.replace('_', ' ')}, which does not answer "
                f"{type(msg).__name__}: in production the call never returns."
            )
        try:
            reply = self._answer(wire.as_received(msg))
            return wire.as_answered(reply)
        except Exception as error:
            self._undelivered.append(_UndeliveredMessage(msg, error))
            raise

    def _answer(self, msg: AirflowObject) -> AirflowObject:
        __tracebackhide__ = True
        try:
            with logs.on_servers_side(), execution_api.called_by(self.id):
                self._dispatch(msg)
        except names.ServerResponseError as error:
            raise names.AirflowRuntimeError(_error_response(error)) from None
        if self._reply.failure is not None:
            raise names.AirflowRuntimeError(self._reply.failure)
        return self._reply.response

    def _dispatch(self, msg: AirflowObject) -> None:
        # Only the triggerer's supervisor knows these two.
        if type(msg).__name__ == "GetHITLDetailResponse":
            self.send_msg(self.client.hitl.get_detail_response(msg.ti_id), request_id=0)
        elif type(msg).__name__ == "UpdateHITLDetail":
            fields = msg.model_dump(include={"ti_id", "chosen_options", "params_input"})
            self.send_msg(self.client.hitl.update_response(**fields), request_id=0)
        else:
            names.handle_request(self, msg, _silent, 0)

    async def asend(self, msg: AirflowObject) -> AirflowObject:
        return self.send(msg)

    def send_msg(
        self, msg: AirflowObject, request_id: int, error: AirflowObject = None, **options: object
    ) -> None:
        """Take the reply that Airflow's supervisor would write to the task's socket."""
        if msg:
            # Decoded afresh, as off the wire: the supervisor leaves some dates as text.
            fields = msg.model_dump(**options, warnings=False)
            msg = type(msg).model_validate(fields)
        self._reply.response = msg
        self._reply.failure = error


def _messages_answered_in(process: str) -> tuple[type, ...]:
    annotated = getattr(names, f"to_{process}")
    union, *_ = get_args(annotated)
    return get_args(union)


def _error_response(error: AirflowObject) -> AirflowObject:
    detail = {
        "status_code": error.response.status_code,
        "message": str(error),
        "detail": error.response.json(),
    }
    return names.comms.ErrorResponse(error=names.ErrorType.API_SERVER_ERROR, detail=detail)


@contextmanager
def supervising(ti_id: UUID) -> Iterator[Supervisor]:
    """Have a new supervisor answer the instance's messages within the block."""
    supervisor = Supervisor(ti_id)
    try:
        with names.set_supervisor_comms(supervisor):
            yield supervisor
    finally:
        supervisor.selector.close()
