"""Answers an Airflow 3 task's messages from its inputs in memory, with no database."""

from __future__ import annotations

import copy
from typing import Any

from pytest_windtunnel.compat.names import ErrorType, comms
from pytest_windtunnel.errors import DagRunDriveError
from pytest_windtunnel.running import logs, wire
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey
from pytest_windtunnel.sandbox import secret_lookups

# What is true of a first run in an empty Airflow: message, then reply and its fields.
_NOTHING_YET: dict[str, tuple[str, dict[str, Any]]] = {
    "GetAssetEventByAsset": ("AssetEventsResult", {"asset_events": []}),
    "GetAssetEventByAssetAlias": ("AssetEventsResult", {"asset_events": []}),
    "GetPreviousDagRun": ("PreviousDagRunResult", {}),
    "GetPreviousTI": ("PreviousTIResult", {}),
    "GetPrevSuccessfulDagRun": ("PrevSuccessfulDagRunResult", {}),
    "GetTaskBreadcrumbs": ("TaskBreadcrumbsResult", {"breadcrumbs": []}),
    "GetTaskRescheduleStartDate": ("TaskRescheduleStartDate", {"start_date": None}),
    "TriggerDagRun": ("OKResponse", {"ok": True}),
    "ValidateInletsAndOutlets": ("InactiveAssetsResult", {"inactive_assets": []}),
}


class MemoryComms:
    def __init__(self, inputs: TaskInputs, task: Any, test_double: Any = None) -> None:
        self._inputs = inputs
        self._task = task
        self._test_double = test_double
        self._task_state: dict[str, Any] = {}

    def send(self, msg: Any) -> Any:
        __tracebackhide__ = True
        kind = type(msg).__name__
        if kind == "MaskSecret":
            return None
        self._inputs.sent.append(msg)
        scripted = self._test_double and self._test_double.send(msg=msg)
        received = wire.as_received(msg)
        if answer := getattr(self, f"_{kind}", None):
            with logs.on_servers_side():
                return wire.as_answered(answer(received))
        if type(scripted).__module__ == comms.__name__:
            return scripted
        if kind in _NOTHING_YET:
            reply, fields = _NOTHING_YET[kind]
            return getattr(comms, reply)(**fields)
        if kind.startswith("Get"):
            raise DagRunDriveError(
                f"The task asked for {kind}, which needs a database: use dag_maker or run_dag."
            )
        return None

    async def asend(self, msg: Any) -> Any:
        return self.send(msg)

    def _key(self, msg: Any) -> XComKey:
        index = -1 if msg.map_index is None else msg.map_index
        return XComKey(msg.dag_id, msg.run_id, msg.task_id, index, msg.key)

    def _by_index(self, msg: Any) -> dict[int, Any]:
        wanted = (msg.dag_id, msg.run_id, msg.task_id, msg.key)
        xcoms = self._inputs.xcoms
        if getattr(msg, "previous_iteration", False):
            xcoms = self._inputs.previous_xcoms
        found = {
            key.map_index: value
            for key, value in xcoms.items()
            if (key.dag_id, key.run_id, key.task_id, key.key) == wanted
        }
        if not found and self._inputs.stands_in(self._task, msg.dag_id, msg.task_id, msg.key):
            found = {-1: self._inputs.xcoms_of_any_task[msg.key]}
        return {index: copy.deepcopy(found[index]) for index in sorted(found)}

    def _GetXCom(self, msg: Any) -> Any:
        value = self._by_index(msg).get(self._key(msg).map_index)
        return comms.XComResult(key=msg.key, value=value)

    def _GetXComCount(self, msg: Any) -> Any:
        return comms.XComCountResponse(len=len(self._by_index(msg)))

    def _GetXComSequenceItem(self, msg: Any) -> Any:
        values = list(self._by_index(msg).values())
        if -len(values) <= msg.offset < len(values):
            return comms.XComSequenceIndexResult(root=values[msg.offset])
        return comms.ErrorResponse(error=ErrorType.XCOM_NOT_FOUND, detail={"key": msg.key})

    def _GetXComSequenceSlice(self, msg: Any) -> Any:
        values = list(self._by_index(msg).values())
        return comms.XComSequenceSliceResult(root=values[msg.start : msg.stop : msg.step])

    def _SetXCom(self, msg: Any) -> None:
        self._inputs.xcoms[self._key(msg)] = msg.value

    def _DeleteXCom(self, msg: Any) -> None:
        self._inputs.xcoms.pop(self._key(msg), None)

    def _GetTICount(self, msg: Any) -> Any:
        """Asked within a mapped task group, to pair an instance with its upstream's."""
        inputs = self._inputs
        if msg.dag_id != inputs.dag_id:
            return comms.TICount(count=0)
        seen = (key.map_index for key in inputs.xcoms if key.dag_id == inputs.dag_id)
        return comms.TICount(count=max([inputs.map_index, *seen, 0]) + 1)

    def _GetVariable(self, msg: Any) -> Any:
        value = self._inputs.variables.get(msg.key)
        value = secret_lookups.variable(msg.key) if value is None else value
        if value is None:
            return comms.ErrorResponse(error=ErrorType.VARIABLE_NOT_FOUND, detail={"key": msg.key})
        return comms.VariableResult(key=msg.key, value=value)

    def _GetVariableKeys(self, msg: Any) -> Any:
        keys = sorted(key for key in self._inputs.variables if key.startswith(msg.prefix or ""))
        page = keys[msg.offset : msg.offset + msg.limit]
        return comms.VariableKeysResult(keys=page, total_entries=len(keys))

    def _PutVariable(self, msg: Any) -> None:
        self._inputs.variables[msg.key] = msg.value

    def _DeleteVariable(self, msg: Any) -> Any:
        self._inputs.variables.pop(msg.key, None)
        return comms.OKResponse(ok=True)

    def _GetConnection(self, msg: Any) -> Any:
        fields = self._inputs.connections.get(msg.conn_id) or secret_lookups.connection(msg.conn_id)
        if fields is None:
            detail = {"conn_id": msg.conn_id}
            return comms.ErrorResponse(error=ErrorType.CONNECTION_NOT_FOUND, detail=detail)
        for masker in logs.maskers():
            masker.add_mask(fields.get("password") or "")
        known = {name: fields.get(name) for name in secret_lookups.CONNECTION_FIELDS}
        return comms.ConnectionResult(conn_id=msg.conn_id, **known)

    def _GetTaskStateStore(self, msg: Any) -> Any:
        if msg.key in self._task_state:
            return comms.TaskStateStoreResult(value=self._task_state[msg.key])
        return comms.ErrorResponse(error=ErrorType.TASK_STORE_NOT_FOUND, detail={"key": msg.key})

    def _SetTaskStateStore(self, msg: Any) -> None:
        self._task_state[msg.key] = msg.value

    def _DeleteTaskStateStore(self, msg: Any) -> None:
        self._task_state.pop(msg.key, None)

    def _ClearTaskStateStore(self, msg: Any) -> None:
        self._task_state.clear()
