"""The id and dates of a run that the test did not spell out."""

from __future__ import annotations

import warnings
from datetime import datetime, timezone
from typing import Any

from pytest_windtunnel.compat import running as airflow
from pytest_windtunnel.running.unset import UNSET

DEFAULT_DATE = datetime(2016, 1, 1, tzinfo=timezone.utc)


def dag_start_date(arguments: dict[str, Any], test_module: Any) -> datetime | None:
    if "start_date" in arguments:  # Even None, which asks for a Dag without one.
        return arguments["start_date"]
    if from_defaults := (arguments.get("default_args") or {}).get("start_date"):
        return from_defaults
    from_module = getattr(test_module, "DEFAULT_DATE", None)
    return from_module if isinstance(from_module, datetime) else airflow.clock.aware(DEFAULT_DATE)


def made_run(dag: Any, start_date: datetime | None, given: dict[str, Any]) -> dict[str, Any]:
    """`dag_maker`'s run: at the Dag's start, as Airflow's own fixture dates it."""
    run = _stated(given)
    kind = run["run_type"] = airflow.runs.run_type(run.get("run_type", "manual"))
    if "logical_date" not in run:
        info = None if kind == "manual" else airflow.runs.next_info(dag)
        fallback = {"logical_date": start_date or airflow.clock.now()}
        run = (airflow.runs.arguments_of(info) if info else fallback) | run
    _add_interval(dag, run)
    run.setdefault("start_date", start_date or airflow.clock.now())
    if "run_id" not in run and given.get("run_type") is None:
        run["run_id"] = "test"
    elif "run_id" not in run:
        moment = run["logical_date"] or run.get("run_after") or airflow.clock.now()
        run["run_id"] = airflow.runs.generate_id(dag, kind, moment, run["data_interval"])
    return run


def current_run(dag: Any, run_id: str, given: dict[str, Any]) -> dict[str, Any]:
    """`run_dag`'s run: now, whatever its type, since the Dag's start may be years ago."""
    now = airflow.clock.now()
    run = {"run_id": run_id, "logical_date": now, "start_date": now} | _stated(given)
    run["run_type"] = airflow.runs.run_type(run.get("run_type", "manual"))
    if airflow.runs.HAS_UNDATED_RUNS:
        run.setdefault("run_after", now)
    _add_interval(dag, run, as_manual="logical_date" not in _stated(given))
    return run


def _stated(given: dict[str, Any]) -> dict[str, Any]:
    """Without the arguments left open. For two of them, None is an answer."""
    run = {
        name: value
        for name, value in given.items()
        if value is not UNSET and (value is not None or name in ("logical_date", "data_interval"))
    }
    if "execution_date" in run:
        if "logical_date" in run:
            raise TypeError("execution_date is the old name of logical_date: pass one of them.")
        if airflow.runs.HAS_UNDATED_RUNS:
            message = "execution_date is deprecated; use logical_date."
            warnings.warn(message, DeprecationWarning, stacklevel=4)
        run["logical_date"] = run.pop("execution_date")
    return run


def _add_interval(dag: Any, run: dict[str, Any], *, as_manual: bool = False) -> None:
    date = run["logical_date"] = airflow.clock.aware(run["logical_date"])
    if "data_interval" not in run:
        manual = as_manual or run["run_type"] == "manual"
        run["data_interval"] = date and airflow.runs.infer_interval(dag, date, manual=manual)
    elif run["data_interval"] is not None:
        run["data_interval"] = airflow.runs.interval(*run["data_interval"])
