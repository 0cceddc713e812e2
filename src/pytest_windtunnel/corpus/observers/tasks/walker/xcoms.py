"""What a task pulls and pushes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pytest_windtunnel.corpus.observers.tasks.facts import RETURN_VALUE
from pytest_windtunnel.corpus.observers.tasks.walker.base import BaseWalker, Effects, Runtime
from pytest_windtunnel.corpus.source.flow.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Method,
    Value,
    flattened,
    only,
    texts,
)

_METHODS = ("xcom_pull", "xcom_push")


class XComWalker(BaseWalker):
    def finish(self) -> Effects:
        # With no call followed, it was a library's function.
        if not self.is_complete or not self.calls:
            self.effects.pushes.add(None)
        return super().finish()

    def attribute(self, owner: Any, name: str) -> Value:
        if name in _METHODS and (owner is Runtime.TI or self.is_task(owner)):
            return (Method(owner, name),)
        if name == "xcom_push":
            self.effects.pushes.add(None)
        return super().attribute(owner, name)

    def escape_one(self, thing: Any) -> None:
        if thing is Runtime.TI or self.is_task(thing):
            self.effects.pushes.add(None)
        super().escape_one(thing)

    def call(self, callee: Any, arguments: Arguments) -> Value:
        if type(callee) is not Method or callee.name not in _METHODS:
            return super().call(callee, arguments)
        if callee.owner is not Runtime.TI:
            # An operator's own methods take the context first.
            arguments = replace(arguments, positional=arguments.positional[1:])
        if callee.name == "xcom_push":
            self.effects.pushes.update(texts(arguments.get(0, "key", UNKNOWN)) or [None])
        else:
            self._pull(arguments)
        return UNKNOWN

    def _pull(self, arguments: Arguments) -> None:
        ids, dag_id = arguments.get(0, "task_ids", NONE), only(arguments.get(1, "dag_id", NONE))
        key = only(arguments.get(2, "key", (RETURN_VALUE,)))
        if dag_id is not None and type(dag_id) is not str:
            return
        is_earlier = only(arguments.get(3, "include_prior_dates", (False,))) is not False
        sources = [each for each in flattened(ids) if type(each) is str and each]
        for source in [None] if only(ids) is None else sources:
            self.note(
                "pull",
                source=source,
                dag=dag_id,
                key=key if type(key) is str else None,
                other_runs=is_earlier or "run_id" in arguments.named.items,
                optional=self.doubt.caught or "default" in arguments.named.items,
            )
