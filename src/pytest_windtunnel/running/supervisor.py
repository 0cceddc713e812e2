"""Airflow 3's supervisor, answering a task in this process from the execution API."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import psutil
import structlog

from pytest_windtunnel.compat import names
from pytest_windtunnel.running import execution_api, logs, wire

# The supervisor's own log quotes each message, secrets included.
_silent = structlog.wrap_logger(structlog.ReturnLogger(), processors=[lambda *_: ""])


class Supervisor(names.InProcessSupervisor):
    """Also the task's end of the line: it is what the task knows as `SUPERVISOR_COMMS`."""

    def __init__(self, ti_id: Any) -> None:
        super().__init__(
            id=ti_id,
            pid=os.getpid(),
            process=psutil.Process(),
            process_log=structlog.get_logger(logger_name="task").bind(),
            client=execution_api.client(),
        )
        self._thread = threading.local()
        self._process: str | None = None
        # Each message that did not get through and why, by its id.
        self.refused: dict[int, tuple[Any, Exception]] = {}

    def act_for(self, process: str | None) -> None:
        """From now on take only the messages that the supervisor of the "dag_processor" or "triggerer" does."""
        self._process = process

    def send(self, msg: Any) -> Any:
        __tracebackhide__ = True
        if self._process and type(msg) not in get_args(get_args(getattr(names, f"to_{self._process}"))[0]):
            raise RuntimeError(
                f"This code runs in the {self._process.replace('_', ' ')}, which does not answer "
                f"{type(msg).__name__}: in production the call never returns."
            )
        try:
            return wire.as_answered(self._answer(wire.as_received(msg)))
        except Exception as error:
            self.refused[id(msg)] = msg, error
            raise

    def _answer(self, msg: Any) -> Any:
        __tracebackhide__ = True
        try:
            with logs.on_servers_side(), execution_api.called_by(self.id):
                self._dispatch(msg)
        except names.ServerResponseError as error:
            detail = {
                "status_code": error.response.status_code,
                "message": str(error),
                "detail": error.response.json(),
            }
            failure = names.comms.ErrorResponse(error=names.ErrorType.API_SERVER_ERROR, detail=detail)
            raise names.AirflowRuntimeError(failure) from None
        response, failure = self._thread.reply
        if failure is not None:
            raise names.AirflowRuntimeError(failure)
        return response

    def _dispatch(self, msg: Any) -> None:
        # Only the triggerer's supervisor knows these two.
        if type(msg).__name__ == "GetHITLDetailResponse":
            self.send_msg(self.client.hitl.get_detail_response(msg.ti_id), request_id=0)
        elif type(msg).__name__ == "UpdateHITLDetail":
            fields = msg.model_dump(include={"ti_id", "chosen_options", "params_input"})
            self.send_msg(self.client.hitl.update_response(**fields), request_id=0)
        else:
            names.handle_request(self, msg, _silent, 0)

    async def asend(self, msg: Any) -> Any:
        return self.send(msg)

    def send_msg(self, msg: Any, request_id: int, error: Any = None, **options: Any) -> None:
        # Decoded afresh, as off the wire: the supervisor leaves some dates as text.
        decoded = msg and type(msg).model_validate(msg.model_dump(**options, warnings=False))
        self._thread.reply = (decoded, error)


@contextmanager
def supervising(ti_id: Any) -> Iterator[Supervisor]:
    supervisor = Supervisor(ti_id)
    try:
        with names.set_supervisor_comms(supervisor):
            yield supervisor
    finally:
        supervisor.selector.close()
