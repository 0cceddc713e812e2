"""Answers an Airflow 3 task's messages from its inputs in memory, with no database."""

from __future__ import annotations

import copy
from typing import NamedTuple
from unittest import mock

from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.names import ErrorType, comms
from pytest_windtunnel.compat.run_protocols import AirflowObject, Arguments
from pytest_windtunnel.errors import DagRunDriveError
from pytest_windtunnel.running import logs, wire
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey
from pytest_windtunnel.sandbox import secret_lookups


class _FixedReply(NamedTuple):
    # The name of its class.
    kind: str
    fields: Arguments


# By the name of a message's class: what is true of a first run in an empty Airflow.
_NOTHING_YET = {
    "GetAssetEventByAsset": _FixedReply("AssetEventsResult", {"asset_events": []}),
    "GetAssetEventByAssetAlias": _FixedReply("AssetEventsResult", {"asset_events": []}),
    "GetPreviousDagRun": _FixedReply("PreviousDagRunResult", {}),
    "GetPreviousTI": _FixedReply("PreviousTIResult", {}),
    "GetPrevSuccessfulDagRun": _FixedReply("PrevSuccessfulDagRunResult", {}),
    "GetTaskBreadcrumbs": _FixedReply("TaskBreadcrumbsResult", {"breadcrumbs": []}),
    "GetTaskRescheduleStartDate": _FixedReply("TaskRescheduleStartDate", {"start_date": None}),
    "TriggerDagRun": _FixedReply("OKResponse", {"ok": True}),
    "ValidateInletsAndOutlets": _FixedReply("InactiveAssetsResult", {"inactive_assets": []}),
}


