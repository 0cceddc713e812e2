"""What Airflow hands to a task's function: the context, and its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from itertools import product
from typing import Any

from pytest_windtunnel.compat.probing import context, operators, timetables
from pytest_windtunnel.corpus.observers.tasks.walker.base import Runtime, rendered
from pytest_windtunnel.corpus.source.flow.values import (
    UNKNOWN,
    Arguments,
    Many,
    Table,
    Value,
    either,
    only,
)


def bind_error(signature: inspect.Signature, count: int, keys: Any) -> str | None:
    try:
        signature.bind(*[None] * count, **dict.fromkeys(keys))
    except TypeError as error:
        # Newer Pythons are more specific, and the message is a finding's identity.
        return str(error).replace("keyword-only ", "")
    return None


def context_of(dag: Any, task: Any) -> Table:
    keys = context.keys(dated=timetables.undated_runs(dag) != "all", callback=task is None)
    items: dict[str, Value] = dict.fromkeys(keys, UNKNOWN)
    items |= {"ti": (Runtime.TI,), "task_instance": (Runtime.TI,), "dag_run": (Runtime.RUN,), "dag": (dag,)}
    if task is not None:
        names = declared_params(dag, task)
        is_open = names is None or not timetables.runs_unasked(dag)
        items["params"] = (Table(dict.fromkeys(names or (), UNKNOWN), is_open, "params"),)
    return Table(items, role="context")


def declared_params(dag: Any, task: Any) -> set[str] | None:
    """None if the task is mapped over its params."""
    sets = [{}] if operators.expands_callable(task) else operators.expansions(task)
    return (
        None
        if sets is None or any("params" in each for each in sets)
        else {*dag.params, *(task.params or ())}
    )


def arguments_of(task: Any) -> Iterator[Arguments]:
    sets = operators.expansions(task)
    by_function = operators.expands_callable(task)
    for args, kwargs in product(
        *(operators.values_of(task, name) or [None] for name in ("op_args", "op_kwargs"))
    ):
        many, table = (
            only(rendered([] if args is None else args, task)),
            only(rendered({} if kwargs is None else kwargs, task)),
        )
        positional = many.items if type(many) is Many else []
        for extra in sets if sets and by_function else [{}]:
            items = dict(table.items) if type(table) is Table else {}
            items |= {name: either(rendered(each, task) for each in values) for name, values in extra.items()}
            named = Table(items, type(table) is not Table or sets is None)
            yield Arguments(positional, named, type(many) is not Many or (sets is None and not by_function))
