"""The supervisor that a Dag file talks to on Airflow 3."""

from __future__ import annotations

from typing import Any

from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import comms


class EmptyDeployment:
    """Answers as a deployment without any data would. Seeds answer earlier, in `lookups`."""

    def send(self, msg: Any) -> Any:
        kind = type(msg).__name__
        if kind == "GetVariable":
            return comms.ErrorResponse(error=ErrorType.VARIABLE_NOT_FOUND, detail={"key": msg.key})
        if kind == "GetConnection":
            return comms.ErrorResponse(error=ErrorType.CONNECTION_NOT_FOUND, detail={"conn_id": msg.conn_id})
        if kind == "GetTICount":
            return comms.TICount(count=0)
        if kind == "GetTaskStates":
            return comms.TaskStatesResult(task_states={})
        if kind == "GetPreviousDagRun":
            return comms.PreviousDagRunResult(dag_run=None)
        if kind == "GetXCom":
            return comms.XComResult(key=msg.key, value=None)
        return comms.OKResponse(ok=True)

    async def asend(self, msg: Any) -> Any:
        return self.send(msg)