class MemoryComms:
    """What a task that runs on its own knows as `SUPERVISOR_COMMS`.

    A message is answered by the method that has its class's name, such as `_GetXCom`. If there is none, it is answered
    by the test's mock, or else as an empty Airflow would.
    """

    def __init__(self, inputs: TaskInputs, task: Operator, test_double: mock.NonCallableMock | None) -> None:
        self._inputs = inputs
        self._task = task
        self._test_double = test_double
        self._task_state: dict[str, object] = {}

    def send(self, msg: AirflowObject) -> AirflowObject:
        __tracebackhide__ = True
        kind = type(msg).__name__
        if kind == "MaskSecret":
            return None
        self._inputs.sent.append(msg)
        scripted = None
        if self._test_double:
            scripted = self._test_double.send(msg=msg)
        received = wire.as_received(msg)
        answer = getattr(self, f"_{kind}", None)
        if answer:
            with logs.on_servers_side():
                return wire.as_answered(answer(received))
        if type(scripted).__module__ == comms.__name__:
            return scripted
        if kind in _NOTHING_YET:
            reply = _NOTHING_YET[kind]
            return getattr(comms, reply.kind)(**reply.fields)
        if kind.startswith("Get"):
            raise DagRunDriveError(
                f"The task asked for {kind}, which needs a database: use dag_maker or run_dag."
            )
        return None

    async def asend(self, msg: AirflowObject) -> AirflowObject:
        return self.send(msg)

    def _key(self, msg: AirflowObject) -> XComKey:
        key = XComKey(msg.dag_id, msg.run_id, msg.task_id, msg.map_index, msg.key)
        if msg.map_index is None:
            return key.unmapped()
        return key

    def _by_index(self, msg: AirflowObject) -> dict[int, object]:
        """Copies of the XCom that a message asks for, from each instance of its task, in the order of map indexes."""
        wanted = XComKey(msg.dag_id, msg.run_id, msg.task_id, -1, msg.key)
        xcoms = self._inputs.xcoms
        if getattr(msg, "previous_iteration", False):
            xcoms = self._inputs.previous_xcoms
        found = {}
        for key, value in xcoms.items():
            if key.unmapped() == wanted:
                found[key.map_index] = value
        if not found and self._inputs.stands_in(self._task, msg.dag_id, msg.task_id, msg.key):
            found[-1] = self._inputs.xcoms_of_any_task[msg.key]
        return {index: copy.deepcopy(found[index]) for index in sorted(found)}

    def _GetXCom(self, msg: AirflowObject) -> AirflowObject:
        map_index = self._key(msg).map_index
        value = self._by_index(msg).get(map_index)
        return comms.XComResult(key=msg.key, value=value)

    def _GetXComCount(self, msg: AirflowObject) -> AirflowObject:
        return comms.XComCountResponse(len=len(self._by_index(msg)))

    def _GetXComSequenceItem(self, msg: AirflowObject) -> AirflowObject:
        values = list(self._by_index(msg).values())
        if -len(values) <= msg.offset < len(values):
            return comms.XComSequenceIndexResult(root=values[msg.offset])
        return comms.ErrorResponse(error=ErrorType.XCOM_NOT_FOUND, detail={"key": msg.key})

    def _GetXComSequenceSlice(self, msg: AirflowObject) -> AirflowObject:
        values = list(self._by_index(msg).values())
        return comms.XComSequenceSliceResult(root=values[msg.start : msg.stop : msg.step])

    def _SetXCom(self, msg: AirflowObject) -> None:
        self._inputs.xcoms[self._key(msg)] = msg.value

    def _DeleteXCom(self, msg: AirflowObject) -> None:
        self._inputs.xcoms.pop(self._key(msg), None)

    def _GetTICount(self, msg: AirflowObject) -> AirflowObject:
        """Count the instances of a mapped group. A task in one asks, to pair itself with its upstream's instance."""
        inputs = self._inputs
        if msg.dag_id != inputs.dag_id:
            return comms.TICount(count=0)
        seeded = [key.map_index for key in inputs.xcoms if key.dag_id == inputs.dag_id]
        highest = max(0, inputs.map_index, *seeded)
        return comms.TICount(count=highest + 1)

    def _GetVariable(self, msg: AirflowObject) -> AirflowObject:
        value = self._inputs.variables.get(msg.key)
        if value is None:
            value = secret_lookups.variable(msg.key)
        if value is None:
            return comms.ErrorResponse(error=ErrorType.VARIABLE_NOT_FOUND, detail={"key": msg.key})
        return comms.VariableResult(key=msg.key, value=value)

    def _GetVariableKeys(self, msg: AirflowObject) -> AirflowObject:
        keys = sorted(key for key in self._inputs.variables if key.startswith(msg.prefix or ""))
        page = keys[msg.offset : msg.offset + msg.limit]
        return comms.VariableKeysResult(keys=page, total_entries=len(keys))

    def _PutVariable(self, msg: AirflowObject) -> None:
        self._inputs.variables[msg.key] = msg.value

    def _DeleteVariable(self, msg: AirflowObject) -> AirflowObject:
        self._inputs.variables.pop(msg.key, None)
        return comms.OKResponse(ok=True)

    def _GetConnection(self, msg: AirflowObject) -> AirflowObject:
        fields = self._inputs.connections.get(msg.conn_id) or secret_lookups.connection(msg.conn_id)
        if fields is None:
            detail = {"conn_id": msg.conn_id}
            return comms.ErrorResponse(error=ErrorType.CONNECTION_NOT_FOUND, detail=detail)
        for masker in logs.maskers():
            masker.add_mask(fields.get("password") or "")
        known = {name: fields.get(name) for name in secret_lookups.CONNECTION_FIELDS}
        return comms.ConnectionResult(conn_id=msg.conn_id, **known)

    def _GetTaskStateStore(self, msg: AirflowObject) -> AirflowObject:
        if msg.key in self._task_state:
            return comms.TaskStateStoreResult(value=self._task_state[msg.key])
        return comms.ErrorResponse(error=ErrorType.TASK_STORE_NOT_FOUND, detail={"key": msg.key})

    def _SetTaskStateStore(self, msg: AirflowObject) -> None:
        self._task_state[msg.key] = msg.value

    def _DeleteTaskStateStore(self, msg: AirflowObject) -> None:
        self._task_state.pop(msg.key, None)

    def _ClearTaskStateStore(self, msg: AirflowObject) -> None:
        self._task_state.clear()
